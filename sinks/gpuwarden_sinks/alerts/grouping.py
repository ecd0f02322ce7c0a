"""Which findings make one alert, and which receivers want it. Nothing here has a clock or I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Final

from msgspec import Struct

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Finding, Severity
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.fleet.kinds import KINDS, Category
from gpuwarden_sinks.fleet.subjects import team_of

Span = tuple[int, int]
"""When the first and the last of an alert's findings opened."""

SILENT_TOGETHER_MS: Final = 120_000


class Group(Struct, frozen=True):
    """The findings behind one alert."""

    key: str
    subject: str
    category: Category
    severity: Severity
    span_ms: Span
    team: str
    findings: Sequence[Finding]


def group_subject(
    subject: str, findings: Collection[Finding], routes: Sequence[Route], spans: Mapping[str, Span]
) -> list[Group]:
    """Return the alerts that any of the routes wants, from the open findings of one subject.

    `spans` has the subject's alerts so far, by key, so that silent nodes stay in theirs.
    """
    wanted = [f for f in findings if any(route.wants(f) for route in routes)]
    if not wanted:
        return []
    if wanted[0].kind == "node_silent":
        return _outages(subject, wanted, spans)
    # One finding is enough to alert on a workload, and the alert then covers all its GPUs.
    covered = [f for f in findings if any(route.covers(f) for route in routes)]
    onsets = [finding.opened_at_ms for finding in covered]
    return [_group(subject, subject, covered, (min(onsets), max(onsets)))]


def _outages(subject: str, findings: Iterable[Finding], known: Mapping[str, Span]) -> list[Group]:
    """Group each silent node with those that went silent at about the same time.

    A span only grows, and only towards onsets that are nearest to it. So a node never moves to
    another alert, whichever of the others come back.
    """
    spans = dict(known)
    members: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.opened_at_ms):
        at_ms = finding.opened_at_ms
        gaps = ((max(first - at_ms, at_ms - last, 0), key) for key, (first, last) in spans.items())
        gap_ms, key = min(gaps, default=(0, ""))
        if not key or gap_ms > SILENT_TOGETHER_MS:
            key = f"{subject}/{at_ms}"
        first, last = spans.get(key, (at_ms, at_ms))
        spans[key] = (min(first, at_ms), max(last, at_ms))
        members[key].append(finding)
    return [_group(key, subject, found, spans[key]) for key, found in members.items()]


def _group(key: str, subject: str, findings: Sequence[Finding], span_ms: Span) -> Group:
    severity = max((finding.severity for finding in findings), key=SEVERITY_RANK.__getitem__)
    kind = KINDS[findings[0].kind]
    # A hardware fault outlasts the GPU's holders, so its alert names no team.
    team = team_of(findings) if kind.is_about_workload else ""
    return Group(key, subject, kind.category, severity, span_ms, team, findings)
