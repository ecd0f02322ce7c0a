"""No clock hides a fault, a repeat changes nothing, and no time is booked twice."""

from itertools import pairwise

import pytest

from gpuwarden_schemas import Acknowledgement, Counters, NodeUsage, Tick
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import MINUTE_MS, START_MS, Timeline, gpu, pod, sample

HOUR_MS = 60 * MINUTE_MS


class Clocks(Timeline):
    """A node and a broker whose clocks may each be off. With no broker, it is `gpuwarden run`."""

    def __init__(self, broker=True):
        super().__init__()
        self.broker = broker

    def send(self, at_ms, sent_at_ms=None, broker_off_ms=0, **readings):
        gpus = [gpu(0.9, pod("a"), **readings)]
        sent_at_ms = (sent_at_ms or at_ms) if self.broker else None
        message = sample(at_ms, gpus, sent_at_ms=sent_at_ms)
        self.pipeline.driver.feed(message, self.now_ms + broker_off_ms if self.broker else None)
        return self.feed()

    def go(self, minutes, off_ms=0, **readings):
        """`off_ms` is the error of the broker's clock, or without a broker of the only clock."""
        for _ in range(round(minutes * 6)):
            self.now_ms += 10_000
            self.pipeline.driver.feed(Tick(at_ms=self.now_ms + off_ms))
            self.send(self.now_ms + (0 if self.broker else off_ms), None, off_ms, **readings)
        return self

    def acknowledge(self):
        return self.feed(Acknowledgement(cluster="default", node="n1", at_ms=self.now_ms))

    def restart(self):
        driver = self.pipeline.driver
        memory = snapshots.restore(snapshots.dump(driver.engine.memory), "", "")
        driver.engine = Engine(Rules(), memory)
        return self

    def health(self):
        return [
            finding.severity for finding in self.fleet.open.values() if finding.kind == "health"
        ]

    def dropped(self):
        return self.pipeline.driver.engine.dropped_samples

    def booked_minutes(self):
        booked_ms = sum(sum(row.verdict_ms.values()) for row in self.rows())
        spans = sorted((u.from_ms, u.to_ms) for u in self.usage if isinstance(u, NodeUsage))
        assert all(before[1] <= after[0] for before, after in pairwise(spans))
        return booked_ms / MINUTE_MS


@pytest.mark.parametrize("minutes_before", [0, 5])
def test_one_buffered_sample_from_a_fast_clock_is_dropped_and_blinds_nothing(minutes_before):
    node = Clocks().go(minutes_before)
    node.send(node.now_ms + 8 * HOUR_MS, sent_at_ms=node.now_ms)
    node.go(12).go(1 / 6, xids=(79,)).go(18)
    assert (node.open(), node.found("node_silent")) == ([("health", "critical")], [])
    assert node.dropped() == 1
    assert "1 sample of n1" in node.found("telemetry_fault")[0].summary
    assert node.booked_minutes() == pytest.approx(30 + minutes_before, abs=0.2)


@pytest.mark.parametrize("off_ms", [8 * HOUR_MS, -20_000, -HOUR_MS])
@pytest.mark.parametrize(
    "fault",
    [
        {"xids": (79,)},
        {"lost": True},
        {"recovery_action": "reset"},
        {"counters": Counters(ecc_uncorrected_volatile=1)},
    ],
)
def test_a_dropped_sample_shows_its_fault_once(off_ms, fault):
    node = Clocks().go(3)
    at_ms = node.now_ms + off_ms
    assert node.send(at_ms, node.now_ms, **fault).health() == ["critical"]
    assert node.acknowledge().go(1).send(at_ms, node.now_ms, **fault).health() == []
    assert (node.dropped(), node.booked_minutes()) == (1, pytest.approx(4, abs=0.2))


def test_a_first_sample_that_is_dropped_shows_its_fault():
    node = Clocks().send(START_MS + HOUR_MS, START_MS - 10_000, xids=(79,))
    assert node.health() == ["critical"]
    assert [device.health for device in node.go(1).devices()] == ["CRIT"]


@pytest.mark.parametrize("off_ms", [8 * HOUR_MS, -20_000])
def test_a_dropped_sample_clears_nothing(off_ms):
    node = Clocks().go(2, counters=Counters(ecc_uncorrected_volatile=1), energy_millijoules=10**9)
    well = {"counters": Counters(ecc_uncorrected_volatile=0), "energy_millijoules": 1}
    assert node.send(node.now_ms + off_ms, node.now_ms, **well).health() == ["critical"]


@pytest.mark.parametrize(
    "fault", [{"xids": (79,)}, {"lost": True}, {"counters": Counters(ecc_uncorrected_volatile=1)}]
)
def test_a_repeat_changes_nothing(fault):
    node = Clocks().go(1).go(1 / 6, energy_millijoules=10**9, **fault)
    faulty_at_ms = node.now_ms
    node.go(0.5, energy_millijoules=1, counters=Counters(ecc_uncorrected_volatile=0)).restart()
    records, states = list(node.records), dict(node.fleet.nodes)
    node.send(faulty_at_ms - 10_000, node.now_ms).send(faulty_at_ms, node.now_ms, **fault)
    assert (node.open(), node.records, node.fleet.nodes) == ([], records, states)


def test_a_backfill_beside_a_live_agent_is_reported_and_pages_nobody():
    node = Clocks().go(2)
    old = sample(START_MS - 24 * HOUR_MS, [gpu(0.9, xids=(79,))])
    node.pipeline.driver.feed(old, node.now_ms)
    assert (node.feed().open(), node.dropped()) == ([("telemetry_fault", "notice")], 1)


@pytest.mark.parametrize("broker", [True, False])
def test_a_fast_clock_that_is_corrected_restarts_the_timeline(broker):
    node = Clocks(broker).go(30, off_ms=20 * MINUTE_MS).go(5)
    assert any("set back by 19 min" in f.summary for f in node.found("telemetry_fault"))
    assert 0 <= node.now_ms - node.fleet.nodes["default/n1"].sampled_at_ms < MINUTE_MS
    assert node.restart().go(1 / 6, xids=(79,)).health() == ["critical"]
    assert (node.go(35).verdicts(), node.open()) == (["busy"], [("health", "critical")])
    assert node.found("node_silent") == []
    assert node.booked_minutes() == pytest.approx(70 - 20, abs=0.5)


@pytest.mark.parametrize("broker", [True, False])
def test_after_a_visit_to_the_future_only_the_time_booked_there_is_skipped(broker):
    node = Clocks(broker).go(10).go(4, off_ms=HOUR_MS).go(80)
    assert node.found("node_silent") == []
    assert node.booked_minutes() == pytest.approx(10 + 80, abs=1)


def test_faults_and_their_findings_outlast_a_restart_of_the_timeline():
    node = Clocks(broker=False).go(1, off_ms=HOUR_MS, xids=(79, 94)).go(1)
    (finding,) = node.found("health")
    assert finding.health_codes == ("xid_79", "xid_94")
    assert max(finding.since_ms, finding.updated_at_ms) <= node.now_ms
    assert node.go(15).devices()[0].health_codes == ("xid_79",)


def test_silence_is_still_measured_after_the_ticks_go_back():
    node = Clocks().go(5, off_ms=HOUR_MS).go(1)
    for step in range(1, 21):
        node.feed(Tick(at_ms=node.now_ms + step * 10_000))
    assert node.open() == [("node_silent", "notice")]
