"""Delivers one destination's alerts, with rate limits and retries."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Final

from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.retry import Backoff, RateWindow
from gpuwarden_common.text import counted
from gpuwarden_sinks.alerts.outbox import Outbox
from gpuwarden_sinks.alerts.plan import Change
from gpuwarden_sinks.alerts.receivers.base import DeliveryResult, Message, Receiver
from gpuwarden_sinks.alerts.schedule import Delivery, Schedule
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.store import StoreError

log = logging.getLogger(__name__)

_TICK_SECONDS_MIN: Final = 0.1
_TICK_SECONDS_MAX: Final = 1
_SUBJECTS_PER_STEP: Final = 50


class Dispatcher:
    """Sends the changes that are due, within the receiver's rate limits.

    Requests run concurrently, but never two for one id. Critical alerts take a fast path: they wake
    the dispatcher, skip every queue, and get one attempt even while the destination is failing.
    """

    def __init__(
        self,
        fleet: Fleet,
        receiver: Receiver,
        outbox: Outbox,
        schedule: Schedule,
        results: Counter[tuple[str, str]],
    ) -> None:
        self.receiver = receiver
        self.outbox = outbox
        self.schedule = schedule
        self._fleet = fleet
        self.results = results
        self._routine_in_flight = 0
        self._resend_at = 0.0
        self._window = RateWindow(receiver.limits.window_seconds)
        self._urgent_backoff, self._routine_backoff = Backoff(), Backoff()
        self._problem = ProblemLog(log, f"{receiver.address.receiver}: delivery works again")
        self._wake = asyncio.Event()
        self._role_changes = 0
        outbox.store.on_role.append(self._restart)
        fleet.on_caught_up.append(self._wake.set)

    @property
    def finished(self) -> bool:
        """Whether the destination is no longer configured, and all its alerts are resolved."""
        return not (self.schedule.routes or self.outbox.subjects() or self.outbox.unsaved)

    def mark_changed(self, subject: str, urgent: bool) -> None:
        if not self.outbox.store.leading:
            return
        self.schedule.mark_changed(subject, urgent)
        if urgent:
            self._wake.set()

    def delay_seconds(self) -> float:
        """Return how long the oldest alert or resolution that is due has waited."""
        now = time.monotonic()
        return now - min((change.due_at for change in self.schedule.due(now)), default=now)

    async def run(self) -> None:
        async with self.receiver.connect() as connection, asyncio.TaskGroup() as requests:
            while not self.finished:
                self._wake.clear()
                if ready := self._fleet.caught_up and self.outbox.store.leading:
                    for batch in self._step(time.monotonic()):
                        self._start(batch, connection, requests)
                if self.schedule.changed and ready:
                    await asyncio.sleep(0)
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._tick_seconds()):
                        await self._wake.wait()

    def _tick_seconds(self) -> float:
        """Other alerts wait to settle anyway, so only a critical one's retry needs a fast tick."""
        seconds = 0 if self.schedule.urgent else self.schedule.settle_seconds / 5
        return min(max(seconds, _TICK_SECONDS_MIN), _TICK_SECONDS_MAX)

    def _restart(self) -> None:
        self._role_changes += 1
        self.outbox.reload()
        self.schedule.restart()
        self._wake.set()

    def _step(self, now: float) -> Iterator[list[Change]]:
        schedule = self.schedule
        if self.receiver.resend_seconds is not None and now >= self._resend_at:
            self._resend_at = now + self.receiver.resend_seconds
            schedule.resend_all()
        urgent = islice(schedule.urgent, _SUBJECTS_PER_STEP)
        schedule.replan((subject for subject in urgent if subject in schedule.changed), now)
        yield from self._urgent_batches(now)
        schedule.replan(islice(schedule.changed, _SUBJECTS_PER_STEP), now)
        yield from self._urgent_batches(now)
        if not schedule.changed:
            yield from self._routine_batches(now)

    def _urgent_batches(self, now: float) -> Iterator[list[Change]]:
        limits = self.receiver.limits
        if self._window.used(now) >= limits.requests_max:
            return
        for batch in self.schedule.batches(self.schedule.due_urgently(), limits.batch_max):
            if self._window.used(now) >= limits.requests_max:
                return
            if batch[0].attempts:
                if not self._urgent_backoff.allows(now):
                    return
                self._urgent_backoff.attempt(now)
            yield batch

    def _routine_batches(self, now: float) -> Iterator[list[Change]]:
        limits = self.receiver.limits
        while (
            self._routine_in_flight < limits.routine_in_flight_max
            and self._window.used(now) < limits.routine_requests_max
            and self._routine_backoff.allows(now)
        ):
            may_open = self.outbox.writable
            waiting = (
                change
                for change in self.schedule.due(now)
                if not change.urgent and self.schedule.can_start(change)
                if may_open or change.action != "open"
            )
            batch = next(self.schedule.batches(waiting, limits.batch_max), None)
            if not batch:
                return
            self._routine_backoff.attempt(now)
            yield batch

    def _start(
        self, batch: Sequence[Change], connection: object, requests: asyncio.TaskGroup
    ) -> None:
        """Record the intent, then send. After a crash in between, the alert is still resolved."""
        urgent = batch[0].urgent
        delivery = self.schedule.prepare(batch, self._fleet.now_ms())
        if urgent or all(change.action != "open" for change in batch):
            self.outbox.write(delivery.intents)
        elif not self.outbox.write_durably(delivery.intents):
            return
        started_at = time.monotonic()
        self._window.spend(started_at)
        self._routine_in_flight += not urgent
        self.schedule.start(batch)
        request = self._request(connection, delivery, urgent, started_at, self._role_changes)
        requests.create_task(request)

    async def _request(
        self, connection: object, delivery: Delivery, urgent: bool, started_at: float, role: int
    ) -> None:
        result = DeliveryResult("unsure")
        try:
            await self.outbox.store.confirm(urgent)
            if role == self._role_changes:
                now_ms = self._fleet.now_ms()
                result = await self.receiver.send(connection, delivery.messages, now_ms)
        except StoreError as error:
            result = DeliveryResult("missed", str(error))
        finally:
            self._routine_in_flight -= not urgent
            # After a change of leader, the records are no longer those that the request began with.
            known = role == self._role_changes
            self.schedule.finish(delivery, result if known else DeliveryResult("unsure"))
            self._wake.set()
        self._pace(result, urgent, started_at)
        self._report(delivery.messages, result)

    def _pace(self, result: DeliveryResult, urgent: bool, started_at: float) -> None:
        if result.outcome == "delivered":
            self._urgent_backoff.succeeded()
            self._routine_backoff.succeeded()
        elif result.outcome != "refused":
            # Failed requests must not use up the rate limit that critical alerts will need.
            self._window.refund(started_at)
            backoff = self._urgent_backoff if urgent else self._routine_backoff
            backoff.failed(time.monotonic(), result.retry_after_seconds)

    def _report(self, messages: Sequence[Message], result: DeliveryResult) -> None:
        name = self.receiver.address.receiver
        outcome = result.outcome if result.outcome in ("delivered", "refused") else "failed"
        self.results[name, outcome] += 1
        news = [message for message in messages if message.action != "update"]
        what = f"{news[0].action} {news[0].id}" if len(news) == 1 else counted(len(news), "change")
        if outcome == "refused":
            log.error("%s: gave up on %s: %s", name, what, result.cause)
        elif outcome == "failed":
            place = self.receiver.address.url or "the receiver"
            self._problem.report(f"{name}: will keep trying {place}: {result.cause}")
        else:
            self._problem.clear()
            if news:
                log.info("%s: delivered %s", name, what)
