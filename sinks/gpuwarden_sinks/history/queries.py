"""Turns a request into its query, for both the server and the commands."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpuwarden_schemas import Finding, Incident
from gpuwarden_sinks.history import requests as q
from gpuwarden_sinks.history.cost import cost_report, prepare_cost
from gpuwarden_sinks.history.cost_csv import write_cost_csv
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.diag import diag
from gpuwarden_sinks.history.export import export
from gpuwarden_sinks.history.insights.report import insights
from gpuwarden_sinks.history.jobs.report import past_jobs
from gpuwarden_sinks.history.models import PastFindings, PastIncidents
from gpuwarden_sinks.history.scope import Scope
from gpuwarden_sinks.history.series import device_series, fleet_series, past_records
from gpuwarden_sinks.server.store import Store


async def prepare(
    request: q.HistoryRequest, store: Store, now_ms: int, old_days: range
) -> Callable[[Connection], object]:
    """Return the query. The store is read now, as it belongs to the caller's thread."""
    if isinstance(request, q.CostRequest):
        return await prepare_cost(request, store, now_ms, old_days, partial(cost_report, request))
    return lambda db: _run(db, request, now_ms)


async def prepare_file(
    request: q.FileRequest, store: Store, now_ms: int, old_days: range, target: Path
) -> Callable[[Connection], int]:
    """The same for a query that writes a file, and returns its number of rows."""
    if isinstance(request, q.CostRequest):
        return await prepare_cost(
            replace(request, cents=True),
            store,
            now_ms,
            old_days,
            lambda db, periods, _: write_cost_csv(db, request.by, periods[True], target),
        )
    return lambda db: export(Scope.of(db, request, now_ms), request, target)


def _run(db: Connection, request: q.HistoryRequest, now_ms: int) -> object:
    def scope(**equal: str | None) -> Scope:
        return Scope.of(db, request, now_ms, **equal)

    match request:
        case q.NodeRequest(node=node):
            return device_series(scope(node=node))
        case q.WorkloadRequest(namespace=namespace, kind=kind, name=name):
            return device_series(scope(namespace=namespace, workload_kind=kind, workload_name=name))
        case q.JobsRequest():
            found = scope(
                namespace=request.namespace, workload_kind=request.kind, workload_name=request.name
            )
            return past_jobs(found, request)
        case q.FindingsRequest(limit=limit, offset=offset):
            found = scope(
                node=request.node,
                kind=request.finding_kind,
                namespace=request.namespace,
                workload_kind=request.kind,
                workload_name=request.name,
            )
            return PastFindings(*past_records(found, "findings", Finding, limit, offset))
        case q.IncidentsRequest(node=node, limit=limit, offset=offset):
            found = scope(node=node)
            return PastIncidents(*past_records(found, "incidents", Incident, limit, offset))
        case q.DiagRequest(node=node, limit=limit):
            return diag(scope(node=node), limit)
        case q.InsightsRequest(node=node, limit=limit):
            return insights(scope(node=node), limit)
        case q.FleetRequest(team=team):
            return fleet_series(scope(team=team))
    raise TypeError(f"No query answers {request.path}")
