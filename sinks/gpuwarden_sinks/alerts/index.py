"""What there is to alert on, by subject: the open findings, with incidents and silences applied.

An incident joins the alerts as one more finding, in the place of its first fault's. Its other
faults and its victims then open no alert of their own at a destination that is told of it.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from gpuwarden_schemas import Fault, Finding, Incident, NodeState, Workload
from gpuwarden_sinks.alerts.grouping import Candidate, Group
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.sent import SentAlerts
from gpuwarden_sinks.fleet.incident_index import STRAGGLER
from gpuwarden_sinks.fleet.kinds import KINDS
from gpuwarden_sinks.fleet.open_findings import FindingIndex
from gpuwarden_sinks.fleet.subjects import identity, join_subject, subject_of
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import Held

if TYPE_CHECKING:  # It loads the web server, which a replay has no use for.
    from gpuwarden_sinks.silences.service import Silences

_VICTIMS_RECHECK_MS: Final = 60_000


class AlertIndex(FindingIndex):
    def __init__(self, fleet: Fleet, silences: "Silences | None" = None) -> None:
        super().__init__(fleet)
        self._fleet = fleet
        self._silences = silences
        self._incidents: dict[str, dict[str, Incident]] = {}
        self._victim_subjects: set[str] = set()
        self._recheck_at_ms = 0
        for incident in fleet.incidents.values():
            self._follow_incident(incident)
        fleet.on_incident.append(self._follow_incident)
        fleet.on_node_changed.append(self._follow_node)
        if silences is not None:
            silences.on_change.append(self._follow_silences)

    def subjects(self) -> Collection[str]:
        return list(dict.fromkeys([*super().subjects(), *self._incidents]))

    def job(self, group: Group) -> list[Held]:
        """Return all that the workload of a waste alert holds."""
        finding = group.findings[0]
        if group.category != "waste" or finding.workload is None:
            return []
        node = identity(finding).get("node")
        held = self._fleet.workloads.held((finding.cluster, finding.workload.key))
        return [each for each in held if node in (None, each.node.node)]

    def hold_seconds(self, group: Group) -> float:
        """Return how far apart the agents of an outage may have sent their last batches."""
        nodes = (self._fleet.nodes.get(f"{each.cluster}/{each.node}") for each in group.findings)
        return max((node.hold_ms for node in nodes if node), default=0) / 1000

    def tick(self, now_ms: int) -> None:
        """An incident excuses its victims' waste only for a while, and no record says when."""
        if now_ms >= self._recheck_at_ms:
            self._recheck_at_ms = now_ms + _VICTIMS_RECHECK_MS
            subjects, self._victim_subjects = self._victim_subjects, set()
            for subject in sorted(subjects):
                self._notify(subject, urgent=False)

    def candidates(
        self, subject: str, routes: Sequence[Route], sent: SentAlerts, *, per_gpu: bool
    ) -> list[Candidate]:
        """Return all that is open under a subject, and what one destination may do with each."""

        @cache
        def is_told(id_: str) -> bool:
            return self._is_told(self._fleet.incidents[id_], routes)

        found: dict[str, Candidate] = {}
        for finding in self.findings(subject):
            incident = self._fleet.incident_of(finding)
            is_victim = incident is not None and KINDS[finding.kind].is_waste
            if is_victim:
                self._victim_subjects.add(subject)
            elif incident and not self._reports(incident, finding, sent):
                incident = None
            told = incident is not None and is_told(incident.id)
            own_alert = per_gpu and not is_victim
            listening = self._unsilenced_routes(finding, routes)
            wanted = (told and own_alert) or any(route.wants(finding) for route in listening)
            found[finding.id] = Candidate(
                finding,
                incident,
                covered=wanted or any(route.covers(finding) for route in routes),
                wanted=wanted,
                may_open=(own_alert or not told) and not self._is_planned(finding, incident),
            )
        for incident in self._incidents.get(subject, {}).values():
            first = incident.faults[0]
            if per_gpu and first.finding and (first.cleared_at_ms is not None or incident.storm):
                continue
            finding = self._as_finding(incident, first)
            if is_told(incident.id) and not self._was_sent_by_release_1_0(incident, sent):
                faulty = any(fault.cleared_at_ms is None for fault in incident.faults)
                may_open = faulty and not self._is_planned(finding, incident)
                found[finding.id] = Candidate(finding, incident, may_open=may_open, leads=True)
            else:
                # An alert that closes for want of it must not say that the fault is resolved.
                found.setdefault(finding.id, Candidate(finding, covered=False, wanted=False))
        return list(found.values())

    def _reports(self, incident: Incident, finding: Finding, sent: SentAlerts) -> bool:
        """Whether an incident still speaks for a finding, which may stay open at a lower level."""
        faults = (fault for fault in incident.faults if fault.finding == finding.id)
        return (
            incident.resolved_at_ms is None
            and any(fault.cleared_at_ms is None for fault in faults)
            and not self._was_sent_by_release_1_0(incident, sent)
        )

    def _is_told(self, incident: Incident, routes: Sequence[Route]) -> bool:
        """A silenced workload's hardware still pages, except where it alone passed the filters."""
        if self.is_silenced(incident.cluster, node=incident.node):
            return False
        affected = [
            each
            for each in incident.workloads
            if not self.is_silenced(incident.cluster, workload=each.workload, team=each.team)
        ]
        if incident.cause == STRAGGLER and incident.workloads and not affected:
            return False
        return any(route.wants_incident(incident, affected) for route in routes)

    def _unsilenced_routes(self, finding: Finding, routes: Sequence[Route]) -> Sequence[Route]:
        kind = KINDS[finding.kind]
        # A silence does not stop a reclaim, so it must not hide the warning of one.
        if kind.about == "action":
            return routes
        if self.is_silenced(finding.cluster, node=finding.node or ""):
            return ()
        if self.is_silenced(finding.cluster, workload=finding.workload, team=finding.team):
            general = [route for route in routes if not route.is_for_some_workloads]
            return () if kind.is_about_workload else general
        return routes

    def is_silenced(
        self, cluster: str, node: str = "", workload: Workload | None = None, team: str = ""
    ) -> bool:
        active = self._silences.active if self._silences else ()
        return any(silence.matches(cluster, node, workload, team) for silence in active)

    def _is_planned(self, finding: Finding, incident: Incident | None) -> bool:
        """Whether the node is in maintenance, and no workload is hurt."""
        if not _in_maintenance(self._fleet.nodes.get(f"{finding.cluster}/{finding.node}")):
            return False
        holds_faulty_gpu = finding.severity == "critical" and finding.holder is not None
        hurt = finding.kind == "stalled" or holds_faulty_gpu or (incident and incident.workloads)
        return not hurt

    def _was_sent_by_release_1_0(self, incident: Incident, sent: SentAlerts) -> bool:
        """Such faults keep the alerts that they have, since the incident's would page again."""
        for fault in incident.faults:
            if (finding := self._fleet.open.get(fault.finding)) is None:
                continue
            for record in sent.of(subject_of(finding)).values():
                first_ms, last_ms = record.alert.span_ms
                if (
                    record.alert.labels is None
                    and record.severity == finding.severity
                    and first_ms <= finding.opened_at_ms <= last_ms
                ):
                    return True
        return False

    def _as_finding(self, incident: Incident, fault: Fault) -> Finding:
        """Return a fault's finding, which may have resolved, with its incident's text and cost."""
        real = self._fleet.open.get(fault.finding) or self._fleet.resolved.get(fault.finding)
        return Finding(
            id=fault.finding or incident.id,
            kind="health" if fault.uuid else "node_silent",
            severity=incident.severity,
            peak_severity=incident.severity,
            summary=incident.summary,
            cluster=incident.cluster,
            since_ms=fault.since_ms,
            opened_at_ms=real.opened_at_ms if real else incident.opened_at_ms,
            updated_at_ms=incident.updated_at_ms,
            node=incident.node,
            uuid=fault.uuid or None,
            holder=real.holder if real else None,
            workload=real.workload if real else None,
            team=real.team if real else "",
            cost_usd_per_hour=incident.cost_usd_per_hour,
        )

    def _follow_incident(self, incident: Incident) -> None:
        faults = [self._as_finding(incident, fault) for fault in incident.faults]
        subject = subject_of(faults[0])
        if incident.storm and incident.faults[0].uuid:
            subject = join_subject("health", incident.cluster, "storm", incident.storm)
        known = self._incidents.setdefault(subject, {})
        if incident.resolved_at_ms is None:
            known[incident.id] = incident
        else:
            known.pop(incident.id, None)
        if not known:
            del self._incidents[subject]
        self._notify(subject, urgent=incident.severity == "critical")
        waste = [
            replace(faults[0], kind="stalled", workload=w.workload) for w in incident.workloads
        ]
        for finding in faults + waste:
            self._notify(subject_of(finding), urgent=False)

    def _follow_node(self, old: NodeState | None, new: NodeState | None) -> None:
        node = new or old
        if node is None or _in_maintenance(old) == _in_maintenance(new):
            return
        for finding in self._fleet.open_on(node.key):
            self._update(finding)
        if incident := self._fleet.incident_on(node.key):
            self._follow_incident(incident)

    def _follow_silences(self) -> None:
        for subject in self.subjects():
            self._notify(subject, urgent=False)


def _in_maintenance(node: NodeState | None) -> bool:
    facts = node.facts if node else None
    return facts is not None and facts.cordoned and not facts.cordoned_by
