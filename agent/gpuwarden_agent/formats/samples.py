"""Turns readings into messages that are within the schemas' bounds."""

from collections.abc import Sequence
from typing import Any, Final

from gpuwarden_agent.formats.fields import (
    FIELDS,
    RECOVERY_ACTIONS,
    RESCALED_FIELDS,
    UNRESPONSIVE,
    Readings,
    in_usual_units,
)
from gpuwarden_common.limits import INSTANCES_PER_GPU_MAX
from gpuwarden_common.text import bounded
from gpuwarden_schemas import Counters, GpuSample, Holder, Load, MigSample

_KEYS: Final = {field.key for field in FIELDS}
_LOAD_KEYS: Final = tuple(key for key in Load.__struct_fields__ if key in _KEYS)
_WHOLE_GPU_TYPES: Final = {
    "power_watts": float,
    "energy_millijoules": int,
    "temperature_celsius": float,
    "throttle_reasons": int,
    "xid_gauge": int,
    "pcie_link_width": int,
    "pcie_link_width_max": int,
    "nvlinks_up": int,
    "sm_clock_mhz": float,
    "sm_clock_max_mhz": float,
    "memory_reserved_mib": float,
    "recovery_action": lambda value: RECOVERY_ACTIONS[int(value)],
    UNRESPONSIVE: bool,
}
_COUNTER_TYPES: Final = {
    key: bool if key.endswith(("_pending", "_failed")) else int
    for key in Counters.__struct_fields__
}
_NOT_UNDER_MIG: Final = ("gpu_util_percent", "encoder_percent", "decoder_percent")
# The margin counts down to the highest operating temperature. The hardware slows 2 degrees later.
_SLOWDOWN_PAST_MARGIN_CELSIUS: Final = 2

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
    serial: str = "",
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
        serial=bounded(serial) if serial.strip("0") else "",
        holders=holders,
        instances=tuple(instances[:INSTANCES_PER_GPU_MAX]),
        lost=lost,
        counters=Counters(**counters) if counters else None,
        power_limit_watts=readings.get("power_limit_watts", readings.get("power_requested_watts")),
        slowdown_celsius=_slowdown_celsius(readings),
        **_typed(readings, _WHOLE_GPU_TYPES),
        **_load(readings),
    )


def mig_sample(
    id: int, readings: Readings, *, profile: str = "", holders: tuple[Holder, ...] | None = None
) -> MigSample:
    """Return a MIG instance's sample. The whole GPU's readings among `readings` are left out."""
    load = _load(without_mig_zeroes(in_usual_units(readings)))
    return MigSample(id=id, profile=bounded(profile), holders=holders, **load)


def without_mig_zeroes(readings: Readings) -> Readings:
    """Leave out the utilizations that MIG cannot give, and that some tools print as 0."""
    return {key: value for key, value in readings.items() if value or key not in _NOT_UNDER_MIG}


def _slowdown_celsius(readings: Readings) -> float | None:
    """Ada and later may give only the margin that is left, which nvidia-smi calls T.Limit."""
    if "slowdown_celsius" in readings:
        return float(readings["slowdown_celsius"])
    if "margin_celsius" not in readings or "temperature_celsius" not in readings:
        return None
    limit = readings["temperature_celsius"] + readings["margin_celsius"]
    return float(limit + _SLOWDOWN_PAST_MARGIN_CELSIUS) if 75 <= limit <= 110 else None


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
