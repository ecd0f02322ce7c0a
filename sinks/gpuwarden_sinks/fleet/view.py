"""The fleet view: the latest state, findings and demand, ignoring records that are out of date."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Demand, DeviceState, Finding, FindingKind, Incident, NodeState
from gpuwarden_sinks.fleet.changes import is_heartbeat
from gpuwarden_sinks.fleet.incident_index import STRAGGLER, IncidentIndex
from gpuwarden_sinks.fleet.workloads import WorkloadIndex

RESOLVED_KEPT_MS = 3_600_000
_UNCONFIRMED = -1


class Fleet:
    """What is true now. Anyone may read it, and only its methods change it.

    Nothing may be delivered or acted on unless `caught_up`: until then the view is out of date.
    `now_ms` is the wall clock in a server, and the messages' time in a replay.
    """

    def __init__(self, now_ms: Callable[[], int]) -> None:
        self.now_ms = now_ms
        self.nodes: dict[str, NodeState] = {}
        self.demand: dict[str, Demand] = {}
        self.workloads = WorkloadIndex(self.nodes, self.demand)
        self.open: dict[str, Finding] = {}
        self.resolved: dict[str, Finding] = {}
        self.on_finding: list[Callable[[Finding], None]] = []
        """Called with each finding that opened, changed or resolved."""
        self.on_declared: list[Callable[[Finding], None]] = []
        """Called with each change that `declare` made. These are the server's own findings."""
        self.on_node: list[Callable[[NodeState | None, NodeState | None], None]] = []
        """Called with a node's old and new state."""
        self.on_node_changed: list[Callable[[NodeState | None, NodeState | None], None]] = []
        """Called like `on_node`, and before it, except for a state that `is_heartbeat`."""
        self.on_incident: list[Callable[[Incident], None]] = []
        """Called with each incident that opened, changed or resolved."""
        self.on_caught_up: list[Callable[[], None]] = []
        """Called as the view catches up, before any service can run."""
        self.may_declare: Callable[[], bool] = lambda: True
        """A standby declares nothing, and reads the leader's findings from Kafka."""
        self.on_node_changed.append(self.workloads.follow_node)
        self._incidents = IncidentIndex()
        self._caught_up = False
        self._resolved_ms: dict[str, int] = {}
        self._open_by_node: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def caught_up(self) -> bool:
        return self._caught_up

    def set_caught_up(self, caught_up: bool) -> None:
        was_behind, self._caught_up = not self._caught_up, caught_up
        if caught_up and was_behind:
            for listener in self.on_caught_up:
                listener()

    @property
    def incidents(self) -> Mapping[str, Incident]:
        """The open incidents and those resolved in the last hour, by id, with all their victims."""
        return self._incidents.by_id

    def put_incident(self, incident: Incident) -> None:
        self._incidents.put(incident)
        for listener in self.on_incident:
            listener(incident)

    def forget_incident(self, id_: str) -> None:
        self._incidents.remove(id_)

    def incident_of(self, finding: Finding) -> Incident | None:
        """Return the incident that has this finding as a fault, or its idle device as a victim."""
        return self._incidents.covering(finding, self.now_ms())

    def incident_on(self, node_key: str) -> Incident | None:
        """Return a node's open incident. A straggler is not one here."""
        return _first_open(self._incidents.find("node", node_key))

    def incidents_of_workload(self, cluster: str, workload_key: str) -> list[Incident]:
        return self._incidents.find("workload", cluster, workload_key)

    def incident_hurting(self, cluster: str, workload_key: str) -> Incident | None:
        """Return the open incident that has GPUs of this workload as victims now."""
        return _first_open(
            incident
            for incident in self.incidents_of_workload(cluster, workload_key)
            if any(w.stopped_gpus and w.workload.key == workload_key for w in incident.workloads)
        )

    def apply(self, record: NodeState | Finding | Demand) -> None:
        """Take in a record, unless a later one is already here."""
        if isinstance(record, NodeState):
            self._apply_state(record)
        elif isinstance(record, Finding):
            self._apply_finding(record)
        else:
            self.demand[record.cluster] = record

    def forget_node(self, key: str) -> None:
        """Apply a tombstone, unless the node still reports: then a paused worker sent it."""
        state = self.nodes.get(key)
        if state is not None and state.silent:
            self._drop_node(key)

    def forget_demand(self, cluster: str) -> None:
        """Apply a tombstone."""
        self.demand.pop(cluster, None)

    def mark_unconfirmed(self) -> None:
        """Let any record from the engine replace what is here, because offsets have restarted."""
        for key, state in self.nodes.items():
            self.nodes[key] = replace(state, offset=_UNCONFIRMED)
        for findings in (self.open, self.resolved):
            for id_, finding in findings.items():
                if finding.offset is not None:
                    findings[id_] = replace(finding, offset=_UNCONFIRMED)

    def forget_unconfirmed(self) -> None:
        """Drop what no record has confirmed since `mark_unconfirmed`."""
        for finding in [f for f in self.open.values() if f.offset == _UNCONFIRMED]:
            self.forget_finding(finding.id)
        for key in [key for key, state in self.nodes.items() if state.offset == _UNCONFIRMED]:
            self._drop_node(key)

    def forget_resolved(self) -> list[Finding]:
        """Drop the findings that have been known to be resolved for an hour, and return them."""
        horizon_ms = self.now_ms() - RESOLVED_KEPT_MS
        old = [self.resolved[id_] for id_, at_ms in self._resolved_ms.items() if at_ms < horizon_ms]
        for finding in old:
            self.forget_finding(finding.id)
        return old

    def forget_finding(self, id_: str) -> None:
        """Apply a tombstone."""
        if (held := self.open.get(id_)) is not None:
            self._store(replace(held, resolved_at_ms=held.updated_at_ms))
        self.resolved.pop(id_, None)
        self._resolved_ms.pop(id_, None)

    def declare(self, kind: FindingKind, findings: Iterable[Finding]) -> None:
        """Make these the open findings of a kind that the server decides, and resolve the rest."""
        if not self.may_declare():
            return
        now_ms = self.now_ms()
        wanted = {finding.id: finding for finding in findings}
        for held in [f for f in self.open.values() if f.kind == kind and f.id not in wanted]:
            self._store_declared(replace(held, updated_at_ms=now_ms, resolved_at_ms=now_ms))
        for finding in wanted.values():
            if (known := self.open.get(finding.id)) is not None:
                peak = max(known.peak_severity, finding.severity, key=SEVERITY_RANK.__getitem__)
                finding = replace(finding, peak_severity=peak, opened_at_ms=known.opened_at_ms)
                if replace(finding, updated_at_ms=known.updated_at_ms) == known:
                    continue
            self._store_declared(replace(finding, updated_at_ms=now_ms))

    def devices(self) -> Iterator[tuple[NodeState, DeviceState]]:
        """Yield the devices that count: those of nodes that are not silent."""
        for node in self.nodes.values():
            if not node.silent:
                for device in node.devices:
                    yield node, device

    def open_on(self, node_key: str) -> list[Finding]:
        """Return a node's open findings."""
        return [self.open[id_] for id_ in sorted(self._open_by_node.get(node_key, ()))]

    def _drop_node(self, key: str) -> None:
        state = self.nodes.pop(key)
        for listener in self.on_node_changed + self.on_node:
            listener(state, None)

    def _apply_state(self, state: NodeState) -> None:
        key = state.key
        old = self.nodes.get(key)
        if old is not None and state.offset < old.offset:
            return
        self.nodes[key] = state
        quiet = old is not None and is_heartbeat(old, state)
        for listener in self.on_node if quiet else self.on_node_changed + self.on_node:
            listener(old, state)
        if key in self._open_by_node:
            for finding in self.open_on(key):
                if self._resolved_by_state(finding):
                    self._store(self._as_resolved(finding))

    def _apply_finding(self, finding: Finding) -> None:
        held = self.open.get(finding.id) or self.resolved.get(finding.id)
        if held is not None and _order(finding) < _order(held):
            return
        if finding.resolved_at_ms is None and self._resolved_by_state(finding):
            if held is not None and held.resolved_at_ms is not None:
                return
            finding = self._as_resolved(finding)
        if finding != held:
            self._store(finding)

    def _resolved_by_state(self, finding: Finding) -> bool:
        """Whether the node's state is at least as new as the finding, and does not list it."""
        state = self.nodes.get(f"{finding.cluster}/{finding.node}")
        return (
            state is not None
            and finding.offset is not None
            and finding.offset <= state.offset
            and finding.id not in state.open_findings
        )

    def _as_resolved(self, finding: Finding) -> Finding:
        sampled_at_ms = self.nodes[f"{finding.cluster}/{finding.node}"].sampled_at_ms
        return replace(finding, resolved_at_ms=max(finding.updated_at_ms, sampled_at_ms or 0))

    def _store_declared(self, finding: Finding) -> None:
        self._store(finding)
        for listener in self.on_declared:
            listener(finding)

    def _store(self, finding: Finding) -> None:
        key = f"{finding.cluster}/{finding.node}"
        if finding.resolved_at_ms is None:
            self.resolved.pop(finding.id, None)
            self._resolved_ms.pop(finding.id, None)
            self.open[finding.id] = finding
            self._open_by_node[key].add(finding.id)
        else:
            self.open.pop(finding.id, None)
            self.resolved[finding.id] = finding
            self._resolved_ms[finding.id] = self.now_ms()
            self._open_by_node[key].discard(finding.id)
            if not self._open_by_node[key]:
                del self._open_by_node[key]
        for listener in self.on_finding:
            listener(finding)


def _first_open(incidents: Iterable[Incident]) -> Incident | None:
    return next((i for i in incidents if i.resolved_at_ms is None and i.cause != STRAGGLER), None)


def _order(finding: Finding) -> int:
    return finding.updated_at_ms if finding.offset is None else finding.offset
