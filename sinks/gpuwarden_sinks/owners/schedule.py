"""When each owner hears. A notice is sent once, and nothing follows when its cause ends."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.times import DAY_MS
from gpuwarden_sinks.alerts.alert import Alert
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.plan import Change
from gpuwarden_sinks.alerts.receivers.base import DeliveryResult, Receiver
from gpuwarden_sinks.alerts.schedule import Delivery, Schedule
from gpuwarden_sinks.alerts.sent import Edits, SentAlerts
from gpuwarden_sinks.owners.notices import WASTE

_HARDWARE_INTERVAL_MS_MAX: Final = 900_000
# Every receiver shows this many in full, so no warning is merely counted as "and 1 more".
_STOPS_PER_MESSAGE_MAX: Final = 8


class OwnerSchedule(Schedule):
    """The schedule of one receiver, which may reach many owners."""

    def __init__(
        self,
        index: AlertIndex,
        sent: SentAlerts,
        notices: Callable[[str], list[Alert]],
        now_ms: Callable[[], int],
        settle_seconds: float,
        interval_ms: float,
    ) -> None:
        super().__init__(index, sent, Receiver, settle_seconds)
        self.routes = [WASTE]
        self.on_result: dict[str, Callable[[DeliveryResult], None]] = {}
        """By a notice's id: called once, when the next attempt to send it ends."""
        self._notices = notices
        self._now_ms = now_ms
        self._intervals_ms = {
            "waste": interval_ms,
            "health": min(interval_ms, _HARDWARE_INTERVAL_MS_MAX),
        }
        self._unsent: dict[str, dict[str, Alert]] = {}
        self._heard_at_ms: dict[tuple[str, str], int] = {}
        for record in (each for subject in sent.subjects() for each in sent.of(subject).values()):
            if record.state == "open":
                self._note_heard(record.alert)

    def can_start(self, change: Change) -> bool:
        return super().can_start(change) and self._may_hear(self._notice(change))

    def batches(self, changes: Iterable[Change], size_max: int) -> Iterator[list[Change]]:
        """A message has one recipient. It takes along their notices that are not yet due."""
        by_recipient: defaultdict[str, list[Change]] = defaultdict(list)
        for change in sorted(changes, key=lambda change: change.order):
            by_recipient[self._notice(change).recipient].append(change)
        for recipient, own in by_recipient.items():
            if own[0].urgent:
                yield from super().batches(own, _STOPS_PER_MESSAGE_MAX)
                continue
            waiting = (change for pending in self._pending.values() for change in pending)
            own = [c for c in waiting if self._notice(c).recipient == recipient and not c.urgent]
            yield from super().batches(filter(self.can_start, own), size_max)

    def finish(self, delivery: Delivery, result: DeliveryResult) -> None:
        super().finish(delivery, result)
        for message in delivery.messages:
            if result.outcome == "delivered":
                self._note_heard(message.alert)
            if listener := self.on_result.pop(message.id, None):
                listener(result)

    def _plan(self, subject: str) -> tuple[list[Change], Edits]:
        """A record is kept for a day, or while its cause lasts. Only waste is told again."""
        notices = {notice.key: notice for notice in self._notices(subject)}
        records, from_ms = self.sent.of(subject), self._now_ms() - DAY_MS
        expired = {
            id_
            for id_, sent in records.items()
            if sent.alert.sent_at_ms < from_ms
            and (id_ not in notices or sent.alert.category == "waste")
        }
        told = {id_ for id_, sent in records.items() if sent.state == "open"} - expired
        unsent = {id_: n for id_, n in notices.items() if id_ not in told and self._may_hear(n)}
        self._unsent.pop(subject, None)
        if unsent:
            self._unsent[subject] = unsent
        changes = [
            Change("open", subject, id_, n.category, n.severity, None, n.category == "health")
            for id_, n in unsent.items()
        ]
        return changes, {(subject, id_): None for id_ in expired}

    def _alert(self, change: Change, now_ms: int) -> Alert:
        return replace(self._notice(change), sent_at_ms=now_ms)

    def _notice(self, change: Change) -> Alert:
        return self._unsent[change.subject][change.id]

    def _may_hear(self, notice: Alert) -> bool:
        if notice.category not in self._intervals_ms:
            return True
        heard_at_ms = self._heard_at_ms.get((notice.recipient, notice.category), 0)
        return self._now_ms() - heard_at_ms >= self._intervals_ms[notice.category]

    def _note_heard(self, notice: Alert) -> None:
        key = notice.recipient, notice.category
        self._heard_at_ms[key] = max(notice.sent_at_ms, self._heard_at_ms.get(key, 0))
