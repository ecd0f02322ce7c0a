"""The DCGM fields that gpuwarden reads, and which of their values are valid."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

Readings = dict[str, float]
"""Valid values by `Field.key`. A missing reading has no entry."""

Dropped = Counter[str]
"""How many impossible values each `Field.key` had."""

UNRESPONSIVE: Final = "unresponsive"
"""A key among readings that marks a GPU which timed out or answered with errors."""

RECOVERY_ACTIONS: Final = (
    *("none", "reset", "reboot", "drain_p2p", "drain_and_reset", "recover_imex_domain"),
    *("reset", "reboot"),  # A reset of the PCIe bus, and a reboot of the whole system.
)
"""Our name for each value of NVML's recovery action, which DCGM and XID 154 use too."""

_VITAL_KEYS: Final = frozenset(("gpu_util_percent", "temperature_celsius", "power_watts"))
_INT32_BLANK: Final = 0x7FFFFFF0
# Just under the fp64 blank, 2**47, so that it and the int64 blank are caught however rounded.
_WIDE_BLANK: Final = 1.4e14


@dataclass(frozen=True, slots=True)
class Scale:
    """The values that a field can take. Those above `cap`, up to `high`, count as `cap`."""

    unit: str
    high: float
    low: float = 0
    cap: float | None = None
    zero_is_missing: bool = False

    def is_sentinel(self, value: float) -> bool:
        """Tell whether the value is one of DCGM's ways to say that there is none."""
        if value != value or value >= _WIDE_BLANK or (value == 0 and self.zero_is_missing):
            return True
        if self.unit == "B":
            return False  # Memory in bytes is never an int32, and 2 GiB would pass for its blank.
        if self.high > _INT32_BLANK:
            # Energy and byte rates really pass the int32 blank: only its own values are blank.
            return _INT32_BLANK <= value <= 2**31
        return 2.1e9 < value < 2.2e9


# Profiling ratios pass 1 on MIG instances, whose counters are scaled up from the whole GPU's.
RATIO: Final = Scale("", 2, cap=1)
PERCENT: Final = Scale("%", 100)
BYTE_RATE: Final = Scale("", 1e13)
MIB: Final = Scale("MiB", 2**26)
CAPACITY: Final = Scale("MiB", 2**26, zero_is_missing=True)
WATTS: Final = Scale("W", 20_000)
WATT_LIMIT: Final = Scale("W", 20_000, low=1, zero_is_missing=True)
ENERGY: Final = Scale("mJ", _WIDE_BLANK, zero_is_missing=True)
CELSIUS: Final = Scale("C", 150, low=-60)
CELSIUS_LIMIT: Final = Scale("C", 150, low=50, zero_is_missing=True)
COUNT: Final = Scale("", 2.1e9)
FLAG: Final = Scale("", 1)
COUNT_AS_FLAG: Final = Scale("", 2.1e9, cap=1)
CODE: Final = Scale("", 2**24)
ACTION: Final = Scale("", len(RECOVERY_ACTIONS) - 1)
LANES: Final = Scale("", 32, zero_is_missing=True)
MEGAHERTZ: Final = Scale("MHz", 20_000, zero_is_missing=True)
# A GPU without the sensor may say 0, which would put it at its limit.
CELSIUS_MARGIN: Final = Scale("C", 150, low=-60, zero_is_missing=True)


