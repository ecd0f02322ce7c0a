"""Wrong clocks and second agents leave verdicts and the ledger right, and are reported."""

import json
import time
from random import Random

import pytest

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import TELEMETRY, USAGE, Acknowledgement, Demand, encode
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import MINUTE_MS, START_MS, gpu, pod, sample
from tests.support.stack import metric

HOUR_MS = 60 * MINUTE_MS
ODD_VALUES = (None, 0, 1, -1, 0.5, 1e15, 2**62, 7_258_118_400_000, "", "/", "\0é", [], {}, True)


def test_wrong_clocks_and_a_second_agent_change_no_verdict(stack):
    stack.up("stream")
    gpus = [gpu(0.0, pod("hog")), gpu(0.9, pod("train"), index=1)]
    now_ms = time.time_ns() // 1_000_000
    clocks = {"right": 0, "ahead": HOUR_MS, "behind": -HOUR_MS, "doubled": 0}

    def buffer():
        """The last 40 minutes, as agents send them after an outage."""
        for at_ms in range(now_ms - 40 * MINUTE_MS, now_ms, MINUTE_MS):
            sent = {"sent_at_ms": time.time_ns() // 1_000_000, "interval_ms": 120_000}
            for node, skew_ms in clocks.items():
                dated = sent | {"sent_at_ms": sent["sent_at_ms"] + skew_ms}
                yield sample(at_ms + skew_ms, gpus, node, agent_id="first", **dated)
            yield sample(at_ms + 500, gpus, "doubled", agent_id="second", **sent)

    stack.publish(buffer())
    stack.wait_checkpointed()

    fleet = stack.fleet()
    for node in clocks:
        state = fleet.nodes[f"default/{node}"]
        assert [device.verdict for device in state.devices] == ["idle", "busy"]
        assert now_ms - 3 * MINUTE_MS < state.sampled_at_ms < time.time() * 1000
        spans = [span for span in stack.messages(USAGE) if span.node == node]
        booked_ms = sum(sum(row.verdict_ms.values()) for span in spans for row in span.holdings)
        assert booked_ms == 2 * (spans[-1].to_ms - spans[0].from_ms)
        assert abs(spans[0].from_ms - (now_ms - 40 * MINUTE_MS)) < MINUTE_MS
    faults = {f.node: f.summary for f in fleet.open.values() if f.kind == "telemetry_fault"}
    assert faults.keys() == {"ahead", "behind", "doubled"}
    assert "ahead of Kafka's" in faults["ahead"]
    assert "behind Kafka's" in faults["behind"]
    assert "Two agents" in faults["doubled"]


def test_a_sample_from_the_future_is_counted_and_hides_no_fault(stack):
    (worker,) = stack.up("stream")
    now_ms = time.time_ns() // 1_000_000
    ahead = sample(now_ms + 8 * HOUR_MS, [gpu(0.9)], sent_at_ms=now_ms)
    stack.publish([ahead, sample(now_ms, [gpu(0.9, xids=(79,))], sent_at_ms=now_ms)])
    stack.wait_checkpointed()

    findings = {(finding.kind, finding.severity) for finding in stack.fleet().open.values()}
    assert findings == {("health", "critical"), ("telemetry_fault", "notice")}
    assert metric(worker, "gpuwarden_stream_dropped_samples_total") == 1


def spoil(value, random):
    """Replace or remove one thing, anywhere in decoded JSON."""
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and random.random() < 0.9:
        spoil(value[key], random)
    elif random.random() < 0.3:
        del value[key]
    elif isinstance(value, list) and random.random() < 0.5:
        value.append(value[key])
    else:
        value[key] = random.choice(ODD_VALUES)


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 20))]
)
def test_no_message_that_decodes_can_stop_the_engine(seed):
    """One that did would be read again after every restart, and stop its partition for good."""
    random, rules = Random(seed), Rules(window_seconds=180)
    simulator, pipeline = Simulator(START_MS, gpus=84, seed=seed), Pipeline(rules)
    pipeline.on_usage.append(lambda usage: USAGE.decode(encode(usage)))
    refused = 0
    for at_ms in range(START_MS - HOUR_MS, START_MS, MINUTE_MS):
        ack = Acknowledgement(cluster="simulated", node="a100-02", at_ms=at_ms)
        for message in (*simulator.step(at_ms, MINUTE_MS), ack):
            if isinstance(message, Demand):
                continue
            value = json.loads(encode(message))
            for _ in range(random.randrange(4)):
                spoil(value, random)
            try:
                decoded = TELEMETRY.decode(json.dumps(value).encode())
            except ValueError:
                refused += 1
            else:
                pipeline.feed(decoded, at_ms)
        pipeline.advance(at_ms)
        pipeline.driver.engine = Engine(
            rules, snapshots.restore(snapshots.dump(pipeline.driver.engine.memory), "", "")
        )
    assert refused > 100
    assert len(pipeline.fleet.nodes) >= len(simulator.nodes)


def test_a_damaged_checkpoint_is_refused_and_never_half_believed():
    random, pipeline = Random(1), Pipeline(Rules())
    for message in Simulator(START_MS, gpus=16).step(START_MS, MINUTE_MS):
        pipeline.feed(message)
    good = snapshots.dump(pipeline.driver.engine.memory)
    for _ in range(300):
        data = bytearray(good)
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        for damaged in (bytes(data), good[: random.randrange(len(good))]):
            with pytest.raises(UserError, match=r"The checkpoint in here (is damaged|has format)"):
                snapshots.restore(damaged, "here", "")
