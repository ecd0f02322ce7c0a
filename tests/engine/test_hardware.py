"""Failing hardware is noticed, and working hardware that only looks odd is not."""

import random

import pytest

from gpuwarden_common.health_causes import CAUSES, REMEDIES, Clears
from gpuwarden_schemas import Counters, GpuSample, MigSample
from gpuwarden_stream.engine.faults import Faults
from gpuwarden_stream.engine.gpu_models import gpu_model, hot_celsius
from gpuwarden_stream.engine.settings import HealthRules
from tests.engine.test_health import acknowledge, health, held_gpu
from tests.support.messages import MINUTE_MS, Timeline, facts, gpu, pod, sample

H100 = "NVIDIA H100 80GB HBM3"


def codes(node):
    return [device.health_codes for device in node.devices()]


def blank(index=0, **fields):
    return GpuSample(uuid=f"GPU-{index}", index=index, **fields)


@pytest.mark.parametrize("left", [{"unresponsive": True}, {}, {"memory_used_mib": 900.0}])
def test_a_gpu_that_stops_answering_beside_one_that_answers_is_crit(left):
    gpus = [blank(**left), held_gpu(1)]
    node = Timeline().run(1, [held_gpu(), held_gpu(1)])
    assert health(node.run(2.5, gpus)) == ["OK", "OK"]
    assert codes(node.run(31, gpus)) == [("unresponsive",), ()]
    assert node.devices()[0].remedy == node.found("health")[0].remedy == "reboot"
    assert health(node.run(14, [held_gpu(), held_gpu(1)])) == ["CRIT", "OK"]
    assert node.run(2, [held_gpu(), held_gpu(1)]).open() == []


def test_a_gpu_that_has_only_ever_given_errors_is_crit():
    assert health(Timeline().run(4, [blank(unresponsive=True), held_gpu(1)])) == ["CRIT", "OK"]


@pytest.mark.parametrize("count", [1, 4])
def test_a_node_on_which_no_gpu_answers_has_a_telemetry_fault_and_no_failing_gpu(count):
    well = [held_gpu(index) for index in range(count)]
    down = [blank(index, unresponsive=True) for index in range(count)]
    node = Timeline().run(1, well).run(2, down)
    assert node.open() == []
    assert node.run(20, down).open() == [("telemetry_fault", "notice")]
    node.run(2, well[:1] + down[1:]).run(5, well)
    assert (node.open(), node.found("health")) == ([], [])


def test_timeouts_now_and_then_and_counters_that_a_profiler_took_are_no_fault():
    def gpus(minute):
        slow = blank(1, unresponsive=True) if minute % 3 < 2 else held_gpu(1)
        return [held_gpu(), slow, blank(2, engine_ratio=0.9 if minute < 2 else None)]

    assert Timeline().run(30, gpus).found("health") == []


@pytest.mark.parametrize(
    ("action", "remedy"),
    [("reset", "reset_gpu"), ("reboot", "reboot"), ("drain_and_reset", "reset_gpu")],
)
def test_a_recovery_action_is_crit_at_once_and_none_does_not_clear_it(action, remedy):
    def gpus(action, energy=10**9):
        return [held_gpu(recovery_action=action, energy_millijoules=energy)]

    node = Timeline().run(1, gpus("none")).step(gpus(action))
    assert (health(node), node.devices()[0].remedy) == (["CRIT"], remedy)
    assert health(node.run(20, gpus("none"))) == ["CRIT"]
    assert health(node.step(gpus("none", energy=1))) == ["OK"]
    assert health(acknowledge(node.step(gpus(action))).run(1, gpus(action))) == ["OK"]


def test_a_recovery_action_of_none_leaves_an_xid_latched():
    node = Timeline().step([held_gpu(xids=(79,))]).run(20, [held_gpu(recovery_action="none")])
    assert codes(node) == [("xid_79",)]


@pytest.mark.parametrize(
    ("readings", "state"),
    [
        ({"xids": (145,)}, "WARN"),
        ({"xids": (154,)}, "WARN"),
        ({"xids": (159,)}, "WARN"),
        ({"xids": (149, 154)}, "CRIT"),
        ({"xids": (149, 154), "recovery_action": "none"}, "WARN"),
        ({"xids": (154,), "recovery_action": "reboot"}, "CRIT"),
        ({"recovery_action": "drain_p2p"}, "WARN"),
        ({"recovery_action": "something_new"}, "OK"),
        ({"old_xids": (79,)}, "WARN"),
        ({"old_xids": (13,)}, "OK"),
    ],
)
def test_a_link_error_pages_only_when_the_driver_asks_for_recovery(readings, state):
    assert health(Timeline().step([held_gpu()]).step([held_gpu(**readings)])) == [state]


