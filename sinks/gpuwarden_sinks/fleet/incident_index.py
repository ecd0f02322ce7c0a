"""Finds the incident that covers a node, a workload or a finding, without walking them all."""

from collections import defaultdict
from typing import Final

from gpuwarden_schemas import Finding, Incident, Victim
from gpuwarden_sinks.fleet.kinds import KINDS

STRAGGLER: Final = "straggler"
NODE_DIED: Final = "node_died"

# A waste finding outlives its cause, until the holder's window has filled with work again.
_COVERED_AFTER_MS: Final = 900_000


def device_name(uuid: str, instance: int | None) -> str:
    """Return a device as `Victim.devices` names it."""
    return uuid if instance is None else f"{uuid}/{instance}"


class IncidentIndex:
    """The open and lately resolved incidents."""

    def __init__(self) -> None:
        self.by_id: dict[str, Incident] = {}
        self._ids: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        self._victims: dict[str, dict[str, list[Victim]]] = {}

    def put(self, incident: Incident) -> None:
        self.remove(incident.id)
        self.by_id[incident.id] = incident
        for key in _keys(incident):
            self._ids[key].add(incident.id)
        by_node = self._victims[incident.id] = {}
        for victim in incident.victims:
            by_node.setdefault(victim.node, []).append(victim)

    def remove(self, id_: str) -> None:
        if (incident := self.by_id.pop(id_, None)) is not None:
            del self._victims[id_]
            for key in _keys(incident):
                self._ids[key].discard(id_)
                if not self._ids[key]:
                    del self._ids[key]

    def find(self, *key: str) -> list[Incident]:
        """Return the incidents under one of the keys of `_keys`, the oldest first."""
        found = [self.by_id[id_] for id_ in self._ids.get(key, ())]
        return sorted(found, key=lambda incident: (incident.since_ms, incident.id))

    def covering(self, finding: Finding, now_ms: int) -> Incident | None:
        if found := self.find("finding", finding.id):
            return found[-1]
        if not KINDS[finding.kind].is_waste or finding.workload is None:
            return None
        device = device_name(finding.uuid or "", finding.instance)
        for incident in reversed(self.find("workload", finding.cluster, finding.workload.key)):
            for victim in self._victims[incident.id].get(finding.node or "", ()):
                if device in victim.devices and (
                    victim.to_ms is None
                    or finding.since_ms < victim.to_ms > now_ms - _COVERED_AFTER_MS
                ):
                    return incident
        return None


def _keys(incident: Incident) -> set[tuple[str, ...]]:
    return {
        ("node", f"{incident.cluster}/{incident.node}"),
        *(("finding", fault.finding) for fault in incident.faults if fault.finding),
        *(("workload", incident.cluster, each.workload.key) for each in incident.workloads),
    }
