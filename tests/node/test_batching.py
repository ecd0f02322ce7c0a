"""Quiet samples wait, news does not, and the engine's answers are the same either way."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.commands.agent import new_batcher
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_common import clock
from gpuwarden_common.signs import phase_ms
from gpuwarden_schemas import Counters, JobOutcome, MigSample, NodeSample, NodeUsage, Tick, Workload
from gpuwarden_sinks.actions.freshness import is_fresh
from tests.support.messages import MINUTE_MS, START_MS, Timeline, facts, gpu, owned, pod, sample

RESTING = {"temperature_celsius": 40.0, "power_watts": 20.0, "power_limit_watts": 70.0}
SPINNING = {"engine_ratio": 1.0, "tensor_ratio": 0.0, "dram_ratio": 0.0}


def held(activity=0.0, **readings):
    return gpu(activity, pod("a"), **RESTING | readings)


class Batched(Timeline):
    """An agent with its batcher, and a broker. The node's own minute ends at its first sample."""

    def __init__(self, **rules):
        super().__init__(**rules)
        self.now_ms += phase_ms("default/n1")
        self.batcher = new_batcher(load_settings(None))
        self.requests = []
        self.off_ms = 0

    def step(self, gpus, **fields):
        self.now_ms += 10_000
        self.feed(Tick(at_ms=self.now_ms))
        return self.send(self.batcher.add(sample(self.now_ms + self.off_ms, gpus, **fields)))

    def send(self, samples):
        self.requests += [len(samples)] if samples else []
        for each in samples:
            self.pipeline.feed(replace(each, sent_at_ms=self.now_ms + self.off_ms), self.now_ms)
        return self.feed()

    def steps(self, count, gpus):
        for _ in range(count):
            self.step(gpus)
        return self

    def outage(self, seconds):
        for _ in range(seconds // 10):
            self.now_ms += 10_000
            self.feed(Tick(at_ms=self.now_ms))
        return self


def test_quiet_samples_go_six_at_a_time():
    assert Batched().steps(19, [held()]).requests == [1, 6, 6, 6]


def test_a_setting_sends_each_sample_as_it_is(monkeypatch):
    monkeypatch.setenv("GPUWARDEN_AGENT__BATCH_SAMPLES", "1")
    batcher = new_batcher(load_settings(None))
    samples = [sample(START_MS + n * 10_000, [held()]) for n in range(9)]
    assert [batcher.add(each) for each in samples] == [[each] for each in samples]


def test_no_sample_waits_for_over_a_minute(monkeypatch):
    monkeypatch.setenv("GPUWARDEN_AGENT__BATCH_SAMPLES", "60")
    assert Batched().steps(19, [held()]).requests == [1, 6, 6, 6]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"xids": (79,)}),
        ({}, {"old_xids": (48,)}),
        ({"xid_gauge": 0}, {"xid_gauge": 79}),
        ({}, {"lost": True}),
        ({}, {"unresponsive": True}),
        ({}, {"temperature_celsius": None}),
        ({}, {"temperature_celsius": 87.0}),
        ({"slowdown_celsius": 70.0}, {"slowdown_celsius": 70.0, "temperature_celsius": 70.0}),
        ({"counters": Counters(pcie_replays=0)}, {"counters": Counters(pcie_replays=1)}),
        ({"recovery_action": "none"}, {"recovery_action": "reboot"}),
        ({"throttle_reasons": 1}, {"throttle_reasons": 0x80}),
        ({"pcie_link_width": 16}, {"pcie_link_width": 8}),
        ({"nvlinks_up": 18}, {"nvlinks_up": 17}),
        ({}, {"uuid": "GPU-new"}),
    ],
)
def test_after_a_health_sign_each_sample_goes_at_once_for_five_minutes(before, after):
    node = Batched().steps(9, [held(**before)]).step([held(**after)])
    assert node.requests == [1, 6, 3]
    assert node.steps(30, [held(**before)]).requests[3:] == [1] * 30
    assert node.steps(18, [held(**before)]).requests[-1] == 6


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"holders": (pod("b"),)}),
        ({}, {"holders": ()}),
        ({}, {"holders": None}),
        ({"holders": ()}, {"holders": (), "memory_used_mib": 900.0}),
        ({}, {"instances": (MigSample(id=1), MigSample(id=2))}),
        ({}, {"engine_ratio": 0.01}),
        ({}, {"engine_ratio": None}),
        ({}, {"sm_ratio": 0.02}),
        ({}, {"gpu_util_percent": 1.0}),
        ({}, {"encoder_percent": 1.0}),
        ({}, {"pcie_rx_bytes_per_second": 60e6}),
        ({}, {"power_watts": 60.0}),
        (SPINNING, SPINNING | {"tensor_ratio": 0.3}),
        (SPINNING, SPINNING | {"fp32_ratio": 0.02}),
    ],
)
def test_a_change_of_holder_or_work_after_rest_goes_at_once(before, after):
    node = Batched().steps(9, [held(**before)]).step([held(**after)])
    assert node.requests == [1, 6, 3]
    assert node.steps(9, [held(**after)]).requests[3:] == [3, 6]


def test_work_that_comes_and_goes_is_news_only_after_a_minute_of_rest():
    node = Batched()
    for _ in range(4):
        node.step([held(0.5)]).steps(2, [held()])
    assert node.steps(4, [held()]).step([held(0.5)]).requests == [1, 6, 6, 4]


