"""Keeps one destination in step with the open findings."""

import asyncio
import heapq
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Final

import aiohttp
from msgspec.structs import replace

from gpuwarden_common.retry import Backoff, RateWindow
from gpuwarden_common.text import counted
from gpuwarden_sinks.alerts.alert import describe
from gpuwarden_sinks.alerts.outbox import Edits, Outbox, Sent
from gpuwarden_sinks.alerts.plan import Change, plan
from gpuwarden_sinks.alerts.receivers.base import CLOSING, DeliveryResult, Message, Receiver
from gpuwarden_sinks.alerts.settings import Route
from gpuwarden_sinks.fleet.kinds import KINDS
from gpuwarden_sinks.fleet.open_findings import FindingIndex
from gpuwarden_sinks.server.service import ServerContext

log = logging.getLogger(__name__)

_TICK_SECONDS: Final = 0.1
_SUBJECTS_PER_STEP: Final = 200
_FOUND_AGAIN_SETTLES: Final = 12


class Dispatcher:
    """Plans each subject that changed, and makes the requests as the limits allow.

    Requests run side by side, but never two for one id. Critical alerts have a path of their own:
    they wake the lane, skip every queue, and get one try even while the destination is failing.
    """

    def __init__(
        self,
        context: ServerContext,
        board: FindingIndex,
        channel: Receiver,
        settle_seconds: float,
        results: Counter[tuple[str, str]],
    ) -> None:
        self.channel = channel
        self.outbox = Outbox(context.store, channel.destination, channel.address)
        self._fleet = context.fleet
        self._board = board
        self._settle_seconds = settle_seconds
        self._results = results
        self._routes: Sequence[Route] = ()
        self._changed = dict.fromkeys(self.outbox.subjects())
        self._urgent: set[str] = set()
        self._pending: dict[str, list[Change]] = {}
        self._in_flight: set[str] = set()
        self._routine_in_flight = 0
        self._stale: set[str] = set()
        self._resend_at = 0.0
        self._started_at: float | None = None
        self._window = RateWindow(channel.limits.window_seconds)
        self._urgent_backoff, self._routine_backoff = Backoff(), Backoff()
        self._last_cause = ""
        self._wake = asyncio.Event()

    @property
    def finished(self) -> bool:
        """Whether no receiver leads here any more, and all that was sent is resolved."""
        return not (self._routes or self.outbox.subjects() or self.outbox.unsaved)

    def route(self, routes: Sequence[Route]) -> None:
        if routes != self._routes:
            self._routes = routes
            self._changed |= dict.fromkeys([*self._board.subjects(), *self.outbox.subjects()])

    def notice(self, subject: str, urgent: bool) -> None:
        self._changed[subject] = None
        if urgent:
            self._urgent.add(subject)
            self._wake.set()

    def delay_seconds(self) -> float:
        """Return how long the oldest alert or resolution that is due has waited."""
        now = time.monotonic()
        return now - min((change.due_at for change in self._due(now)), default=now)

    async def run(self) -> None:
        async with self.channel.session() as session, asyncio.TaskGroup() as requests:
            while not self.finished:
                self._wake.clear()
                if self._fleet.caught_up:
                    for batch in self._step(time.monotonic()):
                        self._start(batch, session, requests)
                if self._changed and self._fleet.caught_up:
                    await asyncio.sleep(0)
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self._wake.wait()

    def _step(self, now: float) -> Iterator[list[Change]]:
        self._started_at = self._started_at or now
        self._mark_stale(now)
        self._replan(
            [s for s in islice(self._urgent, _SUBJECTS_PER_STEP) if s in self._changed], now
        )
        yield from self._urgent_batches(now)
        self._replan(list(islice(self._changed, _SUBJECTS_PER_STEP)), now)
        yield from self._urgent_batches(now)
        if not self._changed:
            yield from self._routine_batches(now)

    def _mark_stale(self, now: float) -> None:
        if self.channel.resend_seconds is not None and now >= self._resend_at:
            self._resend_at = now + self.channel.resend_seconds
            self._stale = {id_ for s in self.outbox.subjects() for id_ in self.outbox.of(s)}
            self._changed |= dict.fromkeys(self.outbox.subjects())

    def _replan(self, subjects: Sequence[str], now: float) -> None:
        edits: dict[tuple[str, str], Sent | None] = {}
        for subject in subjects:
            del self._changed[subject]
            findings, records = self._board.findings(subject), self.outbox.of(subject)
            changes, own = plan(subject, findings, records, self._routes, self.channel, self._stale)
            edits |= {place: sent for place, sent in own.items() if place[1] not in self._in_flight}
            earlier = {(c.id, c.action): c for c in self._pending.pop(subject, ())}
            for change in changes:
                self._schedule(change, earlier.get((change.id, change.action)), now)
            if changes:
                self._pending[subject] = changes
            if any(change.urgent and not change.refused for change in changes):
                self._urgent.add(subject)
            else:
                self._urgent.discard(subject)
        self.outbox.write(edits)

    def _schedule(self, change: Change, earlier: Change | None, now: float) -> None:
        if earlier is not None:
            change.due_at, change.attempts = earlier.due_at, earlier.attempts
            change.refused = earlier.refused
            return
        change.due_at = now + change.settles * self._settle_seconds
        if change.action in CLOSING and self._is_servers(change):
            found_at = (self._started_at or now) + _FOUND_AGAIN_SETTLES * self._settle_seconds
            change.due_at = max(change.due_at, found_at)

    def _is_servers(self, change: Change) -> bool:
        alert = self.outbox.of(change.subject)[change.id].alert
        return KINDS[alert.kinds[0]].decided_by == "server"

    def _due(self, now: float) -> Iterator[Change]:
        changes = (change for changes in self._pending.values() for change in changes)
        return (change for change in changes if change.due_at <= now and not change.refused)

    def _urgent_batches(self, now: float) -> Iterator[list[Change]]:
        limits = self.channel.limits
        if self._window.used(now) >= limits.requests_max:
            return
        planned = (subject for subject in self._urgent if subject not in self._changed)
        waiting = [c for s in planned for c in self._pending[s] if c.urgent and self._is_free(c)]
        waiting.sort(key=lambda change: change.order)
        for start in range(0, len(waiting), limits.batch_max):
            batch = waiting[start : start + limits.batch_max]
            if self._window.used(now) >= limits.requests_max:
                return
            if batch[0].attempts:
                if not self._urgent_backoff.allows(now):
                    return
                self._urgent_backoff.attempt(now)
            yield batch

    def _routine_batches(self, now: float) -> Iterator[list[Change]]:
        limits = self.channel.limits
        while (
            self._routine_in_flight < limits.routine_in_flight_max
            and self._window.used(now) < limits.routine_requests_max
            and self._routine_backoff.allows(now)
        ):
            may_open = self.outbox.writable
            waiting = (
                change
                for change in self._due(now)
                if not change.urgent and self._is_free(change)
                if may_open or change.action != "open"
            )
            batch = heapq.nsmallest(limits.batch_max, waiting, key=lambda change: change.order)
            if not batch:
                return
            self._routine_backoff.attempt(now)
            yield batch

    def _is_free(self, change: Change) -> bool:
        return not change.refused and change.id not in self._in_flight

    def _start(
        self, batch: Sequence[Change], session: aiohttp.ClientSession, requests: asyncio.TaskGroup
    ) -> None:
        """Record the intent, then send. After a crash in between, the alert is still resolved."""
        urgent = batch[0].urgent
        before = {(c.subject, c.id): self.outbox.of(c.subject).get(c.id) for c in batch}
        messages = [self._message(change) for change in batch]
        intents = {
            (m.alert.subject, m.id): _intent(m, before[m.alert.subject, m.id])
            for m in messages
            if m.action != "update"
        }
        if urgent or all(message.action != "open" for message in messages):
            self.outbox.write(intents)
        elif not self.outbox.write_durably(intents):
            return
        started_at = time.monotonic()
        self._window.spend(started_at)
        self._in_flight.update(change.id for change in batch)
        self._routine_in_flight += not urgent
        for change in batch:
            change.attempts += 1
        requests.create_task(self._request(session, messages, before, urgent, started_at))

    def _message(self, change: Change) -> Message:
        if change.group is not None:
            return Message(change.action, change.id, describe(change.group, self._fleet.now_ms()))
        return Message(change.action, change.id, self.outbox.of(change.subject)[change.id].alert)

    async def _request(
        self,
        session: aiohttp.ClientSession,
        messages: Sequence[Message],
        before: Edits,
        urgent: bool,
        started_at: float,
    ) -> None:
        try:
            answer = await self.channel.send(session, messages, self._fleet.now_ms())
            self._record(messages, before, answer)
            self._pace(answer, urgent, started_at)
            self._report(messages, answer)
        finally:
            self._routine_in_flight -= not urgent
            for message in messages:
                self._in_flight.discard(message.id)
                self._changed[message.alert.subject] = None
            self._wake.set()

    def _record(self, messages: Sequence[Message], before: Edits, answer: DeliveryResult) -> None:
        if answer.outcome == "unsure":
            return
        edits: dict[tuple[str, str], Sent | None] = {}
        for message in messages:
            subject, id_ = place = (message.alert.subject, message.id)
            sent = self.outbox.of(subject)[id_]
            if answer.outcome == "missed":
                after = before[place]
            elif message.action in CLOSING:
                after = None
            elif answer.outcome == "refused" and message.action == "open":
                after = before[place]
                for change in self._pending.get(subject, ()):
                    change.refused |= (change.id, change.action) == (id_, "open")
            else:
                self._stale.discard(id_)
                # A mere resend is not worth a write to the disk.
                unchanged = sent.state == "open" and sent.alert.size == message.alert.size
                after = sent if unchanged else replace(sent, state="open", alert=message.alert)
            if after != sent:
                edits[place] = after
        self.outbox.write(edits)

    def _pace(self, answer: DeliveryResult, urgent: bool, started_at: float) -> None:
        if answer.outcome == "delivered":
            self._urgent_backoff.succeeded()
            self._routine_backoff.succeeded()
        elif answer.outcome != "refused":
            # An outage must not use up what critical alerts will need when it ends.
            self._window.refund(started_at)
            backoff = self._urgent_backoff if urgent else self._routine_backoff
            backoff.failed(time.monotonic(), answer.retry_after_seconds)

    def _report(self, messages: Sequence[Message], answer: DeliveryResult) -> None:
        receiver = self.channel.address.receiver
        result = answer.outcome if answer.outcome in ("delivered", "refused") else "failed"
        self._results[receiver, result] += 1
        news = [message for message in messages if message.action != "update"]
        what = f"{news[0].action} {news[0].id}" if len(news) == 1 else counted(len(news), "change")
        if result == "refused":
            log.error("%s: gave up on %s: %s", receiver, what, answer.cause)
        elif result == "failed" and answer.cause != self._last_cause:
            place = self.channel.address.url or "the webhook"
            log.warning("%s: will keep trying %s: %s", receiver, place, answer.cause)
        elif result == "delivered" and (news or self._last_cause):
            log.info("%s: delivered %s", receiver, what if news else "again")
        self._last_cause = answer.cause


def _intent(message: Message, sent: Sent | None) -> Sent:
    severity = sent.severity if sent else message.alert.severity
    state: Final = "closing" if message.action in CLOSING else "opening"
    return Sent(message.id, state, severity, message.alert)
