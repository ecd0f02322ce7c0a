import json
import re
import shlex
import tomllib
from typing import get_args

import pytest
import typer

from gpuwarden_agent.prices.table import read_table
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.main import build_app
from gpuwarden_common.kafka import server_topic
from gpuwarden_schemas import FindingKind, Reason, Verdict, WorkloadClass
from gpuwarden_sinks.history.migrations import MIGRATIONS
from gpuwarden_sinks.reclaim.kubernetes import annotations
from gpuwarden_sinks.server import store
from gpuwarden_stream import snapshots
from tests.docs.pages import PAGES, anchors, blocks, prose, read
from tools.docs import metrics
from tools.docs.pages import DOCS, ROOT, generated


def each_page(check):
    """Return what `check(page, text)` finds wrong, by page."""
    found = {page.name: list(check(page, page.read_text("utf-8"))) for page in PAGES}
    return {name: wrong for name, wrong in found.items() if wrong}


def test_the_generated_tables_and_schemas_are_current():
    files = generated()
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, "Run `make docs`."
    assert set((DOCS / "schemas").iterdir()) <= files.keys()


def test_every_relative_link_and_anchor_resolves():
    def broken(page, text):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(text)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                yield link

    assert each_page(broken) == {}


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page.read_text("utf-8"), "toml"))
    ],
)
def test_every_toml_block_loads(block, tmp_path):
    (file := tmp_path / "block.toml").write_text(block, "utf-8")
    if tomllib.loads(block).keys() <= {"node", "gpu"}:
        assert read_table(file).node or read_table(file).gpu
    else:
        assert load_settings(file, env={}) != Settings()


def test_the_example_variables_load():
    (exports,) = blocks(read("settings.md"), "sh")
    env = dict(word.split("=", 1) for word in shlex.split(exports) if word != "export")
    settings = load_settings(env=env)
    assert settings.rules.policies[0].namespaces == ("dev-*",)
    assert settings.alerts.pagerduty["oncall"].routing_key.file == "/run/secrets/pagerduty"


def test_every_command_and_option_that_is_shown_exists():
    root = typer.main.get_command(build_app())

    def unknown(_, text):
        for line in re.findall(r"(?:^|`|\$ )gpuwarden ([a-z][^`#|\n]*)", _code(text), re.MULTILINE):
            command, words = root, line.split()
            while hasattr(command, "commands") and words:
                command = command.commands.get(words.pop(0))
            known = command and {name for param in command.params for name in param.opts}
            if not command or set(re.findall(r"--[a-z-]+", line)) - known - {"--help"}:
                yield line

    assert each_page(unknown) == {}


def test_every_setting_that_is_named_exists():
    chart = json.loads((ROOT / "deploy/chart/values.schema.json").read_text())["definitions"]

    def unknown(_, text):
        for name in re.findall(r"`([a-z_]+(?:\.[a-z_]+)+)[` ]", prose(text)):
            table, key, *_ = name.split(".")
            fields = getattr(getattr(Settings(), table, None), "__struct_fields__", None)
            is_file = key in ("duckdb", "toml", "yaml")
            is_chart_value = key in chart.get(table.title(), {}).get("properties", ())
            if fields and key not in fields and not is_file and not is_chart_value:
                yield name

    assert each_page(unknown) == {}


def test_every_metric_that_is_named_exists():
    names = [family.name for offered in metrics.families().values() for family in offered]
    packages = [path.name for path in ROOT.glob("*/gpuwarden_*")]

    def unknown(_, text):
        for name in re.findall(r"\bgpuwarden_\w+", text):
            is_prefix = name.endswith("_") and any(known.startswith(name) for known in names)
            if name not in names + packages and not is_prefix:
                yield name

    assert each_page(unknown) == {}


def test_the_rules_page_covers_all_that_the_engine_can_say():
    page = read("rules.md")
    words = [
        word for kind in (Verdict, Reason, FindingKind, WorkloadClass) for word in get_args(kind)
    ]
    assert [word for word in words if f"| `{word}` |" not in page] == []


def test_every_finding_kind_and_shipped_alert_has_a_runbook():
    page = read("operations.md")
    assert set(get_args(FindingKind)) <= anchors(page)
    shipped = re.findall(r"alert: (\w+)", (ROOT / "deploy/chart/files/alerts.yaml").read_text())
    assert set(re.findall(r"`(Gpuwarden\w+)`", page)) == set(shipped)


def test_the_stored_formats_are_listed_with_their_versions():
    assert dict(re.findall(r"^\| `(\S+)` \| (\d+) \|", read("stability.md"), re.MULTILINE)) == {
        "gpuwarden.checkpoints.v1": str(snapshots.FORMAT_VERSION),
        "engine.checkpoint": str(snapshots.FORMAT_VERSION),
        store.FILE_NAME: str(store.FORMAT_VERSION),
        server_topic("gpuwarden"): server_topic("gpuwarden").rpartition(".v")[2],
        "history.duckdb": str(len(MIGRATIONS)),
        annotations.UNDO: str(annotations.UNDO_VERSION),
    }


def _code(text):
    spans = re.findall(r"`([^`]+)`", prose(text))
    return "\n".join([*blocks(text, "sh"), *blocks(text, "console"), *spans])
