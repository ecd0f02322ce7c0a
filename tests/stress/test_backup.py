"""`gpuwarden backup`, restored into an empty state_dir."""

import fcntl
import tarfile

import pytest

from tests.support.gpus.node import Gpus
from tests.support.loopback import request
from tests.support.processes import free_port
from tests.support.stack import Stack


@pytest.fixture
def gpus():
    with Gpus(2) as node:
        yield node


@pytest.fixture
def stack(tmp_path, gpus, pagerduty):
    with Stack(f"127.0.0.1:{free_port()}", tmp_path) as alone:
        alone.env |= gpus.env("nvml")
        yield alone.set(stream__checkpoint_seconds=3600).page(pagerduty)


def answers(daemon):
    past = daemon.get("/api/v1/history/findings").json()
    return daemon.get("/api/v1/silences").json(), [each["id"] for each in past["findings"]]


@pytest.mark.parametrize("running", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_restored_server_goes_on_as_if_it_were_the_same(
    stack, gpus, pagerduty, tmp_path, running
):
    gpus.set(0, ecc_uncorrected_volatile=1)
    (first,) = stack.up("run")
    stack.wait(lambda: pagerduty.open_alerts and answers(first)[1])
    silence = {"scope": "team", "name": "vision", "hours": 2, "reason": "moving", "by": "ops"}
    token = (stack.state_dir / "token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}"}
    assert request("POST", f"{first.url}/api/v1/silences", silence, headers=headers).status < 300
    assert first.get("/api/v1/backup").status == 403
    before = answers(first)
    if not running:
        first.kill()

    done = stack.cli("backup", archive := tmp_path / "copy.tar")
    assert done.returncode == 0, done.stderr
    assert archive.stat().st_mode & 0o077 == 0
    first.kill()
    with tarfile.open(archive) as tar:
        assert {"engine.checkpoint", "history.duckdb", "server.sqlite", "token"} <= {
            *tar.getnames()
        }
        tar.extractall(tmp_path / "restored", filter="tar")
    (second,) = stack.set(state_dir=tmp_path / "restored").up("run")

    assert answers(second) == before
    gpus.set(0, ecc_uncorrected_volatile=0)
    stack.wait(lambda: not pagerduty.open_alerts)
    assert len(pagerduty.alerts) == 1
    assert "damaged" not in second.log


def test_no_other_server_is_asked_while_the_local_one_starts(stack, tmp_path):
    stack.state_dir.mkdir()
    (stack.state_dir / "server.sqlite").touch()
    stack.set(http__url=f"http://127.0.0.1:{free_port()}")
    with (stack.state_dir / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "has not given its address" in stack.cli("backup", tmp_path / "copy.tar").stderr
    assert not (tmp_path / "copy.tar").exists()
