"""The alerts that some open findings make, with no delay and no receiver."""

from collections import defaultdict

from gpuwarden_sinks.alerts.alert import describe
from gpuwarden_sinks.alerts.grouping import group_subject
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.sent import SentAlerts
from gpuwarden_sinks.fleet.view import Fleet


def open_alerts(findings, now_ms, routes=(), previous=None, nodes=()):
    """Return, by key, the alerts that any of the routes wants. `previous` is the last result."""
    fleet = Fleet(lambda: now_ms)
    for record in (*nodes, *findings):
        fleet.apply(record)
    index = AlertIndex(fleet)
    spans = defaultdict(dict)
    for alert in (previous or {}).values():
        spans[alert.subject][alert.key] = alert.span_ms
    alerts = {}
    for subject in index.subjects():
        candidates = index.candidates(subject, routes or [Route()], SentAlerts(), per_gpu=False)
        for group in group_subject(subject, candidates, spans[subject]):
            alerts[group.key] = describe(group, index.job(group), now_ms)
    return alerts
