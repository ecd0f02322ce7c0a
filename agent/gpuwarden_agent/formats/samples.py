"""Turns readings into messages that are within the schemas' bounds."""

from collections.abc import Sequence
from typing import Any, Final

from gpuwarden_agent.formats.fields import FIELDS, RESCALED_FIELDS, Readings, in_usual_units
from gpuwarden_common.limits import INSTANCES_PER_GPU_MAX
from gpuwarden_common.text import bounded
from gpuwarden_schemas import Counters, GpuSample, Holder, Load, MigSample

_KEYS: Final = {field.key for field in FIELDS}
_LOAD_KEYS: Final = tuple(key for key in Load.__struct_fields__ if key in _KEYS)
_WHOLE_GPU_TYPES: Final = {
    "power_watts": float,
    "energy_millijoules": int,
    "temperature_celsius": float,
    "slowdown_celsius": float,
    "throttle_reasons": int,
    "xid_gauge": int,
}
_COUNTER_TYPES: Final = {
    key: bool if key.startswith("row_remap_") else int for key in Counters.__struct_fields__
}

DEVICE_KEYS: Final = frozenset(
    {*_LOAD_KEYS, "memory_free_mib", "memory_reserved_mib"}
    | {field.key for field in RESCALED_FIELDS if "ENERGY" not in field.key}
)
"""The readings that a MIG instance has for itself. All others are the whole GPU's."""


def whole_number(text: str) -> int | None:
    """Return an index or an id, or None where the text is not one."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def gpu_sample(
    uuid: str,
    readings: Readings,
    *,
    index: int | None = None,
    model: str = "",
    holders: tuple[Holder, ...] | None = None,
    instances: Sequence[MigSample] = (),
    lost: bool = False,
) -> GpuSample:
    """Return a physical GPU's sample."""
    readings = in_usual_units(readings)
    counters = _typed(readings, _COUNTER_TYPES)
    return GpuSample(
        uuid=bounded(uuid),
        index=index,
        model=bounded(model),
        holders=holders,
        instances=tuple(instances[:INSTANCES_PER_GPU_MAX]),
        lost=lost,
        counters=Counters(**counters) if counters else None,
        power_limit_watts=readings.get("power_limit_watts", readings.get("power_requested_watts")),
        **_typed(readings, _WHOLE_GPU_TYPES),
        **_load(readings),
    )


def mig_sample(
    id: int, readings: Readings, *, profile: str = "", holders: tuple[Holder, ...] | None = None
) -> MigSample:
    """Return a MIG instance's sample. The whole GPU's readings among `readings` are left out."""
    load = _load(in_usual_units(readings))
    return MigSample(id=id, profile=bounded(profile), holders=holders, **load)


def _typed(readings: Readings, types: dict[str, Any]) -> dict[str, Any]:
    return {key: kind(readings[key]) for key, kind in types.items() if key in readings}


def _load(readings: Readings) -> dict[str, Any]:
    load = {key: float(readings[key]) for key in _LOAD_KEYS if key in readings}
    used, free = readings.get("memory_used_mib"), readings.get("memory_free_mib")
    total, reserved = readings.get("memory_total_mib"), readings.get("memory_reserved_mib")
    if total is None and used is not None and free is not None and used + free > 0:
        load["memory_total_mib"] = float(used + free + (reserved or 0))
    elif used is None and total is not None and free is not None and reserved is not None:
        # Without `reserved`, the driver's own half gigabyte would pass for a holder's memory.
        load["memory_used_mib"] = max(0.0, total - free - reserved)
    return load
