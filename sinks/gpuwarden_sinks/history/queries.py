"""From a question to its query. The server and the commands both come through here."""

from collections.abc import Callable

from gpuwarden_sinks.history import requests as q
from gpuwarden_sinks.history.cost import Saved, cost_report
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.diag import diag
from gpuwarden_sinks.history.insights.report import insights
from gpuwarden_sinks.history.scope import Scope, bounds
from gpuwarden_sinks.history.series import device_series, fleet_series, past_findings
from gpuwarden_sinks.server.store import Store


def prepare(
    question: q.HistoryRequest, store: Store, now_ms: int
) -> Callable[[Connection], object]:
    """Return the query. The store is read now, as it belongs to the caller's thread."""
    if not isinstance(question, q.CostRequest):
        return lambda db: _answer(db, question, now_ms)
    from_ms, to_ms = bounds(question, now_ms)
    now = Saved.read(store, question, from_ms, to_ms)
    before = Saved.read(store, question, 2 * from_ms - to_ms, from_ms)
    return lambda db: cost_report(Scope.of(db, question, now_ms), question, now, before)


def _answer(db: Connection, question: q.HistoryRequest, now_ms: int) -> object:
    def scope(**equal: str | None) -> Scope:
        return Scope.of(db, question, now_ms, **equal)

    match question:
        case q.NodeRequest(node=node):
            return device_series(scope(node=node))
        case q.WorkloadRequest(namespace=namespace, kind=kind, name=name):
            return device_series(scope(namespace=namespace, workload_kind=kind, workload_name=name))
        case q.FindingsRequest():
            found = scope(
                node=question.node,
                kind=question.finding_kind,
                namespace=question.namespace,
                workload_kind=question.kind,
                workload_name=question.name,
            )
            return past_findings(found, question.limit)
        case q.DiagRequest(node=node, limit=limit):
            return diag(scope(node=node), limit)
        case q.InsightsRequest(node=node, limit=limit):
            return insights(scope(node=node), limit)
        case _:
            return fleet_series(scope())
