"""What there is to tell each workload's owner now, and in which words."""

import hashlib
import logging
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.text import counted, dollars, printable, workload_label
from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import AffectedWorkload, Finding, FindingKind, Incident, Workload
from gpuwarden_sinks.alerts.alert import Alert, describe
from gpuwarden_sinks.alerts.grouping import group_subject
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.sent import SentAlerts
from gpuwarden_sinks.fleet.incident_index import STRAGGLER
from gpuwarden_sinks.fleet.kinds import KINDS
from gpuwarden_sinks.fleet.links import workload_page
from gpuwarden_sinks.fleet.subjects import join_subject
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.incidents.wording import evidence
from gpuwarden_sinks.owners.directory import Directory
from gpuwarden_sinks.owners.models import Contact
from gpuwarden_sinks.reclaim.wording import snooze_command

log = logging.getLogger(__name__)

WASTE: Final = Route(kinds=tuple(name for name, kind in KINDS.items() if kind.is_waste))


@dataclass
class _Watched:
    """A workload with something to tell. `stops` has the texts about reclaiming it, by source."""

    cluster: str
    workload: Workload
    stops: dict[str, str] = field(default_factory=dict)


def subject_for(cluster: str, workload: Workload) -> str:
    """A workload's notices share the subject of its waste alert."""
    return join_subject("waste", cluster, workload.namespace, workload.kind, workload.name)


def notice_id(subject: str, about: str) -> str:
    return f"{subject}/{hashlib.blake2b(about.encode(), digest_size=8).hexdigest()}"


