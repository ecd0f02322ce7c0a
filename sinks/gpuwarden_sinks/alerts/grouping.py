"""Which findings make one alert, and which receivers want it. Nothing here has a clock or I/O."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Final, Literal
from urllib.parse import quote

from msgspec import Struct

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Finding, FindingKind, Severity
from gpuwarden_sinks.alerts.settings import Route

Category = Literal[
    "waste", "health", "telemetry_fault", "node_silent", "node_unclaimed", "stranded", "reclaim"
]
Span = tuple[int, int]
"""When the first and the last of an alert's findings opened."""

CATEGORIES: Final[dict[FindingKind, Category]] = {
    "idle": "waste",
    "memory_held": "waste",
    "stalled": "waste",
    "health": "health",
    "telemetry_fault": "telemetry_fault",
    "node_silent": "node_silent",
    "node_unclaimed": "node_unclaimed",
    "stranded": "stranded",
    "reclaim": "reclaim",
}
FOUND_BY_SERVER: Final = ("stranded", "reclaim")
"""A server that has just started needs a while to find these again."""
_ABOUT_WORKLOADS: Final = ("waste", "stranded", "reclaim")
SILENT_TOGETHER_MS: Final = 120_000
# PagerDuty takes 255 characters, and a key may gain an onset, a severity and a counter.
_SUBJECT_LENGTH_MAX: Final = 200


class Group(Struct, frozen=True):
    """The findings behind one alert."""

    key: str
    subject: str
    topic: Category
    severity: Severity
    span_ms: Span
    team: str
    findings: Sequence[Finding]


def identity(finding: Finding) -> dict[str, str]:
    """Return the names of what a finding's alert is about. None changes while the alert lasts."""
    topic, workload = CATEGORIES[finding.kind], finding.workload
    names = {"cluster": finding.cluster}
    if topic in _ABOUT_WORKLOADS and workload is not None:
        names |= {
            "namespace": workload.namespace,
            "workload_kind": workload.kind,
            "workload": workload.name,
        }
        # Two hosts that both run `python` do not run one job.
        if workload.kind in ("Process", "Unknown"):
            names["node"] = finding.node or ""
    elif topic in ("waste", "health", "telemetry_fault"):
        names |= {"node": finding.node or "", "uuid": finding.uuid or ""}
    elif topic == "node_unclaimed":
        names["node"] = finding.node or ""
    if topic == "reclaim" or (topic == "stranded" and workload is None):
        names["finding"] = finding.id
    return names


def subject_of(finding: Finding) -> str:
    """Return what findings must share to be one alert. It is the key, except for silent nodes."""
    parts = (CATEGORIES[finding.kind], *identity(finding).values())
    subject = "/".join(["gpuwarden", *(quote(part, safe="") for part in parts)])
    if len(subject) <= _SUBJECT_LENGTH_MAX:
        return subject
    digest = hashlib.blake2b(subject.encode(), digest_size=10).hexdigest()
    return f"{subject[: _SUBJECT_LENGTH_MAX - len(digest) - 1]}~{digest}"


def namespace_of(finding: Finding) -> str:
    named = finding.workload or finding.holder
    return named.namespace if named else ""


def team_of(findings: Iterable[Finding]) -> str:
    return min((finding.team for finding in findings if finding.team), default="")


def group_subject(
    subject: str, findings: Collection[Finding], routes: Sequence[Route], spans: Mapping[str, Span]
) -> list[Group]:
    """Return the alerts that any of the routes wants, from the open findings of one subject.

    `spans` has the subject's alerts so far, by key, so that silent nodes stay in theirs.
    """
    wanted = [f for f in findings if any(_concerns(r, f) and _is_severe(r, f) for r in routes)]
    if not wanted:
        return []
    if wanted[0].kind == "node_silent":
        return _outages(subject, wanted, spans)
    # One finding decides that a workload is worth an alert, which then tells of all its GPUs.
    covered = [f for f in findings if any(_concerns(route, f) for route in routes)]
    onsets = [finding.opened_at_ms for finding in covered]
    return [_group(subject, subject, covered, (min(onsets), max(onsets)))]


def _concerns(route: Route, finding: Finding) -> bool:
    if route.kinds and finding.kind not in route.kinds:
        return False
    if not route.namespaces:
        return True
    namespace = namespace_of(finding)
    return bool(namespace) and any(fnmatchcase(namespace, name) for name in route.namespaces)


def _is_severe(route: Route, finding: Finding) -> bool:
    return SEVERITY_RANK[finding.severity] >= SEVERITY_RANK[route.min_severity]


def _outages(subject: str, findings: Iterable[Finding], known: Mapping[str, Span]) -> list[Group]:
    """Put each silent node with those that went silent at about the same time.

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
    topic = CATEGORIES[findings[0].kind]
    # A faulty GPU outlasts its holders, so it belongs to no team.
    team = team_of(findings) if topic in _ABOUT_WORKLOADS else ""
    return Group(key, subject, topic, severity, span_ms, team, findings)
