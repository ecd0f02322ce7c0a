"""Which findings make one alert. Nothing here has a clock or I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import fsum
from typing import Final

from msgspec import Struct

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Finding, Incident, Severity
from gpuwarden_sinks.fleet.kinds import KINDS, Category
from gpuwarden_sinks.fleet.subjects import team_of

Span = tuple[int, int]
"""When the first and the last of an alert's findings opened."""

SILENT_TOGETHER_MS: Final = 120_000


class Candidate(Struct, frozen=True):
    """An open finding, and what one destination may do with it.

    An alert's text includes the `covered` findings. It stays open while one is `wanted`, and opens
    or escalates only for one that also `may_open`. A finding that `leads` is its whole incident.
    """

    finding: Finding
    incident: Incident | None = None
    covered: bool = True
    wanted: bool = True
    may_open: bool = True
    leads: bool = False


class Group(Struct, frozen=True):
    """The findings behind one alert. It reports `incidents`, and is a part of `incident_ids`."""

    key: str
    subject: str
    category: Category
    severity: Severity
    span_ms: Span
    team: str
    findings: Sequence[Finding]
    may_open: bool
    incidents: Sequence[Incident]
    incident_ids: frozenset[str]

    @property
    def stopped_gpus(self) -> float:
        return fsum(each.stopped_gpus for incident in self.incidents for each in incident.workloads)

    @property
    def out_of_work_gpus(self) -> float:
        return fsum(incident.gpus for incident in self.incidents)


def group_subject(
    subject: str, candidates: Collection[Candidate], spans: Mapping[str, Span]
) -> list[Group]:
    """Return the alerts that a destination wants, from the open findings of one subject.

    `spans` has the subject's alerts so far, by key, so that silent nodes stay in theirs.
    """
    wanted = [candidate for candidate in candidates if candidate.wanted]
    if not wanted:
        return []
    if wanted[0].finding.kind == "node_silent":
        return _outages(subject, wanted, spans)
    # One finding is enough to alert on a workload, and the alert then covers all its GPUs.
    covered = [candidate for candidate in candidates if candidate.covered]
    onsets = [candidate.finding.opened_at_ms for candidate in covered]
    return [_group(subject, subject, covered, (min(onsets), max(onsets)))]


def _outages(subject: str, silent: Iterable[Candidate], known: Mapping[str, Span]) -> list[Group]:
    """Group each silent node with those that went silent at about the same time.

    A span only grows, and only towards onsets that are nearest to it. So a node never moves to
    another alert, whichever of the others come back.
    """
    spans = dict(known)
    members: defaultdict[str, list[Candidate]] = defaultdict(list)
    for candidate in sorted(silent, key=lambda candidate: candidate.finding.opened_at_ms):
        at_ms = candidate.finding.opened_at_ms
        gaps = ((max(first - at_ms, at_ms - last, 0), key) for key, (first, last) in spans.items())
        gap_ms, key = min(gaps, default=(0, ""))
        if not key or gap_ms > SILENT_TOGETHER_MS:
            key = f"{subject}/{at_ms}"
        first, last = spans.get(key, (at_ms, at_ms))
        spans[key] = (min(first, at_ms), max(last, at_ms))
        members[key].append(candidate)
    return [_group(key, subject, found, spans[key]) for key, found in members.items()]


def _group(key: str, subject: str, members: Sequence[Candidate], span_ms: Span) -> Group:
    findings = [member.finding for member in members]
    opening = [member.finding for member in members if member.wanted and member.may_open]
    kind = KINDS[findings[0].kind]
    severity = max((f.severity for f in opening or findings), key=SEVERITY_RANK.__getitem__)
    worst = [member for member in members if member.finding.severity == severity]
    return Group(
        key=key,
        subject=subject,
        category=kind.category,
        severity=severity,
        span_ms=span_ms,
        # A hardware fault outlasts the GPU's holders, so no team is part of its alert's id.
        team=team_of(findings) if kind.is_about_workload else "",
        findings=findings,
        may_open=bool(opening),
        incidents=[member.incident for member in members if member.incident and member.leads],
        incident_ids=frozenset(member.incident.id for member in worst if member.incident),
    )
