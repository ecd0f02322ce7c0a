"""Holders that a sample names wrongly, in part, or not at all."""

from random import Random

import pytest

from gpuwarden_schemas import JobOutcome, MigSample
from tests.support.messages import MINUTE_MS, START_MS, Timeline, facts, gpu, owned, pod, sample


def names(node):
    return sorted(holding.holder.name for holding in node.devices()[0].holdings)


def ended(node, holder):
    return JobOutcome(
        cluster="default",
        node="n1",
        ended_at_ms=node.now_ms,
        holder=holder,
        workload=owned(holder, "fit").workload,
        result="succeeded",
    )


@pytest.mark.parametrize("at_random", [False, True])
@pytest.mark.parametrize(("count", "seconds"), [(2, 10), (3, 30), (3, 120), (8, 30)])
def test_sharers_that_are_named_in_turn_hold_the_gpu_together(count, seconds, at_random):
    node, random = Timeline(), Random(1)
    for step in range(90 * 60 // seconds):
        holder = pod(f"p{random.randrange(count) if at_random else step % count}")
        at_ms = START_MS + step * seconds * 1000
        node.feed(sample(at_ms, [gpu(0.0, holder)], interval_ms=seconds * 1000))
    assert (node.verdicts(), names(node)) == (["idle"], [f"p{n}" for n in range(count)])
    rows = node.rows()
    idle_minutes = sum(row.verdict_ms.get("idle", 0) for row in rows) / MINUTE_MS
    # The window starts again until every sharer has been named, which takes longer at random.
    rounds = 6 if at_random else 2
    assert 75 - rounds * count * seconds / 60 <= idle_minutes <= 75
    assert sum(sum(row.verdict_ms.values()) for row in rows) == at_ms - START_MS
    assert not any(row.reclassified_ms for row in rows)


def test_a_sharer_that_is_no_longer_named_leaves_and_the_verdict_stays():
    def in_turn(letters):
        return lambda minute: [gpu(0.0, pod(letters[round(minute * 6) % len(letters)]))]

    node = Timeline().run(20, in_turn("abc")).step([gpu(0.0)]).run(5, in_turn("ab"))
    assert (node.verdicts(), names(node)) == (["idle"], ["a", "b"])
    assert (node.run(5, in_turn("a")).verdicts(), names(node)) == (["idle"], ["a"])


def test_one_wrong_label_makes_no_sharer():
    node = Timeline().run(16, [gpu(0.0, pod("a"))]).step([gpu(0.0, pod("b"))])
    assert (node.step([gpu(0.0, pod("a"))]).verdicts(), names(node)) == (["idle"], ["a"])


@pytest.mark.parametrize("before", [gpu(0.9, pod("a")), gpu(0.0)], ids=["seen", "too brief to see"])
def test_a_finished_pod_that_is_still_listed_holds_nothing(before):
    node = Timeline().run(20, [before])
    node.feed(ended(node, pod("a", uid="1"))).run(5, [gpu(0.0, pod("a"))]).step([gpu(0.0)])
    node.run(5, [gpu(0.0, holders=None)]).run(35, [gpu(0.0, pod("a"))])
    assert (node.verdicts(), node.records) == (["free"], [])
    assert names(node.step([gpu(0.9, pod("a"), pod("b"))])) == ["b"]


def test_a_new_pod_may_take_a_finished_pods_name():
    listed = [gpu(0.0, pod("db-0"))]
    node = Timeline().feed(facts(owned(pod("db-0", uid="old"), "db"))).run(5, listed)
    outcome = ended(node, pod("db-0", uid="old"))
    assert names(node.feed(outcome).step(listed)) == []
    node.feed(facts(owned(pod("db-0", uid="new"), "db")))
    assert names(node.step(listed)) == names(node.feed(outcome).step(listed)) == ["db-0"]


def test_without_facts_work_shows_that_a_finished_name_is_in_use_again():
    node = Timeline().run(5, [gpu(0.9, pod("a"))])
    outcome, working = ended(node, pod("a")), [gpu(0.9, pod("a"), memory_used_mib=900.0)]
    assert names(node.feed(outcome).run(3, [gpu(0.0, pod("a"))]).step(working)) == ["a"]
    assert names(node.feed(outcome).step([gpu(0.0, pod("a"), memory_used_mib=900.0)])) == ["a"]


@pytest.mark.parametrize(
    ("engine", "readings", "kinds"),
    [
        (0.0, {}, ["idle", "memory_held"]),
        (1.0, {"tensor_ratio": 0.0, "dram_ratio": 0.0, "power_watts": 20.0}, ["stalled"]),
    ],
)
def test_a_guessed_holder_pages_nobody(engine, readings, kinds):
    node = Timeline().run(60, [gpu(engine, memory_used_mib=850.0, **readings)])
    assert node.open() == [(kind, "notice") for kind in kinds]
    assert all("guessed_holder" in f.caveats and "a guess" in f.summary for f in node.records)


@pytest.mark.parametrize(("used", "held"), [(850.0, False), (851.0, False), (400.0, True)])
def test_reserved_memory_is_no_holder(used, held):
    node = Timeline().step([gpu(0.0, memory_used_mib=used, memory_reserved_mib=850.0)])
    assert names(node) == ["unknown"] * held


@pytest.mark.parametrize(
    "working",
    [
        gpu(None, instances=(MigSample(id=1, engine_ratio=0.8, holders=()),)),
        gpu(0.8),
        gpu(0.0, sm_ratio=0.4, memory_used_mib=None),
        gpu(None, gpu_util_percent=90.0, memory_used_mib=800.0, services_only=True),
        gpu(0.0, encoder_percent=70.0, memory_used_mib=None),
    ],
)
def test_a_device_that_works_is_never_free(working):
    assert Timeline().run(16, [working]).verdicts() == ["busy"]


def test_a_guess_from_work_outlasts_a_pause_but_not_the_work():
    node = Timeline().run(20, lambda m: [gpu(0.8 if m % 3 < 1.5 else 0.0, memory_used_mib=None)])
    assert node.verdicts() == ["busy"]
    assert node.run(3, [gpu(0.0, memory_used_mib=None)]).verdicts() == ["free"]


def test_a_lagging_counter_makes_no_holder_of_a_pod_that_left():
    assert Timeline().run(2, [gpu(0.9, pod("a"))]).run(0.5, [gpu(0.9)]).verdicts() == ["free"]


def test_an_outcome_that_comes_before_the_nodes_first_sample_ends_its_holder():
    node = Timeline().feed(facts())
    node.feed(ended(node, pod("a"))).run(35, [gpu(0.0, pod("a"))])
    assert (node.verdicts(), node.found("idle")) == (["free"], [])
