"""Telemetry for tests, and a timeline that feeds it to the real engine.

node = Timeline()
node.run(minutes=30, gpus=[gpu(0.0, pod("hog"), memory_used_mib=1144)])
assert node.verdicts() == ["idle"]
"""

from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_schemas import (
    GpuSample,
    Holder,
    HolderFacts,
    NodeFacts,
    NodeSample,
    NodeUsage,
    Workload,
)
from gpuwarden_sinks.fleet.totals import totals
from gpuwarden_stream.engine.settings import Rules

START_MS = 1_767_225_600_000
MINUTE_MS = 60_000


def pod(name, namespace="ml", uid=""):
    return Holder(kind="pod", name=name, namespace=namespace, uid=uid)


def gpu(activity, *holders, index=0, **readings):
    """A T4 with this engine activity. Pass `holders=None` for an unavailable mapping."""
    defaults = {
        "uuid": f"GPU-{index}",
        "model": "Tesla T4",
        "engine_ratio": activity,
        "holders": holders,
        "memory_used_mib": 0.0,
        "memory_total_mib": 15_094.0,
    }
    return GpuSample(index=index, **defaults | readings)


def sample(at_ms, gpus, node="n1", **fields):
    defaults = {"cluster": "default", "interval_ms": 10_000, "source": "test"}
    return NodeSample(node=node, at_ms=at_ms, gpus=tuple(gpus), **defaults | fields)


def owned(holder, name, kind="Deployment", **fields):
    workload = Workload(kind=kind, name=name, namespace=holder.namespace, uid=f"uid-{name}")
    return HolderFacts(holder=holder, workload=workload, **fields)


def facts(*holders, node="n1", at_ms=START_MS, **fields):
    defaults = {"cluster": "default", "scheduler": "kubernetes"}
    return NodeFacts(node=node, at_ms=at_ms, holders=holders, **defaults | fields)


class Timeline:
    """Nodes that sample every ten seconds. The first sample is at minute 0."""

    def __init__(self, **rules):
        self.pipeline = Pipeline(Rules(**rules))
        self.fleet = self.pipeline.fleet
        self.now_ms = START_MS - 10_000
        self.usage = []
        self.records = []
        self.pipeline.on_usage.append(self.usage.append)
        self.fleet.on_finding.append(self.records.append)

    @property
    def minute(self):
        return (self.now_ms - START_MS) / MINUTE_MS

    def feed(self, *messages):
        for message in messages:
            self.pipeline.feed(message)
        self.pipeline.flush()
        return self

    def step(self, gpus, **fields):
        """One more sample. `gpus` is a list, or a dict of lists by node."""
        self.now_ms += 10_000
        by_node = gpus if isinstance(gpus, dict) else {"n1": gpus}
        return self.feed(*(sample(self.now_ms, g, node, **fields) for node, g in by_node.items()))

    def run(self, minutes, gpus, **fields):
        """Sample for so many minutes more. `gpus` may be a function of the minute."""
        end_ms = max(self.now_ms, START_MS) + round(minutes * MINUTE_MS)
        while self.now_ms < end_ms:
            self.step(gpus(self.minute + 1 / 6) if callable(gpus) else gpus, **fields)
        return self

    def wait(self, minutes):
        """Let ticks pass with no sample."""
        self.now_ms += round(minutes * MINUTE_MS)
        self.pipeline.advance(self.now_ms)
        return self

    def devices(self):
        return [device for _, device in self.fleet.devices()]

    def verdicts(self):
        return [device.verdict for device in self.devices()]

    def totals(self):
        return totals(self.devices())

    def open(self):
        """The open findings as sorted (kind, severity) pairs."""
        return sorted((finding.kind, finding.severity) for finding in self.fleet.open.values())

    def found(self, kind):
        """Every finding of a kind so far, as it last stood."""
        return list({f.id: f for f in self.records if f.kind == kind}.values())

    def rows(self):
        """Every usage row, after closing the spans."""
        self.pipeline.finish()
        return [row for u in self.usage if isinstance(u, NodeUsage) for row in u.holdings]
