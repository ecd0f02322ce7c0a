"""Findings as people read them: one line for each workload, GPU or node."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Finding
from gpuwarden_sinks.api.models import FindingGroup, Findings
from gpuwarden_sinks.fleet.kinds import KINDS
from gpuwarden_sinks.fleet.links import finding_page
from gpuwarden_sinks.fleet.subjects import subject_of
from gpuwarden_sinks.server.yielding import cooperatively

T = TypeVar("T")


def page_of(items: list[T], limit: int, offset: int) -> tuple[list[T], int]:
    """Return one page, and how many items follow it."""
    return items[offset : offset + limit], max(0, len(items) - offset - limit)


async def grouped(findings: Iterable[Finding], limit: int, offset: int = 0) -> Findings:
    """Sort open findings by severity and then cost, and resolved ones by latest first."""
    members: defaultdict[str, list[Finding]] = defaultdict(list)
    async for finding in cooperatively(findings):
        # Each silent node keeps its own line, which leads to its page.
        subject = finding.id if KINDS[finding.kind].about == "cluster" else subject_of(finding)
        members[subject].append(finding)
    groups = [_group(found) async for found in cooperatively(members.values())]
    groups.sort(key=_urgency, reverse=True)
    return Findings(*page_of(groups, limit, offset))


def _urgency(group: FindingGroup) -> tuple[int, int, float, int]:
    lead = group.finding
    severity = SEVERITY_RANK[lead.severity]
    return lead.resolved_at_ms or 0, severity, group.cost_usd_per_hour or 0, lead.opened_at_ms


def _group(findings: list[Finding]) -> FindingGroup:
    lead = min(findings, key=_precedence)
    shares = {(f.node, f.uuid, f.instance, f.holder): f.cost_usd_per_hour for f in findings}
    costs = [cost for cost in shares.values() if cost is not None]
    return FindingGroup(
        finding=lead,
        kinds=sorted({finding.kind for finding in findings}),
        devices=len({(f.node, f.uuid, f.instance) for f in findings if f.uuid}),
        cost_usd_per_hour=round(sum(costs), 6) if costs else None,
        page=finding_page(lead),
    )


def _precedence(finding: Finding) -> tuple[int, int, bool, str, int]:
    return (
        -(finding.resolved_at_ms or 0),
        -SEVERITY_RANK[finding.severity],
        finding.kind == "memory_held",
        finding.node or "",
        finding.index or 0,
    )
