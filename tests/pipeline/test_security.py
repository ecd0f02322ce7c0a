"""Every process speaks TLS, SCRAM and client certificates to a real broker."""

import json
import time

import pytest

from gpuwarden_schemas import TELEMETRY, NodeFacts, encode
from tests.support.gpus.node import Gpus
from tests.support.kafka import SCRAM_PASSWORD, SCRAM_USER, Kafka
from tests.support.messages import gpu, sample
from tests.support.stack import Stack, metric

WRONG_PASSWORD = "not-the-password-9f3a"


def check_every_process(stack, node, gpus, pagerduty, tmp_path):
    """The daemons know only the secure listener. The test looks on through the plain one."""
    gpus.set(0, xids=[], xid_gauge=0)
    daemons = stack.page(pagerduty).up("stream", "serve", "agent", "cluster-agent")
    server, secure = daemons[1], stack.env["GPUWARDEN_KAFKA__BOOTSTRAP"]
    stack.wait(lambda: metric(server, "gpuwarden_devices") == 2)
    gpus.xid(0, 79)
    stack.wait(lambda: pagerduty.open_alerts)
    assert stack.cli("ack", f"{node}:0", "--server", server.address).returncode == 0
    stack.wait(lambda: not pagerduty.open_alerts)
    stack.wait(lambda: any(isinstance(m, NodeFacts) for m in stack.messages(TELEMETRY)))

    recording = tmp_path / "telemetry.jsonl"
    now_ms = time.time_ns() // 1_000_000
    recording.write_bytes(encode(sample(now_ms, [gpu(0.5)], "recorded")) + b"\n")
    assert stack.cli("replay", recording, "--kafka", secure).returncode == 0
    report = json.loads(stack.cli("replay", "--from-kafka", secure, "--json").stdout)
    assert {device["node"] for device in report["devices"]} == {node, "recorded"}
    stack.wait_checkpointed()
    for daemon in daemons:
        assert SCRAM_PASSWORD not in daemon.log
        assert " ERROR " not in daemon.log


def check_refusal(stack, cause):
    daemons = [stack.start(name) for name in ("stream", "serve", "agent")]
    for daemon in daemons:
        daemon.wait_until(lambda d=daemon: cause in d.get("/readyz").text and cause in d.log)
        shown = daemon.log + daemon.get("/readyz").text + daemon.get("/metrics").text
        assert WRONG_PASSWORD not in shown
        assert "Traceback" not in shown
    return daemons


# One test, because tests may run in different processes and each would start a broker.
@pytest.mark.timeout(600)
def test_scram_and_client_certificates(kubernetes, add_node, pagerduty, tmp_path):
    node, password = add_node(gpus=2), tmp_path / "password"
    with Kafka(secure=True) as kafka, Gpus(2) as gpus:

        def secure(name, **settings):
            stack = Stack(kafka.bootstrap, tmp_path / name)
            stack.env |= gpus.env("nvml")
            stack.set(kubernetes__kubeconfig=kubernetes.kubeconfig, agent__node=node)
            return stack.set(log_level="debug", kafka__ca_file=kafka.ca_file, **settings)

        login = {"kafka__bootstrap": kafka.sasl_bootstrap, "kafka__username": SCRAM_USER}
        with secure("scram", **login, kafka__password=SCRAM_PASSWORD) as stack:
            check_every_process(stack, node, gpus, pagerduty, tmp_path)

        with secure(
            "certificate",
            kafka__bootstrap=kafka.ssl_bootstrap,
            kafka__cert_file=kafka.client.cert_file,
            kafka__key_file=kafka.client.key_file,
        ) as stack:
            check_every_process(stack, node, gpus, pagerduty, tmp_path)

        password.write_text(WRONG_PASSWORD)
        (config := tmp_path / "settings.toml").write_text(f'kafka.password.file = "{password}"')
        with secure(
            "wrong", **login, config=config, kafka__sasl_mechanism="SCRAM-SHA-256"
        ) as stack:
            daemons = check_refusal(stack, "it refused the login. Check kafka.username")
            password.write_text(SCRAM_PASSWORD)
            for daemon in daemons:
                daemon.wait_ready()

        with secure("stranger", kafka__bootstrap=kafka.ssl_bootstrap) as stack:
            stack.set(kafka__ca_file="", kafka__tls=True)
            check_refusal(stack, "TLS failed")
