"""The backtest pages as live alerting does."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts import dispatcher
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.outbox import Outbox
from gpuwarden_sinks.alerts.receivers.base import DeliveryResult, Limits, Receiver
from gpuwarden_sinks.alerts.receivers.webhook import WebhookSettings
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.schedule import Schedule
from gpuwarden_sinks.alerts.sent import Address
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.pages import Pages
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.store import FILE_NAME, Store
from tests.support.sinks import T0, finding


def life(kind, changes, **fields):
    """`changes` gives a finding's severity from each second on. None resolves it."""
    one = finding(kind, at=T0 + min(changes) * 1000, **fields)
    for second, severity in changes.items():
        at_ms = T0 + second * 1000
        change = {"severity": severity} if severity else {"resolved_at_ms": at_ms}
        one = replace(one, updated_at_ms=at_ms, **change)
        yield second, one


def backtest(story, settings, seconds):
    fleet = Fleet(lambda: T0)
    pages = Pages(fleet, settings)
    for now in range(0, seconds, 10):
        for one in (one for second, one in story if second == now):
            fleet.apply(one)
        pages.tick(T0 + now * 1000)
    return pages.listed


@pytest.mark.parametrize(
    ("severity", "settle_seconds", "paged_at"),
    [("warning", 5, [5]), ("warning", 235, [235]), ("warning", 600, []), ("critical", 600, [0])],
)
def test_a_finding_of_240_seconds_pages_if_it_outlasts_the_delay(
    severity, settle_seconds, paged_at
):
    story = list(life("health", {0: severity, 240: None}))
    pages = backtest(story, AlertSettings(settle_seconds=settle_seconds), 1000)
    assert [(page.at_ms - T0) / 1000 for page in pages] == paged_at
    assert all(page.resolved_at_ms for page in pages)


STORY = [
    *life("health", {0: "warning", 10: None}, node="brief"),
    *life("health", {0: "warning", 60: "critical", 90: "warning", 120: "critical", 150: None}),
    *life("idle", {10: "notice", 20: "warning", 70: "notice", 80: "warning", 160: None}, job="j"),
    *life("idle", {30: "warning", 170: None}, job="j", gpu=1),
    *life("stalled", {0: "warning", 50: None}, job="flaps"),
    *life("stalled", {60: "warning"}, job="flaps"),
    *life("stranded", {0: "warning", 40: None}, job="waits", node=None),
    *(x for n in range(6) for x in life("node_silent", {10 * n: "warning"}, node=f"s{n}")),
]


@pytest.mark.parametrize("settle_seconds", [0, 5, 25])
async def test_the_live_dispatcher_sends_the_same(settle_seconds, tmp_path, monkeypatch):
    now, sent = 0, []

    class Recorder(Receiver):
        """A receiver that is not HTTP."""

        limits = Limits(1, 100, 100, 100, 1)

        async def send(self, connection, messages, now_ms):
            sent.extend((now_ms, message.action, message.alert) for message in messages)
            return DeliveryResult("delivered")

    monkeypatch.setattr(dispatcher, "time", SimpleNamespace(monotonic=lambda: now))
    fleet = Fleet(lambda: T0 + now * 1000)
    fleet.set_caught_up(True)
    findings, store = AlertIndex(fleet), Store(tmp_path / FILE_NAME)
    receiver = Recorder(Address("recorder.a"), "", "nowhere")
    outbox = Outbox(store, receiver.destination, receiver.address)
    schedule = Schedule(findings, outbox, Recorder, settle_seconds)
    live = dispatcher.Dispatcher(fleet, receiver, outbox, schedule, Counter())
    live.schedule.set_routes([Route()])
    findings.on_change.append(live.mark_changed)
    running = asyncio.create_task(live.run())
    for now in range(0, 400, 5):
        for one in (one for second, one in STORY if second == now):
            fleet.apply(one)
        live.mark_changed("wake up", urgent=True)
        while live.schedule.changed or any(live.schedule.due(now)):
            assert not running.done()
            await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    store.close()

    chat = {"chat": WebhookSettings(url=Secret(env="NOT_SET"))}
    pages = backtest(STORY, AlertSettings(settle_seconds=settle_seconds, webhook=chat), 400)

    opened = [(at, a.key, a.severity, a.summary) for at, action, a in sent if action == "open"]
    assert len(opened) >= 7
    assert [(p.at_ms, p.key, p.severity, p.summary) for p in pages] == sorted(opened)
    closed = {(at, a.key) for at, action, a in sent if action in ("resolve", "withdraw")}
    assert {(p.resolved_at_ms, p.key) for p in pages if p.resolved_at_ms} == closed
