"""`make docs`."""

from tools.docs.pages import ROOT, generated

for path, text in generated().items():
    if not path.exists() or path.read_text("utf-8") != text:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")
