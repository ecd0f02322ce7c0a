"""Names the holders of a node's devices, by whichever methods the node has."""

import logging
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuwarden_agent.holders.allocations import AllocationTracker
from gpuwarden_agent.holders.claims import Claims, DeviceRef, devices, loads, unavailable
from gpuwarden_agent.holders.jobs import JobHolders
from gpuwarden_agent.holders.labels import LabelHolders
from gpuwarden_agent.holders.pods import PodHolders
from gpuwarden_agent.holders.processes import Process, ProcessTable
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_common.limits import HOLDERS_PER_DEVICE_MAX
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.shell import Shell, ShellError
from gpuwarden_schemas import GpuSample, Holder, Load, MigSample

log = logging.getLogger(__name__)

_NOTICEABLE_MIB = 32

_Holders = tuple[Holder, ...] | None


class HolderFinder:
    """Tries the methods in order. For each device, the first to name a holder or fail wins.

    `methods` lists those that took part last time.
    """

    def __init__(
        self,
        pods: PodHolders | None,
        jobs: JobHolders,
        labels: LabelHolders,
        processes: ProcessTable,
    ) -> None:
        self.methods: tuple[str, ...] = ()
        self._pods = pods
        self._jobs = jobs
        self._labels = labels
        self._processes = processes
        self._problem_log = ProblemLog(log)
        self._last: dict[DeviceRef, _Holders] = {}

    @classmethod
    def for_node(cls, node: str, shell: Shell, kubelet_socket: str) -> "HolderFinder":
        pods = None if shell.host else PodHolders(kubelet_socket)
        jobs = JobHolders(AllocationTracker(node, shell))
        return cls(pods, jobs, LabelHolders(), ProcessTable(shell))

    @property
    def problems(self) -> list[str]:
        logs = [self._pods.problem_log] if self._pods else []
        logs += [self._jobs.tracker.problem_log, self._problem_log]
        return [each.reason for each in logs if each.reason]

    async def with_holders(self, reading: NodeReading) -> tuple[GpuSample, ...]:
        processes = await self._processes_by_device(reading)
        layers = await self._schedulers(reading, processes or {})
        if processes is not None:
            layers["processes"] = _process_claims(reading, processes, alone=not layers)
        self.methods = tuple(layers)
        asked = list(layers.values()) or [unavailable(reading)]
        now = {device: self._decide(device, asked) for device in devices(reading)}
        self._last = {
            device: self._last.get(device) if holders is None else holders
            for device, holders in now.items()
        }
        gpus = tuple(_labelled(gpu, now) for gpu in reading.gpus)
        for gpu in gpus:
            for load in gpu.instances or (gpu,):
                if load.holders == () and (load.memory_used_mib or 0) >= _NOTICEABLE_MIB:
                    load.services_only = await self._services_only(gpu.uuid, load, reading)
        return gpus

    async def close(self) -> None:
        if self._pods:
            self._pods.close()
        await self._jobs.tracker.close()

    async def _services_only(self, uuid: str, load: Load, reading: NodeReading) -> bool:
        if load.process_count is None or reading.processes is None:
            return False
        device = DeviceRef(uuid, load.id if isinstance(load, MigSample) else None)
        if pids := [p.pid for p in reading.processes if (p.uuid, p.instance) == device]:
            return all(map(self._processes.is_service, pids))
        return load.process_count == 0 and await self._processes.has_display_server()

    async def _schedulers(
        self, reading: NodeReading, processes: Mapping[DeviceRef, list[Process]]
    ) -> dict[str, Claims]:
        pods = await self._pods.claims(reading) if self._pods else None
        jobs = await self._jobs.claims(reading, processes)
        labels = self._labels.claims(reading)
        if labels and self._pods and self._pods.has_answered:
            # Labels lag, and name one pod of a shared GPU. They only resolve an ambiguous id.
            if pods and pods.alive is not None:
                known = {(pod.namespace, pod.name): pod for pod in pods.alive}
                for device in pods.doubtful:
                    for named in labels.held.get(device, ()):
                        if pod := known.get((named.namespace, named.name)):
                            pods.add(device, pod)
            labels = None
        elif labels:
            pods = None
        layers = {"kubelet": pods, "slurm": jobs, "labels": labels}
        return {name: claims for name, claims in layers.items() if claims}

    async def _processes_by_device(
        self, reading: NodeReading
    ) -> dict[DeviceRef, list[Process]] | None:
        if reading.processes is None:
            return None
        try:
            described = await self._processes.describe({each.pid for each in reading.processes})
        except ShellError as error:
            self._problem_log.report(str(error))
            return None
        self._problem_log.clear()
        listed = devices(reading)
        found: dict[DeviceRef, list[Process]] = {}
        for each in reading.processes:
            if (process := described.get(each.pid)) and not self._processes.is_service(each.pid):
                device = DeviceRef(each.uuid, each.instance)
                if device not in listed:
                    device = DeviceRef(each.uuid)
                found.setdefault(device, []).append(process)
        return found

    def _decide(self, device: DeviceRef, layers: Iterable[Claims]) -> _Holders:
        for claims in layers:
            if held := claims.held.get(device):
                ordered = sorted(held, key=lambda h: (h.namespace, h.name, h.uid))
                return tuple(ordered[:HOLDERS_PER_DEVICE_MAX])
            if device in claims.doubtful:
                # After a failed lookup the last holders are kept, so first drop those that ended.
                last = self._last.get(device)
                ended = last and claims.alive is not None and claims.alive.isdisjoint(last)
                return () if ended else None
        return ()


def _process_claims(
    reading: NodeReading, processes: Mapping[DeviceRef, list[Process]], alone: bool
) -> Claims:
    claims = Claims()
    for device, found in processes.items():
        for process in found:
            # A pod that the kubelet does not list is usually one that is shutting down.
            if alone or not process.in_pod:
                claims.add(device, process.holder)
    if alone:
        for device, load in loads(reading):
            # A GPU that did not answer lists no process, and one in MIG mode may not say where.
            if load.process_count is None or DeviceRef(device.uuid) in processes:
                claims.doubtful.add(device)
    return claims


def _labelled(gpu: GpuSample, holders: Mapping[DeviceRef, _Holders]) -> GpuSample:
    if not gpu.instances:
        return replace(gpu, holders=holders[DeviceRef(gpu.uuid)])
    instances = (replace(i, holders=holders[DeviceRef(gpu.uuid, i.id)]) for i in gpu.instances)
    return replace(gpu, holders=None, instances=tuple(instances))
