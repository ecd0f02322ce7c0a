"""A silence under `gpuwarden run` outlives a restart, and its end pages each incident once."""

import json

from tests.support.gpus.node import Gpus
from tests.support.processes import free_port
from tests.support.stack import Stack, metric


def test_a_silence_that_ends_after_a_restart_pages_a_nodes_faults_once(tmp_path, pagerduty):
    def silence(*words):
        return json.loads(stack.cli("silence", *words, "--json", "--server", daemon.address).stdout)

    def wait_for_faults():
        stack.wait(lambda: metric(daemon, "gpuwarden_gpus", health="CRIT") == 8)

    with Gpus(8) as gpus, Stack(f"127.0.0.1:{free_port()}", tmp_path) as stack:
        stack.env |= gpus.env("nvml")
        (daemon,) = stack.page(pagerduty).up("run")
        stack.wait(lambda: metric(daemon, "gpuwarden_agent_samples_total", result="ok") >= 2)
        made = silence("create", "node", "n1", "--for", "1h", "--reason", "repair")
        for index in range(8):
            gpus.xid(index, 74)
        wait_for_faults()
        daemon.kill()
        daemon.start().wait_ready()
        wait_for_faults()
        assert not pagerduty.requests

        silence("end", made["silence"]["id"])

        stack.wait(lambda: metric(daemon, "gpuwarden_alerts_open"))
        assert daemon.stop() == 0
    assert len(pagerduty.alerts) == 1
