"""Compares results with the files in expected/, where facts and wording are kept apart."""

import difflib
import json
import os
from itertools import islice
from pathlib import Path

import pytest

UPDATE = "UPDATE_GOLDEN"
_FOLDER = Path(__file__).with_name("expected")
_WORDING_KEYS = {"summary", "health_reasons", "notes", "reason", "text"}
_DIFF_LINES_MAX = 60


def check(name, results):
    """Compare a dict of results with facts/NAME.txt and wording/NAME.txt."""
    facts, wording = [], []
    for section, value in results.items():
        for label, row in _rows(section, value):
            facts.append(f"{label}: {json.dumps(_facts(row, label, wording), sort_keys=True)}")
    check_lines({f"facts/{name}.txt": facts, f"wording/{name}.txt": wording})


def check_lines(files):
    """Compare each file with its lines, or with UPDATE_GOLDEN=1 write it."""
    differences = []
    for name, lines in files.items():
        path, actual = _FOLDER / name, [f"{line.rstrip()}\n" for line in lines]
        if os.environ.get(UPDATE) == "1" and actual:
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(actual), encoding="utf-8")
        expected = path.read_text(encoding="utf-8").splitlines(True) if path.exists() else []
        diff = difflib.unified_diff(expected, actual, f"expected/{name}", "this run", n=0)
        differences += islice(diff, _DIFF_LINES_MAX)
    if differences:
        advice = f"If the change is intended, run with {UPDATE}=1 and commit the new files."
        pytest.fail("".join(differences) + advice, pytrace=False)


def _rows(label, value):
    """Give each record a line of its own, so that a diff shows which one changed."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield from ((f"{label}[{index}]", row) for index, row in enumerate(value))
    elif isinstance(value, dict) and value:
        for key in sorted(value):
            yield from _rows(f"{label}.{key}", value[key])
    else:
        yield label, value


def _facts(value, label, wording):
    """Return the value with a marker in place of each sentence, which goes to `wording`."""
    if isinstance(value, dict):
        return {key: _facts(value[key], f"{label}.{key}", wording) for key in sorted(value)}
    if isinstance(value, list):
        return [_facts(item, label, wording) for item in value]
    if isinstance(value, float):
        return float(f"{value:.10g}")  # The last digits depend on the order of a sum.
    if isinstance(value, str) and _is_wording(label):
        wording.append(f"{label}: {value}")
        return "<wording>"
    return value


def _is_wording(label):
    key = label.rpartition(".")[2]
    # A device's reason is a code, but the reason for sparing a workload is a sentence.
    return key in _WORDING_KEYS and not (key == "reason" and "devices" in label)
