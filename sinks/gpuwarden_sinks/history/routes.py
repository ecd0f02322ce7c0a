"""History's HTTP routes: the queries and the export."""

import asyncio
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.history import requests as q
from gpuwarden_sinks.history.database import HistoryError, explained
from gpuwarden_sinks.history.export import export
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.queries import prepare
from gpuwarden_sinks.history.scope import Scope
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.web import json_response

_SCRATCH_PREFIX: Final = "history-export-"
_CHUNK_BYTES: Final = 1 << 20
_REQUESTS: Final = (
    q.FleetRequest,
    q.NodeRequest,
    q.WorkloadRequest,
    q.JobsRequest,
    q.FindingsRequest,
    q.IncidentsRequest,
    q.CostRequest,
    q.DiagRequest,
    q.InsightsRequest,
)

Q = TypeVar("Q", bound=q.HistoryRequest)


class HistoryRoutes:
    def __init__(self, context: ServerContext, history: History) -> None:
        self._context = context
        self._history = history
        for left_by_a_crash in context.state_dir.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        queries = [web.get(kind.path, partial(self._query, kind)) for kind in _REQUESTS]
        return [*queries, web.get(q.ExportRequest.path, self._export, allow_head=False)]

    async def _query(self, kind: type[q.HistoryRequest], request: web.Request) -> web.Response:
        context = self._context
        query = prepare(_parse(kind, request), context.store, context.fleet.now_ms())
        try:
            return json_response(await self._history.read(query))
        except HistoryError as error:
            return json_response({"error": str(error)}, status=503)

    async def _export(self, request: web.Request) -> web.StreamResponse:
        params = _parse(q.ExportRequest, request)
        now_ms = self._context.fleet.now_ms()
        with explained(self._context.state_dir):
            scratch = tempfile.TemporaryDirectory(
                prefix=_SCRATCH_PREFIX, dir=self._context.state_dir
            )
        with scratch as folder:
            path = Path(folder) / f"{params.table}.{params.format}"
            try:
                rows = await self._history.read(
                    lambda db: export(Scope.of(db, params, now_ms), params, path), slow=True
                )
            except HistoryError as error:
                return json_response({"error": str(error)}, status=503)
            return await _send(request, path, rows)


def _parse(kind: type[Q], request: web.Request) -> Q:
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
