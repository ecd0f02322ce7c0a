"""A holder that ends before its first verdict, without having worked, wasted all its time."""

from collections import Counter

import pytest

from gpuwarden_schemas import MigSample
from gpuwarden_stream import snapshots
from tests.support.messages import MINUTE_MS, Timeline, facts, gpu, pod

FREE, UNUSED = [gpu(0.0)], [gpu(0.0, pod("a"))]


def never_used_minutes(node):
    rows, found, warming = node.rows(), Counter(), Counter()
    for row in rows:
        warming[row.holder] += row.verdict_ms.get("warming", 0)
        found[row.holder] += row.reclassified_ms.get("never_used", 0)
    assert all(span_ms <= warming[holder] for holder, span_ms in found.items())
    return {holder.name: pytest.approx(ms / MINUTE_MS) for holder, ms in found.items() if ms}


def started():
    return Timeline().feed(facts(price_usd_per_hour=3.0)).step(FREE)


def test_six_brief_pods_in_a_row_are_booked_once_across_checkpoints():
    node = started()
    for number in range(6):
        node.run(14, [gpu(0.0, pod(f"p{number}"), memory_used_mib=1144.0)])
        engine = node.pipeline.driver.engine
        engine.memory = snapshots.restore(snapshots.dump(engine.memory), "", "")
    node.run(10, [gpu(0.9, pod("trainer"))])
    live = [row for span in node.usage for row in span.holdings]
    assert sum(sum(row.reclassified_nano_usd.values()) for row in live) == pytest.approx(4.2e9)
    assert never_used_minutes(node) == {f"p{number}": 14 for number in range(6)}
    assert node.records == []


@pytest.mark.parametrize(
    ("steps", "minutes"),
    [
        ([(5, UNUSED), (1.5, FREE), (5, UNUSED)], {"a": 10}),
        ([(5, UNUSED), (1.5, FREE), (1, [gpu(0.9, pod("a"))])], {}),
        ([(1, [gpu(0.9, pod("a"))]), (1.5, FREE), (5, UNUSED)], {}),
        ([(1, [gpu(0.02, pod("a"))]), (12, UNUSED)], {}),
        ([(10, [gpu(0.0, pod("a"), power_watts=65.0)])], {}),
        ([(10, [gpu(0.0, pod("a"), pcie_rx_bytes_per_second=1e9)])], {}),
        ([(16, UNUSED)], {}),
        ([(5, UNUSED), (5, [gpu(None, pod("a"))])], {}),
        ([(4, UNUSED), (6, [gpu(0.0, pod("a"), pod("b"))])], {"a": 7, "b": 3}),
        ([(16, UNUSED), (6, [gpu(0.0, pod("a"), pod("b"))])], {"b": 3}),
        ([(6, [gpu(0.0, pod("a"), pod("b"))]), (1, [gpu(0.9, pod("b"))])], {"a": 3}),
        ([(6, [gpu(0.5, pod("a"), pod("b"))])], {}),
        ([(6, [gpu(0.0, memory_used_mib=900.0)])], {"unknown": 6}),
        ([(1, [gpu(0.0, memory_used_mib=900.0)])], {}),
        ([(6, [gpu(0.0, memory_used_mib=900.0)]), (1, [gpu(0.9, pod("a"))])], {}),
    ],
)
def test_only_time_that_is_known_to_be_unused_counts(steps, minutes):
    node = started()
    for span, gpus in steps:
        node.run(span, gpus)
    assert never_used_minutes(node.run(10, FREE)) == minutes


def test_a_holder_may_have_worked_in_a_gap_and_one_that_is_still_there_may_yet():
    assert never_used_minutes(started().run(3, UNUSED).wait(6).run(3, UNUSED).run(5, FREE)) == {}
    assert never_used_minutes(started().run(10, UNUSED)) == {}


@pytest.mark.parametrize("free_minutes", [0.5, 1])
@pytest.mark.parametrize("ending", ["recording ends", "silence", "node removed"])
def test_it_is_booked_when_no_more_samples_come(ending, free_minutes):
    node = started().run(9, UNUSED).run(free_minutes, FREE)
    if ending == "silence":
        node.wait(70)
    elif ending == "node removed":
        node.feed(facts(removed=True))
    assert never_used_minutes(node) == {"a": 9}


def test_it_is_booked_for_a_device_that_vanishes_with_its_holder():
    def divided(*numbers):
        instances = (MigSample(id=n, engine_ratio=0.0, holders=(pod(f"p{n}"),)) for n in numbers)
        return gpu(None, index=1, instances=tuple(instances))

    node = Timeline().run(6, [*UNUSED, divided(1, 2)]).run(12, [divided(1)])
    booked = {
        row.holder.name for span in node.usage for row in span.holdings if row.reclassified_ms
    }
    assert booked == {"a", "p2"}
    assert not any(row.reclassified_nano_usd for row in node.rows())