@pytest.mark.parametrize("working", range(7, 13))
@pytest.mark.parametrize("stopped", [{}, SPINNING])
def test_a_device_that_stops_is_known_as_soon_as_without_batches(working, stopped):
    busy = [held(0.9, tensor_ratio=0.5, dram_ratio=0.4)]
    node = Batched().steps(working, busy)
    assert node.steps(6, [held(**stopped)]).devices()[0].stopped_since_ms is None
    assert node.step([held(**stopped)]).devices()[0].stopped_since_ms == node.now_ms - MINUTE_MS
    assert node.steps(18, [held(**stopped)]).requests[-1] == 6


def test_lower_thresholds_in_the_rules_make_more_news(monkeypatch):
    monkeypatch.setenv("GPUWARDEN_RULES__TRANSFER_FROM_BYTES_PER_SECOND", "1e6")
    monkeypatch.setenv("GPUWARDEN_RULES__HEALTH__HOT_CELSIUS", "60")
    for news in ({"pcie_tx_bytes_per_second": 2e6}, {"temperature_celsius": 60.0}):
        assert Batched().steps(2, [held()]).step([held(**news)]).requests == [1, 2]


def test_the_reclaimer_hears_of_work_on_an_idle_gpu_with_that_very_sample():
    node = Batched().steps(200, [held()])
    assert node.verdicts() == ["idle"]
    assert node.step([held(0.02)]).devices()[0].last_active_at_ms == node.now_ms


def test_state_stays_fresh_whenever_news_ends_a_batch():
    for quiet in range(1, 7):
        node, sent_ms = Batched().steps(6 + quiet, [held()]), set()
        for _ in range(20):
            state = node.step([held(gpu_util_percent=1.0)]).fleet.nodes["default/n1"]
            assert is_fresh(state, node.now_ms)
            sent_ms.add(state.sampled_at_ms)
        assert max(after - before for before, after in pairwise(sorted(sent_ms))) <= MINUTE_MS


def test_an_outage_is_silence_only_once_it_has_lasted_as_long_as_the_rules_say():
    node = Batched(silent_seconds=60).steps(18, [held()])
    assert node.requests[-1] == 6
    assert node.outage(60).found("node_silent") == []
    assert node.outage(10).open() == [("node_silent", "notice")]


def test_a_slow_clock_is_corrected_though_samples_wait():
    node = Batched()
    node.off_ms = -10 * MINUTE_MS
    state = node.steps(31, [held()]).fleet.nodes["default/n1"]
    assert is_fresh(state, node.now_ms)
    assert node.pipeline.driver.engine.dropped_samples == 0


@pytest.mark.parametrize("step_ms", [-10 * MINUTE_MS, 10 * MINUTE_MS])
def test_held_samples_keep_their_true_time_when_the_clock_is_set(monkeypatch, step_ms):
    node, real_ms = Batched(), clock.now_ms
    node.off_ms = -step_ms
    node.steps(7, [held()])
    while not node.batcher.take_all():  # The clock's error has moved the end of its minute.
        node.step([held()])
    before = len(node.requests)
    node.step([held()]).step([held()])
    assert len(node.requests) == before
    monkeypatch.setattr(clock, "now_ms", lambda: real_ms() + step_ms)
    node.off_ms = 0
    node.step([held()])
    assert node.requests[before:] == [3]
    assert node.pipeline.driver.engine.dropped_samples == 0


def test_an_outcome_that_overtakes_held_samples_takes_no_time_from_its_job():
    node = Batched().feed(facts(owned(pod("a"), "job"))).steps(12, [held(0.9)])
    job = Workload(kind="Job", name="job", namespace="ml")
    ended = {"holder": pod("a"), "workload": job, "result": "succeeded"}
    node.feed(JobOutcome(cluster="default", node="n1", ended_at_ms=node.now_ms + 1, **ended))
    node.step([gpu(0.0, **RESTING)])
    assert sum(sum(row.verdict_ms.values()) for row in node.rows() if row.holder == pod("a")) == (
        12 * 10_000
    )


def test_two_agents_on_a_node_are_told_apart_though_both_hold_samples():
    node, other = Batched(), new_batcher(load_settings(None))
    for _ in range(60):
        node.step([held()], agent_id="one")
        # A clock that is half a minute off moves the second agent's batches between the first's.
        node.send(other.add(sample(node.now_ms - 29_000, [held()], agent_id="two")))
    (finding,) = [each for each in node.fleet.open.values() if "agents" in each.summary]
    assert finding.kind == "telemetry_fault"


def test_samples_do_not_wait_for_a_source_that_has_stopped(monkeypatch):
    node = Batched().steps(3, [held()])
    assert node.batcher.take_overdue() == []
    monkeypatch.setattr("gpuwarden_agent.kafka.batching._OVERDUE_INTERVALS", 0)
    assert len(node.step([held()]).batcher.take_overdue()) == 3


def test_a_fleet_has_the_same_findings_and_bill_with_and_without_batches():
    def results(batcher):
        simulator, fleet = Simulator(START_MS + 300 * MINUTE_MS, gpus=124, churn=True), Timeline()
        for at_ms in range(START_MS, START_MS + 50 * MINUTE_MS, 10_000):
            fleet.feed(Tick(at_ms=at_ms))
            for message in simulator.step(at_ms, 10_000):
                if batcher and getattr(message, "removed", False):
                    fleet.feed(*batcher.take_all())  # A node's agent stops before the node goes.
                waits = batcher and isinstance(message, NodeSample)
                for each in batcher.add(message) if waits else [message]:
                    fleet.feed(each)
        fleet.feed(*batcher.take_all() if batcher else []).rows()
        spans = [each for each in fleet.usage if isinstance(each, NodeUsage)]
        bill = {(each.key, each.from_ms): each.holdings for each in spans}
        return {(each.id, each.since_ms, each.severity) for each in fleet.records}, bill

    findings, bill = results(None)
    assert len(findings) > 5
    assert results(new_batcher(load_settings(None))) == (findings, bill)
