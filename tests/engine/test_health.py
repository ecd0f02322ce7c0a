"""Health gets worse at once, and better only on proof."""

import pytest

from gpuwarden_schemas import Acknowledgement, Counters
from tests.support.messages import Timeline, facts, gpu, pod


def held_gpu(index=0, **readings):
    counters = {name: readings.pop(name) for name in Counters.__struct_fields__ if name in readings}
    readings = {"temperature_celsius": 50.0, **readings}
    return gpu(0.5, pod("a"), index=index, counters=Counters(**counters), **readings)


def health(node):
    return [device.health for device in node.devices()]


def acknowledge(node):
    return node.feed(Acknowledgement(cluster="default", node="n1", at_ms=node.now_ms))


@pytest.mark.parametrize(
    ("model", "slowdown", "limit"),
    [
        ("NVIDIA A100-SXM4-80GB", None, 89),
        ("NVIDIA H100 80GB HBM3", None, 89),
        ("nvidia l40s", None, 90),
        ("NVIDIA RTX A4000", None, 93),
        ("NVIDIA H200", 99.0, 99),
        ("NVIDIA H200", 2.0, 89),
        ("NVIDIA RTX 6000 Ada Generation", None, 92),
        ("Tesla T4", 88.0, 88),
        ("Tesla T4", 0.0, 93),
    ],
)
def test_hot_starts_at_the_limit_and_ends_after_five_cool_minutes(model, slowdown, limit):
    def at(celsius):
        return [
            held_gpu(model=model, slowdown_celsius=slowdown, temperature_celsius=float(celsius))
        ]

    node = Timeline().run(1, at(limit - 1))
    assert node.open() == []
    assert node.step(at(limit)).open() == [("health", "warning")]
    assert health(node.run(10, at(limit - 4)).run(4.5, at(limit - 5))) == ["HOT"]
    assert node.run(1, at(limit - 5)).open() == []
    assert len(node.found("health")) == 1


def test_thermal_throttling_is_hot_after_five_minutes_and_a_power_cap_never():
    gpus = [held_gpu(throttle_reasons=0x20), held_gpu(1, throttle_reasons=0x4)]
    node = Timeline().run(4.5, gpus)
    assert health(node) == ["OK", "OK"]
    assert health(node.run(20, gpus)) == ["HOT", "OK"]
    assert len(node.found("health")) == 1


def test_a_first_value_and_a_reset_are_no_rise():
    node = Timeline().step([held_gpu(pcie_replays=900, ecc_uncorrected_lifetime=3)])
    node.step([held_gpu(pcie_replays=2, ecc_uncorrected_lifetime=3)]).step([held_gpu()])
    assert node.step([held_gpu(pcie_replays=2, ecc_uncorrected_lifetime=3)]).records == []


@pytest.mark.parametrize(
    "sign", [{"pcie_replays": 1}, {"row_remap_pending": True}, {"xids": (94,)}]
)
def test_warn_ends_after_fifteen_quiet_minutes(sign):
    node = Timeline().step([held_gpu(pcie_replays=0)]).step([held_gpu(**sign)])
    assert node.run(14.5, [held_gpu()]).open() == [("health", "notice")]
    assert node.run(0.5, [held_gpu()]).open() == []


def test_correctable_errors_must_rise_in_three_windows_in_a_row():
    def rising(minute):
        return [held_gpu(ecc_corrected_volatile=int(minute))]

    node = Timeline().run(29, rising)
    assert health(node) == ["OK"]
    assert health(node.run(2, rising)) == ["WARN"]


@pytest.mark.parametrize(
    "fault", [{"xids": (79,)}, {"xid_gauge": 48}, {"ecc_uncorrected_lifetime": 1}]
)
@pytest.mark.parametrize("cure", ["reset", "acknowledgement"])
def test_crit_is_latched_until_a_reset_or_an_acknowledgement(fault, cure):
    def running(minute):
        return [held_gpu(energy_millijoules=10**9 + int(minute * 60))]

    node = (
        Timeline()
        .step([held_gpu(xid_gauge=0, ecc_uncorrected_lifetime=0)])
        .step([held_gpu(**fault)])
    )
    assert node.open() == [("health", "critical")]
    assert "held by Pod ml/a" in node.found("health")[0].summary
    assert health(node.run(60, running)) == ["CRIT"]
    if cure == "reset":
        node.step([held_gpu(energy_millijoules=5)])
    else:
        acknowledge(node)
    assert (health(node), node.open()) == (["OK"], [])


def test_acknowledged_ecc_errors_return_only_when_there_are_more():
    node = acknowledge(Timeline().step([held_gpu(ecc_uncorrected_volatile=1)]))
    assert health(node.run(1, [held_gpu(ecc_uncorrected_volatile=1)])) == ["OK"]
    assert health(node.step([held_gpu(ecc_uncorrected_volatile=2)])) == ["CRIT"]
    assert health(node.step([held_gpu(ecc_uncorrected_volatile=0)])) == ["OK"]


def test_a_failed_remap_cannot_be_acknowledged_away():
    node = acknowledge(Timeline().step([held_gpu(row_remap_failed=True)])).run(20, [held_gpu()])
    assert node.open() == [("health", "critical")]
    assert len(node.found("health")) == 1


@pytest.mark.parametrize("code", [13, 31, 43, 45])
def test_an_applications_own_xid_goes_to_its_holder(code):
    (device,) = Timeline().step([held_gpu()]).step([held_gpu(xids=(code,))]).devices()
    assert (device.health, device.holdings[0].xids) == ("OK", (code,))


