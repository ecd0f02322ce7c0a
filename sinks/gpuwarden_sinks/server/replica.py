"""Keeps the store in step with Kafka, and decides whether this server leads."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Final

from aiokafka.errors import TopicAuthorizationFailedError
from prometheus_client import Gauge

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS, server_topic, why_unreachable
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import KafkaSettings
from gpuwarden_sinks.server.cache import Cache, Sharing
from gpuwarden_sinks.server.caller import current_caller
from gpuwarden_sinks.server.group import ServerGroup
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.shared_log import (
    LEADER,
    TIMEOUT_SECONDS,
    LogRecord,
    SharedLog,
    open_log,
)
from gpuwarden_sinks.server.store import Place, StoreError

log = logging.getLogger(__name__)

RENEW_SECONDS: Final = 2
LEASE_SECONDS: Final = 6
"""How long after a confirmed write began its server may start a request."""
TAKEOVER_SECONDS: Final = 10
"""How long a leader must be silent to be replaced. It is longer than the lease."""
_URGENT_SECONDS: Final = 1
_OFFER: Final = ".offer."


class _Reread(Exception):
    """The file may differ from Kafka, so all entries must be compared again."""


class Replica:
    """Tables whose names start with a dot are messages between servers, and are never stored."""

    def __init__(self, context: ServerContext, kafka: KafkaSettings, name: str) -> None:
        self.on_message: list[Callable[[Place, bytes], None]] = []
        self.alone = False
        """Whether this server leads from its file, because it cannot use the topic or the group."""
        self._context, self._kafka, self._name = context, kafka, name
        self._store = store = context.store
        self._cache = Cache(store)
        self._topic = server_topic(kafka.prefix)
        self._group = ServerGroup(kafka, context.cluster, self._topic)
        self._joined: asyncio.Task[None] | None = None
        self._log: SharedLog | None = None
        self._epoch: int | None = None
        self._heard_at = self._lease_ends_at = 0.0
        self._writes = self._confirmed = self._failures = 0
        self._starting, self._damaged = True, False
        self._to_repair: set[Place] = set()
        self._wake, self._progress = asyncio.Event(), asyncio.Condition()
        self._problem = ProblemLog(log, "The servers share their state again")
        store.confirm = self.confirm
        store.on_write.append(self._count_write)
        store.on_replaced.append(lambda: setattr(self, "_damaged", True))
        Gauge(
            "gpuwarden_server_leader",
            "1 while this server delivers and acts, and 0 while it stands by or is cut off.",
            registry=context.registry,
        ).set_function(lambda: self.alone or self._has_lease())
        Gauge(
            "gpuwarden_server_unshared",
            "1 while this server pages from its own file, as Kafka denies it the topic or group.",
            registry=context.registry,
        ).set_function(lambda: self.alone)

    @property
    def hears_leader(self) -> bool:
        return self._log is not None and self._silence_seconds(self._log) < 2 * RENEW_SECONDS

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Stop the services inside the block, so that their last writes reach Kafka."""
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            tasks = [task, *filter(None, [self._joined])]
            if self._log and self._epoch is not None and await self.flush(2):
                self._name, self._writes = "", self._writes + 1
                await self.flush(2)
            for each in tasks:
                each.cancel()
            await asyncio.wait(tasks, timeout=2)

    async def confirm(self, urgent: bool = False) -> None:
        # A person's command, such as an undo, must also work while Kafka is down.
        commanded = current_caller.get().may_write
        flushed = await self.flush(_URGENT_SECONDS if urgent or commanded else TIMEOUT_SECONDS)
        if not (self._store.leading and (flushed or commanded or (urgent and self._has_lease()))):
            raise StoreError("Kafka has not confirmed that this server leads.")

    async def flush(self, seconds: float) -> bool:
        """Return whether Kafka has every write so far, and no other server can be leading."""
        writes = self._writes

        def done() -> bool:
            return self.alone or (self._confirmed >= writes and self._has_lease())

        if not done():
            self._wake.set()
            with suppress(TimeoutError):
                await self._until(lambda: done() or not self._store.leading, seconds)
        return done()

    async def send(self, messages: Iterable[tuple[Place, bytes | None]]) -> None:
        """Only servers that are reading now get a message, as a tombstone follows each."""
        if self._log is None:
            raise ConnectionError
        records = [(place, each) for place, value in messages for each in (value, None)]
        await self._log.write(records, self._log.epoch or 0)

    async def _run(self) -> None:
        while True:
            caught_up = self._context.fleet.caught_up
            try:
                await self._share()
            except* _Reread:
                pass
            except* Exception as errors:
                await self._failed(errors.exceptions[0], caught_up)
                await asyncio.sleep(RENEW_SECONDS if self.alone or self._failures else 0.5)

    async def _share(self) -> None:
        async with open_log(self._kafka, self._topic, self._context.cluster) as shared:
            self._joined = self._joined or asyncio.create_task(self._group.run())
            self._check_group()
            await self._reread(shared)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._follow(shared))
                    tasks.create_task(self._lead(shared))
            finally:
                self._log = None

    async def _failed(self, error: Exception, caught_up: bool) -> None:
        """Lead alone only when Kafka itself works. A server that is cut off must stay quiet."""
        if not isinstance(error, (UserError, *KAFKA_ERRORS)):
            log.error("Cannot share the server's state", exc_info=error)
        denied = isinstance(error, UserError | TopicAuthorizationFailedError)
        reachable = denied or await why_unreachable(self._kafka) is None
        self._failures = self._failures + 1 if reachable and caught_up else 0
        expected_to_lead = self._store.leading or self._group.chosen or self._starting
        if self._failures and (denied or (self._failures > 1 and expected_to_lead)):
            cause = error if isinstance(error, UserError) else f"{self._topic}: {error!r}."
            self._problem.report(
                f"This server pages from its own file, and a second one would page too. {cause}"
            )
            self._cache.remember(Sharing(self._cache.sharing.epoch, alone=True))
            self.alone, self._store.group = True, None
            await self._set_leading(True)

    async def _reread(self, shared: SharedLog) -> None:
        entries: dict[Place, bytes | None] = {}
        self._damaged = False
        async for place, value, fenced in shared.read_all():
            if place[0].startswith("."):
                continue
            if fenced:
                self._to_repair.add(place)
            else:
                entries[place] = value
                self._to_repair.discard(place)
        self._epoch, self._heard_at = None, time.monotonic()
        if not self._may_resume(shared):
            self.alone = False
            await self._set_leading(False)
        self._cache.reconcile(entries, shared.epoch)
        self._log = shared

    def _may_resume(self, shared: SharedLog) -> bool:
        """Whether it may lead at once. The lock on state_dir proves that its last run is over."""
        ours = shared.leader == self._name and shared.epoch == self._cache.sharing.epoch
        return ours or (not shared.leader and (self._starting or self._store.leading))

    async def _follow(self, shared: SharedLog) -> None:
        while True:
            epoch, records = shared.epoch, await shared.read()
            self._check_group()
            if self._epoch is not None and (shared.epoch or 0) > self._epoch:
                self._epoch = None
                await self._set_leading(False)
                raise _Reread
            self._take(records)
            if self._damaged:
                raise _Reread
            if shared.epoch != epoch:
                self._wake.set()
            async with self._progress:
                self._progress.notify_all()

    def _take(self, records: list[LogRecord]) -> None:
        changes, offers = {}, {}
        for place, value, fenced in records:
            table, key = place
            if not table.startswith("."):
                # Compaction keeps the last record of a key, so a fenced one must not stay last.
                (self._to_repair.add if fenced else self._to_repair.discard)(place)
                if not (fenced or self._store.leading):
                    changes[place] = value
            elif fenced or value is None:
                continue
            elif place == LEADER:
                self._heard_at = time.monotonic()
            elif table.startswith(_OFFER):
                offers[table.removeprefix(_OFFER), key] = value
            else:
                for listener in self.on_message:
                    listener(place, value)
        self._cache.apply(changes)
        if self._store.leading and offers:
            # The services read their tables again when they begin to lead.
            self._store.set_leading(False)
            new = {place: v for place, v in offers.items() if self._cache.value(place) is None}
            self._cache.apply(new, unsent=set(offers))
            self._store.set_leading(True)
            self._count_write()

    async def _lead(self, shared: SharedLog) -> None:
        if not self._may_resume(shared):
            await self._stand_by(shared)
        self._epoch = epoch = await shared.write([(LEADER, self._name.encode())], None)
        self._cache.remember(Sharing(epoch))
        await self._until(lambda: shared.position > epoch, TIMEOUT_SECONDS)
        while shared.epoch == epoch:
            self._wake.clear()
            await self._renew(shared, epoch)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), RENEW_SECONDS)
        raise _Reread

    async def _stand_by(self, shared: SharedLog) -> None:
        """Return when this server is to take over."""
        log.info("Standing by. The leader is %s.", shared.leader or "being chosen")
        self._starting, offered_in = False, None
        while True:
            self._shares()
            if offered_in != shared.epoch:
                offered_in, own = shared.epoch, self._cache.unsent()
                if own:
                    await self.send(((_OFFER + table, key), v) for (table, key), v in own.items())
            if self._silence_seconds(shared) > TAKEOVER_SECONDS:
                # The silence may be this server's own, after a pause or an outage.
                end = await shared.end()
                await self._until(lambda end=end: shared.position >= end, TIMEOUT_SECONDS)
                if self._group.chosen and self._silence_seconds(shared) > TAKEOVER_SECONDS:
                    return
            await asyncio.sleep(0.25)

    async def _renew(self, shared: SharedLog, epoch: int) -> None:
        """Write what Kafka lacks. It counts once it is read back with no higher epoch before it."""
        started_at, writes = time.monotonic(), self._writes
        entries = {place: self._cache.value(place) for place in self._to_repair}
        entries |= self._cache.unsent()
        offset = await shared.write([*entries.items(), (LEADER, self._name.encode())], epoch)
        await self._until(lambda: shared.position > offset, TIMEOUT_SECONDS)
        if shared.epoch == epoch:
            self._confirmed, self._lease_ends_at = writes, started_at + LEASE_SECONDS
            self._starting = False
            self._shares()
            await self._set_leading(True)
            await asyncio.sleep(0)  # A page that waits goes before the write to the disk.
            self._cache.mark_sent(entries)

    def _shares(self) -> None:
        self.alone, self._failures, self._store.group = False, 0, self._group.name
        self._problem.clear()

    async def _set_leading(self, leading: bool) -> None:
        if leading != self._store.leading:
            log.info("This server %s", "leads" if leading else "no longer leads")
            self._store.set_leading(leading)
        async with self._progress:
            self._progress.notify_all()

    async def _until(self, condition: Callable[..., bool], seconds: float) -> None:
        async with asyncio.timeout(seconds), self._progress:
            await self._progress.wait_for(condition)

    def _check_group(self) -> None:
        if self._group.denied:
            raise UserError(f"Kafka denies the group {self._group.name}. Allow Read on it.")

    def _silence_seconds(self, shared: SharedLog) -> float:
        return time.monotonic() - self._heard_at if shared.leader else float("inf")

    def _has_lease(self) -> bool:
        return self._store.leading and time.monotonic() < self._lease_ends_at

    def _count_write(self) -> None:
        self._writes += 1
        self._wake.set()
