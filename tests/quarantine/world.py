"""Made-up GPUs in the real engine on a test clock, with servers that quarantine real nodes."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuwarden_schemas import Acknowledgement, Incident, Victim, Workload
from gpuwarden_sinks.api.acknowledging import acknowledge
from gpuwarden_sinks.api.models import AckRequest
from gpuwarden_sinks.quarantine.service import Quarantine
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import Store
from tests.support import messages

ALL_STEPS = {"condition": True, "cordon": True, "drain": True}


@dataclass
class Gpu:
    activity: float = 0.9
    holders: tuple = ()
    xids: tuple = ()


@dataclass
class World:
    """`connect()` returns the `Nodes` and the `Election` of one more server."""

    connect: object
    gpus: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)
    """More fields for every sample."""

    def __post_init__(self):
        self.engine = messages.Timeline()
        self.fleet = self.engine.fleet
        self.timeline = []

    def add(self, node, gpus=2):
        self.gpus[node] = [Gpu() for _ in range(gpus)]
        return node

    def serve(self, store=None, **settings):
        """Start a server in place of the last one."""
        self.store, self.registry = store or Store(), CollectorRegistry()
        self.context = ServerContext(
            "default", self.fleet, self.store, self.registry, Path(), "", self._send
        )
        settings = QuarantineSettings(**{"healthy_seconds": 60} | settings)
        self.server = Quarantine(self.context, settings, *self.connect(), self._note)
        return self.server

    def sample(self):
        by_node = {
            node: [
                messages.gpu(g.activity, *g.holders, index=i, uuid=f"GPU-{node}-{i}", xids=g.xids)
                for i, g in enumerate(gpus)
            ]
            for node, gpus in self.gpus.items()
        }
        self.engine.step(by_node, **self.fields)
        for gpus in self.gpus.values():
            for gpu in gpus:
                gpu.xids = ()
        for incident in list(self.fleet.incidents.values()):
            devices = self.fleet.nodes[f"{incident.cluster}/{incident.node}"].devices
            if incident.resolved_at_ms is None and all(d.health != "CRIT" for d in devices):
                self.fleet.put_incident(replace(incident, resolved_at_ms=self.engine.now_ms))

    async def run(self, seconds=10):
        for _ in range(seconds // 10):
            self.sample()
            await self.server.step()

    def fail(self, node, victims=(), repeats=0):
        """GPU 0 falls off the bus. `victims` are the indexes of the GPUs that this stops."""
        self.sample()
        self.gpus[node][0].xids = (79,)
        self.sample()
        now_ms = self.engine.now_ms
        incident = Incident(
            id=f"incident-{len(self.fleet.incidents)}",
            cluster=self.fields.get("cluster", "default"),
            node=node,
            cause="xid_79",
            severity="critical",
            summary="",
            since_ms=now_ms,
            opened_at_ms=now_ms,
            updated_at_ms=now_ms,
            repeats=repeats,
            victims=tuple(self._victim(node, index) for index in victims),
        )
        self.fleet.put_incident(incident)

    def repair(self, node):
        """Clear the fault without telling the server, as a reset of the GPU does."""
        at_ms, uuid = self.engine.now_ms, f"GPU-{node}-0"
        self.engine.feed(Acknowledgement(cluster="default", node=node, at_ms=at_ms, uuid=uuid))

    async def ack(self, node):
        await acknowledge(self.context, AckRequest(node, by="ada"))

    def actions(self):
        return [entry.action for entry in reversed(self.server.status().log)]

    def last(self):
        return self.server.status().log[0].reason

    def metric(self, name):
        return self.registry.get_sample_value(f"gpuwarden_quarantine_{name}")

    def _victim(self, node, index):
        (holder,) = self.gpus[node][index].holders
        return Victim(
            node=node,
            devices=(f"GPU-{node}-{index}",),
            holder=holder,
            workload=Workload(kind="Pod", name=holder.name),
            gpu_share=1,
            from_ms=self.engine.now_ms,
        )

    def _note(self, _, entry):
        if entry not in self.timeline:
            self.timeline.append(entry)

    async def _send(self, acknowledgement):
        self.engine.feed(acknowledgement)
