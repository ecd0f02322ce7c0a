"""The pages that would have been sent, had every request been delivered as soon as it was due."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.plan import Change
from gpuwarden_sinks.alerts.receivers.base import DeliveryResult, Message, Receiver
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.schedule import Schedule
from gpuwarden_sinks.alerts.sent import Address, SentAlerts
from gpuwarden_sinks.alerts.settings import RECEIVERS, AlertSettings
from gpuwarden_sinks.backtest.result import LISTED_MAX, WouldPage
from gpuwarden_sinks.fleet.view import Fleet


class Pages:
    """Runs each receiver's schedule. With no receiver set, it assumes one called `default`."""

    def __init__(self, fleet: Fleet, settings: AlertSettings) -> None:
        self.listed: list[WouldPage] = []
        self.count = 0
        self._unresolved: defaultdict[tuple[str, str], list[WouldPage]] = defaultdict(list)
        self._schedules: dict[str, Schedule] = {}
        self._index = AlertIndex(fleet)
        routes: dict[str, Route] = {**settings.receivers} or {"default": Route()}
        for name, route in routes.items():
            receiver = RECEIVERS[Address(name).type] if settings.receivers else Receiver
            schedule = Schedule(self._index, SentAlerts(), receiver, settings.settle_seconds)
            schedule.set_routes([route])
            self._index.on_change.append(schedule.mark_changed)
            self._schedules[name] = schedule

    def tick(self, now_ms: int) -> None:
        self._index.tick(now_ms)
        new: dict[tuple[int, str, str], WouldPage] = {}
        for name, schedule in self._schedules.items():
            for at_ms, message in _advance(schedule, now_ms):
                alert = message.alert
                if message.action == "open":
                    page = new.setdefault((at_ms, alert.key, alert.severity), _page(message, at_ms))
                    page.receivers.append(name)
                    self._unresolved[name, alert.key].append(page)
                elif message.action in ("resolve", "withdraw"):
                    for page in self._unresolved.pop((name, alert.key), ()):
                        page.resolved_at_ms = at_ms
        self.count += len(new)
        self.listed += [new[key] for key in sorted(new)][: LISTED_MAX - len(self.listed)]


def _advance(schedule: Schedule, now_ms: int) -> Iterator[tuple[int, Message]]:
    # What fell due between two ticks was sent before this tick changed the findings.
    yield from _deliver(schedule, schedule.due((now_ms - 1) / 1000))
    while True:
        schedule.replan(schedule.changed, now_ms / 1000)
        yield from _deliver(schedule, schedule.due(now_ms / 1000))
        if not schedule.changed:
            return


def _deliver(schedule: Schedule, changes: Iterable[Change]) -> Iterator[tuple[int, Message]]:
    for change in sorted(changes, key=lambda change: change.due_at):
        at_ms = round(change.due_at * 1000)
        delivery = schedule.prepare([change], at_ms)
        schedule.sent.write(delivery.intents)
        schedule.finish(delivery, DeliveryResult("delivered"))
        yield at_ms, delivery.messages[0]


def _page(message: Message, at_ms: int) -> WouldPage:
    alert = message.alert
    return WouldPage(
        at_ms=at_ms,
        key=alert.key,
        severity=alert.severity,
        kinds=alert.kinds,
        summary=alert.summary,
        receivers=[],
    )
