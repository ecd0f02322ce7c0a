import asyncio
from itertools import count
from random import Random
from typing import get_args

import pytest
from prometheus_client import generate_latest

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import FindingKind, Secret
from gpuwarden_sinks.alerts.receivers.pagerduty import PagerDutySettings
from tests.support.pagerduty import DROP, HANG, PagerDuty
from tests.support.processes import eventually_async as until
from tests.support.prometheus import check_metrics
from tests.support.sinks import MINUTE, T0, finding

ONCALL = {"receiver": "pagerduty.oncall"}
_markers = count()


@pytest.fixture
def receiver(pagerduty, secret):
    def make(key=pagerduty.routing_key, file="key", url=pagerduty.url, **route):
        return PagerDutySettings(url=url, routing_key=secret(file, key), **route)

    return make


@pytest.fixture
def paging(serve, receiver):
    return lambda *findings, **options: serve(
        *findings, **({"pagerduty": {"oncall": receiver()}} | options)
    )


def crit(**fields):
    return finding("health", "critical", **fields)


def pages(pagerduty):
    alerts = [alert for alert in pagerduty.alerts if "marker" not in alert.dedup_key]
    return [(alert.payload["severity"], alert.state) for alert in alerts]


async def drained(server, pagerduty):
    """Send a warning there and back. Whatever was due before it has then been sent too."""
    name = f"marker-{next(_markers)}"
    marker = server.open(finding(node=name))
    await until(lambda: any(name in key for key in pagerduty.open_alerts))
    server.resolve(marker)
    await until(lambda: not any(name in key for key in pagerduty.open_alerts))
    await until(lambda: server.metric("gpuwarden_alert_delay_seconds", **ONCALL) == 0)


async def test_every_kind_triggers_and_resolves_within_the_rules(paging, receiver, pagerduty):
    odd = "\x00<b>😀" * 100
    found = [finding(kind, "notice", job=kind, summary=odd * 3) for kind in get_args(FindingKind)]
    async with paging(*found, pagerduty={"oncall": receiver(min_severity="info")}) as server:
        await until(lambda: len(pagerduty.open_alerts) == len(found))
        event = pagerduty.open_alerts["gpuwarden/waste/default/ml/Job/idle"].events[0]
        assert event["links"][0]["href"].startswith("https://gpus.example/#/workload?")
        server.resolve(*found)
        await until(lambda: pages(pagerduty) == [("info", "resolved")] * len(found))
        await until(lambda: server.metric("gpuwarden_alerts_open", **ONCALL) == 0)
        assert not server.store.execute("SELECT key, value FROM entries")
        check_metrics(generate_latest(server.registry).decode())
    assert not pagerduty.rejected


async def test_a_warning_settles_while_a_critical_goes_at_once(paging, pagerduty):
    async with paging(finding("idle", job="j"), crit(), settle_seconds=600):
        await until(lambda: pages(pagerduty) == [("critical", "triggered")])
        assert len(pagerduty.requests) == 1


async def test_a_flood_of_warnings_leaves_room_for_criticals(paging, pagerduty):
    async with paging(*(finding("idle", job=f"j{n}") for n in range(500))) as server:
        await until(lambda: len(pagerduty.open_alerts) == 60)
        server.open(*(crit(gpu=gpu) for gpu in range(60)))
        await until(lambda: pages(pagerduty).count(("critical", "triggered")) == 60)
        assert server.metric("gpuwarden_alert_delay_seconds", **ONCALL) > 0
    assert {request.status for request in pagerduty.requests} == {202}


async def test_hung_requests_hold_up_no_critical(paging, pagerduty):
    pagerduty.fail(HANG, times=5)
    async with paging(crit(node="hung"), *(finding(gpu=gpu) for gpu in range(9))) as server:
        await until(lambda: len(pagerduty.requests) == 5)
        server.open(crit(node="new"))
        await until(lambda: pagerduty.alerts)
        assert pagerduty.alerts[0].payload["source"] == "new"
        assert server.metric("gpuwarden_alert_requests_total", result="failed", **ONCALL) == 0


@pytest.mark.parametrize("fault", [429, 500, DROP])
async def test_failures_are_tried_again_and_page_once(paging, pagerduty, fault):
    pagerduty.fail(fault, times=2, processed=fault != 429)
    async with paging(crit()) as server:
        await until(lambda: pagerduty.accepted)
        assert server.metric("gpuwarden_alert_requests_total", result="failed", **ONCALL) == 2
    assert [request.status for request in pagerduty.requests] == [fault, fault, 202]
    assert pages(pagerduty) == [("critical", "triggered")]


async def test_400_is_not_tried_again(paging, pagerduty):
    pagerduty.fail(400, times=1)
    async with paging(fault := crit()) as server:
        await until(
            lambda: server.metric("gpuwarden_alert_requests_total", result="refused", **ONCALL)
        )
        server.change(fault, summary="still broken")
        await drained(server, pagerduty)
    assert not pages(pagerduty)


