"""Every observed device-second goes under one verdict, at the price in force."""

from collections import Counter

import pytest

from gpuwarden_schemas import MigSample
from tests.support.messages import MINUTE_MS, Timeline, facts, gpu, pod


def dollars(rows, verdict=None):
    costs = (n for row in rows for v, n in row.cost_nano_usd.items() if verdict in (None, v))
    return pytest.approx(sum(costs) / 1e9, abs=1e-6)


def test_of_two_g4dn_one_idle_wastes_half():
    node = Timeline().feed(*(facts(node=name, price_usd_per_hour=0.526) for name in "ab"))
    node.run(75, {"a": [gpu(0.8, pod("trainer"))], "b": [gpu(0.0, pod("hog"))]})
    totals = node.totals()
    assert (totals.idle_cost_usd_per_hour, totals.cost_usd_per_hour) == (0.526, 1.052)
    assert dollars(node.rows(), "idle") == 0.526
    assert dollars(node.rows()) == 1.052 * 1.25


def test_a_price_change_applies_from_then_on():
    node = Timeline().feed(facts(price_usd_per_hour=1.0)).run(32.5, [gpu(0.0, pod("a"))])
    node.feed(facts(price_usd_per_hour=4.0)).run(27.5, [gpu(0.0, pod("a"))])
    assert dollars(node.rows()) == (32.5 * 1.0 + 27.5 * 4.0) / 60
    assert node.found("idle")[0].cost_usd_per_hour == 4.0


def test_with_no_price_time_is_unpriced_and_never_free_of_charge():
    node = Timeline().run(20, [gpu(0.0, pod("a"))])
    assert (node.totals().idle_cost_usd_per_hour, node.totals().unpriced) == (None, 1)
    assert sum(row.unpriced_ms for row in node.rows()) == 20 * MINUTE_MS
    assert not any(row.cost_nano_usd for row in node.rows())
    assert node.found("idle")[0].summary.endswith("Its price is unknown.")


def test_the_nodes_price_beats_the_agents_and_is_divided_by_physical_gpus():
    gpus = [gpu(0.5, pod("a"), price_usd_per_hour=9.0)]
    node = Timeline().step(gpus)
    assert node.totals().cost_usd_per_hour == 9.0
    node.feed(facts(price_usd_per_hour=8.0, physical_gpus=4, allocatable={"nvidia.com/gpu": 40}))
    assert node.step(gpus).totals().cost_usd_per_hour == 2.0


def test_three_pods_on_one_gpu_are_one_device_and_one_cost():
    node = Timeline().feed(facts(price_usd_per_hour=3.0))
    node.run(60, [gpu(0.0, pod("a"), pod("b"), pod("c"))])
    assert (node.totals().devices, node.totals().cost_usd_per_hour) == (1, 3.0)
    assert [finding.cost_usd_per_hour for finding in node.found("idle")] == [1.0] * 3
    assert dollars([row for row in node.rows() if row.holder.name == "b"]) == 1.0
    assert sum(sum(row.verdict_ms.values()) for row in node.rows()) == 60 * MINUTE_MS


@pytest.mark.parametrize(
    ("model", "profiles", "prices"),
    [
        ("NVIDIA A100", ["3g.20gb", "1g.5gb"], [12.0, 4.0]),
        ("NVIDIA A30", ["2g.12gb", "1g.6gb"], [14.0, 7.0]),
        ("NVIDIA A100", ["", "1g.5gb"], [14.0, 14.0]),
    ],
)
def test_a_mig_instance_costs_its_compute_slices_and_health_counts_once(model, profiles, prices):
    instances = tuple(
        MigSample(id=number, profile=profile, engine_ratio=0.0, holders=(pod(f"p{number}"),))
        for number, profile in enumerate(profiles)
    )
    node = Timeline().feed(facts(price_usd_per_hour=28.0))
    node.run(16, [gpu(None, model=model, instances=instances, temperature_celsius=99.0)])
    assert [device.price_usd_per_hour for device in node.devices()] == pytest.approx(prices)
    assert node.open() == [("health", "warning"), ("idle", "notice"), ("idle", "notice")]


def test_a_mig_gpu_that_misses_one_answer_keeps_its_instances():
    instances = (MigSample(id=1, profile="7g.40gb", engine_ratio=0.0, holders=(pod("a"),)),)
    divided = [gpu(None, instances=instances)]
    node = Timeline().run(16, divided).step([gpu(None, holders=None, memory_used_mib=None)])
    assert [(d.instance, d.verdict) for d in node.run(1, divided).devices()] == [(1, "idle")]


def test_time_goes_to_the_holder_and_verdict_that_stood():
    node = Timeline().run(2, [gpu(0.0)]).run(20, [gpu(0.0, pod("a"))]).run(3, [gpu(0.9, pod("b"))])
    seconds = Counter()
    for row in node.rows():
        for verdict, span_ms in row.verdict_ms.items():
            seconds[row.holder and row.holder.name, verdict] += span_ms // 1000
    assert seconds == {
        (None, "free"): 130,
        ("a", "warming"): 900,
        ("a", "idle"): 300,
        ("b", "warming"): 170,
    }
    assert {row.activity_peak_ratio for row in node.rows() if row.holder == pod("a")} == {0.0}


def test_time_is_counted_in_each_class():
    tensor = [gpu(0.9, pod("a"), sm_ratio=0.8, tensor_ratio=0.6, dram_ratio=0.3)]
    idle = [gpu(0.0, pod("a"), sm_ratio=0.0, tensor_ratio=0.0, dram_ratio=0.0)]
    node = Timeline().run(1, tensor).run(2, idle).run(1, [gpu(0.5, pod("a"))]).run(1, tensor)
    assert [row.class_ms for row in node.rows()] == [{"tensor_heavy": 120_000, "idle": 120_000}]