@pytest.mark.parametrize(
    ("reasons", "code"),
    [
        (0x88, "power_brake"),
        (0x80, "power_brake"),
        (0x8, "hardware_slowdown"),
        (0x48, "thermal_throttling"),
    ],
)
def test_a_slowdown_that_lasts_is_a_fault_and_a_power_cap_is_not(reasons, code):
    gpus = [held_gpu(throttle_reasons=reasons), held_gpu(1, throttle_reasons=0x4)]
    node = Timeline().run(4.5, gpus)
    assert codes(node) == [(), ()]
    assert [device.slowed_by for device in node.run(36, gpus).devices()] == [(code,), ()]
    assert health(node.run(16, [held_gpu(throttle_reasons=0), gpus[1]])) == ["OK", "OK"]
    assert len(node.found("health")) == 1


@pytest.mark.parametrize(("share", "state"), [(0.8, "WARN"), (0.2, "OK")])
def test_a_power_brake_with_breaks_counts_if_it_is_mostly_on(share, state):
    node = Timeline().run(30, lambda m: [held_gpu(throttle_reasons=0x88 * (m % 1 < share))])
    assert health(node) == [state]


def linked(width, index=0, activity=0.9, **readings):
    return gpu(activity, pod("a"), index=index, pcie_link_width=width, **readings)


def test_a_link_that_narrows_under_load_stays_a_fault_at_rest_until_it_is_wide_again():
    node = Timeline().run(1, [linked(16)]).run(10, [linked(2, activity=0.0)])
    assert codes(node.run(2.5, [linked(8)])) == [()]
    assert codes(node.run(1, [linked(8)])) == [("pcie_link_narrow",)]
    assert node.devices()[0].pcie_link_width == 8
    assert health(node.run(30, [linked(2, activity=0.0)])) == ["WARN"]
    assert health(node.step([linked(16)])) == ["OK"]


@pytest.mark.parametrize(
    ("widths", "readings", "narrow"),
    [
        ([16, 16, 16, 4], {}, [3]),
        ([16, 8], {"pcie_link_width_max": 16}, [1]),
        ([16] * 6 + [8, 8], {}, [6, 7]),
        ([8], {"pcie_link_width_max": 16}, []),
        ([8, 8], {"pcie_link_width_max": 16}, []),
        ([16, 16, 8, 8], {}, []),
        ([16, 8], {"model": "NVIDIA GeForce RTX 4090"}, []),
    ],
)
def test_a_link_is_compared_with_its_siblings(widths, readings, narrow):
    node = Timeline().run(5, [linked(width, n, **readings) for n, width in enumerate(widths)])
    assert [device.index for device in node.devices() if device.health != "OK"] == narrow


@pytest.mark.parametrize("own", [{"pcie_link_width_max": 8}, {"model": "NVIDIA L4"}])
def test_a_card_in_a_narrow_slot_or_of_another_model_is_ok(own):
    assert Timeline().run(9, [linked(16), linked(16, 1), linked(8, 2, **own)]).records == []


def test_an_acknowledged_link_width_is_the_new_normal():
    node = acknowledge(Timeline().run(5, [linked(16), linked(8, 1)]))
    assert health(node.run(10, [linked(16), linked(8, 1)])) == ["OK", "OK"]
    assert health(node.run(4, [linked(16), linked(4, 1)])) == ["OK", "WARN"]


def test_an_nvlink_that_was_up_and_goes_down_is_a_fault():
    node = Timeline().run(5, [held_gpu(nvlinks_up=18), held_gpu(1, nvlinks_up=0)])
    down = [held_gpu(nvlinks_up=17), held_gpu(1, nvlinks_up=0)]
    assert codes(node.run(30, down)) == [("nvlink_down",), ()]
    assert health(node.step([held_gpu(nvlinks_up=18)])) == ["OK"]
    assert health(acknowledge(node.run(4, down)).run(9, down)) == ["OK", "OK"]


@pytest.mark.parametrize("instances", [(), (MigSample(id=1, engine_ratio=0.9),)])
def test_mig_mode_turns_nvlink_off_without_a_fault(instances):
    node = Timeline().run(1, [held_gpu(nvlinks_up=12)])
    assert node.run(9, [gpu(None, nvlinks_up=0, instances=instances)]).found("health") == []


