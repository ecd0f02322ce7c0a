"""The commands of docs/walkthrough.md, as written."""

import re
import shlex
import subprocess

from tests.docs.pages import blocks, read
from tests.support.processes import Daemon, run_cli
from tools.docs.pages import ROOT

PAGE = read("walkthrough.md")
DEMO, *ON_THE_DEMO, REPLAY = [block.split("\n", 1) for block in blocks(PAGE, "console")]


def arguments(prompt):
    return shlex.split(prompt.removeprefix("$ gpuwarden "))


def gpus(text):
    return set(re.findall(r"\b[a-z]\w*-\d+:\d+\b", text))


def figures(text):
    return re.findall(r"\d+(?:[.,]\d+)*", text)


def test_each_step_works_on_the_demo_and_names_the_gpus_that_the_page_shows(tmp_path):
    env = {"GPUWARDEN_STATE_DIR": str(tmp_path)}
    with Daemon(*arguments(DEMO[0]), env=env) as demo:
        for prompt, shown in ON_THE_DEMO:
            result = run_cli(*arguments(prompt), "--server", demo.url, env=env)
            assert result.returncode == 0, result.stderr
            assert gpus(result.stdout) == gpus(shown), prompt


def test_the_log_replays_to_the_figures_that_the_page_shows(tmp_path):
    (write_log,) = blocks(PAGE, "sh")
    subprocess.run(["bash", "-c", write_log], cwd=tmp_path, check=True)
    prompt, shown = REPLAY
    assert figures(run_cli(*arguments(prompt), cwd=tmp_path).stdout) == figures(shown)


def test_the_readme_quotes_a_finding_that_the_walkthrough_shows():
    quote = re.findall(r"^> (.+)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    assert quote
    assert " ".join(quote) in " ".join(PAGE.split())
