"""A simulated node, and the messages that its agent and the cluster agent would send."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from gpuwarden_agent.simulator import profiles
from gpuwarden_agent.simulator.faults import HEALTHY, SimulatedFault
from gpuwarden_agent.simulator.hardware import MIG_MEMORY_MIB, PRODUCT_LABEL, Model
from gpuwarden_agent.simulator.jobs import SimulatedJob, made_up_uuid
from gpuwarden_schemas import (
    GpuSample,
    Holder,
    HolderFacts,
    JobOutcome,
    MigSample,
    NodeFacts,
    NodeSample,
)

CLUSTER = "simulated"

NodeMessage = NodeSample | NodeFacts | JobOutcome

_FACTS_EVERY_MS = 300_000
_JITTER_LEVELS = 12
# A silent node is forgotten after an hour, so it comes back for a while before that.
_OUTAGE_MINUTES, _OUTAGE_EVERY_MINUTES = 55, 60


@dataclass(slots=True)
class SimulatedPod:
    """One replica of a job, on some of its node's devices. Only the first `working` do any work."""

    job: SimulatedJob
    devices: Sequence[int]
    replica: int = 0
    working: int | None = None
    run: int | None = None
    facts: HolderFacts | None = None


@dataclass(slots=True)
class SimulatedNode:
    """With `mig`, each GPU has those instances, and devices are numbered through all of them.

    A node with `life_minutes` is replaced that often by one with a new name and new GPUs.
    """

    name: str
    model: Model
    gpus: int
    pods: list[SimulatedPod] = field(default_factory=list)
    faults: list[SimulatedFault] = field(default_factory=list)
    mig: tuple[str, ...] = ()
    time_slices: int = 1
    drain_blockers: tuple[str, ...] = ()
    silent_from_minute: float = math.inf
    life_minutes: float | None = None
    _name_now: str = ""
    _uuids: list[str] = field(default_factory=list)
    _energy_millijoules: list[int] = field(default_factory=list)
    _holders: list[tuple[Holder, ...]] = field(default_factory=list)
    _facts_due_ms: int = 0

    def step(
        self, at_ms: int, interval_ms: int, minute: float, random: Random
    ) -> Iterator[NodeMessage]:
        name = self.name
        if self.life_minutes is not None:
            name += f"-{int(minute // self.life_minutes) % 0x10000:04x}"
        if name != self._name_now:
            if self._name_now:
                yield replace(self._facts(at_ms), removed=True, holders=())
            self._boot(name, random)
        yield from self._schedule(at_ms, minute)
        if at_ms >= self._facts_due_ms:
            self._facts_due_ms = at_ms + int(_FACTS_EVERY_MS * random.uniform(0.6, 1))
            yield self._facts(at_ms)
        silent_minutes = minute - self.silent_from_minute
        if silent_minutes < 0 or silent_minutes % _OUTAGE_EVERY_MINUTES > _OUTAGE_MINUTES:
            yield NodeSample(
                cluster=CLUSTER,
                node=name,
                at_ms=at_ms,
                interval_ms=interval_ms,
                source=self.model.source,
                gpus=self._sample(interval_ms, minute, random),
                agent_id=self._uuids[0][-12:],
                lists_all_gpus=True,
            )

    def _boot(self, name: str, random: Random) -> None:
        self._name_now = name
        salt = random.random()
        self._uuids = [f"GPU-{made_up_uuid(salt, index)}" for index in range(self.gpus)]
        self._energy_millijoules = [random.randrange(10**11) for _ in range(self.gpus)]
        self._holders = [()] * (self.gpus * max(1, len(self.mig)))
        self._facts_due_ms = 0
        for pod in self.pods:
            pod.run = pod.facts = None

    def _schedule(self, at_ms: int, minute: float) -> Iterator[JobOutcome]:
        """Start and end pods, and yield the outcomes of those that ended."""
        for pod in self.pods:
            run = pod.job.run_at(minute)
            if run == pod.run:
                continue
            ends_by_itself = pod.job.run_minutes or pod.job.once
            if pod.facts is not None and pod.run is not None and ends_by_itself:
                yield JobOutcome(
                    cluster=CLUSTER,
                    node=self._name_now,
                    ended_at_ms=at_ms,
                    holder=pod.facts.holder,
                    workload=pod.facts.workload,
                    result=pod.job.result(pod.run),
                    team=pod.job.team,
                )
            pod.run, pod.facts = run, None if run is None else self._pod_facts(pod, run)
            self._facts_due_ms = 0
            for device in pod.devices:
                self._holders[device] = tuple(
                    p.facts.holder for p in self.pods if p.facts and device in p.devices
                )

    def _pod_facts(self, pod: SimulatedPod, run: int) -> HolderFacts:
        return HolderFacts(
            holder=pod.job.holder(run, pod.replica),
            workload=pod.job.workload(run),
            team=pod.job.team,
            reapable=pod.job.reapable,
            requests=dict(Counter(map(self._resource, pod.devices))),
            restartable=pod.job.kind == "Deployment",
        )

    def _resource(self, device: int) -> str:
        if self.mig:
            return f"nvidia.com/mig-{self.mig[device % len(self.mig)]}"
        return "nvidia.com/gpu"

    def _facts(self, at_ms: int) -> NodeFacts:
        devices = range(len(self._holders) * self.time_slices)
        return NodeFacts(
            cluster=CLUSTER,
            node=self._name_now,
            at_ms=at_ms,
            scheduler="kubernetes",
            price_usd_per_hour=self.model.usd_per_hour * self.gpus,
            price_source="simulated",
            physical_gpus=self.gpus,
            allocatable=dict(Counter(map(self._resource, devices))),
            labels={PRODUCT_LABEL: self.model.product},
            holders=tuple(pod.facts for pod in self.pods if pod.facts),
            node_pool="gpus",
            consolidate_after_seconds=60,
            drain_blockers=self.drain_blockers,
        )

    def _sample(self, interval_ms: int, minute: float, random: Random) -> tuple[GpuSample, ...]:
        loads = self._loads(minute, random)
        per_gpu = max(1, len(self.mig))
        gpus = []
        for index, uuid in enumerate(self._uuids):
            load, holders = loads[index * per_gpu], self._holders[index * per_gpu]
            self._energy_millijoules[index] += int((load.power_watts or 0) * interval_ms)
            gpus.append(
                replace(
                    load,
                    uuid=uuid,
                    index=index,
                    energy_millijoules=self._energy_millijoules[index],
                    counters=HEALTHY,
                    holders=holders,
                    process_count=len(holders),
                )
            )
            if self.mig:
                self._partition(gpus[-1], loads, index * per_gpu)
        for fault in self.faults:
            fault.apply(gpus[fault.gpu], minute)
        return tuple(gpus)

    def _loads(self, minute: float, random: Random) -> list[GpuSample]:
        """Return each device's readings. On a shared GPU the last pod's stand for all."""
        free = profiles.readings(profiles.FREE, self.model)
        loads = [free[int(random.random() * profiles.LEVELS)]] * len(self._holders)
        for pod in self.pods:
            if pod.facts is None:
                continue
            choices = profiles.readings(pod.job.profile_at(minute), self.model)
            level = pod.job.level_at(minute) * (profiles.LEVELS - _JITTER_LEVELS)
            for position, device in enumerate(pod.devices):
                if position == pod.working:
                    choices = profiles.readings(profiles.UNTOUCHED, self.model)
                loads[device] = choices[int(level + random.random() * _JITTER_LEVELS)]
        return loads

    def _partition(self, gpu: GpuSample, loads: list[GpuSample], first: int) -> None:
        instances = []
        for offset, profile in enumerate(self.mig):
            load, total_mib = loads[first + offset], MIG_MEMORY_MIB[profile]
            used_ratio = (load.memory_used_mib or 0) / self.model.memory_mib
            instances.append(
                MigSample(
                    id=offset + 1,
                    profile=profile,
                    uuid=f"MIG-{gpu.uuid[4:-1]}{offset}",
                    engine_ratio=load.engine_ratio,
                    sm_ratio=load.sm_ratio,
                    tensor_ratio=load.tensor_ratio,
                    dram_ratio=load.dram_ratio,
                    fp64_ratio=load.fp64_ratio,
                    memory_used_mib=float(round(used_ratio * total_mib)),
                    memory_total_mib=float(total_mib),
                    process_count=len(self._holders[first + offset]),
                    holders=self._holders[first + offset],
                )
            )
        gpu.instances = tuple(instances)
        gpu.gpu_util_percent = gpu.holders = None
