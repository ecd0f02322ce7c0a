"""An alert, and its text: what is wrong, where, and what it costs."""

from collections.abc import Iterable, Sequence
from math import fsum
from typing import Final

from msgspec import Struct, field

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.text import counted, dollars, duration, printable, workload_label
from gpuwarden_schemas import AffectedWorkload, Finding, FindingKind, Incident, Severity
from gpuwarden_sinks.alerts.grouping import Group, Span
from gpuwarden_sinks.alerts.hangs import where_it_began
from gpuwarden_sinks.fleet.kinds import KINDS, Category
from gpuwarden_sinks.fleet.links import finding_page, incident_page
from gpuwarden_sinks.fleet.subjects import identity, team_of
from gpuwarden_sinks.fleet.workloads import Held

SUMMARY_LENGTH_MAX: Final = 1024
_NAMES_SHOWN: Final = 3


class Alert(Struct, frozen=True, kw_only=True):
    """One thing to tell a person.

    `names` say what it is about. `size` counts its devices, or its silent nodes. `page` is a
    path on the dashboard. The cost is None when nothing that it covers has a price.
    `labels` say more, and never change once sent. They are None if release 1.0 sent the alert.
    Only a notice to a workload's owner has `recipient` and `sent_at_ms`.
    """

    key: str
    subject: str
    category: Category = field(name="topic")
    severity: Severity
    summary: str
    names: dict[str, str]
    kinds: tuple[FindingKind, ...]
    span_ms: Span
    size: int
    source: str
    page: str
    team: str = ""
    cost_usd_per_hour: float | None = None
    labels: dict[str, str] | None = None
    stopped_gpus: float = 0.0
    out_of_work_gpus: float = 0.0
    recipient: str = ""
    sent_at_ms: int = 0

    @property
    def extent(self) -> tuple[int, float, float]:
        """The figures that decide whether a later update is due."""
        return self.size, self.stopped_gpus, self.out_of_work_gpus


def describe(group: Group, job: Sequence[Held], now_ms: int) -> Alert:
    """`job` is all that the group's workload holds, with or without findings."""
    findings = group.findings
    lead = min(findings, key=lambda f: (-SEVERITY_RANK[f.severity], f.opened_at_ms, f.id))
    nodes = {finding.node for finding in findings if finding.node}
    summary, page, names = lead.summary, finding_page(lead), identity(lead)
    if group.category == "waste":
        summary = f"{waste_summary(findings, now_ms)} {where_it_began(job)}".rstrip()
    elif group.category == "node_silent" and len(nodes) > 1:
        summary, page = _outage_summary(findings, now_ms) + _harm(group), "/"
    elif any(incident.storm for incident in group.incidents):
        summary, page, names = _storm_summary(group), "/#/incidents", {"cluster": lead.cluster}
    elif group.incidents:
        worst = max(group.incidents, key=lambda each: SEVERITY_RANK[each.severity])
        summary, page = worst.summary, incident_page(worst.id)
    elif len(findings) > 1:
        summary = f"{clip(summary, 900)} ({len(findings) - 1:,} more like it)"
    return Alert(
        key=group.key,
        subject=group.subject,
        category=group.category,
        severity=group.severity,
        summary=clip(summary or lead.kind, SUMMARY_LENGTH_MAX),
        names=names,
        kinds=tuple(sorted({finding.kind for finding in findings})),
        span_ms=group.span_ms,
        size=len(_devices(findings)),
        source=min(nodes) if len(nodes) == 1 else lead.cluster,
        page=page,
        team=group.team,
        cost_usd_per_hour=_cost(findings),
        labels=_labels(group, lead),
        stopped_gpus=group.stopped_gpus,
        out_of_work_gpus=group.out_of_work_gpus,
    )


def _labels(group: Group, lead: Finding) -> dict[str, str]:
    """Name the incident, and whose work a hardware alert concerns, where there is only one."""
    labels = {"incident": min(group.incident_ids)} if len(group.incident_ids) == 1 else {}
    if KINDS[lead.kind].is_about_workload:
        return labels
    owners = {(each.workload, each.team) for each in _affected(group.incidents)}
    if lead.workload and len({finding.node for finding in group.findings}) == 1:
        owners = {(lead.workload, lead.team)}
    values = {
        "namespace": {workload.namespace for workload, _ in owners},
        "workload": {workload.name for workload, _ in owners},
        "team": {team for _, team in owners},
    }
    return labels | {name: min(found) for name, found in values.items() if len(found) == 1}


def clip(text: str, length_max: int) -> str:
    """Return one line of printable text that fits."""
    text = printable(text)
    return text if len(text) <= length_max else text[: length_max - 1] + "…"


def waste_summary(findings: Sequence[Finding], now_ms: int) -> str:
    """Summarize one workload's findings. Long names are cut, so that the figures always fit."""
    idle = [finding for finding in findings if finding.kind != "stalled"]
    stalled = [finding for finding in findings if finding.kind == "stalled"]
    states = [
        _state(found, word, now_ms)
        for word, found in (("idle", idle), ("stalled", stalled))
        if found
    ]
    models = _some(finding.model for finding in findings)
    nodes = _some(finding.node for finding in findings)
    place = f"{models} on {nodes}" if models else f"On {nodes}"
    return f"{_owner(findings)} holds {' and '.join(states)}. {place}. {_price(findings)}."