@dataclass(frozen=True, slots=True, eq=False)
class Field:
    """One DCGM field. `key` is its name in our messages, and `short_name` its heading in dmon."""

    id: int
    key: str
    scale: Scale
    short_name: str
    names: tuple[str, ...]

    def store(self, value: float, readings: Readings, dropped: Dropped) -> None:
        """Keep a value unless it is a sentinel or impossible. Of several, the highest is kept.

        Copies of one reading differ slightly between MIG instances, and a pod's share of a
        time-sliced GPU is never above the device's own value. Neither may be summed.
        """
        scale = self.scale
        if scale.is_sentinel(value):
            return
        if not scale.low <= value <= scale.high:
            dropped[self.key] += 1
            return
        if scale.cap is not None and value > scale.cap:
            value = scale.cap
        if value >= readings.get(self.key, value):
            readings[self.key] = value

    def are_ordinary(self, values: list[float]) -> bool:
        """Tell whether `store` would keep every one of these values as it is."""
        scale, least, most = self.scale, min(values), max(values)
        return (
            scale.low <= least <= most <= (scale.cap or scale.high)
            and not (scale.is_sentinel(least) or scale.is_sentinel(most) or math.isnan(sum(values)))
            and not (least < _INT32_BLANK < most and any(map(scale.is_sentinel, values)))
        )

    def store_each(self, values: list[float], rows: list[Readings], dropped: Dropped) -> None:
        """Do as `store` for each row's value, but quicker for a long run of ordinary ones."""
        key = self.key
        ordinary = self.are_ordinary(values) and not any(key in row for row in rows)
        for value, row in zip(values, rows, strict=True):
            if ordinary:
                row[key] = value
            else:
                self.store(value, row, dropped)


def _field(id: int, key: str, scale: Scale, short_name: str, names: str) -> Field:
    return Field(id, key, scale, short_name, tuple(f"DCGM_FI_{name}" for name in names.split()))


