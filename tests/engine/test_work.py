"""Work is told from rest by more than one counter, and a device says when it stopped."""

import pytest

from gpuwarden_common.caveats import CAVEATS
from gpuwarden_schemas import Counters, MigSample
from gpuwarden_sinks.api.evidence import explain
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import MINUTE_MS, START_MS, Timeline, gpu, pod

A100 = {"model": "NVIDIA A100-SXM4-80GB", "memory_used_mib": 70_000.0}
TRAINING = A100 | {"tensor_ratio": 0.5, "dram_ratio": 0.4, "power_watts": 380.0}
HUNG = A100 | {"tensor_ratio": 0.0, "dram_ratio": 0.0002, "power_watts": 72.0}
NO_ARITHMETIC = {"fp32_ratio": 0.0, "fp16_ratio": 0.0, "integer_ratio": 0.0}
NO_ANSWER = {"holders": None, "memory_used_mib": None}


@pytest.mark.parametrize(
    ("engine", "util", "watts", "limit", "verdict"),
    [
        (None, 0.0, 333.0, 350.0, "unknown"),
        (0.0, 0.0, 333.0, 350.0, "unknown"),
        (0.0, None, 200.0, 350.0, "unknown"),
        (None, 2.0, 333.0, 350.0, "unknown"),
        (None, 0.0, 68.0, None, "unknown"),
        (None, 0.0, 37.0, None, "idle"),
        (None, 0.0, 110.0, 350.0, "idle"),
        (None, 0.0, 590.0, 160.0, "idle"),
    ],
)
def test_working_power_outweighs_a_counter_at_zero(engine, util, watts, limit, verdict):
    readings = {"gpu_util_percent": util, "power_watts": watts, "power_limit_watts": limit}
    node = Timeline().run(35, [gpu(engine, pod("a"), **readings)])
    assert node.verdicts() == [verdict]
    assert any("idle" in row.verdict_ms for row in node.rows()) == (verdict == "idle")
    faults = [finding.summary for finding in node.found("telemetry_fault")]
    assert ["draws working power" in text for text in faults] == [True] * (verdict == "unknown")


def test_bursts_of_power_are_work_though_their_mean_is_low():
    def bursts(minute):
        watts = 330.0 if minute % 5 < 1 else 30.0
        return [gpu(0.0, pod("a"), power_watts=watts, power_limit_watts=350.0)]

    assert Timeline().run(30, bursts).found("idle") == []


@pytest.mark.parametrize(("other", "verdict"), [(0.0, "unknown"), (0.9, "idle")])
def test_a_boards_power_counts_for_its_instances_only_if_none_accounts_for_it(other, verdict):
    instances = (
        MigSample(id=1, engine_ratio=0.0, holders=(pod("a"),)),
        MigSample(id=2, engine_ratio=other, holders=(pod("b"),)),
    )
    node = Timeline().run(16, [gpu(None, instances=instances, **TRAINING)])
    assert node.verdicts()[0] == verdict


def test_a_mig_instance_has_no_gpu_util():
    instances = (MigSample(id=1, gpu_util_percent=0.0, holders=(pod("a"),)),)
    (device,) = Timeline().run(16, [gpu(None, instances=instances)]).devices()
    assert (device.verdict, device.gpu_util_percent) == ("unknown", None)
    assert "no_activity" in device.caveats


@pytest.mark.parametrize(
    ("readings", "verdict"),
    [
        ({"fp32_ratio": 0.12}, "busy"),
        ({"fp32_ratio": 0.0, "fp16_ratio": 0.01}, "busy"),
        ({"integer_ratio": 0.05}, "busy"),
        ({"integer_ratio": 0.02}, "stalled"),
        ({"decoder_percent": 40.0}, "busy"),
        ({"pcie_rx_bytes_per_second": 1e9}, "busy"),
        ({"pcie_tx_bytes_per_second": 1e15}, "busy"),
        ({"pcie_rx_bytes_per_second": 1e6}, "stalled"),
    ],
)
def test_real_work_at_low_power_is_neither_stalled_nor_stopped(readings, verdict):
    node = Timeline().run(1, [gpu(1.0, pod("a"), **TRAINING)])
    (device,) = node.run(17, [gpu(1.0, pod("a"), **HUNG | readings)]).devices()
    assert device.verdict == verdict
    assert (device.stopped_since_ms is not None) == (verdict == "stalled")


@pytest.mark.parametrize(
    ("pipes", "sure"), [({}, False), ({"fp32_ratio": 0.0}, False), (NO_ARITHMETIC, True)]
)
def test_a_hang_is_found_with_no_power_limit_and_is_less_sure_without_the_pipes(pipes, sure):
    node = Timeline().run(31, [gpu(1.0, pod("a"), **HUNG | pipes)])
    (finding,) = node.found("stalled")
    assert (finding.severity, finding.caveats) == ("warning", () if sure else ("no_pipes",))
    assert ("less sure" not in finding.summary) == sure
    assert sum(row.verdict_ms.get("stalled", 0) for row in node.rows()) == 16 * MINUTE_MS


