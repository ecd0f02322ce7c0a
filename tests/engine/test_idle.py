"""Held but idle: the scenarios that the product exists for."""

import pytest

from gpuwarden_schemas import MigSample
from gpuwarden_stream.engine.settings import Policy
from tests.support.messages import MINUTE_MS, START_MS, Timeline, facts, gpu, owned, pod, sample


def two_t4s(minute, hog="hog"):
    training = minute % 5 < 3
    return [
        gpu(0.85 if training else 0.0, pod("trainer"), memory_used_mib=9000.0),
        gpu(0.0, pod(hog), index=1, memory_used_mib=1144.0),
    ]


def opened_minute(finding):
    return (finding.opened_at_ms - START_MS) / MINUTE_MS


def test_of_two_t4s_the_hog_is_flagged_and_the_trainer_never():
    node = Timeline().run(15, two_t4s)
    while node.minute < 90:
        assert node.totals().idle_ratio == 0.5
        node.step(two_t4s(node.minute))

    assert {record.holder.name for record in node.records} == {"hog"}
    (idle,), (memory,) = node.found("idle"), node.found("memory_held")
    assert (opened_minute(idle), opened_minute(memory)) == (15, 20)
    assert node.open() == [("idle", "warning"), ("memory_held", "warning")]
    assert "1,144 MiB" in memory.summary


def test_spare_free_gpus_do_not_dilute_the_ratio():
    spare = [gpu(0.0, index=index) for index in range(2, 8)]
    totals = Timeline().run(20, lambda minute: two_t4s(minute) + spare).totals()
    assert (totals.devices, totals.allocated, totals.idle_ratio) == (8, 2, 0.5)


def test_idle_is_a_notice_for_fifteen_minutes_and_resolves_two_after_work_shows():
    idle = [gpu(0.0, pod("a"))]
    node = Timeline().run(14.5, idle)
    assert (node.verdicts(), node.open()) == (["warming"], [])
    assert node.run(15, idle).open() == [("idle", "notice")]
    assert node.run(0.5, idle).open() == [("idle", "warning")]
    node.run(1, [gpu(1.0, pod("a"))])
    assert (node.verdicts(), node.open()) == (["busy"], [("idle", "warning")])
    assert node.run(2, [gpu(1.0, pod("a"))]).open() == []


def test_the_summary_names_gpu_owner_time_activity_and_cost():
    node = Timeline().feed(facts(owned(pod("a", uid="1"), "api"), price_usd_per_hour=0.526))
    (idle,) = node.run(15, [gpu(0.012, pod("a"))]).found("idle")
    assert idle.summary == (
        "GPU 0 (Tesla T4) on n1, held by Deployment ml/api, has been idle for 15 min: "
        "mean activity 1.2%. It costs $0.526 an hour."
    )


def test_a_burst_job_that_ends_leaves_nothing_behind():
    node = Timeline().run(5, [gpu(0.9, pod("burst"))]).run(30, [gpu(0.0)])
    assert (node.verdicts(), node.records, node.totals().allocated) == (["free"], [], 0)
    (device,) = node.pipeline.driver.engine.memory.nodes["default/n1"].gpus["GPU-0"].devices
    assert (device.holdings, device.former_holders, device.assessment.window) == ((), (), b"")


def test_nine_evictions_never_push_the_ratio_past_half_or_leave_a_finding():
    node, ended_ms = Timeline(), {}
    for life in range(10):
        for _ in range(22 * 6):
            node.step(two_t4s(node.minute, f"hog-{life}"))
            assert node.totals().idle_ratio <= 0.5
            assert node.totals().allocated == 2
            ended_ms[f"hog-{life}"] = node.now_ms + 10_000
    findings = node.found("idle") + node.found("memory_held")
    assert len(findings) == 20
    for finding in findings:
        if finding.holder.name != "hog-9":
            assert finding.resolved_at_ms == ended_ms[finding.holder.name] + 2 * MINUTE_MS


@pytest.mark.parametrize(("away_minutes", "verdict"), [(1.5, "idle"), (2.5, "warming")])
@pytest.mark.parametrize("memory_left", [0.0, 900.0])
def test_a_holder_that_returns_within_the_grace_keeps_its_window(
    away_minutes, verdict, memory_left
):
    held = [gpu(0.0, pod("a"))]
    node = Timeline().run(16, held).run(away_minutes, [gpu(0.0, memory_used_mib=memory_left)])
    assert node.totals().idle == 0
    node.run(1, held)
    assert node.verdicts() == [verdict]
    (finding,) = node.found("idle")
    assert (finding.resolved_at_ms is None) == (verdict == "idle")