# Names are those through DCGM 4.5, then those from 4.6 where they differ.
FIELDS: Final = (
    _field(1001, "engine_ratio", RATIO, "GRACT", "PROF_GR_ENGINE_ACTIVE PROF_GR_ENGINE_UTIL_RATIO"),
    _field(1002, "sm_ratio", RATIO, "SMACT", "PROF_SM_ACTIVE PROF_SM_UTIL_RATIO"),
    _field(1004, "tensor_ratio", RATIO, "TENSO", "PROF_PIPE_TENSOR_ACTIVE PROF_TENSOR_UTIL_RATIO"),
    _field(1005, "dram_ratio", RATIO, "DRAMA", "PROF_DRAM_ACTIVE PROF_DRAM_UTIL_RATIO"),
    _field(1006, "fp64_ratio", RATIO, "FP64A", "PROF_PIPE_FP64_ACTIVE PROF_FP64_UTIL_RATIO"),
    _field(1007, "fp32_ratio", RATIO, "FP32A", "PROF_PIPE_FP32_ACTIVE PROF_FP32_UTIL_RATIO"),
    _field(1008, "fp16_ratio", RATIO, "FP16A", "PROF_PIPE_FP16_ACTIVE PROF_FP16_UTIL_RATIO"),
    _field(1016, "integer_ratio", RATIO, "INTAC", "PROF_PIPE_INT_ACTIVE PROF_INT_UTIL_RATIO"),
    _field(1009, "pcie_tx_bytes_per_second", BYTE_RATE, "PCITX", "PROF_PCIE_TX_BYTES"),
    _field(1010, "pcie_rx_bytes_per_second", BYTE_RATE, "PCIRX", "PROF_PCIE_RX_BYTES"),
    _field(203, "gpu_util_percent", PERCENT, "GPUTL", "DEV_GPU_UTIL"),
    _field(206, "encoder_percent", PERCENT, "ECUTL", "DEV_ENC_UTIL"),
    _field(207, "decoder_percent", PERCENT, "DCUTL", "DEV_DEC_UTIL"),
    _field(250, "memory_total_mib", CAPACITY, "FBTTL", "DEV_FB_TOTAL"),
    _field(251, "memory_free_mib", MIB, "FBFRE", "DEV_FB_FREE"),
    _field(252, "memory_used_mib", MIB, "FBUSD", "DEV_FB_USED"),
    _field(253, "memory_reserved_mib", MIB, "FBRSV", "DEV_FB_RESERVED"),
    _field(150, "temperature_celsius", CELSIUS, "TMPTR", "DEV_GPU_TEMP DEV_GPU_TEMP_CELSIUS"),
    _field(
        158, "slowdown_celsius", CELSIUS_LIMIT, "SDTMP",
        "DEV_SLOWDOWN_TEMP DEV_GPU_TEMP_SLOWDOWN_CELSIUS",
    ),
    _field(
        153, "margin_celsius", CELSIUS_MARGIN, "GTLIMIT",
        "DEV_GPU_TEMP_LIMIT DEV_GPU_TEMP_MARGIN_CELSIUS",
    ),
    _field(100, "sm_clock_mhz", MEGAHERTZ, "SMCLK", "DEV_SM_CLOCK"),
    _field(113, "sm_clock_max_mhz", MEGAHERTZ, "SMMAX", "DEV_MAX_SM_CLOCK"),
    _field(238, "pcie_link_width", LANES, "PCILW", "DEV_PCIE_LINK_WIDTH"),
    _field(236, "pcie_link_width_max", LANES, "PCIMW", "DEV_PCIE_MAX_LINK_WIDTH"),
    _field(155, "power_watts", WATTS, "POWER", "DEV_POWER_USAGE DEV_BOARD_POWER_WATTS"),
    _field(
        160, "power_requested_watts", WATT_LIMIT, "PMLMT",
        "DEV_POWER_MGMT_LIMIT DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS",
    ),
    _field(
        164, "power_limit_watts", WATT_LIMIT, "EPLMT",
        "DEV_ENFORCED_POWER_LIMIT DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS",
    ),
    _field(156, "energy_millijoules", ENERGY, "TOTEC", "DEV_TOTAL_ENERGY_CONSUMPTION"),
    _field(
        112, "throttle_reasons", CODE, "DVCCTR",
        "DEV_CLOCK_THROTTLE_REASONS DEV_CLOCKS_EVENT_REASONS",
    ),
    _field(230, "xid_gauge", CODE, "XIDER", "DEV_XID_ERRORS DEV_XID_ERROR"),
    _field(202, "pcie_replays", COUNT, "RPCTR", "DEV_PCIE_REPLAY_COUNTER DEV_PCIE_REPLAY_TOTAL"),
    _field(310, "ecc_corrected_volatile", COUNT, "ESVTL", "DEV_ECC_SBE_VOL_TOTAL"),
    _field(311, "ecc_uncorrected_volatile", COUNT, "EDVTL", "DEV_ECC_DBE_VOL_TOTAL"),
    _field(312, "ecc_corrected_lifetime", COUNT, "ESATL", "DEV_ECC_SBE_AGG_TOTAL"),
    _field(313, "ecc_uncorrected_lifetime", COUNT, "EDATL", "DEV_ECC_DBE_AGG_TOTAL"),
    _field(
        393, "rows_remapped_uncorrected", COUNT, "URMPS",
        "DEV_UNCORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_UNCORRECTABLE_TOTAL",
    ),
    _field(
        394, "rows_remapped_corrected", COUNT, "CRMPS",
        "DEV_CORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_CORRECTABLE_TOTAL",
    ),
    _field(395, "row_remap_failed", FLAG, "RRF", "DEV_ROW_REMAP_FAILURE DEV_ROW_REMAP_FAILED"),
    _field(396, "row_remap_pending", FLAG, "RRP", "DEV_ROW_REMAP_PENDING"),
    _field(
        390, "pages_retired_corrected", COUNT, "RPSBE", "DEV_RETIRED_SBE DEV_PAGE_RETIRED_SBE_TOTAL"
    ),
    _field(
        391, "pages_retired_uncorrected", COUNT, "RPDBE",
        "DEV_RETIRED_DBE DEV_PAGE_RETIRED_DBE_TOTAL",
    ),
    _field(
        392, "page_retirement_pending", COUNT_AS_FLAG, "RPPEN",
        "DEV_RETIRED_PENDING DEV_PAGE_RETIRED_PENDING",
    ),
    _field(
        1523, "recovery_action", ACTION, "GPURECOV",
        "DEV_GET_GPU_RECOVERY_ACTION DEV_GPU_RECOVERY_ACTION",
    ),
)  # fmt: skip