@pytest.mark.parametrize(
    ("without", "caveats"),
    [
        (None, ()),
        ("tensor_ratio", ("no_profiling",)),
        ("integer_ratio", ("no_pipes",)),
        ("power_watts", ("no_power",)),
        ("pcie_rx_bytes_per_second", ("no_transfers",)),
        ("temperature_celsius", ("no_temperature",)),
        ("throttle_reasons", ("no_clock_reasons",)),
        ("counters", ("no_ecc",)),
        ("holders", ("guessed_holder",)),
    ],
)
def test_each_missing_metric_has_its_caveat(without, caveats):
    readings = TRAINING | NO_ARITHMETIC | {"pcie_rx_bytes_per_second": 0.0, "throttle_reasons": 0}
    readings |= {"temperature_celsius": 50.0, "counters": Counters(ecc_uncorrected_volatile=0)}
    readings |= {without: None} if without else {}
    (device,) = Timeline().step([gpu(1.0, pod("a"), **readings)]).devices()
    assert device.caveats == caveats
    assert set(caveats) <= CAVEATS.keys()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (gpu(1.0, pod("a"), **TRAINING), gpu(1.0, pod("a"), **HUNG)),
        (gpu(1.0, pod("a"), **TRAINING), gpu(0.0, pod("a"), **HUNG)),
        (gpu(1.0, pod("a"), **TRAINING), gpu(None, **NO_ANSWER)),
        (
            gpu(None, pod("a"), gpu_util_percent=100.0, power_watts=380.0, **A100),
            gpu(None, pod("a"), gpu_util_percent=100.0, power_watts=72.0, **A100),
        ),
    ],
    ids=["spins", "quiet", "no answer", "power falls"],
)
def test_a_stop_is_published_after_a_minute_and_dated_to_its_first_sample(before, after):
    node = Timeline().run(2.5, [before]).run(1, [after])
    assert node.devices()[0].stopped_since_ms is None
    assert node.step([after]).devices()[0].stopped_since_ms == START_MS + 160_000
    assert node.run(20, [after]).devices()[0].stopped_since_ms == START_MS + 160_000
    assert node.step([before]).devices()[0].stopped_since_ms is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (gpu(0.0, pod("a")), gpu(0.0, pod("a"))),
        (gpu(1.0, pod("a")), gpu(0.0, pod("b"))),
        (gpu(1.0, pod("a")), gpu(0.0)),
        (gpu(1.0, pod("a")), gpu(None, pod("a"))),
        (gpu(1.0, pod("a")), gpu(0.0, pod("a"), pcie_tx_bytes_per_second=2e8)),
        (gpu(1.0, pod("a"), power_watts=20.0), gpu(1.0, pod("a"), power_watts=20.0)),
    ],
    ids=["never worked", "new holder", "free", "counter blank", "checkpoint", "light load"],
)
def test_these_have_not_stopped(before, after):
    assert Timeline().run(2, [before]).run(5, [after]).devices()[0].stopped_since_ms is None


def test_regular_pauses_are_no_stops_and_add_no_states():
    def pausing(minute):
        return [gpu(0.0 if (minute + n / 4) % 5 < 1.6 else 0.9, pod("a"), index=n) for n in (0, 1)]

    node, states = Timeline().run(10, pausing), []
    node.fleet.on_node.append(lambda _, state: states.append(state))
    node.run(30, pausing)
    assert len(states) == 30
    assert {device.stopped_since_ms for state in states for device in state.devices} == {None}
    node.run(3.5, [gpu(0.0, pod("a"), index=n) for n in (0, 1)])
    assert all(device.stopped_since_ms for device in node.devices())


@pytest.mark.parametrize(
    ("model", "watts", "verdict"),
    [("NVIDIA H20", 420.0, "unknown"), ("", 225.0, "unknown"), ("", 120.0, "idle")],
)
def test_working_power_needs_no_limit_from_the_source(model, watts, verdict):
    node = Timeline().run(16, [gpu(0.0, pod("a"), model=model, power_watts=watts)])
    assert node.verdicts() == [verdict]


@pytest.mark.parametrize(
    ("model", "watts", "verdict"),
    [
        ("Tesla T4", 38.0, "stalled"),
        ("Tesla T4", 50.0, "busy"),
        ("NVIDIA L4", 34.0, "stalled"),
        ("NVIDIA A10", 66.0, "stalled"),
        ("NVIDIA A10", 80.0, "busy"),
        ("NVIDIA A100-SXM4-80GB", 170.0, "busy"),
    ],
)
def test_a_small_card_hangs_at_a_larger_share_of_its_limit(model, watts, verdict):
    node = Timeline().run(1, [gpu(1.0, pod("a"), **TRAINING | {"model": model})])
    hung = gpu(1.0, pod("a"), **HUNG | {"model": model, "power_watts": watts})
    (device,) = node.run(17, [hung]).devices()
    assert device.verdict == verdict
    assert (device.stopped_since_ms is not None) == (verdict == "stalled")
    checks = explain(node.fleet.nodes["default/n1"], device, Rules()).checks
    assert [c.met for c in checks if c.towards == "stalled"][-1] == (verdict == "stalled")