def test_a_gauge_that_shows_79_from_the_start_warns_once_and_pages_nobody():
    node = Timeline().run(40, [held_gpu(xid_gauge=79)])
    (finding,) = node.found("health")
    assert (finding.peak_severity, node.open()) == ("notice", [])


@pytest.mark.parametrize(("source", "state"), [("test", "CRIT"), ("another", "WARN")])
def test_a_gauge_that_appears_is_news_unless_the_source_changed(source, state):
    node = Timeline().run(1, [held_gpu()]).step([held_gpu(xid_gauge=79)], source=source)
    assert health(node) == [state]


def test_a_lost_gpu_is_crit_until_it_has_answered_for_fifteen_minutes():
    blank = {"memory_used_mib": None, "holders": None}
    node = Timeline().step([held_gpu()]).step([gpu(None, lost=True, **blank)])
    assert health(node.run(5, [gpu(None, **blank)])) == ["CRIT"]
    node.run(5, [held_gpu()]).step([gpu(None, lost=True, **blank)])
    assert health(node.run(15, [held_gpu()])) == ["CRIT"]
    assert (health(node.step([held_gpu()])), len(node.found("health"))) == (["OK"], 1)


def test_the_same_xid_after_a_reboot_is_a_new_fault():
    node = (
        Timeline()
        .step([held_gpu(xid_gauge=0)])
        .step([held_gpu(xid_gauge=79, energy_millijoules=10**9)])
    )
    assert health(node.wait(5).run(2, [held_gpu(energy_millijoules=1)])) == ["OK"]
    assert health(node.step([held_gpu(xid_gauge=79)])) == ["CRIT"]


def test_a_gauge_that_is_only_late_is_of_unknown_age():
    assert health(Timeline().step([held_gpu()]).step([held_gpu(xid_gauge=79)])) == ["WARN"]


def test_absence_before_a_reboot_does_not_add_to_absence_after_it():
    node = Timeline().step([held_gpu(0), held_gpu(1)], lists_all_gpus=True)
    node.run(2, [held_gpu(0)], lists_all_gpus=True).wait(2).run(
        2, [held_gpu(0)], lists_all_gpus=True
    )
    assert node.records == []


def test_a_gpu_that_gives_no_readings_is_not_frozen():
    node = Timeline().step([held_gpu(energy_millijoules=5)])
    assert node.run(10, [gpu(None, pod("a"), memory_used_mib=None)]).records == []


def test_a_vanished_gpu_loses_its_holder_when_the_scheduler_does():
    node = Timeline().step([held_gpu(0), held_gpu(1)], lists_all_gpus=True)
    node.run(4, [gpu(0.0)], lists_all_gpus=True).feed(facts()).run(
        1, [gpu(0.0)], lists_all_gpus=True
    )
    assert (node.verdicts(), health(node)) == (["free", "free"], ["OK", "CRIT"])


def test_a_failed_gpu_that_was_replaced_is_no_longer_priced():
    node = (
        Timeline().feed(facts(price_usd_per_hour=8.0)).step([held_gpu(0), held_gpu(1, xids=(79,))])
    )
    node.wait(2).run(1, [held_gpu(0), held_gpu(1, uuid="GPU-new")])
    assert (node.totals().cost_usd_per_hour, node.open()) == (8.0, [])


def test_a_gpu_gone_for_three_minutes_from_a_full_list_is_crit():
    node = Timeline().run(1, [held_gpu(0), held_gpu(1)], lists_all_gpus=True)
    assert health(node.run(2.5, [held_gpu(0)], lists_all_gpus=True)) == ["OK", "OK"]
    assert health(node.run(0.5, [held_gpu(0)], lists_all_gpus=True)) == ["OK", "CRIT"]
    acknowledge(node).run(10, [held_gpu(0)], lists_all_gpus=True)
    assert (health(node), node.open()) == (["OK"], [])


def test_a_gpu_that_leaves_a_partial_list_with_its_pod_is_not_lost():
    node = Timeline().run(1, [held_gpu(0), held_gpu(1)]).step([held_gpu(0)])
    assert node.totals().devices == 1
    assert node.run(70, [held_gpu(0)]).records == []


def test_a_replaced_gpu_is_not_lost():
    node = Timeline().run(1, [held_gpu(0), held_gpu(1)], lists_all_gpus=True).wait(2)
    node.run(10, [held_gpu(0), held_gpu(1, uuid="GPU-new")], lists_all_gpus=True)
    assert ([device.uuid for device in node.devices()], node.records) == (["GPU-0", "GPU-new"], [])


def test_a_planned_reboot_of_a_cordoned_node_pages_nobody():
    def held_gpus(count, **counters):
        return [held_gpu(index, **counters) for index in range(count)]

    node = Timeline().feed(facts(cordoned=True))
    node.run(5, held_gpus(4, pcie_replays=7, ecc_corrected_volatile=9), lists_all_gpus=True).wait(
        10
    )
    for count in (0, 0, 1, 2, 4, 4, 4, 4):
        node.run(1, held_gpus(count, pcie_replays=0, ecc_corrected_volatile=0), lists_all_gpus=True)
    assert {(record.kind, record.severity) for record in node.records} == {
        ("node_silent", "notice")
    }
    assert (health(node), node.open()) == (["OK"] * 4, [])
