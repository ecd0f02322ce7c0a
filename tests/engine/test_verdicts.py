"""The verdict table, the window and the classes."""

from random import Random
from typing import get_args

import pytest

from gpuwarden_schemas import WorkloadClass
from tests.support.messages import START_MS, Timeline, gpu, pod, sample
from tests.support.prometheus import Prometheus

HUNG = {"tensor_ratio": 0.0, "dram_ratio": 0.0, "power_watts": 20.0, "power_limit_watts": 70.0}
SPIN = {"gpu_util_percent": 100.0}


@pytest.mark.parametrize(
    ("engine", "readings", "verdict", "reason"),
    [
        (0.0499, {}, "idle", "below_threshold"),
        (0.05, {}, "busy", "active"),
        (None, {"gpu_util_percent": 4.0}, "idle", "below_threshold"),
        (None, {"gpu_util_percent": 5.0}, "busy", "active"),
        (None, {}, "unknown", "too_few_readings"),
        (0.0, {"sm_ratio": 0.34}, "busy", "other_work"),
        (0.0, {"tensor_ratio": 0.05}, "busy", "other_work"),
        (0.0, {"dram_ratio": 0.05}, "busy", "other_work"),
        (0.01, {"encoder_percent": 72.0}, "busy", "other_work"),
        (0.01, SPIN | {"decoder_percent": 72.0}, "busy", "other_work"),
        (0.9, HUNG, "stalled", "no_arithmetic"),
        (0.89, HUNG, "busy", "active"),
        (1.0, HUNG | {"fp64_ratio": 0.01}, "busy", "active"),
        (1.0, HUNG | {"power_watts": 245.0, "power_limit_watts": 700.0}, "busy", "active"),
        *((1.0, HUNG | {missing: None, "model": ""}, "busy", "active") for missing in HUNG),
        (0.0, SPIN | {"sm_ratio": 0.6}, "busy", "stuck_counter"),
        (0.0, SPIN | {"power_watts": 35.0, "power_limit_watts": 70.0}, "unknown", "stuck_counter"),
        (0.0, SPIN, "unknown", "stuck_counter"),
        (0.00001, SPIN, "idle", "spinning"),
        (0.0, SPIN | {"power_watts": 20.0, "power_limit_watts": 70.0}, "idle", "spinning"),
    ],
)
def test_the_verdict_on_steady_readings(engine, readings, verdict, reason):
    node = Timeline().run(15, [gpu(engine, pod("a"), **readings)])
    (device,) = node.devices()
    assert (device.verdict, device.reason) == (verdict, reason)
    assert bool(node.found("telemetry_fault")) == (reason == "stuck_counter")
    assert any(finding.spinning for finding in node.found("idle")) == (reason == "spinning")


def test_a_stall_is_a_finding_after_fifteen_minutes_of_that_verdict():
    hung = [gpu(1.0, pod("a"), **HUNG)]
    node = Timeline().run(29, hung)
    assert node.open() == []
    assert node.run(1, hung).open() == [("stalled", "warning")]
    assert node.run(4, [gpu(1.0, pod("a"), **HUNG | {"tensor_ratio": 0.6})]).open() == []


def test_a_missing_reading_is_not_zero():
    node = Timeline().run(15, lambda m: [gpu(None if 5 < m < 7 else 0.8, pod("a"))])
    assert node.devices()[0].activity_ratio == 0.8


@pytest.mark.parametrize(("gap_minutes", "verdict"), [(2.5, "idle"), (3.5, "unknown")])
def test_a_gap_is_unobserved_time(gap_minutes, verdict):
    held = [gpu(0.0, pod("a"))]
    node = Timeline().run(10, held).wait(gap_minutes).run(5, held)
    assert node.verdicts() == [verdict]
    observed_ms = sum(sum(row.verdict_ms.values()) for row in node.rows())
    assert observed_ms == 15 * 60_000 - 10_000


def test_the_mean_is_weighted_by_time():
    node = Timeline()
    for at_seconds, activity in [(0, 0.0), (30, 1.0), (35, 0.0), (40, 0.0)]:
        node.feed(sample(START_MS + at_seconds * 1000, [gpu(activity, pod("a"))]))
    node.pipeline.finish()
    assert node.devices()[0].activity_ratio == 0.6


def test_a_blank_engine_reading_does_not_hide_a_stuck_counter():
    def stuck(minute):
        engine = None if round(minute * 6) % 30 == 0 else 0.0
        return [gpu(engine, pod("a"), power_watts=65.0, power_limit_watts=70.0, **SPIN)]

    node = Timeline().run(60, stuck)
    assert (node.verdicts(), node.found("idle")) == (["unknown"], [])
    assert len(node.found("telemetry_fault")) == 1