_BYTES: Final = Scale("B", 2**46)
# dcgm-exporter 4.9 and later name their units, which are new. `in_usual_units` converts them.
_RESCALED: Final = (
    ("DEV_FB_USED_BYTES", _BYTES, "memory_used_mib", 2**-20),
    ("DEV_FB_FREE_BYTES", _BYTES, "memory_free_mib", 2**-20),
    ("DEV_FB_RESERVED_BYTES", _BYTES, "memory_reserved_mib", 2**-20),
    ("DEV_FB_CAPACITY_BYTES", Scale("B", 2**46, zero_is_missing=True), "memory_total_mib", 2**-20),
    ("DEV_GPU_ENERGY_JOULES_TOTAL", ENERGY, "energy_millijoules", 1000),
    ("DEV_ENC_UTIL_RATIO", RATIO, "encoder_percent", 100),
    ("DEV_DEC_UTIL_RATIO", RATIO, "decoder_percent", 100),
)
# Older exporters give PCIe traffic as a rate in KiB, though they call it a counter.
_KIB_RATES: Final = (
    ("DEV_PCIE_TX_THROUGHPUT", "TXTPT", "pcie_tx_bytes_per_second"),
    ("DEV_PCIE_RX_THROUGHPUT", "RXTPT", "pcie_rx_bytes_per_second"),
)
# The same name is a whole percentage in DCGM 4.6, and afterwards a ratio, which a pod's
# processes may add up to more than 1.
_EITHER_UTIL: Final = "DEV_GPU_UTIL_RATIO"
RESCALED_FIELDS: Final = (
    *(_field(0, name, scale, "", name) for name, scale, _, _ in _RESCALED),
    *(_field(0, name, COUNT, short_name, name) for name, short_name, _ in _KIB_RATES),
    _field(0, _EITHER_UTIL, PERCENT, "", _EITHER_UTIL),
)
_RESCALED_KEYS: Final = frozenset(field.key for field in RESCALED_FIELDS)


def in_usual_units(readings: Readings) -> Readings:
    """Return one device's readings with those of `RESCALED_FIELDS` under their usual keys."""
    if _RESCALED_KEYS.isdisjoint(readings):
        return readings
    usual = {key: readings[name] * by for name, _, key, by in _RESCALED if name in readings}
    if (util := readings.get(_EITHER_UTIL)) is not None:
        # A lone 1 may be either. Taken for 1%, it would make the busiest GPU idle.
        is_ratio = bool(usual) or util < 2
        usual["gpu_util_percent"] = min(util, 1) * 100 if is_ratio else util
    usual |= {key: readings[name] * 1024 for name, _, key in _KIB_RATES if name in readings}
    return usual | readings


def is_unresponsive(failed_keys: Collection[str], readings: Readings) -> bool:
    """Tell whether a GPU answers only errors, given the readings that failed with one.

    The driver still gives a hung GPU's memory and limits, from what it keeps on the host, and
    may give 0 for its utilization. One failing sensor alone is no fault.
    """
    if len(_VITAL_KEYS.intersection(failed_keys)) > 1:
        return not any(map(readings.get, _VITAL_KEYS))
    return bool(failed_keys) and not readings


BY_ID: Final = {field.id: field for field in FIELDS}
# DCGM has no one field for this.
_NVLINKS_UP: Final = _field(0, "nvlinks_up", COUNT, "", "")
BY_KEY: Final = {field.key: field for field in (*FIELDS, _NVLINKS_UP)}
BY_NAME: Final = {name: field for field in (*FIELDS, *RESCALED_FIELDS) for name in field.names}
BY_SHORT_NAME: Final = {field.short_name: field for field in BY_NAME.values() if field.short_name}
PROFILING_IDS: Final = frozenset(field.id for field in FIELDS if 1000 < field.id < 1100)
