"""The clock of a real broker is 20 minutes fast, and is then corrected while it runs."""

import subprocess
import time

import pytest

from gpuwarden_schemas import FINDINGS
from tests.support.gpus.node import Gpus
from tests.support.kafka import Kafka
from tests.support.programs import program
from tests.support.stack import Stack


def clock_from(file):
    """Return the environment in which a program's clock is off by what this file says."""
    command = [program("faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
    return {
        "LD_PRELOAD": subprocess.check_output(command, text=True).strip(),
        "FAKETIME_TIMESTAMP_FILE": str(file),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }


@pytest.mark.long
def test_a_corrected_broker_clock_silences_no_node_and_hides_no_fault(tmp_path, pagerduty):
    def ahead_seconds():
        node = stack.fleet().nodes.get("default/n1")
        return node and node.sampled_at_ms and node.sampled_at_ms / 1000 - time.time()

    offset, kafka = tmp_path / "offset", Kafka()
    offset.write_text("+20m")
    kafka.brokers[0].env |= clock_from(offset)
    with kafka, Stack(kafka.bootstrap, tmp_path) as stack, Gpus() as gpus:
        stack.set(rules__silent_seconds=15).page(pagerduty)
        stack.env |= gpus.env("nvml")
        stack.up("stream", "serve", "agent")
        stack.wait(lambda: (ahead_seconds() or 0) > 1000)

        offset.write_text("+0")
        stack.wait(lambda: ahead_seconds() < 60)
        gpus.xid(1, 79)

        (alert,) = stack.wait(lambda: pagerduty.alerts)
        assert "XID 79" in alert.payload["summary"]
        assert "node_silent" not in {finding.kind for finding in stack.messages(FINDINGS)}
