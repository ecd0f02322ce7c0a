"""Turns a request into its query, for both the server and the commands."""

from collections.abc import Callable

from gpuwarden_sinks.history import requests as q
from gpuwarden_sinks.history.cost import Saved, cost_report
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.diag import diag
from gpuwarden_sinks.history.insights.report import insights
from gpuwarden_sinks.history.jobs.report import past_jobs
from gpuwarden_sinks.history.scope import Scope, bounds
from gpuwarden_sinks.history.series import (
    device_series,
    fleet_series,
    past_findings,
    past_incidents,
)
from gpuwarden_sinks.server.store import Store


def prepare(request: q.HistoryRequest, store: Store, now_ms: int) -> Callable[[Connection], object]:
    """Return the query. The store is read now, as it belongs to the caller's thread."""
    if not isinstance(request, q.CostRequest):
        return lambda db: _run(db, request, now_ms)
    from_ms, to_ms = bounds(request, now_ms)
    now = Saved.read(store, request, from_ms, to_ms)
    before = Saved.read(store, request, 2 * from_ms - to_ms, from_ms)
    return lambda db: cost_report(Scope.of(db, request, now_ms), request, now, before)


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
        case q.FindingsRequest():
            found = scope(
                node=request.node,
                kind=request.finding_kind,
                namespace=request.namespace,
                workload_kind=request.kind,
                workload_name=request.name,
            )
            return past_findings(found, request.limit)
        case q.IncidentsRequest(node=node, limit=limit):
            return past_incidents(scope(node=node), limit)
        case q.DiagRequest(node=node, limit=limit):
            return diag(scope(node=node), limit)
        case q.InsightsRequest(node=node, limit=limit):
            return insights(scope(node=node), limit)
        case _:
            return fleet_series(scope())