@pytest.mark.parametrize("counter", ["rows_remapped_uncorrected", "pages_retired_uncorrected"])
def test_memory_lost_to_uncorrectable_errors_is_a_fault_only_when_it_rises(counter):
    node = Timeline().run(1, [held_gpu(**{counter: 3})])
    assert codes(node) == [()]
    assert codes(node.run(20, [held_gpu(**{counter: 4})])) == [(counter,)]


def test_a_gpu_that_is_running_out_of_pages_to_retire_must_be_replaced():
    def gpus(energy):
        worn = {"pages_retired_corrected": 61, "pages_retired_uncorrected": 4}
        return [
            held_gpu(page_retirement_pending=True, energy_millijoules=energy, **worn),
            held_gpu(1, pages_retired_corrected=1, page_retirement_pending=False),
        ]

    node = Timeline().step(gpus(10**9)).step(gpus(1))
    assert codes(node) == [("pages_retired_limit", "page_retirement_pending"), ()]
    assert "replace the GPU" in node.found("health")[0].summary
    assert health(acknowledge(node).step(gpus(2))) == ["WARN", "OK"]


@pytest.mark.parametrize("by", Clears)
def test_the_table_decides_what_clears_each_cause(by):
    for cause in CAUSES.values():
        faults = Faults()
        faults.add(cause.code, 0)
        faults.clear(by)
        assert faults.codes == (() if by in cause.clears else (cause.code,))
        assert cause.remedy in REMEDIES


def test_one_degree_below_shutdown_is_hot():
    heat = [(H100, 94.0), ("NVIDIA L40S", 92.0), (H100, 80.0)]
    gpus = [held_gpu(n, model=m, temperature_celsius=c) for n, (m, c) in enumerate(heat)]
    assert health(Timeline().step(gpus)) == ["HOT", "HOT", "OK"]


@pytest.mark.parametrize(
    ("settings", "model", "own", "limit"),
    [
        ({"hot_celsius": 80}, "NVIDIA A100-SXM4-80GB", 89.0, 80),
        ({"hot_celsius": 97}, "NVIDIA A100-SXM4-80GB", None, 97),
        ({"hot_celsius": 80}, H100, None, 89),
        ({"hot_celsius_by_model": {"h100": 92}}, H100, None, 92),
        ({"hot_celsius_by_model": {"h100": 92}}, H100, 90.0, 90),
    ],
)
def test_a_temperature_setting_replaces_the_built_in_limit(settings, model, own, limit):
    assert hot_celsius(model, own, HealthRules(**settings)) == limit


@pytest.mark.parametrize(
    ("name", "watts"),
    [
        ("NVIDIA A100-SXM4-80GB", 400),
        ("NVIDIA A100-PCIE-40GB", 250),
        ("nvidia a100 80gb pcie", 300),
        ("NVIDIA A10", 150),
        ("NVIDIA L4", 72),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("", None),
    ],
)
def test_a_model_is_matched_by_whole_words(name, watts):
    assert gpu_model(name).power_limit_watts == watts


@pytest.mark.parametrize(
    ("power", "ratio"),
    [
        ({"power_watts": 72.0}, 0.18),
        ({"power_watts": 72.0, "power_limit_watts": 144.0}, 0.5),
        ({"power_watts": 590.0, "power_limit_watts": 350.0}, None),
        ({"power_watts": 0.0}, None),
    ],
)
def test_power_is_judged_by_the_gpus_own_limit_or_else_its_models(power, ratio):
    hung = gpu(1.0, pod("a"), model="NVIDIA A100-SXM4-80GB", tensor_ratio=0, dram_ratio=0, **power)
    (device,) = Timeline().run(16, [hung]).devices()
    assert device.means.power_ratio == (ratio and pytest.approx(ratio, abs=0.005))
    assert (device.verdict == "stalled") == (ratio == 0.18)


def test_the_published_clock_is_the_steady_one_under_load():
    node = Timeline().run(2, [held_gpu(sm_clock_mhz=1980.0, serial="1650")])
    node.run(15, [held_gpu(sm_clock_mhz=1410.0)]).run(3, [gpu(0.0, pod("a"), sm_clock_mhz=210.0)])
    assert (node.devices()[0].sm_clock_mhz, node.devices()[0].serial) == (1410, "1650")


