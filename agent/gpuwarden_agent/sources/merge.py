"""Joins the readings that several sources gave at one moment."""

from collections.abc import Collection, Sequence
from typing import Final

from gpuwarden_agent.formats.exporter import UNUSED_BELOW_MIB
from gpuwarden_agent.formats.samples import DEVICE_KEYS
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_schemas import GpuSample, Load, MigSample

_LOAD: Final = (*(key for key in Load.__struct_fields__ if key in DEVICE_KEYS), "process_count")
_WHOLE_GPU: Final = (
    "power_watts",
    "power_limit_watts",
    "energy_millijoules",
    "temperature_celsius",
    "slowdown_celsius",
    "throttle_reasons",
)
# The driver may give these from its own memory, so they do not show that a GPU answers.
_DETAILS: Final = (
    "pcie_link_width",
    "pcie_link_width_max",
    "nvlinks_up",
    "sm_clock_mhz",
    "sm_clock_max_mhz",
    "memory_reserved_mib",
)

Views = list[tuple[NodeReading, GpuSample]]
"""One GPU as each source gave it, best first."""


def devices(gpu: GpuSample) -> Sequence[Load]:
    return gpu.instances or (gpu,)


def has_readings(gpu: GpuSample) -> bool:
    return any(getattr(gpu, key) is not None for key in _WHOLE_GPU) or any(
        getattr(device, key) is not None for device in devices(gpu) for key in _LOAD
    )


def without_readings(gpu: GpuSample) -> GpuSample:
    """Keep the GPU's identity, MIG layout, holders and events."""
    instances = tuple(
        MigSample(id=each.id, profile=each.profile, uuid=each.uuid, holders=each.holders)
        for each in gpu.instances
    )
    return GpuSample(
        uuid=gpu.uuid,
        index=gpu.index,
        model=gpu.model,
        holders=gpu.holders,
        instances=instances,
        xids=gpu.xids,
        old_xids=gpu.old_xids,
    )


def gather(readings: list[NodeReading], frozen: Collection[tuple[str, str]]) -> dict[str, Views]:
    """Return each GPU's views. `frozen` has the source and UUID of those that are frozen."""
    # DCGM goes on serving a GPU that has gone, so the newest whole list decides which there are.
    whole = [each for each in readings if each.lists_all_gpus and not each.traits.may_list_some]
    whole.sort(key=lambda reading: reading.traits.stale_inventory)
    views: dict[str, Views] = {gpu.uuid: [] for each in whole[:1] or readings for gpu in each.gpus}
    for reading in readings:
        for gpu in reading.gpus:
            if gpu.uuid in views:
                views[gpu.uuid].append((reading, gpu))
    return {uuid: _without_stale_readings(own, frozen) for uuid, own in views.items()}


def _without_stale_readings(views: Views, frozen: Collection[tuple[str, str]]) -> Views:
    """Take the readings out of the views that hold old values.

    A frozen view stays if there is no other, so that the engine sees and reports it. Beside a live
    energy counter it would go unnoticed, and its stale zeroes would make a busy GPU idle.
    """
    if len(views) == 1:
        return views
    best, gpu = views[0]
    # Where the driver does not answer us, it does not answer DCGM either.
    failing = [view.lost or (view.unresponsive and not r.traits.caches) for r, view in views]
    if any(failing) or (best.traits.calls_driver and not has_readings(gpu)):
        return [
            (reading, view if fails else without_readings(view))
            for fails, (reading, view) in zip(failing, views, strict=True)
        ]
    live = [(reading.source, view.uuid) not in frozen for reading, view in views]
    if not any(alive and has_readings(view) for alive, (_, view) in zip(live, views, strict=True)):
        return views
    return [
        (reading, view if alive else without_readings(view))
        for alive, (reading, view) in zip(live, views, strict=True)
    ]


