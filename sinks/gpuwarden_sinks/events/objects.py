"""Which Kubernetes object a finding concerns, and what is written about it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Final

import msgspec
import orjson
from msgspec import Struct

from gpuwarden_common.findings import SEVERITY_RANK, finding_id
from gpuwarden_common.kubernetes.events import event_body
from gpuwarden_common.text import rfc3339
from gpuwarden_schemas import Finding, Incident
from gpuwarden_sinks.fleet.kinds import KINDS

ANNOTATION: Final = "gpuwarden.io/findings"
_NAME: Final = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class Target(Struct, frozen=True):
    """An object by name. Over time, several objects with different UIDs may have that name."""

    api_version: str
    kind: str
    namespace: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.api_version}/{self.kind}/{self.namespace}/{self.name}"

    @property
    def is_pod(self) -> bool:
        return (self.api_version, self.kind) == ("v1", "Pod")

    @property
    def is_node(self) -> bool:
        return (self.api_version, self.kind) == ("v1", "Node")


def victim_findings(incident: Incident) -> Iterator[Finding]:
    """Yield a finding for each pod that an incident keeps from working, and one for its owner.

    They exist only to be written as Events. Their `health_codes` tell them from other stalls.
    """
    for victim in incident.victims:
        if victim.to_ms is not None or victim.holder.kind != "pod":
            continue
        for holder in [victim.holder] if victim.workload.kind == "Pod" else [victim.holder, None]:
            names = incident.id, victim.workload.key, holder.name if holder else None
            yield Finding(
                id=finding_id("stalled", incident.since_ms, *names),
                kind="stalled",
                severity="critical",
                peak_severity="critical",
                summary=f"A hardware fault on {incident.node} stopped this workload. "
                + incident.summary,
                cluster=incident.cluster,
                since_ms=victim.from_ms,
                opened_at_ms=incident.updated_at_ms,
                updated_at_ms=incident.updated_at_ms,
                holder=holder,
                workload=victim.workload,
                health_codes=(incident.cause,),
            )


def _is_victim(finding: Finding) -> bool:
    return finding.kind == "stalled" and bool(finding.health_codes)


def targets_of(finding: Finding) -> dict[Target, str]:
    """Return the objects that get an Event for a finding, each with its UID if known."""
    if finding.reclaim_phase == "announced":
        return {}  # The reclaimer writes the Events of a warning itself.
    kind, holder, workload = KINDS[finding.kind], finding.holder, finding.workload
    targets: dict[Target, str] = {}
    if holder and holder.kind == "pod" and kind.is_about_workload:
        targets[Target("v1", "Pod", holder.namespace, holder.name)] = holder.uid
    # A reclaim deletes the pods, so its Events must also be on their owner.
    has_no_pod = not targets and (kind.about == "request" or _is_victim(finding))
    if workload and (kind.about == "action" or has_no_pod):
        version = "v1" if workload.kind == "Pod" else workload.api_version
        if version:
            target = Target(version, workload.kind, workload.namespace, workload.name)
            targets[target] = targets.get(target) or workload.uid
    if not targets and finding.node:
        targets[Target("v1", "Node", "", finding.node)] = ""
    return {target: uid for target, uid in targets.items() if _could_exist(target)}


def _could_exist(target: Target) -> bool:
    """Names come from telemetry and go into URLs, so `../nodes` must not pass as a pod name."""
    names = [target.name] if target.is_node else [target.namespace, target.name]
    return all(_NAME.fullmatch(name) for name in names)


def event(target: Target, uid: str, finding: Finding, instance: str) -> dict[str, Any]:
    """Return a finding's current Event. Its name is repeatable, so a retry adds no duplicate."""
    kind = KINDS[finding.kind]
    reason = "GPUHardwareFault" if _is_victim(finding) else kind.event_reason
    note = finding.summary
    if finding.resolved_at_ms is not None:
        stage, at_ms = "resolved", finding.resolved_at_ms
        reason, note = f"{reason}Resolved", f"{kind.ended_label}: {note}"
    else:
        stage, at_ms = finding.severity, finding.updated_at_ms
        note = f"{finding.severity.capitalize()}: {note}"
    hashed = msgspec.json.encode([finding.id, stage, target.key, uid])
    stem = target.name.partition(".")[0][:63].rstrip("-")
    return event_body(
        f"{stem}.{hashlib.blake2b(hashed, digest_size=10).hexdigest()}",
        target,
        uid,
        at_ms=at_ms,
        warning=stage in ("warning", "critical"),
        reason=reason,
        action="Resolve" if stage == "resolved" else "Report",
        note=note,
        controller="server",
        instance=instance,
    )


def annotation(findings: Iterable[Finding]) -> str:
    """Return a pod's findings as JSON. Changing figures are left out, to avoid constant patches."""
    by_kind: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_kind["hardware" if _is_victim(finding) else finding.kind].append(finding)
    value = {
        kind: {
            "severity": max((f.severity for f in found), key=SEVERITY_RANK.__getitem__),
            "since": rfc3339(min(f.since_ms for f in found)),
            "count": len(found),
        }
        for kind, found in sorted(by_kind.items())
    }
    return orjson.dumps(value).decode()
