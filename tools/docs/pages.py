"""Which file gets which generated text. People write all that is outside the markers."""

import json
from pathlib import Path

from tools.docs import commands, health, metrics, settings, topics, values_schema

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"

_START = "<!-- `make docs` writes from here -->\n"
_END = "<!-- to here -->\n"
_TABLES = {
    "commands.md": commands.reference,
    "metrics.md": metrics.reference,
    "operations.md": health.runbook,
    "rules.md": health.rules,
    "settings.md": settings.reference,
    "topics.md": topics.reference,
}


def generated() -> dict[Path, str]:
    """Return what each file should hold."""
    files = {DOCS / name: _filled(DOCS / name, write()) for name, write in _TABLES.items()}
    for topic in topics.TOPICS:
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": topic.name()}
        text = json.dumps(schema | topic.json_schema(), indent=1)
        files[DOCS / topics.schema_file(topic)] = f"{text}\n"
    files[ROOT / "deploy" / "chart" / "values.schema.json"] = values_schema.text()
    return files


def _filled(page: Path, text: str) -> str:
    before, rest = page.read_text("utf-8").split(_START)
    _, after = rest.split(_END)
    return f"{before}{_START}\n{text}\n\n{_END}{after}"
