"""Findings as people read them: one line for each workload, GPU or node."""

from collections import defaultdict
from collections.abc import Iterable

from gpuwarden_schemas import Finding
from gpuwarden_schemas._internal.findings import SEVERITY_RANK
from gpuwarden_sinks.alerts.grouping import subject_of
from gpuwarden_sinks.api.answers import FindingGroup, Findings
from gpuwarden_sinks.api.slices import in_slices
from gpuwarden_sinks.links import finding_page


async def grouped(findings: Iterable[Finding], limit: int) -> Findings:
    """Return open findings with the worst and costliest first, or resolved with the latest."""
    members: defaultdict[str, list[Finding]] = defaultdict(list)
    async for finding in in_slices(findings):
        # Each silent node keeps its own line, which leads to its page.
        subject = finding.id if finding.kind == "node_silent" else subject_of(finding)
        members[subject].append(finding)
    ranked = sorted(members.values(), key=_urgency, reverse=True)
    return Findings([_group(found) for found in ranked[:limit]], max(0, len(ranked) - limit))


def _urgency(findings: list[Finding]) -> tuple[int, int, float, int]:
    return (
        max(finding.resolved_at_ms or 0 for finding in findings),
        max(SEVERITY_RANK[finding.severity] for finding in findings),
        sum(f.cost_usd_per_hour or 0 for f in findings if f.kind != "memory_held"),
        max(finding.opened_at_ms for finding in findings),
    )


def _group(findings: list[Finding]) -> FindingGroup:
    lead = max(findings, key=lambda f: (SEVERITY_RANK[f.severity], f.kind == "idle", f.id))
    kinds = sorted({finding.kind for finding in findings})
    return FindingGroup(lead, kinds, len(findings), finding_page(lead))
