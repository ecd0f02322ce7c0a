"""History's HTTP routes: the queries and the export."""

import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Final, TypeVar, get_args

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.history import requests as q
from gpuwarden_sinks.history.daily import old_days
from gpuwarden_sinks.history.database import HistoryError, explained
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.queries import prepare, prepare_file
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.web import json_response, send_file

SCRATCH_PREFIX: Final = "history-export-"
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
_EXPECTED: Final = {
    "hours": f"a number above 0 and at most {q.HOURS_MAX:,}",
    "until_ms": "a Unix time in milliseconds",
    "month": "a year and month, such as 2026-03",
    "limit": "a whole number from 1 to 10,000, or to 1,000 for jobs",
    "offset": "a whole number, from 0",
    "by": f"one of {', '.join(get_args(q.CostBy))}",
    **dict.fromkeys(("spread_free", "per_cluster", "cents", "running"), "true or false"),
}

Q = TypeVar("Q", bound=q.HistoryRequest)


class HistoryRoutes:
    def __init__(self, context: ServerContext, history: History) -> None:
        self._context = context
        self._history = history
        for left_by_a_crash in context.state_dir.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        queries = [web.get(kind.path, partial(self._query, kind)) for kind in _REQUESTS]
        export = partial(self._query, q.ExportRequest)
        return [*queries, web.get(q.ExportRequest.path, export, allow_head=False)]

    async def _query(self, kind: type[Q], request: web.Request) -> web.StreamResponse:
        params, context = _parse(kind, request), self._context
        try:
            old = await self._history.read(old_days)
            if isinstance(params, q.FileRequest) and params.format != "json":
                return await self._download(request, params, old)
            query = await prepare(params, context.store, context.fleet.now_ms(), old)
            return json_response(await self._history.read(query))
        except HistoryError as error:
            return json_response({"error": str(error)}, status=503)

    async def _download(
        self, request: web.Request, params: q.FileRequest, old: range
    ) -> web.StreamResponse:
        context = self._context
        name = params.table if isinstance(params, q.ExportRequest) else f"cost-by-{params.by}"
        with explained(context.state_dir):
            scratch = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=context.state_dir)
        with scratch as folder:
            path = Path(folder) / f"{name}.{params.format}"
            query = await prepare_file(params, context.store, context.fleet.now_ms(), old, path)
            rows = await self._history.read(query, slow=True)
            return await send_file(request, path, {q.ROWS_HEADER: str(rows)})


def _parse(kind: type[Q], request: web.Request) -> Q:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("`$.")[2].removesuffix("`")
        if name in _EXPECTED:
            raise UserError(f"Give {name} as {_EXPECTED[name]}.") from None
        raise UserError(
            f"Cannot use the query: {str(error).replace('$.', '')}. "
            f"The parameters are {', '.join(kind.__struct_fields__)}."
        ) from None
