"""Settings, releases and topics change while the state stays."""

import json

import pytest
from aiokafka.admin import NewPartitions

from gpuwarden_schemas import USAGE
from gpuwarden_stream import snapshots
from tests.faults.story import END_MS, spans_of
from tests.support.messages import MINUTE_MS, gpu, pod, sample
from tests.support.stack import PARTITIONS


def tell(stack, minutes, **readings):
    gpus = [gpu(0.08, pod("light"), price_usd_per_hour=3.6), gpu(0.9, index=1, **readings)]
    stack.publish(sample(END_MS + n * MINUTE_MS, gpus, interval_ms=120_000) for n in minutes)
    stack.wait_checkpointed()


def test_new_rules_keep_the_ledger_and_latched_faults(stack):
    (worker,) = stack.up("stream")
    tell(stack, [0], xids=(79,))
    tell(stack, range(1, 23))
    (fault,) = stack.open_findings()
    assert worker.stop() == 0

    stack.set(rules__window_seconds=300, rules__idle_below_ratio=0.1).up("stream")
    tell(stack, range(23, 41))

    found = {finding.kind: finding for finding in stack.open_findings()}
    assert found.keys() == {"health", "idle"}
    assert (found["health"].id, found["health"].severity) == (fault.id, "critical")
    spans = spans_of(stack.messages(USAGE)).values()
    rows = [row for span in spans for row in span.holdings if row.uuid == "GPU-0"]
    assert sum(sum(row.verdict_ms.values()) for row in rows) == 40 * MINUTE_MS
    assert sum(sum(row.cost_nano_usd.values()) for row in rows) == 2_400_000_000
    assert sum(row.verdict_ms.get("idle", 0) for row in rows) <= 18 * MINUTE_MS


def test_a_newer_checkpoint_is_refused_and_left_alone(stack):
    stack.create_topics()
    key = {"snapshot": "a", "next_offset": 0, "partitions": PARTITIONS, "part": 0, "parts": 1}
    newer = b"gpuwarden" + bytes([snapshots.FORMAT_VERSION + 1]) + b"from the future"
    stack.send([(json.dumps(key).encode(), newer)], "checkpoints", partition=0)

    worker = stack.start("stream")

    assert worker.wait(120) == 1
    assert "Run the newer release that wrote it." in worker.log
    assert "Traceback" not in worker.log
    assert [r.value for r in stack.records("checkpoints") if r.partition == 0] == [newer]


def grow(stack, *roles):
    wanted = {stack.topic(role): NewPartitions(PARTITIONS + 1) for role in roles}
    stack.admin(lambda admin: admin.create_partitions(wanted))


def check_refusal(worker):
    assert worker.wait(120) == 1
    assert "has 4 partitions, but its state was kept for 3" in worker.log
    assert "Set a new kafka.prefix" in worker.log
    assert "Traceback" not in worker.log


def test_more_partitions_are_refused_with_the_remedy(stack):
    stack.create_topics()
    stack.wait(lambda: stack.topic("telemetry") in stack.admin(lambda admin: admin.list_topics()))
    grow(stack, "telemetry")
    check_refusal(stack.start("stream"))


@pytest.mark.long
def test_a_running_worker_refuses_them_too_and_the_remedy_keeps_history(stack):
    worker, server = stack.up("stream", "serve")
    tell(stack, range(21))
    grow(stack, "telemetry", "checkpoints")
    check_refusal(worker)
    assert server.stop() == 0

    stack.prefix += "-2"
    _, server = stack.set(kafka__prefix=stack.prefix, kafka__partitions=4).up("stream", "serve")
    tell(stack, range(20, 41))
    stack.wait(lambda: len(server.get("/api/v1/export").text.splitlines()) == 1 + 2 * 8)


@pytest.mark.long
def test_the_server_follows_partitions_that_are_added_to_its_topics(stack):
    (worker,) = stack.up("stream")
    tell(stack, [0])
    (state,) = stack.records("state")[-1:]
    (server,) = stack.up("serve")
    worker.kill()
    grow(stack, "state")
    stack.reconnect()

    stack.send([(b"default/n2", state.value.replace(b'"n1"', b'"n2"'))], "state", PARTITIONS)

    stack.wait(lambda: server.get("/api/v1/explain?subject=n2").status == 200)
