"""Takes one quarantined node through its steps, and back into service."""

from msgspec.structs import replace

from gpuwarden_common.kubernetes.errors import Conflict, KubernetesError
from gpuwarden_common.text import duration, moment
from gpuwarden_schemas import Holder
from gpuwarden_sinks.quarantine.evidence import fault_of, live_state, victim_pods
from gpuwarden_sinks.quarantine.models import Action, QuarantineEntry
from gpuwarden_sinks.quarantine.nodes import LiveNode, Nodes
from gpuwarden_sinks.quarantine.settings import QuarantineSettings, Step
from gpuwarden_sinks.quarantine.store import QuarantineRecord, QuarantineStore
from gpuwarden_sinks.server.service import ServerContext

_ACKNOWLEDGEMENT_LAPSES_MS = 300_000
"""An acknowledgement that leaves a GPU CRIT for this long no longer returns the node."""


class Steps:
    """Each call reads the node first and does only what is missing, so a crash repeats nothing."""

    def __init__(
        self,
        server: ServerContext,
        settings: QuarantineSettings,
        store: QuarantineStore,
        nodes: Nodes,
    ) -> None:
        self._fleet = server.fleet
        self._cluster = server.cluster
        self._settings = settings
        self._store = store
        self._nodes = nodes
        self.healthy_since_ms: dict[str, int] = {}
        """Not stored, because a server cannot vouch for the time in which it was down."""

    async def advance(self, name: str) -> None:
        node = await self._nodes.read(name)
        record = self._store.records[name]
        if node is None or node.uid != record.uid:
            text = f"Node {name} was removed or replaced, so its quarantine is over."
            self._finish(record, self._store.entry("left_alone", text, record), forget=True)
        elif ending := record.ending or self._overruled(record, node) or self._recovered(record):
            await self.end(record, node, ending)
        else:
            await self._hold(record, node)

    async def end(self, record: QuarantineRecord, node: LiveNode, ending: QuarantineEntry) -> None:
        returning = ending.action == "returned"
        if returning and (node.ours or node.condition) and self.release_refusal(record.id):
            # The fault came back, or the evidence grew old, since the return was decided.
            self._store.write(replace(record, ending=None))
            return
        self._store.write(replace(record, ending=ending))
        await self._nodes.restore(node, uncordon=returning and not node.opted_out)
        if returning and node.cordoned and (node.opted_out or not node.ours):
            text = f"{ending.reason} It stays cordoned, because a person wants it so."
            ending = replace(ending, reason=text)
        self._finish(record, ending, forget=returning)

    def release_refusal(self, name: str) -> str | None:
        if (state := live_state(self._fleet, self._key(name))) is None:
            return f"Node {name} has no recent sample to show that it is healthy. Check its agent."
        if fault := fault_of(state):
            if any(device.row_remap_failed for device in state.devices):
                return f"{fault}. A failed row remap cannot be acknowledged. Replace that GPU."
            return f"{fault}. Reset or replace it, then run `gpuwarden ack {name}`."
        return None

    def waits_for(self, record: QuarantineRecord) -> str:
        if refusal := self.release_refusal(record.id):
            return refusal
        if record.needs_person:
            return f"It waits for a person. Check it, then run `gpuwarden ack {record.id}`."
        since_ms = self.healthy_since_ms.get(record.id, self._fleet.now_ms())
        return f"If it stays healthy, it returns at {moment(since_ms + self._healthy_ms)}."

    def _overruled(self, record: QuarantineRecord, node: LiveNode) -> QuarantineEntry | None:
        if node.opted_out:
            text = f"Node {node.name} has opted out, so it is left to a person as it is."
        elif (record.seen_cordoned or node.marked) and not node.cordoned:
            text = f"Someone put node {node.name} back in service, so it is left alone."
        else:
            return None
        return self._store.entry("left_alone", text, record)

    def _recovered(self, record: QuarantineRecord) -> QuarantineEntry | None:
        name, now_ms = record.id, self._fleet.now_ms()
        if self.release_refusal(name):
            self.healthy_since_ms.pop(name, None)
            return None
        since_ms = self.healthy_since_ms.setdefault(name, now_ms)
        # Only a later sample shows that the fault stayed away.
        sampled_at_ms = self._fleet.nodes[self._key(name)].sampled_at_ms or 0
        acknowledged_ms = record.acknowledged_at_ms
        if acknowledged_ms < sampled_at_ms <= acknowledged_ms + _ACKNOWLEDGEMENT_LAPSES_MS:
            text = f"Node {name} has left quarantine, because its fault was acknowledged."
            return self._store.entry("returned", text, record, record.acknowledged_by)
        if record.needs_person or now_ms - since_ms < self._healthy_ms:
            return None
        text = (
            f"Node {name} has left quarantine after {duration(self._healthy_ms)} without a fault."
        )
        return self._store.entry("returned", text, record)

    async def _hold(self, record: QuarantineRecord, node: LiveNode) -> None:
        name, settings = record.id, self._settings
        incident = self._fleet.incident_on(self._key(name))
        fault = self._fault(name)
        if fault and incident and incident.id != record.incident:
            # A second fault before the node had returned, so an earlier `ack` no longer counts.
            record = replace(record, incident=incident.id, reason=fault, acknowledged_at_ms=0)
            text = f"Node {name} stays in quarantine until a person has checked it: {fault}."
            entries = [self._store.entry("quarantined", text, record)]
            self._store.write(replace(record, needs_person=True), entries=entries)
        # The cordon comes first, because a restarted job may be about to land here.
        cordoning = settings.cordon and bool(fault) and not node.cordoned
        if cordoning:
            await self._nodes.cordon(node, f"incident {record.incident}: {fault}")
        if cordoning or node.ours:
            self._done(name, "cordon", "cordoned", f"No new work is placed on node {name}.")
        elif node.cordoned and not record.seen_cordoned:
            self._store.write(replace(self._store.records[name], seen_cordoned=True))
        publishing = settings.condition and bool(fault) and node.condition != fault
        if publishing:
            await self._nodes.set_condition(node, fault, self._fleet.now_ms())
        if publishing or node.condition:
            self._done(name, "condition", "condition_set", f"Node {name} shows the fault.")
        if settings.drain and (cordoning or node.cordoned):
            evicting = self._store.records[name].evicting.items()
            pods = {
                uid: Holder(kind="pod", namespace=ns, name=n, uid=uid) for uid, (ns, n) in evicting
            }
            for pod in (pods | {pod.uid: pod for pod in self._victims(name)}).values():
                await self._evict(node, pod)

    async def _evict(self, node: LiveNode, pod: Holder) -> None:
        store, label = self._store, f"{pod.namespace}/{pod.name}"

        def confirm() -> bool:
            """Samples kept coming meanwhile, so look again. Then record the intent."""
            record = store.records[node.name]
            wanted = pod.uid in {each.uid for each in self._victims(node.name)}
            if wanted:
                evicting = record.evicting | {pod.uid: (pod.namespace, pod.name)}
                store.write(replace(record, evicting=evicting))
            return wanted

        try:
            left = await self._nodes.evict(node, pod, confirm)
        except Conflict:
            left = False
        except KubernetesError as error:
            budget = f"A disruption budget does not let pod {label} be evicted yet."
            reason = budget if "DisruptionBudget" in error.causes else str(error)
            store.refuse(reason, store.records[node.name])
            if error.status is None:
                return  # With no answer it may have happened, so the intent stays.
            left = False
        if pod.uid in (record := store.records[node.name]).evicting:
            evicting = {uid: name for uid, name in record.evicting.items() if uid != pod.uid}
            steps = (
                record.steps if "drain" in record.steps or not left else (*record.steps, "drain")
            )
            text = f"Evicted pod {label}, which the fault had stopped."
            entries = [store.entry("evicted", text, record)] if left else []
            store.write(replace(record, evicting=evicting, steps=steps), entries=entries)

    def _victims(self, name: str) -> list[Holder]:
        state = live_state(self._fleet, self._key(name))
        incident = self._fleet.incident_on(self._key(name))
        return victim_pods(state, incident) if state and incident and fault_of(state) else []

    def _done(self, name: str, step: Step, action: Action, text: str) -> None:
        if step not in (record := self._store.records[name]).steps:
            cordoned = record.seen_cordoned or step == "cordon"
            record = replace(record, steps=(*record.steps, step), seen_cordoned=cordoned)
            self._store.write(record, entries=[self._store.entry(action, text, record)])

    def _finish(self, record: QuarantineRecord, ending: QuarantineEntry, *, forget: bool) -> None:
        entries = [replace(ending, at_ms=self._fleet.now_ms())]
        if forget:
            self._store.write(drop=record, entries=entries)
        else:
            self._store.write(replace(record, phase="left_alone", ending=None), entries=entries)
        self.healthy_since_ms.pop(record.id, None)

    def _fault(self, name: str) -> str:
        return fault_of(live_state(self._fleet, self._key(name)))

    def _key(self, name: str) -> str:
        return f"{self._cluster}/{name}"

    @property
    def _healthy_ms(self) -> int:
        return round(self._settings.healthy_seconds * 1000)
