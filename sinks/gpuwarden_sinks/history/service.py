"""The history service: it commits new records, ends stale findings and deletes old rows."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Final

from aiohttp import web

from gpuwarden_schemas import KafkaSettings
from gpuwarden_sinks.history.counters import UsageCollector
from gpuwarden_sinks.history.database import HistoryError, copy_to
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.jobs.names import WorkloadNames
from gpuwarden_sinks.history.kafka import HistoryConsumer
from gpuwarden_sinks.history.routes import HistoryRoutes
from gpuwarden_sinks.history.scope import LAG_MS
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.history.writer import Record, WriteBatch, Writer
from gpuwarden_sinks.server.service import ServerContext, Service

log = logging.getLogger(__name__)

COMMIT_PAUSE_SECONDS_MAX: Final = 30
SWEEP_EVERY_SECONDS: Final = 120
PRUNE_EVERY_SECONDS: Final = 3600
_POLL_SECONDS: Final = 0.5
_PAUSE_SECONDS_PER_NODE: Final = 0.025


class HistoryService(Service):
    name = "history"

    def __init__(
        self, context: ServerContext, settings: HistorySettings, kafka: KafkaSettings | None
    ) -> None:
        self._context = context
        self._history = History(context.state_dir, settings)
        self._consumer = None if kafka is None else HistoryConsumer(kafka, self._history)
        self._routes = HistoryRoutes(context, self._history)
        self.workloads = WorkloadNames(self._history)
        self._missing_since_ms: dict[str, int] = {}
        context.fleet.on_finding.append(self.add)
        context.fleet.on_incident.append(self.add)
        context.registry.register(UsageCollector(lambda: self._history.counters))

    def add(self, record: Record) -> None:
        """Take in usage, a job's outcome, a finding or an incident. It never blocks."""
        self._history.add(record)

    async def flush(self) -> None:
        """Return once all that was added is on disk, or raise HistoryError and keep it all."""
        await self._history.flush()

    async def copy_to(self, target: Path) -> None:
        """Write a copy of the file, with all that was added."""
        await self.flush()
        await self._history.read(partial(copy_to, target=target), slow=True)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return self._routes.routes()

    async def run(self) -> None:
        # A crash may have kept an incident's last record from history.
        for incident in self._context.fleet.incidents.values():
            self.add(incident)
        self._history.forget_positions()
        try:
            await self.flush()
            positions = await self._history.change(lambda writer: writer.positions)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._commit())
                group.create_task(self._clean_up())
                if self._consumer is not None:
                    group.create_task(self._consumer.run(positions))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except asyncio.CancelledError:
            await self._stop()
            raise

    async def sweep(self) -> None:
        """End the stored findings and incidents that the fleet view does not hold open.

        If history was down for longer than the topic's retention, the record that resolved a
        finding is gone. The two readers race, so a finding must be missing at two sweeps in a row.
        """
        fleet = self._context.fleet
        await self.flush()
        stored = await self._history.change(lambda writer: writer.open_ids("incidents"))
        if lost := stored - fleet.incidents.keys():
            await self._history.change(lambda writer: writer.write(WriteBatch(lost_incidents=lost)))
        stored = await self._history.change(lambda writer: writer.open_ids("findings"))
        before, self._missing_since_ms = self._missing_since_ms, {}
        if not fleet.caught_up or (self._consumer and not self._consumer.caught_up):
            return
        ends_ms = {}
        for id_ in stored - fleet.open.keys():
            if (resolved := fleet.resolved.get(id_)) and resolved.resolved_at_ms is not None:
                ends_ms[id_] = resolved.resolved_at_ms
            elif id_ in before:
                ends_ms[id_] = before[id_]
            else:
                self._missing_since_ms[id_] = fleet.now_ms()
        if ends_ms:
            await self._history.change(lambda writer: writer.end_findings(ends_ms))

    async def sum_days(self) -> None:
        """Give each day that is over its totals. New records are committed between two days."""
        until_ms = self._context.fleet.now_ms() - LAG_MS
        for day_ms in await self._history.change(partial(Writer.unsummed_days, until_ms=until_ms)):
            await self._history.change(partial(Writer.sum_day, day_ms=day_ms))

    async def _stop(self) -> None:
        try:
            await self.flush()
        except HistoryError as error:
            log.error("%s", error)
        await self._history.close()

    async def _commit(self) -> None:
        """Commit new records soon. A larger fleet waits longer between commits, to batch them."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._history.has_waiting:
                await self.flush()
                pause_seconds = len(self._context.fleet.nodes) * _PAUSE_SECONDS_PER_NODE
                await asyncio.sleep(min(pause_seconds, COMMIT_PAUSE_SECONDS_MAX))

    async def _clean_up(self) -> None:
        while True:
            await self._history.change(partial(Writer.prune, now_ms=self._context.fleet.now_ms()))
            for _ in range(PRUNE_EVERY_SECONDS // SWEEP_EVERY_SECONDS):
                await self.sum_days()
                await asyncio.sleep(SWEEP_EVERY_SECONDS)
                await self.sweep()
