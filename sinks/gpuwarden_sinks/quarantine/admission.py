"""Decides which nodes enter quarantine, within the breaker's limit."""

from msgspec.structs import replace

from gpuwarden_common.text import counted
from gpuwarden_schemas import Incident, NodeState
from gpuwarden_sinks.actions.breaker import share_limit
from gpuwarden_sinks.actions.leadership import Leadership
from gpuwarden_sinks.quarantine.evidence import fault_of, live_state
from gpuwarden_sinks.quarantine.nodes import Nodes
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from gpuwarden_sinks.quarantine.store import QuarantineRecord, QuarantineStore
from gpuwarden_sinks.server.service import ServerContext

_NODES_MAX = 1000
"""The Lease lists them, and has room for only so many."""
_RESET = "Check the nodes, then run `gpuwarden quarantine reset-breaker`."


class Admission:
    def __init__(
        self,
        server: ServerContext,
        settings: QuarantineSettings,
        store: QuarantineStore,
        nodes: Nodes,
        leadership: Leadership,
    ) -> None:
        self._fleet = server.fleet
        self._cluster = server.cluster
        self._settings = settings
        self._store = store
        self._nodes = nodes
        self._leadership = leadership
        self._replayed: set[str] = set()
        """Nodes whose fault came from a replay. It stays latched when live samples follow."""
        self._marked: set[str] = set()
        """Nodes that the cluster agent reports as cordoned by gpuwarden."""
        if settings.steps:
            self._fleet.on_node.append(self._notice)

    def limit(self) -> int:
        nodes = (node for node in self._fleet.nodes.values() if node.cluster == self._cluster)
        count = sum(not (node.facts and node.facts.removed) for node in nodes)
        return share_limit(count, self._settings.breaker_ratio, _NODES_MAX)

    def candidates(self) -> list[Incident]:
        """Return the open incidents of nodes that have a CRIT GPU and no record, oldest first."""
        for record in list(self._store.records.values()):
            state = self._fleet.nodes.get(f"{self._cluster}/{record.id}")
            if record.phase == "left_alone" and not fault_of(state):
                self._store.write(drop=record)
        found = [each for each in self._fleet.incidents.values() if self.is_candidate(each)]
        return sorted(found, key=lambda incident: incident.opened_at_ms)

    def is_candidate(self, incident: Incident) -> bool:
        key = f"{incident.cluster}/{incident.node}"
        return (
            incident.cluster == self._cluster
            and incident.node not in self._store.records
            and self._fleet.incident_on(key) is incident
            and bool(fault_of(self._fleet.nodes.get(key)))
        )

    async def admit(self, incident: Incident) -> bool:
        """Record the intent to quarantine a node, or why not. This does not touch the node."""
        store, name, key = self._store, incident.node, f"{self._cluster}/{incident.node}"
        fault = fault_of(self._fleet.nodes.get(key))
        record = QuarantineRecord(
            id=name, incident=incident.id, since_ms=self._fleet.now_ms(), reason=fault
        )
        if name in self._replayed:
            entry = store.entry("refused", "The fault came from a replay.", record)
            store.write(replace(record, phase="left_alone"), entries=[entry])
        elif not fault_of(live_state(self._fleet, key)):
            store.refuse(f"Node {name} has no recent sample that shows the fault.", record)
        elif store.breaker.tripped_at_ms is not None:
            store.refuse(f"The quarantine breaker has tripped. {_RESET}", record)
        elif (node := await self._nodes.read(name)) is None:
            store.refuse(f"The scheduler has no node called {name}.", record)
        elif node.opted_out:
            store.refuse(f"Node {name} has opted out of quarantine.", record)
        else:
            needs_person = incident.repeats > 0
            return await self._count(replace(record, uid=node.uid, needs_person=needs_person))
        return False

    def unrecorded(self) -> list[str]:
        """Return the nodes that have our cordon and no record, as after a lost disk."""
        return sorted(self._marked - self._store.records.keys())

    async def adopt(self, name: str) -> None:
        """Its history is unknown, so it waits for a person."""
        if (node := await self._nodes.read(name)) is None or not node.ours:
            self._marked.discard(name)
            return
        record = QuarantineRecord(
            id=name,
            incident="",
            since_ms=self._fleet.now_ms(),
            reason="Another server, or one whose disk was lost, cordoned it",
            uid=node.uid,
            needs_person=True,
            steps=("cordon",),
            seen_cordoned=True,
        )
        entry = self._store.entry("quarantined", f"{record.reason}.", record)
        self._store.write(record, entries=[entry])

    async def _count(self, record: QuarantineRecord) -> bool:
        store, now_ms, limit = self._store, self._fleet.now_ms(), self.limit()
        reset_at_ms = store.breaker.reset_at_ms
        counting = {each.id for each in store.quarantined() if each.since_ms > reset_at_ms}
        counting |= store.breaker.recent(now_ms, self._settings).keys()
        if admitted := len(counting | {record.id}) <= limit:
            # Reaching the limit does not trip this breaker. Only a node beyond it does.
            breaker = store.breaker.with_stop(record.id, limit + 1, now_ms, self._settings)
            record = replace(record, since_ms=breaker.stops[record.id])
            text = f"Node {record.id} enters quarantine: {record.reason}."
            if record.needs_person:
                text += " It has failed before, so it will wait for a person."
        else:
            breaker = replace(store.breaker, tripped_at_ms=max(now_ms, reset_at_ms + 1))
            text = (
                f"Node {record.id} stays in service: the quarantine breaker has tripped at its "
                f"limit of {counted(limit, 'node')}. {_RESET}"
            )
        # This fails if another server has taken over, and then nothing is recorded or done.
        await self._leadership.save_breaker(breaker)
        entry = store.entry("quarantined" if admitted else "breaker_tripped", text, record)
        records = [record] if admitted else []
        store.write(*records, breaker=breaker, entries=[entry])
        return admitted

    def _notice(self, _: NodeState | None, node: NodeState | None) -> None:
        if node is None or node.cluster != self._cluster:
            return
        if node.facts and node.facts.cordoned_by == "gpuwarden":
            self._marked.add(node.node)
        if node.replayed and fault_of(node):
            self._replayed.add(node.node)
        elif node.node in self._replayed and not fault_of(node):
            self._replayed.remove(node.node)
