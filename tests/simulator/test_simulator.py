from collections import Counter

import pytest

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_schemas import DEMAND, TELEMETRY, Demand, JobOutcome, NodeFacts, NodeSample, encode
from gpuwarden_stream.engine.settings import Rules

NOW_MS = 1_767_225_600_000


def messages(simulator, from_minute, to_minute, interval_ms=100_000):
    times = range(NOW_MS + from_minute * 60_000, NOW_MS + to_minute * 60_000, interval_ms)
    return [message for at_ms in times for message in simulator.step(at_ms, interval_ms)]


def only(kind, found):
    return [message for message in found if isinstance(message, kind)]


def test_a_seed_repeats_its_messages_and_another_does_not():
    def run(seed):
        return messages(Simulator(NOW_MS, gpus=120, seed=seed, churn=True), -20, 0)

    assert run(1) == run(1)
    assert run(1) != run(2)


@pytest.mark.parametrize("gpus", [8, 9, 13, 65, 67, 84, 100, 1001])
def test_a_fleet_has_exactly_the_gpus_asked_for(gpus):
    samples = only(NodeSample, Simulator(NOW_MS, gpus=gpus).step(NOW_MS - 3_600_000, 10_000))
    assert len({gpu.uuid for sample in samples for gpu in sample.gpus}) == gpus


def test_every_message_keeps_to_the_schemas_and_says_that_it_is_simulated():
    found = messages(Simulator(NOW_MS, gpus=120, churn=True), -140, 5)
    assert {type(message) for message in found} == {NodeSample, NodeFacts, JobOutcome, Demand}
    for message in found:
        topic = DEMAND if isinstance(message, Demand) else TELEMETRY
        assert topic.decode(encode(message)) == message
        assert message.cluster == "simulated"
    assert all(sample.source.startswith("simulated") for sample in only(NodeSample, found))
    assert {facts.price_source for facts in only(NodeFacts, found)} == {"simulated"}


def test_energy_rises_by_the_power_drawn():
    first, second = (
        {gpu.uuid: gpu for sample in only(NodeSample, step) for gpu in sample.gpus}
        for simulator in [Simulator(NOW_MS)]
        for step in (simulator.step(NOW_MS + n * 10_000, 10_000) for n in (0, 1))
    )
    for uuid, gpu in second.items():
        joules = (gpu.energy_millijoules - first[uuid].energy_millijoules) / 1000
        assert joules == pytest.approx(gpu.power_watts * 10, abs=0.01)


def test_churn_replaces_pods_and_nodes_while_the_fleet_keeps_its_size():
    pipeline = Pipeline(Rules())
    found = messages(Simulator(NOW_MS, gpus=148, churn=True), -260, -20)
    for message in found:
        pipeline.feed(message)
    pipeline.finish()
    assert len([facts for facts in only(NodeFacts, found) if facts.removed]) >= 8
    assert len({outcome.workload for outcome in only(JobOutcome, found)}) > 100
    assert len({device.uuid for _, device in pipeline.fleet.devices()}) == 148
    assert Counter(f.kind for f in pipeline.fleet.open.values())["node_silent"] == 0


def test_a_stopped_workload_frees_its_gpus_until_it_is_brought_back():
    simulator = Simulator(NOW_MS, gpus=8)

    def held(step):
        [sample] = only(NodeSample, simulator.step(NOW_MS + step * 10_000, 10_000))
        return sum(bool(gpu.holders) for gpu in sample.gpus)

    workload = simulator.nodes[0].pods[0].job.workload()
    assert held(0) == 7
    simulator.set_stopped(workload, True)
    assert held(1) == 3
    simulator.set_stopped(workload, False)
    assert held(2) == 7
