"""The alerts that some open findings make, with no delay and no receiver."""

from collections import defaultdict

from gpuwarden_sinks.alerts.alert import describe
from gpuwarden_sinks.alerts.grouping import group_subject
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.fleet.subjects import subject_of


def open_alerts(findings, now_ms, routes=(), previous=None):
    """Return, by key, the alerts that any of the routes wants. `previous` is the last result."""
    by_subject = defaultdict(list)
    for finding in findings:
        by_subject[subject_of(finding)].append(finding)
    spans = defaultdict(dict)
    for alert in (previous or {}).values():
        spans[alert.subject][alert.key] = alert.span_ms
    return {
        group.key: describe(group, now_ms)
        for subject, found in by_subject.items()
        for group in group_subject(subject, found, routes or [Route()], spans[subject])
    }