@pytest.mark.parametrize("fault", [429, 500])
async def test_what_came_and_went_during_an_outage_pages_nobody(paging, pagerduty, fault):
    pagerduty.fail(fault)
    async with paging(brief := crit(), finding(gpu=1)) as server:
        await until(lambda: len(pagerduty.requests) >= 2)
        server.resolve(brief)
        seen = len(pagerduty.requests)
        await until(lambda: len(pagerduty.requests) > seen + 1)
        pagerduty.recover()
        await drained(server, pagerduty)
    assert pages(pagerduty) == [("warning", "triggered")]


async def test_escalation_pages_and_easing_does_not(paging, pagerduty):
    async with paging(fault := finding()) as server:
        await until(lambda: pagerduty.alerts)
        server.change(fault, severity="critical")
        escalated = [("warning", "resolved"), ("critical", "triggered")]
        await until(lambda: pages(pagerduty) == escalated)
        assert [e["event_action"] for e in pagerduty.accepted] == ["trigger", "trigger", "resolve"]
        server.change(fault, severity="warning")
        await drained(server, pagerduty)
        assert pages(pagerduty) == escalated
        server.change(fault, severity="critical")
        await until(lambda: pages(pagerduty)[1:] == [("critical", "resolved"), escalated[1]])
        server.resolve(fault)
        await until(lambda: not pagerduty.open_alerts)


async def test_a_resolve_waits_for_its_own_trigger(paging, pagerduty):
    pagerduty.fail(HANG, times=1, processed=True)
    async with paging(fault := crit()) as server:
        await until(lambda: pagerduty.alerts)
        server.resolve(fault)
        server.open(finding(node="marker"))
        await until(lambda: len(pagerduty.alerts) == 2)
        assert pages(pagerduty) == [("critical", "triggered")]
        pagerduty.recover()
        await until(lambda: pages(pagerduty) == [("critical", "resolved")])


async def test_a_restart_sends_only_the_difference(paging, pagerduty):
    stays, ends = crit(), crit(gpu=1)
    async with paging(stays, ends) as server:
        await drained(server, pagerduty)
    before = len(pagerduty.requests)
    async with paging(stays, brief := crit(gpu=2), caught_up=False) as server:
        await asyncio.sleep(0)
        server.resolve(brief)
        server.fleet.set_caught_up(True)
        await drained(server, pagerduty)
    (news,) = [e for e in pagerduty.accepted[before:] if "marker" not in e["dedup_key"]]
    assert news["event_action"] == "resolve"
    assert ends.uuid in news["dedup_key"]


async def test_nothing_moves_while_the_view_is_behind(paging, pagerduty):
    async with paging(old := crit()) as server:
        await drained(server, pagerduty)
        before = len(pagerduty.requests)
        server.fleet.set_caught_up(False)
        server.resolve(old)
        server.open(crit(gpu=1))
        await asyncio.sleep(0.3)
        assert len(pagerduty.requests) == before
        server.fleet.set_caught_up(True)
        await until(
            lambda: pages(pagerduty) == [("critical", "resolved"), ("critical", "triggered")]
        )


@pytest.mark.parametrize("still_open", [True, False])
async def test_a_crash_between_sending_and_recording(paging, pagerduty, still_open):
    pagerduty.fail(HANG, times=1, processed=True)
    async with paging(crit()):
        await until(lambda: pagerduty.alerts)
    async with paging(*[crit()] * still_open) as server:
        await drained(server, pagerduty)
    assert pages(pagerduty) == [("critical", "triggered" if still_open else "resolved")]


async def test_a_crash_while_resolving_does_not_mute_the_next_fault(paging, pagerduty):
    async with paging(fault := crit()) as server:
        await drained(server, pagerduty)
        pagerduty.fail(HANG, times=1, processed=True)
        server.resolve(fault)
        await until(lambda: not pagerduty.open_alerts)
    async with paging(crit(at=T0 + MINUTE)) as server:
        await drained(server, pagerduty)
    assert pages(pagerduty) == [("critical", "resolved"), ("critical", "triggered")]


async def test_an_outage_pages_once_across_a_restart(paging, pagerduty):
    nodes = [finding("node_silent", node=f"n{n}", at=T0 + n * 20_000) for n in range(30)]
    async with paging(nodes[0]) as server:
        await until(lambda: pagerduty.alerts)
        server.open(*nodes[1:])
        await drained(server, pagerduty)
        assert pagerduty.alerts[0].events[-1]["payload"]["summary"].startswith("30 GPU nodes")
    async with paging(nodes[-1]) as server:
        await drained(server, pagerduty)
        assert pages(pagerduty) == [("warning", "triggered")]
        server.resolve(nodes[-1])
        await until(lambda: not pagerduty.open_alerts)


async def test_a_restart_waits_for_the_server_to_find_its_own_findings_again(paging, pagerduty):
    async with paging(finding("stranded", node=None, job="j"), finding(gpu=1)) as server:
        await drained(server, pagerduty)
    async with paging(settle_seconds=0.5):
        await until(lambda: len(pagerduty.open_alerts) == 1)
        assert "stranded" in next(iter(pagerduty.open_alerts))