@pytest.mark.parametrize("minutes_away", [0, 10, 90])
@pytest.mark.parametrize(
    ("name", "lists_all", "scheduler"),
    [("other", True, "kubernetes"), ("other", False, "kubernetes"), ("GPU", True, "slurm")],
)
def test_a_node_that_returns_smaller_has_lost_nothing(name, lists_all, scheduler, minutes_away):
    def known(count):
        return facts(scheduler=scheduler, physical_gpus=count, price_usd_per_hour=float(count))

    node = Timeline().feed(known(8)).run(2, [held_gpu(n) for n in range(8)], lists_all_gpus=True)
    node.wait(minutes_away / 2).feed(known(4)).wait(minutes_away / 2)
    node.run(9, [held_gpu(n, uuid=f"{name}-{n}") for n in range(4)], lists_all_gpus=lists_all)
    assert (node.totals().devices, node.totals().cost_usd_per_hour) == (4, 4.0)
    assert node.found("health") == []


@pytest.mark.parametrize(("scheduler", "count"), [("kubernetes", 3), ("slurm", 4)])
def test_a_gpu_that_does_not_return_from_a_reboot_is_gone(scheduler, count):
    node = Timeline().run(1, [held_gpu(n) for n in range(4)], lists_all_gpus=True).wait(5)
    node.feed(facts(scheduler=scheduler, physical_gpus=count))
    node.run(4, [held_gpu(n) for n in range(3)], lists_all_gpus=True)
    assert codes(node) == [(), (), (), ("gone",)]


def healthy_gpu(chance, index, minute, up_minutes):
    working = (minute // 170 + index // 2) % 3 > 0
    reasons = chance.choice([0, 0x4, 0x4]) if working else 0x1
    return gpu(
        chance.uniform(0.5, 1) if working else 0.0,
        *([pod(f"job-{minute // 170}")] if working else []),
        index=index,
        model=H100,
        temperature_celsius=chance.uniform(60, 86) if working else 31.0,
        power_watts=chance.uniform(600, 730) if working else 70.0,
        energy_millijoules=1 + up_minutes * 10**7,
        # The driver reports a hardware slowdown for a moment while it changes clocks.
        throttle_reasons=reasons | (0x8 if chance.random() < 0.02 else 0),
        sm_clock_mhz=chance.uniform(1400, 1980) if working else 345.0,
        pcie_link_width=(8 if index == 3 else 16) if working else chance.choice([1, 2, 8]),
        pcie_link_width_max=8 if index == 3 else 16,
        nvlinks_up=18 if up_minutes > 2 else 0,
        recovery_action="none",
        xids=(chance.choice([13, 31, 43]),) if chance.random() < 0.001 else (),
        counters=Counters(pcie_replays=0, ecc_uncorrected_lifetime=2, rows_remapped_uncorrected=1),
    )


def test_a_healthy_week_raises_no_health_finding():
    chance, node = random.Random(7), Timeline()
    for minute in range(7 * 24 * 60):
        # Each day the node is down for eight minutes, and its GPUs then come back one by one.
        up_minutes = (minute - 8) % (24 * 60)
        if up_minutes >= 24 * 60 - 8:
            continue
        gpus = [
            healthy_gpu(chance, index, minute, up_minutes)
            if up_minutes > index // 2
            else blank(index, unresponsive=True)
            for index in range(4 if up_minutes else 0)
        ]
        at_ms = node.now_ms + minute * MINUTE_MS
        node.pipeline.feed(sample(at_ms, gpus, interval_ms=MINUTE_MS, lists_all_gpus=True))
    assert (node.feed().found("health"), health(node)) == ([], ["OK"] * 4)
    assert len(node.found("node_silent")) == 6


@pytest.mark.parametrize(
    ("after", "gone"),
    [
        ({0: "a", 2: "b"}, True),
        ({2: "b"}, False),
        ({0: "a", 1: "a"}, False),
        ({0: "a", 2: "b", 3: "a"}, False),
    ],
)
def test_a_gpu_that_vanishes_while_its_pod_keeps_another_is_gone_from_an_exporter(after, gone):
    def listed(pods):
        return [gpu(0.9, pod(name), index=index) for index, name in pods.items()]

    node = Timeline().run(2, listed({0: "a", 1: "a", 2: "b"}), source="dcgm-exporter")
    node.run(4, listed(after), source="dcgm-exporter")
    assert [(f.uuid, f.health_codes) for f in node.found("health")] == [("GPU-1", ("gone",))] * gone
