"""Slurm jobs as holders: by their processes' cgroups, and by what Slurm allocated."""

from collections.abc import Mapping

from gpuwarden_agent.holders.allocations import Allocations, AllocationTracker
from gpuwarden_agent.holders.claims import Claims, DeviceRef, devices, unavailable
from gpuwarden_agent.holders.processes import Process
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_schemas import Holder

_Order = tuple[DeviceRef, ...]
_Seen = dict[str, set[DeviceRef]]


class JobHolders:
    def __init__(self, tracker: AllocationTracker) -> None:
        self.tracker = tracker
        self._proven: _Order | None = None
        self._holders: dict[str, Holder] = {}

    async def claims(
        self, reading: NodeReading, processes: Mapping[DeviceRef, list[Process]]
    ) -> Claims | None:
        """Return None if there is no sign of Slurm."""
        in_jobs = [(device, p) for device, found in processes.items() for p in found if p.job]
        await self.tracker.update(frozenset(process.job for _, process in in_jobs))
        if not self.tracker.known:
            return unavailable(reading)
        allocations = self.tracker.current
        if allocations is None and not in_jobs:
            return None
        jobs = allocations.jobs if allocations else {}
        # A job can be renamed while it runs, and must stay the same holder.
        self._holders = {id: self._holders.get(id) or job.holder for id, job in jobs.items()}
        claims = Claims(alive=set(self._holders.values()))
        seen: _Seen = {}
        for device, process in in_jobs:
            if allocations and (job := allocations.find(process.job)):
                claims.add(device, self._holders[job.id])
                seen.setdefault(job.id, set()).add(device)
            elif allocations and process.job not in allocations.asked:
                claims.doubtful.add(device)  # The query is still running.
            else:
                claims.add(device, Holder(kind="job", name=process.job, user=process.holder.user))
        if allocations:
            self._add_allocated(claims, reading, allocations, seen)
        return claims

    def _add_allocated(
        self, claims: Claims, reading: NodeReading, allocations: Allocations, seen: _Seen
    ) -> None:
        places = {id: allocations.indexes(job) for id, job in allocations.jobs.items()}
        hidden = allocations.unexplained
        numbered = {id: indexes for id, indexes in places.items() if indexes is not None}
        numberings = self._numberings(reading, allocations, numbered, seen)
        if not numberings or hidden is None or len(numbered) < len(places):
            unseen = any(len(seen.get(id, ())) < len(indexes) for id, indexes in numbered.items())
            if unseen or hidden != frozenset() or len(numbered) < len(places):
                claims.doubtful |= devices(reading)
            return
        for id, indexes in numbered.items():
            readings = [{order[index] for index in indexes} for order in numberings]
            for device in set.intersection(*readings):
                claims.add(device, self._holders[id])
            claims.doubtful |= set.union(*readings)
        claims.doubtful |= {order[index] for order in numberings for index in hidden}

    def _numberings(
        self,
        reading: NodeReading,
        allocations: Allocations,
        places: dict[str, frozenset[int]],
        seen: _Seen,
    ) -> list[_Order]:
        """Return the numberings that Slurm may be using, given where jobs' processes are."""
        count = len(reading.gpus)
        highest = max(frozenset().union(allocations.unexplained or (), *places.values()), default=0)
        if allocations.node.gpu_count != count or highest >= count:
            return []
        fitting = [
            order
            for order in _possible_numberings(reading)
            if all(
                seen.get(id, set()) <= {order[index] for index in indexes}
                for id, indexes in places.items()
                if indexes
            )
        ]
        if len(fitting) == 1:
            self._proven = fitting[0]
        return [order for order in fitting if order == self._proven] or fitting


def _possible_numberings(reading: NodeReading) -> set[_Order]:
    """Slurm numbers GPUs as NVML does if it detects them itself, and else by /dev/nvidiaN."""
    if any(gpu.instances for gpu in reading.gpus):
        return set()
    by_index = {gpu.uuid: gpu.index for gpu in reading.gpus if gpu.index is not None}
    uuids = [gpu.uuid for gpu in reading.gpus]
    return {
        tuple(DeviceRef(uuid) for uuid in sorted(uuids, key=numbers.__getitem__))
        for numbers in (by_index, reading.minors)
        if all(uuid in numbers for uuid in uuids)
    }
