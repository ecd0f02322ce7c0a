"""Opens, follows and resolves incidents. It has no clock but the fleet view's."""

import logging
from collections.abc import Callable, Sequence
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.findings import stable_id
from gpuwarden_common.health_causes import REMEDIES
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.times import DAY_MS, MINUTE_MS
from gpuwarden_schemas import (
    AffectedWorkload,
    Fault,
    Finding,
    Incident,
    NodeState,
    TimelineEntry,
)
from gpuwarden_sinks.fleet.incident_index import NODE_DIED, STRAGGLER
from gpuwarden_sinks.fleet.view import RESOLVED_KEPT_MS, Fleet
from gpuwarden_sinks.fleet.workloads import held_on
from gpuwarden_sinks.incidents import changes
from gpuwarden_sinks.incidents.faults import FaultFinder
from gpuwarden_sinks.incidents.jobs import Jobs
from gpuwarden_sinks.incidents.losses import with_losses
from gpuwarden_sinks.incidents.records import MONTH_MS, Records, node_key
from gpuwarden_sinks.incidents.stragglers import LASTING_MS, StragglerFinder
from gpuwarden_sinks.incidents.victims import VictimFinder, part
from gpuwarden_sinks.incidents.wording import summary
from gpuwarden_sinks.server.store import Store, StoreError

log = logging.getLogger(__name__)

_WORKLOADS_MAX: Final = 64
_STORM_NODES, _STORM_MS = 5, 2 * MINUTE_MS
_REMEDY_AFTER_REPEATS: Final = ("", "reboot", "replace")


