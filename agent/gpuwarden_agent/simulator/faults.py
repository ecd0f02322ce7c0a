"""Simulated hardware faults. Each spoils a healthy sample, some minutes after the fault began."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwarden_schemas import Counters, GpuSample

HEALTHY = Counters(
    pcie_replays=0,
    ecc_corrected_volatile=0,
    ecc_uncorrected_volatile=0,
    ecc_corrected_lifetime=0,
    ecc_uncorrected_lifetime=0,
    rows_remapped_corrected=0,
    rows_remapped_uncorrected=0,
    row_remap_pending=False,
    row_remap_failed=False,
)
_THERMAL_SLOWDOWN = 0x20
_GSP_TIMEOUT_XID = 119
_NVLINK_ERROR_XID = 74
_RESET_AFTER_MINUTES = 20


@dataclass(slots=True)
class SimulatedFault:
    """`spoil` is given the sample, the fault's age in minutes, and whether it has just begun."""

    gpu: int
    from_minute: float
    spoil: Callable[[GpuSample, float, bool], None]
    begun: bool = False

    def apply(self, sample: GpuSample, minute: float) -> None:
        if minute >= self.from_minute:
            self.spoil(sample, minute - self.from_minute, not self.begun)
            self.begun = True


def overheat(sample: GpuSample, age_minutes: float, _begins: bool) -> None:
    sample.temperature_celsius = float(round(min(97, 84 + age_minutes)))
    if sample.temperature_celsius >= 95:
        sample.throttle_reasons = _THERMAL_SLOWDOWN


def replay_pcie(sample: GpuSample, age_minutes: float, _begins: bool) -> None:
    sample.counters = replace(HEALTHY, pcie_replays=int(age_minutes * 14))


def fail_remap(sample: GpuSample, _age_minutes: float, _begins: bool) -> None:
    sample.counters = replace(HEALTHY, rows_remapped_uncorrected=8, row_remap_failed=True)


def fail_memory_until_reset(sample: GpuSample, age_minutes: float, _begins: bool) -> None:
    if age_minutes < _RESET_AFTER_MINUTES:
        sample.counters = replace(HEALTHY, ecc_uncorrected_volatile=2)


def fail_nvlink(sample: GpuSample, _age_minutes: float, begins: bool) -> None:
    if begins:
        sample.xids = (_NVLINK_ERROR_XID,)


def time_out_firmware(sample: GpuSample, _age_minutes: float, begins: bool) -> None:
    if begins:
        sample.xids = (_GSP_TIMEOUT_XID,)
