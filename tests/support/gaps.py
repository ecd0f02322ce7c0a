"""Fleets drawn as text, for fragmentation.

    scene = Scene()
    scene.node("a", "..bbi!", restartable="b")  # Two free GPUs, workloads b and i, a CRIT GPU.
    scene.wait("train", 8)
    scene.answer().waiting[0].plan

A letter is a GPU of the Deployment of that name, which has one pod on each node. The workloads
named in `Scene(idle=...)` are idle, and all others busy.
"""

from collections import Counter

from msgspec.structs import replace

from gpuwarden_schemas import (
    Demand,
    DeviceState,
    Holder,
    HolderFacts,
    Holding,
    NodeFacts,
    NodeState,
    PendingRequest,
    Requirement,
    Workload,
)
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.analysis import Analyser
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings
from gpuwarden_sinks.fragmentation.supply import Snapshot

GPU = "nvidia.com/gpu"
MINUTE_MS = 60_000


def workload(name):
    return Workload(kind="Deployment", name=name, namespace="ml")


def holder(name):
    return Holder(kind="pod", name=name, namespace="ml", uid=f"uid-{name}")


def selecting(**labels):
    return (tuple(Requirement(key=k, operator="In", values=(v,)) for k, v in labels.items()),)


class Scene:
    def __init__(self, idle="ijk", reapable="ijk", **settings):
        self.now_ms = 1_767_225_600_000
        self.fleet = Fleet(lambda: self.now_ms)
        self.fleet.set_caught_up(True)
        self.settings = FragmentationSettings(**settings)
        self.analyser = Analyser(self.settings)
        self.requests = []
        self._idle, self._reapable = idle, reapable

    def node(
        self,
        name,
        drawing,
        *,
        restartable="",
        node_terms=None,
        claims=None,
        resource=GPU,
        islands=None,
        device=None,
        silent=False,
        **facts,
    ):
        """`claims` is the drawing by the scheduler's facts, where those differ from samples."""
        devices = tuple(
            self._device(name, index, mark, islands[index] if islands else None, device or {})
            for index, mark in enumerate(drawing)
        )
        holders = tuple(
            HolderFacts(
                holder=holder(f"{mark}-{name}"),
                workload=workload(mark),
                requests={resource: count},
                restartable=mark in restartable,
                node_terms=(node_terms or {}).get(mark, ()),
            )
            for mark, count in Counter(drawing if claims is None else claims).items()
            if mark.isalpha()
        )
        facts = {"allocatable": {resource: len(drawing)}, "holders": holders} | facts
        where = {"cluster": "default", "node": name}
        self.fleet.apply(
            NodeState(
                **where,
                offset=0,
                sampled_at_ms=self.now_ms,
                silent=silent,
                devices=devices,
                facts=NodeFacts(**where, at_ms=self.now_ms, scheduler="kubernetes", **facts),
            )
        )
        return self

    def nodes(self, *drawings, **options):
        for number, drawing in enumerate(drawings):
            self.node(f"n{number}", drawing, **options)
        return self

    def change_device(self, node, index, **fields):
        state = self.fleet.nodes[f"default/{node}"]
        devices = list(state.devices)
        devices[index] = replace(devices[index], **fields)
        self.fleet.apply(replace(state, devices=tuple(devices)))
        return self

    def wait(self, name, count, minutes=15, resource=GPU, pod=None, **fields):
        self.requests.append(
            PendingRequest(
                holder=holder(pod or name),
                workload=workload(name),
                since_ms=self.now_ms - round(minutes * MINUTE_MS),
                resource=resource,
                count=count,
                **fields,
            )
        )
        return self.send_demand()

    def send_demand(self):
        requests = tuple(self.requests)
        self.fleet.apply(Demand(cluster="default", at_ms=self.now_ms, requests=requests))
        return self

    def analysis(self):
        return self.analyser.analyse(Snapshot(self.fleet))

    def answer(self):
        return self.analysis().report

    def _device(self, node, index, mark, island, fields):
        held = mark.isalpha()
        holding = Holding(
            holder=holder(f"{mark}-{node}"),
            workload=workload(mark),
            since_ms=0,
            reapable=mark in self._reapable,
        )
        return DeviceState(
            uuid=f"GPU-{node}-{index}",
            index=index,
            verdict="free" if not held else "idle" if mark in self._idle else "busy",
            reason="active" if held else "no_holder",
            verdict_since_ms=0,
            health="CRIT" if mark == "!" else "OK",
            gpu_share=1,
            samples=1,
            holdings=(holding,) if held else (),
            nvlink_island=island,
            **{"model": "H100"} | fields,
        )
