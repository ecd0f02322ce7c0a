"""Which NVML call gives which reading, and in what unit."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

import pynvml

_MIB: Final = 2**20
_NVLINKS_MAX: Final = 36
# Ids for nvmlDeviceGetFieldValues. Older bindings have no names for some.
_RETIRED_PAGES: Final = (29, 30, 31)
_NVLINK_STATE: Final = 165
_RECOVERY_ACTION: Final = 230
_NO_SUCH_FIELD: Final = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)


def _newest(*names: str) -> Callable[..., Any]:
    """Return a call to the first of these functions that both binding and driver have."""
    functions = [getattr(pynvml, name) for name in names if hasattr(pynvml, name)]

    def call(*arguments: Any) -> Any:
        for function in functions[:-1]:
            with suppress(pynvml.NVMLError_FunctionNotFound):
                return function(*arguments)
        return functions[-1](*arguments)

    return call


_temperature = _newest("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
_throttle_reasons = _newest(
    "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
)
compute_processes = _newest(
    "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetComputeRunningProcesses_v2"
)
mps_clients = _newest(
    "nvmlDeviceGetMPSComputeRunningProcesses_v3", "nvmlDeviceGetMPSComputeRunningProcesses_v2"
)


def _memory(handle: Any) -> tuple[float, float, float]:
    try:
        # The first version counts the driver's own half gigabyte as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError_FunctionNotFound:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.used / _MIB, memory.total / _MIB, getattr(memory, "reserved", math.nan) / _MIB


def _fields(handle: Any, ids: Sequence[int | tuple[int, int]]) -> list[float]:
    """Return NaN for each field that the GPU lacks, and raise NVMLError for any other failure."""
    fields = pynvml.nvmlDeviceGetFieldValues(handle, ids)
    for field in fields:
        if field.nvmlReturn and field.nvmlReturn not in _NO_SUCH_FIELD:
            raise pynvml.NVMLError(field.nvmlReturn)
    return [math.nan if field.nvmlReturn else field.value.uiVal for field in fields]


def _nvlinks_up(handle: Any) -> list[float]:
    """Only state 0 is down. A link that sleeps to save power has another."""
    states = _fields(handle, [(_NVLINK_STATE, link) for link in range(_NVLINKS_MAX)])
    return [math.nan if all(map(math.isnan, states)) else sum(state > 0 for state in states)]


def _margin(handle: Any) -> list[float]:
    call = getattr(pynvml, "nvmlDeviceGetMarginTemperature", None)
    return [call(handle) if call else math.nan]


@dataclass(frozen=True, eq=False)
class Query:
    """One library call, and the readings that it returns, in order."""

    keys: str
    call: Callable[[Any], Sequence[float]]


def _ecc(key: str, uncorrected: int, lifetime: int) -> Query:
    return Query(key, lambda h: [pynvml.nvmlDeviceGetTotalEccErrors(h, uncorrected, lifetime)])


MEMORY: Final = Query("memory_used_mib memory_total_mib memory_reserved_mib", _memory)
LOAD: Final = (
    MEMORY,
    Query("gpu_util_percent", lambda h: [pynvml.nvmlDeviceGetUtilizationRates(h).gpu]),
    Query("encoder_percent", lambda h: pynvml.nvmlDeviceGetEncoderUtilization(h)[:1]),
    Query("decoder_percent", lambda h: pynvml.nvmlDeviceGetDecoderUtilization(h)[:1]),
)
# Each call watches for 20 ms, so these are only for a GPU without profiling.
TRAFFIC: Final = (
    Query("pcie_tx_bytes_per_second", lambda h: [pynvml.nvmlDeviceGetPcieThroughput(h, 0) * 1024]),
    Query("pcie_rx_bytes_per_second", lambda h: [pynvml.nvmlDeviceGetPcieThroughput(h, 1) * 1024]),
)
WHOLE_GPU: Final = (
    Query("power_watts", lambda h: [pynvml.nvmlDeviceGetPowerUsage(h) / 1000]),
    Query("energy_millijoules", lambda h: [pynvml.nvmlDeviceGetTotalEnergyConsumption(h)]),
    Query("temperature_celsius", lambda h: [_temperature(h, pynvml.NVML_TEMPERATURE_GPU)]),
    Query("throttle_reasons", lambda h: [_throttle_reasons(h)]),
    Query("margin_celsius", _margin),
    Query("recovery_action", lambda h: _fields(h, [_RECOVERY_ACTION])),
    Query("sm_clock_mhz", lambda h: [pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_SM)]),
    Query("pcie_link_width", lambda h: [pynvml.nvmlDeviceGetCurrPcieLinkWidth(h)]),
    Query("pcie_replays", lambda h: [pynvml.nvmlDeviceGetPcieReplayCounter(h)]),
    _ecc("ecc_corrected_volatile", uncorrected=0, lifetime=0),
    _ecc("ecc_uncorrected_volatile", uncorrected=1, lifetime=0),
)
# These seldom change. An XID or an ECC error has them read at once.
SLOW: Final = (
    _ecc("ecc_corrected_lifetime", uncorrected=0, lifetime=1),
    _ecc("ecc_uncorrected_lifetime", uncorrected=1, lifetime=1),
    Query(
        "rows_remapped_corrected rows_remapped_uncorrected row_remap_pending row_remap_failed",
        pynvml.nvmlDeviceGetRemappedRows,
    ),
    Query(
        "pages_retired_corrected pages_retired_uncorrected page_retirement_pending",
        lambda h: _fields(h, _RETIRED_PAGES),
    ),
    Query("nvlinks_up", _nvlinks_up),
    Query("pcie_link_width_max", lambda h: [pynvml.nvmlDeviceGetMaxPcieLinkWidth(h)]),
    Query(
        "sm_clock_max_mhz", lambda h: [pynvml.nvmlDeviceGetMaxClockInfo(h, pynvml.NVML_CLOCK_SM)]
    ),
    Query("power_limit_watts", lambda h: [pynvml.nvmlDeviceGetEnforcedPowerLimit(h) / 1000]),
    Query(
        "slowdown_celsius",
        lambda h: [
            pynvml.nvmlDeviceGetTemperatureThreshold(h, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)
        ],
    ),
)