@pytest.mark.parametrize(("window_seconds", "interval_seconds"), [(60, 45), (900, 600), (900, 700)])
def test_sparse_samples_still_fill_a_window(window_seconds, interval_seconds):
    node, interval_ms = Timeline(window_seconds=window_seconds), interval_seconds * 1000
    for step in range(12):
        node.feed(
            sample(START_MS + step * interval_ms, [gpu(0.0, pod("a"))], interval_ms=interval_ms)
        )
        assert node.verdicts() == ["idle" if step >= 2 else "warming"]


def test_repeated_and_older_samples_change_nothing():
    node = Timeline().run(16, [gpu(0.0, pod("a"))])
    before = node.devices()
    node.feed(*(sample(node.now_ms - age, [gpu(1.0, pod("b"))]) for age in (0, 10_000, 600_000)))
    node.pipeline.finish()
    assert node.devices() == before


def test_readings_whose_energy_stands_still_are_frozen_and_a_quiet_gpu_is_not():
    def gpus(minute):
        return [
            gpu(0.0, pod("a"), energy_millijoules=10**6 + int(min(minute, 16) * 60)),
            gpu(0.0, pod("b"), index=1, energy_millijoules=10**6 + int(minute * 60)),
        ]

    node = Timeline().run(20, gpus)
    assert node.verdicts() == ["idle", "idle"]
    assert node.run(4, gpus).verdicts() == ["unknown", "idle"]
    assert node.open() == [("idle", "notice"), ("telemetry_fault", "notice")]


def test_the_window_mean_agrees_with_prometheus():
    random, node, points, means = Random(1), Timeline(), [], {}
    for _ in range(45 * 6):
        activity = round(random.random() * (node.minute % 11 < 6), 3)
        node.step([gpu(activity, pod("a"))])
        points.append(f"engine {activity} {node.now_ms // 1000}\n")
        if node.minute >= 15 and node.minute % 1 == 0:
            means[node.now_ms // 1000] = node.devices()[0].activity_ratio
    with Prometheus(backfill=f"# TYPE engine gauge\n{''.join(points)}# EOF\n") as prometheus:
        # Prometheus 2 includes both ends of a range, so a whole 15 minutes would hold 91 samples.
        (series,) = prometheus.query_range(
            "avg_over_time(engine[899s])", min(means), max(means), 60
        )
    expected = series.values
    assert len(means) == 30
    assert means == pytest.approx(expected, abs=0.0001)


CLASSES = {
    "idle": (0.01, 0.01, 0.0, 0.01, {}),
    "tensor_heavy": (0.9, 0.6, 0.5, 0.3, {}),
    "tensor": (0.9, 0.4, 0.15, 0.3, {}),
    "fp64": (0.9, 0.5, 0.0, 0.6, {"fp64_ratio": 0.2}),
    "io": (0.01, 0.01, 0.0, 0.01, {"pcie_rx_bytes_per_second": 1e9}),
    "memory_bound": (0.9, 0.49, 0.0, 0.5, {}),
    "compute_heavy": (0.9, 0.8, 0.0, 0.6, {}),
    "compute_active": (0.9, 0.5, 0.0, 0.1, {}),
    "memory_active": (0.9, 0.3, 0.0, 0.4, {}),
    "busy_low_sm": (0.4, 0.24, 0.0, 0.1, {}),
    "low_utilization": (0.14, 0.14, 0.0, 0.14, {}),
    "mixed": (0.3, 0.3, 0.0, 0.2, {}),
}


def profiled(engine, sm, tensor, dram, more=None, **rules):
    readings = {"sm_ratio": sm, "tensor_ratio": tensor, "dram_ratio": dram, **(more or {})}
    return Timeline(**rules).step([gpu(engine, **readings)]).devices()[0]


@pytest.mark.parametrize("name", get_args(WorkloadClass))
def test_every_class_can_be_reached(name):
    assert profiled(*CLASSES[name]).workload_class == name


@pytest.mark.parametrize(
    ("weights", "percent"), [("ai", 49.0), ("hpc", 53.0), ("memory", 48.0), ((2, 2, 0, 0), 50.0)]
)
def test_real_util_is_the_weighted_sum(weights, percent):
    assert profiled(1.0, 0.6, 0.4, 0.2, real_util_weights=weights).real_util_percent == percent


def test_without_sm_activity_real_util_is_an_estimate_and_without_profiling_null():
    estimate = profiled(0.8, None, 0.0, 0.0)
    assert (estimate.real_util_percent, estimate.real_util_estimated) == (36.0, True)
    blind = profiled(None, None, None, None, {"gpu_util_percent": 70.0})
    assert (blind.real_util_percent, blind.workload_class) == (None, None)
    assert (blind.activity_ratio, blind.activity_from) == (0.7, "gpu_util")
