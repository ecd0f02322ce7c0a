"""Keeps a switch of source from looking like something that happened to a GPU."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from msgspec.structs import replace

from gpuwarden_agent.sources import merge
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_agent.sources.kernel_log import KernelLog
from gpuwarden_agent.sources.xids import Xids
from gpuwarden_common.limits import GPUS_PER_NODE_MAX, INSTANCES_PER_GPU_MAX
from gpuwarden_schemas import Counters, GpuSample, MigSample

# Longer than the exporter's 30 s lag at any usual interval.
_CATCH_UP_READS: Final = 12
# For these the value itself is the fault, so it is never offset.
_LEVELS: Final = (
    "ecc_uncorrected_volatile",
    "row_remap_pending",
    "row_remap_failed",
    "pages_retired_corrected",
    "pages_retired_uncorrected",
    "page_retirement_pending",
)
_FIXED: Final = ("index", "slowdown_celsius", "nvlink_island")


@dataclass(slots=True)
class _Counter:
    """One counter's published value, which changes only when one source's own value does."""

    source: str
    raw: int
    value: int
    reads_behind: int = 0

    def follow(self, source: str, raw: int, is_level: bool) -> int | None:
        if source != self.source and raw < self.value and self.reads_behind < _CATCH_UP_READS:
            # It probably lags. Its value would look like a reset, and then for a rise.
            self.reads_behind += 1
            return None
        if is_level:
            self.value = raw
        elif source != self.source or raw < self.raw:
            self.value = min(self.value, raw)
        else:
            self.value += raw - self.raw
        self.source, self.raw, self.reads_behind = source, raw, 0
        return self.value


@dataclass
class _RememberedGpu:
    """What is remembered of one GPU."""

    seen_by: set[str] = field(default_factory=set)
    counters: dict[str, _Counter] = field(default_factory=dict)
    xids: Xids = field(default_factory=Xids)
    fixed: dict[str, Any] = field(default_factory=dict)
    model: str = ""
    serial: str = ""
    minor: int | None = None
    layout: dict[int, tuple[str, str]] = field(default_factory=dict)
    layout_is_whole: bool = False
    sees_instances: set[str] = field(default_factory=set)
    lost: bool = False

    def apply(self, gpu: GpuSample, views: merge.Views, used: set[str]) -> None:
        self.seen_by.update(reading.source for reading, _ in views)
        self._keep_identity(gpu, views)
        self._keep_layout(gpu, views)
        self._keep_counters(gpu, views, used)

    def _keep_identity(self, gpu: GpuSample, views: merge.Views) -> None:
        gpu.model = self.model = gpu.model or self.model
        gpu.serial = self.serial = gpu.serial or self.serial
        answered = merge.has_readings(gpu)
        gpu.lost = self.lost = gpu.lost or (self.lost and not answered)
        for key in _FIXED:
            if (value := getattr(gpu, key)) is not None:
                self.fixed[key] = value
            elif answered or key != "slowdown_celsius":
                setattr(gpu, key, self.fixed.get(key))
        self.minor = next(
            (r.minors[gpu.uuid] for r, _ in views if gpu.uuid in r.minors), self.minor
        )

    def _keep_layout(self, gpu: GpuSample, views: merge.Views) -> None:
        """A source that lists only some instances, or none, leaves the others without readings."""
        self.sees_instances.update(reading.source for reading, view in views if view.instances)
        whole = any(
            merge.knows_layout(reading, view)
            and (reading.source in self.sees_instances or view.gpu_util_percent is not None)
            for reading, view in views
        )
        ids = {instance.id for instance in gpu.instances}
        if not whole and (self.layout_is_whole or not ids) and ids <= self.layout.keys():
            absent = (MigSample(id=id) for id in self.layout.keys() - ids)
            instances = sorted((*gpu.instances, *absent), key=lambda instance: instance.id)
            gpu.instances = tuple(instances[:INSTANCES_PER_GPU_MAX])
            ids, whole = set(self.layout), self.layout_is_whole
        if ids == self.layout.keys():
            for instance in gpu.instances:
                profile, uuid = self.layout[instance.id]
                if not instance.uuid and merge.same_size(instance.profile, profile):
                    instance.profile, instance.uuid = profile or instance.profile, uuid
        self.layout = {each.id: (each.profile, each.uuid) for each in gpu.instances}
        self.layout_is_whole = whole

    def _keep_counters(self, gpu: GpuSample, views: merge.Views, used: set[str]) -> None:
        given = [(reading.source, view.counters) for reading, view in views if view.counters]
        values: dict[str, Any] = {}
        for key in Counters.__struct_fields__:
            for source, counters in given:
                if (raw := getattr(counters, key)) is not None:
                    if key not in self.counters:
                        self.counters[key] = _Counter(source, raw, raw)
                    values[key] = self.counters[key].follow(source, raw, key in _LEVELS)
                    used.add(source)
                    break
        gpu.counters = Counters(**values) if values else None


class Continuity:
    """Turns each round's readings of one node into one reading."""

    def __init__(self, kernel_log: KernelLog | None = None) -> None:
        self._kernel_log = kernel_log
        self._buses: dict[str, str] = {}
        self._gpus: dict[str, _RememberedGpu] = {}

    def keep_xids(self, unused: NodeReading) -> None:
        """Carry the events of a reading that a newer one has replaced into the next sample."""
        for gpu in unused.gpus:
            if gpu.xids or gpu.old_xids:
                self._remembered(gpu.uuid).xids.add(unused.source, gpu.xids, gpu.old_xids)

    def add_xids(self, source: str, xids: dict[str, list[int]]) -> None:
        for uuid, codes in xids.items():
            self._remembered(uuid).xids.add(source, codes, ())

    def with_new_xids(self, last: Sequence[GpuSample]) -> tuple[GpuSample, ...]:
        """Return these GPUs with the XIDs since in place of their own, or none if all can wait."""
        self._read_kernel_log()
        if not any(self._remembered(gpu.uuid).xids.has_news(gpu) for gpu in last):
            return ()
        gpus = tuple(replace(gpu) for gpu in last)
        for gpu in gpus:
            self._remembered(gpu.uuid).xids.move_to(gpu)
        return gpus

    def join(self, readings: list[NodeReading], frozen: Collection[tuple[str, str]]) -> NodeReading:
        """`readings` are best first. `frozen` has the source and UUID of stale values."""
        joined = NodeReading("", [], lists_all_gpus=False)
        used: set[str] = set()
        gathered = merge.gather(readings, frozen)
        for reading in readings:
            self._buses |= reading.buses
        self._buses = {uuid: bus for uuid, bus in self._buses.items() if uuid in gathered}
        self._read_kernel_log()
        for uuid, views in gathered.items():
            gpu, memory = merge.combine(views, used), self._remembered(uuid)
            memory.apply(gpu, views, used)
            memory.xids.apply(gpu, views)
            joined.gpus.append(gpu)
            if memory.minor is not None:
                joined.minors[uuid] = memory.minor
        joined.gpus.sort(key=lambda gpu: (gpu.index is None, gpu.index or 0))
        del joined.gpus[GPUS_PER_NODE_MAX:]
        names = [reading.source for reading in readings]
        joined.source = "+".join(name for name in names if name in used) or names[0]
        joined.processes = next((r.processes for r in readings if r.processes is not None), None)
        joined.lists_all_gpus = self._absence_means_lost(readings, joined)
        for reading in readings:
            joined.dropped.update(reading.dropped)
        return joined

    def _read_kernel_log(self) -> None:
        if self._kernel_log:
            for uuid, logged in self._kernel_log.read(self._buses).items():
                self._remembered(uuid).xids.add_logged(logged)

    def _absence_means_lost(self, readings: list[NodeReading], joined: NodeReading) -> bool:
        """A source cannot have lost a GPU that only another one ever saw."""
        whole = {reading.source for reading in readings if reading.lists_all_gpus}
        absent = self._gpus.keys() - {gpu.uuid for gpu in joined.gpus}
        return bool(whole) and all(whole & self._gpus[uuid].seen_by for uuid in absent)

    def _remembered(self, uuid: str) -> _RememberedGpu:
        memory = self._gpus[uuid] = self._gpus.pop(uuid) if uuid in self._gpus else _RememberedGpu()
        if len(self._gpus) > 2 * GPUS_PER_NODE_MAX:
            del self._gpus[next(iter(self._gpus))]
        return memory
