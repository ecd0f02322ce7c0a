"""History as a part of the server: its feed, its upkeep, its routes and the ledger's metrics."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import FINDINGS, USAGE, KafkaSettings
from gpuwarden_sinks.history import requests as q
from gpuwarden_sinks.history.database import HistoryError, explained
from gpuwarden_sinks.history.export import export
from gpuwarden_sinks.history.history import BATCH_ROWS, History
from gpuwarden_sinks.history.ledger import LedgerCollector
from gpuwarden_sinks.history.queries import prepare
from gpuwarden_sinks.history.scope import Scope
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.history.writer import Record, Writer
from gpuwarden_sinks.server import topic_reader
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.web import json_response

log = logging.getLogger(__name__)

COMMIT_PAUSE_SECONDS_MAX: Final = 30
SWEEP_EVERY_SECONDS: Final = 120
PRUNE_EVERY_SECONDS: Final = 3600
_POLL_SECONDS: Final = 0.5
_PAUSE_SECONDS_PER_NODE: Final = 0.025
_SCRATCH_PREFIX: Final = "history-export-"
_CHUNK_BYTES: Final = 1 << 20
_QUESTIONS: Final = (
    q.FleetRequest,
    q.NodeRequest,
    q.WorkloadRequest,
    q.FindingsRequest,
    q.CostRequest,
    q.DiagRequest,
    q.InsightsRequest,
)

Q = TypeVar("Q", bound=q.HistoryRequest)


class HistoryService(Service):
    name = "history"

    def __init__(
        self, context: ServerContext, settings: HistorySettings, kafka: KafkaSettings | None
    ) -> None:
        self._context = context
        self._kafka = kafka
        self._history = History(context.state_dir, settings)
        self._caught_up = kafka is None
        self._missing_since_ms: dict[str, int] = {}
        context.fleet.on_finding.append(self.add)
        context.registry.register(LedgerCollector(lambda: self._history.ledger))
        for left_by_a_crash in context.state_dir.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)

    def add(self, record: Record) -> None:
        """Take in usage, a job's outcome or a finding. It never blocks."""
        self._history.add(record)

    async def flush(self) -> None:
        """Return once all that was added is on disk, or raise HistoryError and keep it all."""
        await self._history.flush()

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        asking = [web.get(kind.path, partial(self._answer, kind)) for kind in _QUESTIONS]
        return [*asking, web.get(q.ExportRequest.path, self._export, allow_head=False)]

    async def run(self) -> None:
        try:
            await self.flush()
            positions = await self._history.change(lambda writer: writer.positions)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._commit())
                group.create_task(self._tidy())
                if self._kafka is not None:
                    group.create_task(self._follow(self._kafka, positions))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except asyncio.CancelledError:
            await self._stop()
            raise

    async def sweep(self) -> None:
        """End the stored findings that the fleet view does not hold open.

        No resolving record comes for one that ended while history was away for longer than the
        topic remembers. The two readers race, so a finding must be missing at two sweeps in a row.
        """
        fleet = self._context.fleet
        await self.flush()
        stored = await self._history.change(Writer.open_finding_ids)
        before, self._missing_since_ms = self._missing_since_ms, {}
        if not (fleet.caught_up and self._caught_up):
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

    async def _stop(self) -> None:
        try:
            await self.flush()
        except HistoryError as error:
            log.error("%s", error)
        await self._history.close()

    async def _follow(self, kafka: KafkaSettings, positions: topic_reader.Positions) -> None:
        reader = topic_reader.follow(kafka, (USAGE, FINDINGS), positions, in_bulk=True)
        async with aclosing(reader) as batches:
            async for batch in batches:
                for _, _, record in batch.records:
                    if record is not None:
                        self.add(record)
                if batch.positions != positions:
                    self._history.mark(positions := batch.positions)
                arrived = batch.caught_up and not self._caught_up
                self._caught_up = batch.caught_up
                # Waiting here leaves a backlog in Kafka rather than in memory.
                if arrived or self._history.waiting_rows >= BATCH_ROWS:
                    await self.flush()

    async def _commit(self) -> None:
        """Commit soon after a quiet spell. A large fleet is never quiet, and commits in bulk."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._history.has_waiting:
                await self.flush()
                pause_seconds = len(self._context.fleet.nodes) * _PAUSE_SECONDS_PER_NODE
                await asyncio.sleep(min(pause_seconds, COMMIT_PAUSE_SECONDS_MAX))

    async def _tidy(self) -> None:
        while True:
            await self._history.change(partial(Writer.prune, now_ms=self._context.fleet.now_ms()))
            for _ in range(PRUNE_EVERY_SECONDS // SWEEP_EVERY_SECONDS):
                await asyncio.sleep(SWEEP_EVERY_SECONDS)
                await self.sweep()

    async def _answer(self, kind: type[q.HistoryRequest], request: web.Request) -> web.Response:
        context = self._context
        query = prepare(_question(kind, request), context.store, context.fleet.now_ms())
        try:
            return json_response(await self._history.read(query))
        except HistoryError as error:
            return json_response({"error": str(error)}, status=503)

    async def _export(self, request: web.Request) -> web.StreamResponse:
        question = _question(q.ExportRequest, request)
        now_ms = self._context.fleet.now_ms()
        with explained(self._context.state_dir):
            scratch = tempfile.TemporaryDirectory(
                prefix=_SCRATCH_PREFIX, dir=self._context.state_dir
            )
        with scratch as folder:
            path = Path(folder) / f"{question.table}.{question.format}"
            try:
                rows = await self._history.read(
                    lambda db: export(Scope.of(db, question, now_ms), question, path), slow=True
                )
            except HistoryError as error:
                return json_response({"error": str(error)}, status=503)
            return await _send(request, path, rows)


def _question(kind: type[Q], request: web.Request) -> Q:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(
            f"Cannot use the query: {str(error).replace('$.', '')}. "
            f"The parameters are {', '.join(kind.__struct_fields__)}."
        ) from None


async def _send(request: web.Request, path: Path, rows: int) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={
            "Content-Disposition": f'attachment; filename="{path.name}"',
            q.ROWS_HEADER: str(rows),
        }
    )
    response.content_type = "text/csv" if path.suffix == ".csv" else "application/octet-stream"
    response.content_length = path.stat().st_size
    await response.prepare(request)
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            await response.write(chunk)
    await response.write_eof()
    return response