class Notices:
    def __init__(self, fleet: Fleet, index: AlertIndex, directory: Directory) -> None:
        self.on_change: list[Callable[[str, bool], None]] = []
        """Called with a subject that changed, and whether a stop is the cause."""
        self.watched: dict[str, _Watched] = {}
        self._fleet = fleet
        self._index = index
        self._directory = directory
        self._refusals = ProblemLog(log, repeat_seconds=3600)
        for finding in fleet.open.values():
            self._follow_finding(finding)
        for incident in fleet.incidents.values():
            self._follow_incident(incident)
        fleet.on_finding.append(self._follow_finding)
        fleet.on_incident.append(self._follow_incident)
        index.on_change.append(lambda subject, _: self._touch(subject))
        directory.on_change.append(lambda at, held: self._touch(subject_for(at, held.workload)))

    def set_stop(self, cluster: str, workload: Workload, source: str, text: str | None) -> None:
        """Set what one source says about stopping a workload. None takes it back."""
        stops = self._watch(cluster, workload).stops
        if text is None:
            stops.pop(source, None)
        else:
            stops[source] = text
        self._touch(subject_for(cluster, workload), urgent=True)

    def of(self, subject: str, reaches: Callable[[str], bool]) -> list[Alert]:
        """Return a workload's notices, if the caller `reaches` its owner."""
        if (watched := self.watched.get(subject)) is None:
            return []
        id_ = watched.cluster, watched.workload.key
        incidents = self._fleet.incidents_of_workload(*id_)
        if not (watched.stops or incidents or self._index.findings(subject)):
            del self.watched[subject]
            return []
        contact = self._directory.contact(id_)
        if contact.refused:
            label = printable(workload_label(watched.workload))
            self._refusals.report(f"The owner of {label} is not told. {contact.reason}")
        if not contact.recipient or not reaches(contact.recipient):
            return []
        return [
            Alert(
                key=notice_id(subject, about),
                subject=subject,
                category=KINDS[kind].category,
                severity="critical" if kind == "reclaim" else "warning",
                summary=printable(text),
                names={},
                kinds=(kind,),
                span_ms=(0, 0),
                size=1,
                source=watched.cluster,
                page=workload_page(watched.cluster, watched.workload),
                cost_usd_per_hour=cost,
                recipient=contact.recipient,
            )
            for kind, about, text, cost in self._texts(subject, incidents, contact)
        ]

    def _texts(
        self, subject: str, incidents: list[Incident], contact: Contact
    ) -> Iterator[tuple[FindingKind, str, str, float | None]]:
        """Yield each notice's kind, what tells it from others, its text and its hourly cost."""
        watched = self.watched[subject]
        cluster, workload = watched.cluster, watched.workload
        for text in dict.fromkeys(watched.stops.values()):
            yield "reclaim", text, text, None
        for incident in incidents:
            affected = next(a for a in incident.workloads if a.workload.key == workload.key)
            silenced = self._index.is_silenced(cluster, incident.node, workload, affected.team)
            if _cost_a_run(incident, affected) and not silenced:
                text = f"{_lost_run(incident, affected)} {_how_to_silence(cluster, workload)}"
                yield "health", incident.id, text, affected.cost_usd_per_hour
        if watched.stops or contact.snoozed:
            return
        # What hardware stopped is not the owner's waste.
        found = self._index.candidates(subject, [WASTE], SentAlerts(), per_gpu=False)
        for group in group_subject(subject, [each for each in found if not each.incident], {}):
            if group.may_open:
                alert = describe(group, self._index.job(group), self._fleet.now_ms())
                advice = "Use the GPUs, or stop it so that others can."
                if "stalled" in alert.kinds:
                    advice = "It looks hung, so check its logs, and restart or stop it."
                command = snooze_command(workload, self._fleet.now_ms() + 7 * DAY_MS)
                text = f"{alert.summary} {advice} To snooze, run: {command}"
                yield alert.kinds[0], contact.recipient, text, alert.cost_usd_per_hour

    def _watch(self, cluster: str, workload: Workload) -> _Watched:
        return self.watched.setdefault(subject_for(cluster, workload), _Watched(cluster, workload))

    def _touch(self, subject: str, *, urgent: bool = False) -> None:
        if subject in self.watched:
            for listener in self.on_change:
                listener(subject, urgent)

    def _follow_finding(self, finding: Finding) -> None:
        cluster, workload = finding.cluster, finding.workload
        if workload is None or workload.kind in ("Process", "Unknown"):
            return
        if finding.reclaim_phase in ("announced", "reclaimed"):
            text = finding.summary if finding.resolved_at_ms is None else None
            self.set_stop(cluster, workload, finding.id, text)
        elif KINDS[finding.kind].is_waste:
            self._watch(cluster, workload)
            self._touch(subject_for(cluster, workload))

    def _follow_incident(self, incident: Incident) -> None:
        for affected in incident.workloads:
            self._watch(incident.cluster, affected.workload)
            self._touch(subject_for(incident.cluster, affected.workload))


def _cost_a_run(incident: Incident, affected: AffectedWorkload) -> bool:
    """A workload that is only slowed, or still works on a faulty GPU, has lost nothing yet."""
    victims = (victim.workload.key == affected.workload.key for victim in incident.victims)
    hurt = affected.stopped_gpus or affected.released or any(victims)
    return bool(hurt) and incident.cause != STRAGGLER


def _lost_run(incident: Incident, affected: AffectedWorkload) -> str:
    """It names no other workload, unlike the incident's own summary."""
    cost = affected.cost_usd_per_hour
    price = "" if cost is None else f" at {dollars(cost)} an hour"
    stopped = f", and {affected.stopped_gpus:,.10g} stopped" if affected.stopped_gpus else ""
    return (
        f"Hardware failed under {workload_label(affected.workload)}. "
        f"On {incident.node}: {evidence(incident.faults[0])}. "
        f"It held {counted(affected.gpus, 'GPU')}{price}{stopped}. "
        "If it crashed or hangs, restart it from its last checkpoint on another node."
    )


def _how_to_silence(cluster: str, workload: Workload) -> str:
    names = shlex.join([workload.key, "--cluster", cluster])
    command = f"gpuwarden silence create workload {names} --for 7d --reason snoozed"
    return f"To snooze, ask an operator to run: {command}"