async def test_with_a_full_disk_criticals_page_and_the_rest_catches_up(paging, pagerduty):
    async with paging() as server:
        server.refuse_writes()
        server.open(finding(gpu=1), crit(), brief := crit(gpu=2))
        await until(lambda: pages(pagerduty) == [("critical", "triggered")] * 2)
        server.resolve(brief)
        await until(lambda: len(pagerduty.open_alerts) == 1)
        assert server.metric("gpuwarden_alerts_unrecorded", **ONCALL) > 0
        assert len(pagerduty.alerts) == 2
        server.refuse_writes(False)
        await until(lambda: len(pagerduty.open_alerts) == 2)
        assert server.metric("gpuwarden_alerts_unrecorded", **ONCALL) == 0
    async with paging():
        await until(lambda: not pagerduty.open_alerts)
    assert len(pagerduty.alerts) == 3


@pytest.mark.parametrize("change", ["narrowed", "removed", "new key", "renamed"])
async def test_a_changed_route_leaves_nothing_open(paging, receiver, pagerduty, change):
    async with paging(crit()) as server:
        await drained(server, pagerduty)
    receivers, expected = {
        "narrowed": ({"oncall": receiver(kinds=("idle",))}, ["resolved"]),
        "removed": ({}, ["resolved"]),
        "new key": ({"oncall": receiver("1" * 32, "other")}, ["resolved", "triggered"]),
        "renamed": ({"a": receiver(), "b": receiver(file="copy")}, ["triggered"]),
    }[change]
    async with paging(crit(), pagerduty=receivers) as server:
        if change == "renamed":
            server.open(finding(node="marker"))
            await until(lambda: len(pagerduty.open_alerts) == 2)
        await until(lambda: [state for _, state in pages(pagerduty)] == expected)


async def test_a_rotated_key_takes_over_and_the_old_one_is_resolved(paging, pagerduty, secret):
    async with paging(crit()):
        await until(lambda: pagerduty.alerts)
        secret("key", "1" * 32)
        await until(lambda: [a.state for a in pagerduty.alerts] == ["resolved", "triggered"])
    assert pagerduty.alerts[1].routing_key == "1" * 32


async def test_an_alert_whose_key_is_lost_is_named(paging, receiver, pagerduty, tmp_path, caplog):
    key = "secret" + "k" * 26
    async with paging(crit(), pagerduty={"oncall": receiver(key, "lost")}):
        await until(lambda: pagerduty.alerts)
    (tmp_path / "lost").unlink()
    async with paging() as server:
        assert server.metric("gpuwarden_alert_requests_total", result="refused", **ONCALL) == 1
    assert f"resolve {pagerduty.alerts[0].dedup_key} by hand" in caplog.text
    assert key not in caplog.text
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(4))
async def test_under_random_crashes_each_fault_pages_at_most_once(paging, pagerduty, seed):
    random, faults, gpus = Random(seed), [], count()
    pagerduty.rate_limit = 10_000
    for _ in range(8):
        async with paging(*faults) as server:
            for _ in range(5):
                if random.random() < 0.3:
                    answer = random.choice([429, 500, DROP])
                    pagerduty.fail(answer, times=2, processed=answer != 429)
                if faults and random.random() < 0.4:
                    server.resolve(faults.pop(random.randrange(len(faults))))
                else:
                    severity = random.choice(["warning", "critical"])
                    faults.append(server.open(finding("health", severity, gpu=next(gpus))))
                await asyncio.sleep(random.random() / 50)
    pagerduty.recover()
    async with paging(*faults) as server:
        await drained(server, pagerduty)
    still_open = [alert.payload["component"] for alert in pagerduty.open_alerts.values()]
    assert sorted(still_open) == sorted(fault.uuid for fault in faults)
    paged = [alert.payload["component"] for alert in pagerduty.alerts]
    assert len(paged) == len(set(paged))


async def test_a_dead_receiver_holds_up_no_other(paging, receiver, pagerduty):
    with PagerDuty() as dead:
        dead.fail(HANG)
        receivers = {"dead": receiver(url=dead.url), "oncall": receiver()}
        async with paging(*(finding(gpu=n) for n in range(8)), pagerduty=receivers):
            await until(lambda: len(pagerduty.open_alerts) == 8)


def test_a_bad_key_stops_the_start(paging, receiver, pagerduty):
    with pytest.raises(UserError, match=r"alerts.pagerduty.a: The routing key has 5 characters"):
        paging(pagerduty={"a": receiver("short", "short")})
    absent = PagerDutySettings(url=pagerduty.url, routing_key=Secret(env="UNSET_ROUTING_KEY"))
    with pytest.raises(UserError, match=r"\$UNSET_ROUTING_KEY is empty"):
        paging(pagerduty={"a": absent})
