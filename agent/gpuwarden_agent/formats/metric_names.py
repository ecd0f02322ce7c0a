"""The names that dcgm-exporter's metrics go by, in any version and in either case."""

from functools import lru_cache
from typing import Final

from gpuwarden_agent.formats.fields import BY_NAME, COUNT, Field, Readings
from gpuwarden_agent.formats.samples import whole_number

XID_COUNTS: Final = ("DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL")
"""These have a series for each XID. The first counts within a window, the second since a start."""

_CLOCK_EVENTS: Final = "DCGM_EXP_CLOCK_EVENTS_COUNT"
_SLOWDOWN_BITS: Final = {"hw_slowdown": 0x8, "hw_power_brake": 0x80}
_SLOWED_FROM_COUNT: Final = 6
"""A count lingers for its window, which by default has 10 collections. Most must show the event."""

_VERSION_1: Final = {
    "GPU_UTILIZATION": "GPU_UTIL",
    "ENC_UTILIZATION": "ENC_UTIL",
    "DEC_UTILIZATION": "DEC_UTIL",
    "ECC_SBE_VOLATILE_TOTAL": "ECC_SBE_VOL_TOTAL",
    "ECC_DBE_VOLATILE_TOTAL": "ECC_DBE_VOL_TOTAL",
    "ECC_SBE_AGGREGATE_TOTAL": "ECC_SBE_AGG_TOTAL",
    "ECC_DBE_AGGREGATE_TOTAL": "ECC_DBE_AGG_TOTAL",
    "RETIRED_PAGES_SBE": "RETIRED_SBE",
    "RETIRED_PAGES_DBE": "RETIRED_DBE",
    "RETIRED_PAGES_PENDING": "RETIRED_PENDING",
    "GPU_TEMP": "GPU_TEMP",
    "POWER_USAGE": "POWER_USAGE",
    "TOTAL_ENERGY_CONSUMPTION": "TOTAL_ENERGY_CONSUMPTION",
    "PCIE_REPLAY_COUNTER": "PCIE_REPLAY_COUNTER",
    "XID_ERRORS": "XID_ERRORS",
    "FB_FREE": "FB_FREE",
    "FB_USED": "FB_USED",
    "FB_TOTAL": "FB_TOTAL",
    "SM_CLOCK": "SM_CLOCK",
    "PCIE_TX_THROUGHPUT": "PCIE_TX_THROUGHPUT",
    "PCIE_RX_THROUGHPUT": "PCIE_RX_THROUGHPUT",
}
_FIELDS: Final = BY_NAME | {
    f"DCGM_{old}": BY_NAME[f"DCGM_FI_DEV_{new}"] for old, new in _VERSION_1.items()
}
_NAMES: Final = frozenset((*_FIELDS, *XID_COUNTS, _CLOCK_EVENTS))


def is_read(name: str) -> bool:
    """Tell whether gpuwarden reads the metric of this name."""
    return name.upper() in _NAMES or name.upper().removesuffix("_TOTAL") in _NAMES


def is_dcgm(name: str) -> bool:
    """Tell whether a name, or a line of a page, is one of dcgm-exporter's."""
    return name.startswith(("DCGM_", "dcgm_"))


def is_dcgm_field(name: str) -> bool:
    """The exporter's own metrics are not, and may have many series for one GPU."""
    return name.startswith(("DCGM_FI_", "dcgm_fi_"))


def with_slowdowns(readings: Readings) -> Readings:
    """Return the readings with clock reasons, if only the counts of clock events give them."""
    bits = sum(
        bit for key, bit in _SLOWDOWN_BITS.items() if readings.get(key, 0) >= _SLOWED_FROM_COUNT
    )
    return {"throttle_reasons": bits} | readings if bits else readings


@lru_cache(1024)
def field_named(name: str, event: str = "") -> Field | None:
    """Return a metric's field. `event` is the series' `xid` or `clock_event` label."""
    name = name.upper()
    if name == _CLOCK_EVENTS and event in _SLOWDOWN_BITS:
        return Field(0, event, COUNT, "", ())
    # OpenMetrics adds `_total` to the names of counters.
    for each in (name, name.removesuffix("_TOTAL")):
        if each in XID_COUNTS:
            code = whole_number(event)
            return Field(0, f"{each}={code}", COUNT, "", ()) if code else None
        if each in _FIELDS:
            return _FIELDS[each]
    return None