def _owner(findings: Sequence[Finding]) -> str:
    workload = findings[0].workload
    label = workload_label(workload) if workload else "an unknown holder"
    team = team_of(findings)
    user = min((f.holder.user for f in findings if f.holder and f.holder.user), default="")
    notes = [f"{role} {clip(name, 63)}" for role, name in (("team", team), ("user", user)) if name]
    label = clip(label[0].upper() + label[1:], 200)
    return f"{label} ({', '.join(notes)})" if notes else label


def _state(findings: Sequence[Finding], word: str, now_ms: int) -> str:
    """Return `64 GPUs idle for 35 min at 0.4% activity, with memory held`."""
    devices = _devices(findings)
    onsets = [f.since_ms for f in findings if f.kind == word] or [f.since_ms for f in findings]
    bound = "up to " if max(onsets) - min(onsets) > 60_000 else ""
    text = f"{_count(findings)} {word} for {bound}{duration(max(now_ms - min(onsets), 0))}"
    activity = {_device(f): f.activity_ratio for f in findings if f.activity_ratio is not None}
    if activity:
        text += f" at {fsum(activity.values()) / len(activity):.1%} activity"
    if held := _devices(finding for finding in findings if finding.kind == "memory_held"):
        text += ", with memory held" + ("" if held == devices else f" on {len(held):,}")
    return text


def _price(findings: Sequence[Finding]) -> str:
    cost = _cost(findings)
    if cost is None:
        return "The cost is unknown, because no price is set"
    priced = _devices(finding for finding in findings if finding.cost_usd_per_hour is not None)
    if unpriced := [finding for finding in findings if _device(finding) not in priced]:
        return f"At least {dollars(cost)} an hour, with no price for {_count(unpriced)}"
    return f"{dollars(cost)} an hour"


def _cost(findings: Iterable[Finding]) -> float | None:
    """Count each holding once, though it may be both idle and holding memory."""
    shares = {
        (_device(finding), finding.holder): finding.cost_usd_per_hour
        for finding in sorted(findings, key=lambda finding: finding.updated_at_ms)
        if finding.cost_usd_per_hour is not None
    }
    return round(fsum(shares.values()), 6) if shares else None


def _outage_summary(findings: Sequence[Finding], now_ms: int) -> str:
    since_ms = min(finding.since_ms for finding in findings)
    return (
        f"{counted(len(_devices(findings)), 'GPU node')} in cluster "
        f"{clip(findings[0].cluster, 128)} went silent together, "
        f"the first {duration(max(now_ms - since_ms, 0))} ago: "
        f"{_some(finding.node for finding in findings)}. "
        "Check what they share: network, power, or a rollout of the agent."
    )


def _storm_summary(group: Group) -> str:
    incidents = group.incidents
    return (
        f"Many GPU nodes in cluster {clip(incidents[0].cluster, 128)} are failing at once. Beyond "
        f"the first four, this covers {counted(len(incidents), 'node')}: "
        f"{_some(incident.node for incident in incidents)}, with "
        f"{_some(incident.cause for incident in incidents)}.{_harm(group)} "
        "Check what they share: power, cooling, the fabric, or a rollout of the driver."
    )


def _harm(group: Group) -> str:
    """Return what several incidents have stopped. A job that spans them counts once."""
    affected = {each.workload.key: each for each in _affected(group.incidents)}.values()
    if not affected:
        return ""
    text = (
        f" {_some(workload_label(each.workload) for each in affected)}: "
        f"{counted(fsum(each.gpus for each in affected), 'GPU')} at risk, and "
        f"{group.stopped_gpus:,.10g} stopped."
    )
    costs = [each.cost_usd_per_hour for each in group.incidents]
    if not any(costs):
        return text
    partly = None in costs or any(each.unpriced_gpus for each in group.incidents)
    cost = dollars(fsum(filter(None, costs)))
    return f"{text} {'At least ' if partly else ''}{cost} an hour is being lost."


def _affected(incidents: Iterable[Incident]) -> list[AffectedWorkload]:
    return [each for incident in incidents for each in incident.workloads]


def _device(finding: Finding) -> tuple[str | None, str | None, int | None]:
    return finding.node, finding.uuid, finding.instance


def _devices(findings: Iterable[Finding]) -> set[tuple[str | None, str | None, int | None]]:
    return {_device(finding) for finding in findings}


def _count(findings: Sequence[Finding]) -> str:
    devices = _devices(findings)
    slices = sum(instance is not None for _, _, instance in devices)
    counts = ((len(devices) - slices, "GPU"), (slices, "MIG instance"))
    return " and ".join(counted(count, noun) for count, noun in counts if count)


def _some(names: Iterable[str | None]) -> str:
    """Return `a, b, c and 5 more`."""
    distinct = sorted({name for name in names if name})
    shown = ", ".join(clip(name, 63) for name in distinct[:_NAMES_SHOWN])
    rest = len(distinct) - _NAMES_SHOWN
    return f"{shown} and {rest:,} more" if rest > 0 else shown