def combine(views: Views, used: set[str]) -> GpuSample:
    """Fill the best view's gaps from the others, and add those that gave anything to `used`.

    Counters and XIDs are left out, because their past matters: see continuity.py.
    """
    best = views[0][1]
    gpu = GpuSample(uuid=best.uuid, lost=any(view.lost for _, view in views))
    gpu.unresponsive = any(view.unresponsive for _, view in views) and not any(
        has_readings(view) and not view.unresponsive for _, view in views
    )
    gpu.nvlink_island = best.nvlink_island
    gpu.instances = tuple(MigSample(id=each.id, profile=each.profile) for each in _layout(views))
    for reading, view in views:
        gpu.index = view.index if gpu.index is None else gpu.index
        gpu.model = gpu.model or view.model
        gpu.serial = gpu.serial or view.serial
        gpu.recovery_action = gpu.recovery_action or view.recovery_action
        _fill(gpu, view, _DETAILS)
        gave = _fill(gpu, view, _WHOLE_GPU) | view.lost
        for device, theirs in _same_devices(gpu, view):
            if device.engine_ratio is None and theirs.engine_ratio is not None:
                _prefer_profiled_traffic(device, theirs)
            gave |= _fill(device, theirs, _LOAD) | _fill_holders(device, theirs, reading)
        if gave:
            used.add(reading.source)
    return gpu


def knows_layout(reading: NodeReading, gpu: GpuSample) -> bool:
    """GPU util exists only where MIG is off, so it too tells the layout."""
    listed = reading.lists_all_instances and (bool(gpu.instances) or has_readings(gpu))
    return listed or (not gpu.instances and gpu.gpu_util_percent is not None)


def _layout(views: Views) -> tuple[MigSample, ...]:
    ordered = sorted(views, key=lambda view: view[0].traits.stale_inventory)
    knowing = [gpu for reading, gpu in ordered if knows_layout(reading, gpu)]
    # In a container without MIG privileges, NVML finds MIG on and no instances. DCGM sees them.
    sure = [gpu for gpu in knowing if gpu.instances or gpu.gpu_util_percent is not None]
    partial = [gpu for _, gpu in views if gpu.instances and (has_readings(gpu) or not knowing)]
    return (sure or partial or knowing or [views[0][1]])[0].instances


def _same_devices(gpu: GpuSample, view: GpuSample) -> list[tuple[Load, Load]]:
    if not gpu.instances:
        return [] if view.instances else [(gpu, view)]
    theirs = {each.id: each for each in view.instances}
    pairs: list[tuple[Load, Load]] = []
    for instance in gpu.instances:
        other = theirs.get(instance.id)
        # After a change of layout, a lagging source has another instance under the same id.
        if other and same_size(instance.profile, other.profile):
            instance.profile = instance.profile or other.profile
            instance.uuid = instance.uuid or other.uuid
            pairs.append((instance, other))
    return pairs


def same_size(profile: str, other: str) -> bool:
    """Tools round a profile's memory differently, but agree on the `3g` of `3g.40gb`."""
    return not profile or not other or profile.partition(".")[0] == other.partition(".")[0]


def _fill(into: Load, other: Load, keys: Sequence[str]) -> bool:
    filled = False
    for key in keys:
        if getattr(into, key) is None and (value := getattr(other, key)) is not None:
            setattr(into, key, value)
            filled = True
    return filled


def _prefer_profiled_traffic(into: Load, other: Load) -> None:
    """Profiling gives a mean over the interval, and NVML without it only a glimpse of 20 ms."""
    if other.pcie_tx_bytes_per_second is not None and other.pcie_rx_bytes_per_second is not None:
        into.pcie_tx_bytes_per_second = into.pcie_rx_bytes_per_second = None


def _fill_holders(into: Load, other: Load, reading: NodeReading) -> bool:
    if into.holders is not None or other.holders is None:
        return False
    in_use = into.process_count or (into.memory_used_mib or 0) >= UNUSED_BELOW_MIB
    if in_use and not any(device.holders for gpu in reading.gpus for device in devices(gpu)):
        return False  # With no label anywhere, its "none" was a guess from older memory readings.
    into.holders = other.holders
    return bool(other.holders)
