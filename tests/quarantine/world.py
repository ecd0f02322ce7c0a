"""Made-up GPUs, the real engine and decider on a test clock, and servers that quarantine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from prometheus_client import CollectorRegistry

from gpuwarden_schemas import Acknowledgement
from gpuwarden_sinks.api.acknowledging import acknowledge
from gpuwarden_sinks.api.models import AckRequest
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.quarantine.models import Action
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
        self.decider = Decider(self.fleet, Store())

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
        self.server = Quarantine(self.context, settings, *self.connect(), self.decider.note)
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
        self.decider.step()

    async def run(self, seconds=10):
        for _ in range(seconds // 10):
            self.sample()
            await self.server.step()

    def fail(self, node, stops=()):
        """GPU 0 falls off the bus. The GPUs whose indexes are in `stops` do no more work."""
        self.sample(), self.sample()
        self.gpus[node][0].xids = (79,)
        for index in stops:
            self.gpus[node][index].activity = 0.0
        self.sample()

    def repair(self, node):
        """Clear the fault without telling the server, as a reset of the GPU does."""
        at_ms, uuid = self.engine.now_ms, f"GPU-{node}-0"
        self.engine.feed(Acknowledgement(cluster="default", node=node, at_ms=at_ms, uuid=uuid))
        self.decider.step()

    async def ack(self, node):
        await acknowledge(self.context, AckRequest(node, by="ada"))

    @property
    def timeline(self):
        """What quarantine added to the latest incident's timeline."""
        latest = max(self.fleet.incidents.values(), key=lambda incident: incident.since_ms)
        return [entry for entry in latest.timeline if entry.kind in get_args(Action)]

    def actions(self):
        return [entry.action for entry in reversed(self.server.status().log)]

    def last(self):
        return self.server.status().log[0].reason

    def metric(self, name):
        return self.registry.get_sample_value(f"gpuwarden_quarantine_{name}")

    async def _send(self, acknowledgement):
        self.engine.feed(acknowledgement)
