"""Decides what one destination is sent, and when. Live alerting and the backtest both use it.

Nothing here reads a clock or sends anything. `now` is in seconds on any clock that never goes back.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from gpuwarden_sinks.alerts.alert import Alert, describe
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.plan import Change, plan
from gpuwarden_sinks.alerts.receivers.base import CLOSING, DeliveryResult, Message, Receiver
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.sent import Edits, Sent, SentAlerts
from gpuwarden_sinks.fleet.kinds import KINDS

# After a restart, the server has this many times `settle_seconds` to find its own findings again.
_RESTART_SETTLES: Final = 12


@dataclass(frozen=True)
class Delivery:
    """The messages of one request, with their records before it and while it is in flight."""

    messages: Sequence[Message]
    before: Edits
    intents: Edits


class Schedule:
    """Call `replan` for the `changed` subjects. For `due` changes: `prepare`, `start`, `finish`."""

    def __init__(
        self,
        index: AlertIndex,
        sent: SentAlerts,
        receiver: type[Receiver],
        settle_seconds: float,
    ) -> None:
        self.routes: Sequence[Route] = ()
        self.changed = dict.fromkeys(sent.subjects())
        """The subjects that need planning again, oldest first."""
        self.urgent: set[str] = set()
        """The subjects that may have a critical alert to open."""
        self._index = index
        self.sent = sent
        self._receiver = receiver
        self.settle_seconds = settle_seconds
        self._pending: dict[str, list[Change]] = {}
        self._in_flight: set[str] = set()
        self._stale: set[str] = set()
        self._started_at: float | None = None

    def set_routes(self, routes: Sequence[Route]) -> None:
        if routes != self.routes:
            self.routes = routes
            self.changed |= dict.fromkeys([*self._index.subjects(), *self.sent.subjects()])

    def restart(self) -> None:
        """Plan everything afresh, because another server may have delivered in the meantime."""
        self._pending.clear()
        self.urgent.clear()
        self._started_at = None
        self.changed = dict.fromkeys([*self._index.subjects(), *self.sent.subjects()])

    def mark_changed(self, subject: str, urgent: bool) -> None:
        self.changed[subject] = None
        if urgent:
            self.urgent.add(subject)

    def resend_all(self) -> None:
        self._stale = {id_ for subject in self.sent.subjects() for id_ in self.sent.of(subject)}
        self.changed |= dict.fromkeys(self.sent.subjects())

    def replan(self, subjects: Iterable[str], now: float) -> None:
        """Plan the changes that these subjects need. One that was waiting keeps its due time."""
        if self._started_at is None:
            self._started_at = now
        edits: dict[tuple[str, str], Sent | None] = {}
        for subject in list(subjects):
            del self.changed[subject]
            records = self.sent.of(subject)
            changes, own = self._plan(subject)
            edits |= {place: sent for place, sent in own.items() if place[1] not in self._in_flight}
            waiting = {(c.id, c.action): c for c in self._pending.pop(subject, ())}
            for change in changes:
                if earlier := waiting.get((change.id, change.action)):
                    change.due_at, change.attempts = earlier.due_at, earlier.attempts
                    change.refused = earlier.refused
                    continue
                change.due_at = now + change.settles * self.settle_seconds
                if change.category == "node_silent" and change.group and change.due_at > now:
                    change.due_at += self._index.hold_seconds(change.group)
                if change.action in CLOSING and _is_servers(records[change.id]):
                    found_at = self._started_at + _RESTART_SETTLES * self.settle_seconds
                    change.due_at = max(change.due_at, found_at)
            if changes:
                self._pending[subject] = changes
            if any(change.urgent and not change.refused for change in changes):
                self.urgent.add(subject)
            else:
                self.urgent.discard(subject)
        self.sent.write(edits)

    def due(self, now: float) -> Iterator[Change]:
        """Yield the changes that have waited long enough, including those in flight."""
        changes = (change for changes in self._pending.values() for change in changes)
        return (change for change in changes if change.due_at <= now and not change.refused)

    def due_urgently(self) -> list[Change]:
        """Return the critical alerts to open, without looking through all that is waiting."""
        planned = (subject for subject in self.urgent if subject not in self.changed)
        return [c for s in planned for c in self._pending[s] if c.urgent and self.can_start(c)]

    def can_start(self, change: Change) -> bool:
        return not change.refused and change.id not in self._in_flight

    def batches(self, changes: Iterable[Change], size_max: int) -> Iterator[list[Change]]:
        """Yield the changes that may share a request, the most important first."""
        ordered = sorted(changes, key=lambda change: change.order)
        return (ordered[start : start + size_max] for start in range(0, len(ordered), size_max))

    def prepare(self, changes: Sequence[Change], now_ms: int) -> Delivery:
        """Write the messages. The caller records the `intents` before it sends them."""
        messages, before, intents = [], {}, {}
        for change in changes:
            place = change.subject, change.id
            sent = before[place] = self.sent.of(change.subject).get(change.id)
            alert = self._alert(change, now_ms)
            messages.append(Message(change.action, change.id, alert))
            if change.action != "update":
                severity = sent.severity if sent else alert.severity
                closing = change.action in CLOSING
                intents[place] = Sent(
                    change.id, "closing" if closing else "opening", severity, alert
                )
        return Delivery(messages, before, intents)

    def start(self, changes: Sequence[Change]) -> None:
        for change in changes:
            self._in_flight.add(change.id)
            change.attempts += 1

    def finish(self, delivery: Delivery, result: DeliveryResult) -> None:
        """Record a request's result. If it is unknown, the intents stay and it is tried again."""
        for message in delivery.messages:
            self._in_flight.discard(message.id)
            self.changed[message.alert.subject] = None
        if result.outcome == "unsure":
            return
        edits: dict[tuple[str, str], Sent | None] = {}
        for message in delivery.messages:
            subject, id_ = place = (message.alert.subject, message.id)
            sent = self.sent.of(subject)[id_]
            if result.outcome == "missed":
                after = delivery.before[place]
            elif message.action in CLOSING:
                after = None
            elif result.outcome == "refused" and message.action == "open":
                after = delivery.before[place]
                for change in self._pending.get(subject, ()):
                    change.refused |= (change.id, change.action) == (id_, "open")
            else:
                self._stale.discard(id_)
                # A plain resend is not worth a write to the disk.
                unchanged = sent.state == "open" and sent.alert.extent == message.alert.extent
                after = sent if unchanged else replace(sent, state="open", alert=message.alert)
            if after != sent:
                edits[place] = after
        self.sent.write(edits)

    def _plan(self, subject: str) -> tuple[list[Change], Edits]:
        per_gpu = self._receiver.alerts_per_gpu
        candidates = self._index.candidates(subject, self.routes, self.sent, per_gpu=per_gpu)
        return plan(subject, candidates, self.sent.of(subject), self._receiver, self._stale)

    def _alert(self, change: Change, now_ms: int) -> Alert:
        records = self.sent.of(change.subject)
        if change.group is None:
            return records[change.id].alert
        alert = describe(change.group, self._index.job(change.group), now_ms)
        sent = records.get(change.id)
        return alert if sent is None else replace(alert, labels=sent.alert.labels)


def _is_servers(sent: Sent) -> bool:
    return KINDS[sent.alert.kinds[0]].decided_by == "server"
