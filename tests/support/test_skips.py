"""CI cannot pass by skipping."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest
from tests.support.programs import program

@pytest.mark.skip(reason="needs a GPU")
def test_gpu(): ...
def test_docker(): pytest.skip("needs Docker: no engine answers")
def test_recordings(): pytest.skip("needs recordings")
@pytest.mark.xfail
def test_expected_failure(): assert False

@pytest.mark.skip(reason="the GPU rule is flaky")
def test_marked(): ...
def test_called(): pytest.skip("later")
def test_program(): program("no-such-program")
"""


@pytest.mark.parametrize(
    ("ci", "status", "failures"),
    [("", 0, set()), ("true", 1, {"test_marked", "test_called", "test_program", "test_module.py"})],
)
def test_only_excused_skips_pass_in_ci(tmp_path, ci, status, failures):
    (tmp_path / "test_each.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    root = Path(__file__).parents[2]
    env = {"CI": ci, "PYTHONPATH": str(root), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-p", "tests.support.skips", "--continue-on-collection-errors"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    failed = re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\S+)", done.stdout, re.MULTILINE)
    assert (done.returncode, set(failed)) == (status, failures), done.stdout