class Decider:
    """A CRIT finding has its incident before any later listener hears of it. `step` does the rest.

    Make it before the fleet view has any record.
    """

    def __init__(self, fleet: Fleet, store: Store) -> None:
        self.records = Records(store)
        self._fleet = fleet
        self._store = store
        self._jobs = Jobs(fleet)
        self._faults = FaultFinder(fleet, self._jobs)
        self._stragglers = StragglerFinder(self._jobs)
        self._changed_nodes: set[str] = set()
        self._changed_workloads: set[tuple[str, str]] = set()
        self._silent: set[str] = set()
        self._before_fault: dict[str, NodeState] = {}
        self._slow_seen_ms: dict[str, int] = {}
        self._refresh_at_ms = self._forget_at_ms = 0
        self._save_problem = ProblemLog(log, "Incidents can be saved again", level=logging.ERROR)
        self._failure = ProblemLog(log, level=logging.ERROR, repeat_seconds=60)
        for record in self.records.all():
            recent = fleet.now_ms() - (record.resolved_at_ms or fleet.now_ms()) < RESOLVED_KEPT_MS
            if recent and (incident := self.records.whole(record.id)):
                fleet.put_incident(incident)
        fleet.on_finding.insert(0, self._on_finding)
        fleet.on_node.append(self._on_node)
        fleet.on_node_changed.append(self._on_node_changed)
        fleet.on_caught_up.append(self._on_caught_up)
        store.on_role[:0] = [lambda: self._follow_leader([]), self._on_caught_up]
        store.watch("incidents", self._follow_leader)

    def step(self, *, refresh: bool = False) -> None:
        """Follow what has changed. Once a minute, or with `refresh`, bring costs up to date too."""
        if not self._fleet.caught_up:
            return
        now_ms = self._fleet.now_ms()
        self._jobs.refresh()
        if not self._store.leading:
            self._changed_workloads.clear()
            self._forget(now_ms)
            return
        if refresh := refresh or now_ms >= self._refresh_at_ms:
            self._refresh_at_ms = now_ms + MINUTE_MS
            self._review_stragglers(now_ms)
        nodes, self._changed_nodes = self._changed_nodes, set()
        workloads, self._changed_workloads = self._changed_workloads, set()
        for key in sorted(nodes | self._silent if refresh else nodes):
            self._review_node(key)
        self._before_fault.clear()
        due = [
            incident
            for incident in self._fleet.incidents.values()
            if incident.resolved_at_ms is None
            and incident.cause != STRAGGLER
            and (
                refresh
                or node_key(incident) in nodes
                or any((incident.cluster, w.workload.key) in workloads for w in incident.workloads)
            )
        ]
        self._review_victims(sorted(due, key=lambda each: (each.since_ms, each.id)), refresh)
        self._storing(self.records.save)
        if refresh:
            self._forget(now_ms)

    def note(self, id_: str, entry: TimelineEntry) -> None:
        """Add to an incident's timeline. An entry that it has, or an unknown id, is ignored."""
        if (old := self._fleet.incidents.get(id_) or self.records.whole(id_)) is not None:
            self._put(old, changes.with_entry(old, entry))
            self._storing(self.records.save)

    @property
    def _deciding(self) -> bool:
        return self._fleet.caught_up and self._store.leading

    def _follow_leader(self, ids: list[str]) -> None:
        for id_ in sorted(self.records.reload(ids)):
            if incident := self.records.whole(id_):
                self._fleet.put_incident(incident)
            elif id_ in self._fleet.incidents:
                self._fleet.forget_incident(id_)

    def _on_finding(self, finding: Finding) -> None:
        if finding.kind in ("health", "node_silent"):
            key = f"{finding.cluster}/{finding.node}"
            self._changed_nodes.add(key)
            if finding.kind == "health":
                self._faults.note(finding)
                if self._deciding and finding.severity == "critical":
                    self._never_raising(lambda: self._review_node(key))

    def _on_node(self, old: NodeState | None, new: NodeState | None) -> None:
        node = new or old
        assert node is not None
        key = node.key
        self._stragglers.note(old, node)
        (self._silent.add if new and new.silent else self._silent.discard)(key)
        failing = any(device.health == "CRIT" for device in node.devices)
        if failing or node.silent or self._fleet.incident_on(key):
            self._changed_nodes.add(key)
        if failing and old and self._deciding:
            # A job that crashes at once has already left the state that shows the fault.
            self._before_fault.setdefault(key, old)
        if self._fleet.incidents:
            keys = self._fleet.workloads.keys_on(key)
            self._changed_workloads.update((node.cluster, each) for each in keys)

    def _on_node_changed(self, old: NodeState | None, _: NodeState | None) -> None:
        """A workload that has left the node has changed too."""
        if old and self._fleet.incidents:
            keys = (held.holding.workload.key for held in held_on(old))
            self._changed_workloads.update((old.cluster, each) for each in keys)

    def _on_caught_up(self) -> None:
        self._changed_nodes.update(map(node_key, self._fleet.incidents.values()))
        self._never_raising(lambda: self.step(refresh=True))

    def _never_raising(self, decide: Callable[[], None]) -> None:
        """An error here would keep the listeners that page from hearing of the finding."""
        try:
            decide()
        except Exception:
            self._failure.report("Cannot decide on an incident", exc_info=True)

    def _review_node(self, key: str) -> None:
        old = self._fleet.incident_on(key)
        uncleared = tuple(f for f in old.faults if f.cleared_at_ms is None) if old else ()
        faults = self._faults.current(key, uncleared)
        recorded = {f.finding: f for each in self.records.of_node(key) for f in each.faults}
        for fault in faults:
            if fault.finding in recorded:
                fault.since_ms = max(fault.since_ms, recorded[fault.finding].cleared_at_ms or 0)
        # A fault that came and went while the server was away still belongs in the record.
        faults += [f for f in self._faults.take_ended(key) if f.finding not in recorded]
        faults.sort(key=lambda fault: fault.since_ms)
        for fault in uncleared:
            if old and all(fault.finding != each.finding for each in faults):
                finding = self._finding(fault)
                at_ms = (finding.resolved_at_ms or finding.updated_at_ms) if finding else None
                at_ms = max(fault.since_ms, at_ms or old.updated_at_ms)
                faults.append(replace(fault, cleared_at_ms=at_ms))
        if faults:
            self._apply_faults(old, key, faults, faults[0].codes[0])

    def _review_stragglers(self, now_ms: int) -> None:
        slow = self._stragglers.find()
        open_ = {
            node_key(incident): incident
            for incident in self._fleet.incidents.values()
            if incident.cause == STRAGGLER and incident.resolved_at_ms is None
        }
        seen_ms = self._slow_seen_ms = {
            fault.uuid: self._slow_seen_ms.get(fault.uuid, now_ms)
            for incident in open_.values()
            for fault in incident.faults
            if fault.cleared_at_ms is None
        }
        for key in sorted(slow.keys() | open_.keys()):
            old, now = open_.get(key), slow.get(key, [])
            faults = [f for f in now if f.uuid in seen_ms or now_ms - f.since_ms >= LASTING_MS]
            seen_ms |= {fault.uuid: now_ms for fault in faults}
            faults += [
                replace(fault, cleared_at_ms=now_ms)
                for fault in (old.faults if old else ())
                if fault.cleared_at_ms is None and now_ms - seen_ms[fault.uuid] >= LASTING_MS
            ]
            if faults:
                self._apply_faults(old, key, faults, STRAGGLER)

    def _apply_faults(
        self, old: Incident | None, key: str, faults: list[Fault], cause: str
    ) -> None:
        now_ms = self._fleet.now_ms()
        incident = old or self._opened(key, faults[0], cause)
        for fault in faults:
            fault.repeats = _repeats(incident, self.records.of_gpu(fault.uuid))
        incident = self._with_workloads(changes.with_faults(incident, faults, now_ms), faults)
        if all(fault.cleared_at_ms is not None for fault in incident.faults):
            at_ms = incident.resolved_at_ms = max(f.cleared_at_ms or 0 for f in incident.faults)
            victims = VictimFinder(self._fleet, self._jobs).end(incident)
            ended = [part(v, list(v.devices), min(v.to_ms or at_ms, at_ms)) for v in victims]
            incident = changes.with_victims(incident, ended, now_ms)
            entry = TimelineEntry(at_ms=at_ms, kind="resolved", text="Every fault has cleared.")
            incident = changes.with_entry(incident, entry)
            self._changed_workloads.update(
                (incident.cluster, each.workload.key) for each in incident.workloads
            )
        self._put(old, incident)

    def _opened(self, key: str, first: Fault, cause: str) -> Incident:
        finding, node = self._finding(first), self._fleet.nodes.get(key)
        cluster, _, name = key.partition("/")
        if place := finding or node:
            cluster, name = place.cluster, place.node or name
        earlier = self.records.of_node(key)
        # One finding can go from CRIT to WARN and back.
        turn = sum(any(f.finding == first.finding for f in each.faults) for each in earlier)
        origin = (first.finding, turn) if first.finding else (first.uuid, first.since_ms)
        now_ms = self._fleet.now_ms()
        incident = Incident(
            id=stable_id("incident", key, *origin),
            cluster=cluster,
            node=name,
            cause=cause,
            severity="warning" if cause == STRAGGLER else "critical",
            summary="",
            since_ms=first.since_ms,
            opened_at_ms=first.since_ms if first.uuid and first.finding else now_ms,
            updated_at_ms=now_ms,
        )
        incident.repeats = _repeats(incident, earlier)
        if cause not in (STRAGGLER, NODE_DIED):
            incident.storm = self._storm(incident)
        return incident

    def _storm(self, incident: Incident) -> str:
        others = [
            each
            for each in self._fleet.incidents.values()
            if abs(incident.opened_at_ms - each.opened_at_ms) <= _STORM_MS
            and each.cluster == incident.cluster
            and each.node != incident.node
            and each.cause not in (STRAGGLER, NODE_DIED)
        ]
        if len({each.node for each in others}) + 1 < _STORM_NODES:
            return ""
        return max((each.storm for each in others), default="") or incident.id

    def _with_workloads(self, incident: Incident, faults: Sequence[Fault]) -> Incident:
        """Add the workloads that hold the faulty hardware. Those that have left stay listed."""
        key, uuids = node_key(incident), {fault.uuid for fault in faults}
        listed = {each.workload.key: each for each in incident.workloads}
        nodes = self._before_fault.get(key), self._fleet.nodes.get(key)
        for held in [h for node in nodes for h in held_on(node) if {"", h.device.uuid} & uuids]:
            workload, team = held.holding.workload, held.holding.team
            if workload.key in listed or len(listed) < _WORKLOADS_MAX:
                cost = held.cost_usd_per_hour
                first = AffectedWorkload(workload=workload, gpus=held.gpus, cost_usd_per_hour=cost)
                listed[workload.key] = replace(listed.get(workload.key, first), team=team)
        for finding in filter(None, map(self._finding, faults)):
            if finding.workload and not listed:
                listed[finding.workload.key] = AffectedWorkload(
                    workload=finding.workload,
                    team=finding.team,
                    gpus=1,
                    cost_usd_per_hour=finding.cost_usd_per_hour,
                )
        for name, each in listed.items():
            job = self._jobs.on(key, incident.cluster, each.workload)
            each = listed[name] = replace(each, released=not job.gpus)
            if job.gpus >= each.gpus:
                each.gpus, each.cost_usd_per_hour = job.gpus, job.cost_usd_per_hour
        return replace(incident, workloads=tuple(listed.values()))

    def _review_victims(self, due: list[Incident], refresh: bool) -> None:
        """End victims first, so that another incident can take over those that it must."""
        finder, now_ms = VictimFinder(self._fleet, self._jobs), self._fleet.now_ms()
        for old in due:
            if (victims := finder.end(old)) != old.victims:
                self._put(old, changes.with_victims(old, victims, now_ms))
        for old in [self._fleet.incidents[each.id] for each in due]:
            incident = self._with_workloads(old, ())
            if found := finder.find(incident):
                incident = changes.with_victims(incident, old.victims + found, now_ms)
            if refresh:
                incident.updated_at_ms = max(now_ms, old.updated_at_ms)
            self._put(old, incident)

    def _put(self, old: Incident | None, incident: Incident) -> None:
        if incident == old:
            return
        incident.updated_at_ms = max(self._fleet.now_ms(), incident.updated_at_ms)
        remedies = [fault.remedy for fault in incident.faults if fault.remedy in REMEDIES]
        if incident.cause != STRAGGLER:
            incident = with_losses(incident)
            repeats = max(incident.repeats, *(fault.repeats for fault in incident.faults))
            remedies.append(_REMEDY_AFTER_REPEATS[min(repeats, 2)])
        incident.remedy = max(remedies, key=list(REMEDIES).index, default="")
        incident.summary = summary(incident)
        self.records.put(incident)
        self._fleet.put_incident(incident)

    def _finding(self, fault: Fault) -> Finding | None:
        return self._fleet.open.get(fault.finding) or self._fleet.resolved.get(fault.finding)

    def _forget(self, now_ms: int) -> None:
        for incident in list(self._fleet.incidents.values()):
            if incident.resolved_at_ms and now_ms - incident.updated_at_ms > RESOLVED_KEPT_MS:
                self._fleet.forget_incident(incident.id)
        if now_ms >= self._forget_at_ms and self._store.leading:
            self._forget_at_ms = now_ms + DAY_MS
            self._storing(lambda: self.records.forget_old(now_ms))

    def _storing(self, write: Callable[[], None]) -> None:
        """A full disk must not keep a fault from paging."""
        try:
            write()
        except StoreError as error:
            self._save_problem.report(f"Cannot save incidents. {error}")
        else:
            self._save_problem.clear()


def _repeats(incident: Incident, others: list[Incident]) -> int:
    """Stragglers and faults count apart, because a hot day is no reason to replace a GPU."""
    return sum(
        incident.since_ms - MONTH_MS <= other.since_ms < incident.since_ms
        and (other.cause == STRAGGLER) == (incident.cause == STRAGGLER)
        for other in others
    )
