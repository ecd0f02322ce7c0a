"""The package as a user gets it, in an environment that has nothing of the checkout."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.deploy.helpers import ROOT, copy_build_context
from tests.support.processes import Daemon


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


# One test, so that the dependencies are installed once however tests are spread over processes.
@pytest.mark.timeout(600)
def test_the_demo_and_its_dashboard_work_from_a_wheel_and_from_a_git_url(page, tmp_path):
    programs = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    run(*pip, "wheel", "--no-deps", copy_build_context(tmp_path / "context"), cwd=tmp_path)
    [wheel] = tmp_path.glob("gpuwarden-*.whl")
    pip += ("--python", programs / "python")

    for source in (wheel, f"git+{ROOT.as_uri()}"):
        run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", source, cwd=tmp_path)
        report = run(programs / "gpuwarden", "demo", "--json", "--gpus=8", cwd=tmp_path)
        assert json.loads(report)["totals"]["devices"] >= 8
        assert "cluster-agent" in run(programs / "gpuwarden", "--help", cwd=tmp_path)

        demo = Daemon("demo", env={"GPUWARDEN_STATE_DIR": str(tmp_path), "PYTHONPATH": ""})
        demo.command[0] = str(programs / "gpuwarden")
        with demo:
            page.goto(demo.url)
            expect(page.get_by_text("churn-study").first).to_be_visible(timeout=60_000)
            page.goto("about:blank")
        run(*pip, "uninstall", "--yes", "gpuwarden", cwd=tmp_path)
