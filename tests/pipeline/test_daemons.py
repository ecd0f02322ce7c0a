"""Daemons that cannot reach Kafka say so, stay alive and stop when asked."""

import pytest

from tests.support import loopback
from tests.support.gpus.node import Gpus
from tests.support.processes import free_port
from tests.support.prometheus import check_metrics
from tests.support.stack import Stack


@pytest.fixture
def stack(tmp_path):
    with Stack(f"127.0.0.1:{free_port()}", tmp_path) as alone:
        yield alone


def test_without_kafka_they_are_alive_and_say_why_they_are_not_ready(stack, kubernetes):
    with Gpus() as gpus:
        stack.set(kubernetes__kubeconfig=kubernetes.kubeconfig)
        stack.env |= gpus.env("dcgm-exporter")
        daemons = [stack.start(name) for name in ("stream", "serve", "agent", "cluster-agent")]
        cause = f"Cannot reach Kafka at {stack.bootstrap}: connection refused"
        for daemon in daemons:
            daemon.wait_until(lambda d=daemon: cause in d.get("/readyz").text and cause in d.log)
            assert daemon.get("/readyz").status == 503
            assert daemon.get("/healthz").status == 200
            check_metrics(daemon.get("/metrics").text)

        token = (stack.state_dir / "token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}"}
        huge = loopback.request(
            "POST", f"{daemons[1].url}/api/v1/ack", bytes(33 << 20), headers=headers
        )
        assert huge.status == 413

        for daemon in daemons:
            daemon.signal_stop()
        for daemon in daemons:
            assert daemon.wait() == 0
            assert " ERROR " not in daemon.log
            assert "Traceback" not in daemon.log


@pytest.mark.parametrize("command", ["stream", "serve"])
def test_an_address_that_is_none_stops_the_start(stack, command):
    daemon = stack.set(kafka__bootstrap="127.0.0.1:port").start(command)
    assert daemon.wait() == 1
    assert "does not name Kafka brokers" in daemon.log
    assert "Traceback" not in daemon.log
