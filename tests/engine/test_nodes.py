"""Silence, removal, wrong clocks, second agents and unclaimed nodes."""

from collections import Counter

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import Tick
from gpuwarden_stream.engine.engine import UNSTAGGERED_NODES_MAX
from tests.support.messages import MINUTE_MS, START_MS, Timeline, facts, gpu, pod, sample

IDLE = [gpu(0.0, pod("a"))]
HOUR_MS = 60 * MINUTE_MS


@pytest.mark.parametrize(
    ("known", "severity"),
    [([], "notice"), ([facts()], "warning"), ([facts(cordoned=True)], "notice")],
)
def test_a_silent_node_leaves_the_counts_and_pages_only_if_it_should_be_up(known, severity):
    node = Timeline().run(16, IDLE).feed(*known).wait(2.5)
    assert (node.totals().idle, node.open()) == (1, [("idle", "notice")])
    node.wait(0.7)
    assert (node.totals().devices, node.open()) == (0, [("node_silent", severity)])
    assert node.wait(2).step(IDLE).open() == []


def test_silence_pages_only_once_the_scheduler_has_vouched_for_the_node_since():
    node = Timeline().feed(facts()).run(1, IDLE).wait(5)
    assert node.open() == [("node_silent", "notice")]
    assert node.feed(facts()).wait(0.2).open() == [("node_silent", "warning")]


def test_a_node_that_never_reported_is_a_notice():
    node = Timeline().feed(facts()).wait(0.2).wait(10)
    assert node.open() == [("node_silent", "notice")]


def test_a_removed_node_is_not_silent_and_takes_its_faults_with_it():
    node = Timeline().run(2, [gpu(0.0, xids=(79,))]).feed(facts(removed=True))
    assert (node.totals().devices, node.wait(30).open()) == (0, [])
    assert (node.found("node_silent"), node.wait(31).fleet.nodes) == ([], {})


def test_state_is_deleted_after_an_hour_and_a_latched_fault_after_a_week():
    node = Timeline().run(1, {"well": IDLE, "sick": [gpu(0.0, xids=(79,))]}).wait(61)
    assert list(node.fleet.nodes) == ["default/sick"]
    assert ("health", "critical") in node.wait(6 * 24 * 60).open()
    assert (node.wait(25 * 60).fleet.nodes, node.open()) == ({}, [])


def test_a_dead_node_that_the_scheduler_still_lists_stays_one_finding():
    node = Timeline().feed(facts()).run(1, IDLE)
    for _ in range(30):
        node.wait(5).feed(facts())
    assert node.open() == [("node_silent", "warning")]
    assert (len(node.found("node_silent")), node.fleet.nodes["default/n1"].devices) == (1, ())


def test_time_in_which_no_tick_could_be_written_is_not_silence():
    node = Timeline().run(1, IDLE).feed(Tick(at_ms=START_MS + HOUR_MS))
    assert node.feed(*[Tick(at_ms=START_MS + HOUR_MS)] * 50).records == []


def test_a_gap_of_just_under_three_minutes_is_no_silence():
    node = Timeline().feed(*(sample(START_MS + at_ms, IDLE) for at_ms in (0, 9_000, 188_000)))
    assert node.records == []


def test_a_slow_sampler_is_silent_only_after_three_of_its_intervals():
    node = Timeline().step(IDLE, interval_ms=5 * MINUTE_MS)
    assert node.wait(14).open() == []
    assert node.wait(2).open() == [("node_silent", "notice")]


def through_broker(node, minutes, skew_ms=0, agents=("one",), held_up_ms=0):
    for _ in range(round(minutes * 6)):
        node.now_ms += 10_000
        for place, agent in enumerate(agents):
            at_ms = node.now_ms + skew_ms + place
            gpus = [gpu(0.0, pod("a"))]
            message = sample(at_ms, gpus, sent_at_ms=at_ms, agent_id=agent)
            node.pipeline.driver.engine.feed(
                message, node.pipeline.driver.engine.memory.next_offset, node.now_ms + held_up_ms
            )
    return node.feed()


def observed_minutes(node):
    return sum(sum(row.verdict_ms.values()) for row in node.rows()) / MINUTE_MS