def test_two_blips_of_one_slow_scrape_page_no_second_time():
    node = Timeline()
    for minute in range(70):
        holders = () if minute in (40, 45) else (pod("a"),)
        node.feed(
            sample(START_MS + minute * MINUTE_MS, [gpu(0.0, *holders)], interval_ms=MINUTE_MS)
        )
    assert (len(node.found("idle")), node.open()) == (1, [("idle", "warning")])


def test_a_mig_instance_missing_from_one_scrape_keeps_its_window():
    def divided(*numbers):
        instances = (
            MigSample(id=n, profile="1g.5gb", engine_ratio=0.0, holders=(pod(f"p{n}"),))
            for n in numbers
        )
        return [gpu(None, instances=tuple(instances))]

    node = Timeline().run(16, divided(1, 2)).step(divided(1))
    assert node.totals().devices == 1
    assert node.run(5, divided(1, 2)).verdicts() == ["idle", "idle"]
    assert len(node.found("idle")) == len(node.open()) == 2


def test_an_unavailable_mapping_lets_the_last_holders_stand():
    node = Timeline().run(10, [gpu(0.0, pod("a"))]).run(10, [gpu(0.0, holders=None)])
    (device,) = node.devices()
    assert (device.verdict, device.holders_stale) == ("idle", True)
    assert device.holdings[0].holder == pod("a")


@pytest.mark.parametrize(
    ("holders", "memory", "held"),
    [
        ((), 99.0, False),
        ((), 100.0, True),
        ((), None, False),
        (None, 0.0, False),
        (None, None, True),
    ],
)
def test_with_no_name_memory_tells_whether_it_is_held(holders, memory, held):
    (device,) = Timeline().step([gpu(0.0, holders=holders, memory_used_mib=memory)]).devices()
    assert [holding.holder.kind for holding in device.holdings] == ["unknown"] * held


def test_a_new_uid_under_the_old_name_is_a_new_holder():
    held = [gpu(0.0, pod("db-0"))]
    node = Timeline().run(16, held).feed(facts(owned(pod("db-0", uid="old"), "db")))
    assert node.run(1, held).verdicts() == ["idle"]
    assert node.found("idle")[0].workload.name == "db"
    node.feed(facts(owned(pod("db-0", uid="new"), "db")))
    assert (node.run(3, held).verdicts(), node.open()) == (["warming"], [])


def test_a_holder_that_joins_a_shared_gpu_restarts_the_wait_and_one_that_leaves_does_not():
    node = Timeline().run(16, [gpu(0.0, pod("a"))]).run(14, [gpu(0.0, pod("a"), pod("b"))])
    assert node.verdicts() == ["warming"]
    assert node.run(2, [gpu(0.0, pod("a"), pod("b"))]).open() == [("idle", "notice")] * 2
    node.run(3, [gpu(0.0, pod("b"))])
    assert (node.verdicts(), node.open()) == (["idle"], [("idle", "notice")])


def test_state_goes_out_with_the_first_sample_in_which_an_idle_holder_works():
    node = Timeline().run(16, [gpu(0.0, pod("a"))]).step([gpu(0.02, pod("a"))])
    (device,) = node.devices()
    assert (device.verdict, device.last_active_at_ms) == ("idle", node.now_ms)


def test_state_is_not_sent_for_every_sample():
    node, states = Timeline().run(16, two_t4s), []
    node.fleet.on_node.append(lambda _, state: states.append(state))
    node.run(10, two_t4s)
    assert len(states) == 10


@pytest.mark.parametrize(
    "match", [{"namespaces": ("m*",)}, {"kinds": ("Deployment",)}, {"labels": {"tier": "serving"}}]
)
def test_a_policy_changes_the_thresholds_of_the_workloads_that_it_matches(match):
    node = Timeline(policies=(Policy(name="bursty", window_seconds=3600, **match),))
    node.feed(facts(owned(pod("a"), "api", labels={"tier": "serving"})))
    gpus = [gpu(0.0, pod("a")), gpu(0.0, pod("b", "other"), index=1)]
    assert node.run(59, gpus).verdicts() == ["warming", "idle"]
    assert [device.policy.name for device in node.devices()] == ["bursty", "default"]
    assert node.run(1, gpus).verdicts() == ["idle", "idle"]


@pytest.mark.parametrize(("activity", "memory"), [(0.03, 2000.0), (0.0, 511.0), (0.0, None)])
def test_memory_held_needs_both_the_memory_and_the_quiet(activity, memory):
    node = Timeline().run(40, [gpu(activity, pod("a"), memory_used_mib=memory)])
    assert node.open() == [("idle", "warning")]
