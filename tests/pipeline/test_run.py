"""`gpuwarden run`: everything in one process, with its state on disk."""

import pytest

from gpuwarden_agent.sources.settings import SOURCE_NAMES
from gpuwarden_stream.local import CHECKPOINT_FILE_NAME
from tests.support.gpus.node import Gpus
from tests.support.processes import free_port
from tests.support.prometheus import check_metrics
from tests.support.stack import Stack, metric


@pytest.fixture
def gpus():
    with Gpus(2) as node:
        yield node


@pytest.fixture
def stack(tmp_path, gpus):
    with Stack(f"127.0.0.1:{free_port()}", tmp_path) as alone:
        alone.env |= gpus.env("nvml")
        yield alone.set(stream__checkpoint_seconds=3600, stream__tick_seconds=60)


def test_with_no_gpu_it_says_so_and_points_to_the_demo(stack, gpus):
    stack.env |= gpus.env()
    for source in SOURCE_NAMES:
        gpus.switch(source, works=False)
    daemon = stack.start("run")
    assert daemon.wait() == 1
    assert "Found no GPU" in daemon.log
    assert "gpuwarden demo" in daemon.log
    assert "Traceback" not in daemon.log


def test_a_latched_fault_outlives_kill_9_and_sigterm_and_pages_once(stack, gpus, pagerduty):
    checkpoint = stack.state_dir / CHECKPOINT_FILE_NAME

    def devices():
        answer = daemon.get("/api/v1/explain?subject=n1").json()
        return [each["device"] for each in answer.get("devices", ())]

    def restart():
        daemon.start().wait_ready()
        stack.wait(lambda: metric(daemon, "gpuwarden_gpus", health="CRIT") == 1)

    (daemon,) = stack.page(pagerduty).up("run")
    stack.wait(lambda: metric(daemon, "gpuwarden_agent_samples_total", result="ok") >= 2)
    check_metrics(daemon.get("/metrics").text)
    second = stack.start("run")
    assert second.wait() == 1
    assert "Another gpuwarden is using" in second.log

    gpus.xid(1, 79)
    stack.wait(lambda: pagerduty.open_alerts and checkpoint.exists(), timeout=30)
    daemon.kill()
    gpus.set(1, xids=[], xid_gauge=0)
    restart()

    gpus.set(0, memory_used_mib=4000)
    holdings = stack.wait(lambda: devices()[0].get("holdings"))
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log
    restart()
    assert devices()[0]["holdings"] == holdings
    assert [alert.state for alert in pagerduty.alerts] == ["triggered"]

    assert stack.cli("ack", "n1:1", "--server", daemon.address).returncode == 0
    stack.wait(lambda: not pagerduty.open_alerts)


def test_with_every_file_damaged_it_starts_pages_and_says_so(stack, gpus, pagerduty):
    stack.state_dir.mkdir()
    names = ("history.duckdb", "server.sqlite", CHECKPOINT_FILE_NAME, "token")
    for name in names:
        (stack.state_dir / name).write_bytes(b"\xff not what it was" * 1000)
    gpus.set(0, ecc_uncorrected_volatile=1)
    (daemon,) = stack.page(pagerduty).up("run")
    stack.wait(lambda: pagerduty.open_alerts)
    stack.wait(lambda: daemon.log.count("was set aside as") == len(names))
    for name in names:
        (kept,) = stack.state_dir.glob(f"{name}.damaged-*[0-9]")
        assert kept.read_bytes() == b"\xff not what it was" * 1000
    assert stack.cli("cost", "--server", daemon.address).returncode == 0