@pytest.mark.parametrize("skew_ms", [HOUR_MS, -HOUR_MS])
@pytest.mark.parametrize("right_at_first", [0, 5])
def test_a_clock_an_hour_off_is_corrected_and_reported(skew_ms, right_at_first):
    node = through_broker(through_broker(Timeline(), right_at_first), 17, skew_ms)
    assert node.open() == [("idle", "notice"), ("telemetry_fault", "notice")]
    assert f"1 h {'ahead' if skew_ms > 0 else 'behind'}" in node.found("telemetry_fault")[0].summary
    assert through_broker(node, 3).open() == [("idle", "notice")]
    assert node.minute - 1 <= observed_minutes(node) <= node.minute


def test_one_message_held_up_on_its_way_is_no_wrong_clock():
    node = through_broker(through_broker(Timeline(), 2), 1 / 6, held_up_ms=5 * MINUTE_MS)
    assert through_broker(node, 2).records == []


def test_buffered_samples_and_recordings_keep_their_own_time():
    node, broker_ms = Timeline(), START_MS + HOUR_MS
    for step in range(100):
        message = sample(START_MS + step * 10_000, IDLE)
        node.pipeline.feed(replace(message, node="recording"), broker_ms)
        node.pipeline.feed(replace(message, node="buffer", sent_at_ms=broker_ms), broker_ms)
    assert node.feed().open() == [("idle", "notice")] * 2


def test_two_agents_on_one_node_count_once_and_are_reported():
    node = through_broker(Timeline(), 16, agents=("one", "two"))
    assert node.open() == [("idle", "notice"), ("telemetry_fault", "notice")]
    assert through_broker(node, 5, agents=("one",)).open() == [("idle", "notice")]
    assert node.minute - 1 <= observed_minutes(node) <= node.minute


def test_an_agent_that_restarts_is_no_second_agent():
    node = through_broker(through_broker(Timeline(), 2), 1 / 3, agents=("one", "two"))
    assert through_broker(node, 3, agents=("two",)).records == []


@pytest.mark.parametrize(
    ("pool", "minutes"), [({}, 60), ({"node_pool": "gpus", "consolidate_after_seconds": 60}, 16)]
)
def test_a_node_with_no_holder_is_unclaimed_and_says_what_blocks_its_drain(pool, minutes):
    node = Timeline().feed(facts(drain_blockers=("pod ml/db has no controller",), **pool))
    assert node.run(minutes - 1, [gpu(0.0)]).open() == []
    assert node.run(1, [gpu(0.0)]).open() == [("node_unclaimed", "notice")]
    assert "drained: pod ml/db has no controller." in node.found("node_unclaimed")[0].summary
    assert node.step(IDLE).open() == []


@pytest.mark.parametrize("known", [[], [facts(node_pool="never-consolidates")]])
def test_a_node_that_nothing_would_drain_is_never_unclaimed(known):
    assert Timeline().feed(*known).run(90, [gpu(0.0)]).records == []


def test_a_large_fleet_spreads_its_work_over_the_minute_and_is_judged_and_billed_the_same():
    fleet = {f"n{n}": IDLE for n in range(8 * UNSTAGGERED_NODES_MAX)}
    timeline = Timeline().feed(*(facts(node=name, price_usd_per_hour=3.6) for name in fleet))
    timeline.run(15 - 1 / 6, fleet)
    assert set(timeline.verdicts()) == {"warming"}
    assert set(timeline.step(fleet).verdicts()) == {"idle"}
    states = Counter()
    timeline.run(1, fleet).fleet.on_node.append(lambda _, new: states.update([new.sampled_at_ms]))
    timeline.run(1, fleet)

    spans = Counter(usage.to_ms for usage in timeline.usage if usage.to_ms >= START_MS + 900_000)
    for at_once in (states, spans):
        assert at_once.total() == len(fleet)
        assert max(at_once.values()) < len(fleet) / 3
    cost = sum(sum(row.cost_nano_usd.values()) for row in timeline.rows())
    assert cost == len(fleet) * 17 * 60 * 10**6
