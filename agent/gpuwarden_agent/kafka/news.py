"""Tells the samples that must be sent at once from the quiet ones, which may wait."""

from collections import deque
from typing import Final, NamedTuple

from gpuwarden_common.signs import SLOWDOWNS, STOPPED_AFTER_MS, WORK_FROM_RATIO
from gpuwarden_schemas import GpuSample, Load, NodeSample

_TROUBLE_MS: Final = 300_000
"""Many faults count only once they have lasted, so after a health sign nothing waits this long."""
_HOT_CELSIUS: Final = 85
"""No model's built-in limit is lower."""
_USUAL_LIMIT_WATTS: Final = 300
_GAP_INTERVALS: Final = 3


class Bounds(NamedTuple):
    """The settings under `rules` from which a reading is news."""

    hot_celsius: float
    held_from_mib: float
    working_power_ratio: float
    transfer_bytes_per_second: float


class News:
    """One node's news: a health sign, a change of holder, or work that starts or stops."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._at_ms: int | None = None
        self._health: object = None
        self._holders: object = None
        self._trouble_ms: int | None = None
        self._signs: deque[tuple[int, list[bool]]] = deque()

    def is_in(self, sample: NodeSample) -> bool:
        """Take in the node's next sample, and return whether it has news."""
        in_trouble = self._in_trouble(sample)
        loads = [(gpu, load) for gpu in sample.gpus for load in gpu.instances or (gpu,)]
        holders = [sample.source, *(self._held_by(load) for _, load in loads)]
        if changed := holders != self._holders:
            self._holders = holders
            self._signs.clear()
        signs = [sign for gpu, load in loads for sign in self._signs_of_work(gpu, load)]
        return self._work_changed(signs, sample) or changed or in_trouble

    def _in_trouble(self, sample: NodeSample) -> bool:
        """A gap or a step of the clock counts too, because the engine must confirm a new skew."""
        at_ms, health = sample.at_ms, [_health(gpu) for gpu in sample.gpus]
        is_unsteady = self._at_ms is not None and (
            health != self._health
            or not 0 < at_ms - self._at_ms <= _GAP_INTERVALS * sample.interval_ms
        )
        self._at_ms, self._health = at_ms, health
        if is_unsteady or any(map(self._shows_fault, sample.gpus)):
            self._trouble_ms = at_ms
        return self._trouble_ms is not None and at_ms - self._trouble_ms <= _TROUBLE_MS

    def _shows_fault(self, gpu: GpuSample) -> bool:
        limit = min(self._bounds.hot_celsius, gpu.slowdown_celsius or _HOT_CELSIUS, _HOT_CELSIUS)
        is_hot = gpu.temperature_celsius is not None and gpu.temperature_celsius >= limit
        return bool(is_hot or gpu.xids or gpu.old_xids or gpu.lost or gpu.unresponsive)

    def _held_by(self, load: Load) -> tuple[object, ...]:
        """Memory in use stands for a holder that nothing names."""
        holds_memory = (load.memory_used_mib or 0) >= self._bounds.held_from_mib
        return load.holders, load.services_only, holds_memory and not load.holders

    def _signs_of_work(self, gpu: GpuSample, load: Load) -> tuple[bool, ...]:
        """Each sign counts by itself: a hung kernel looks active, and resumes with arithmetic."""
        bounds = self._bounds
        if max(load.tensor_ratio or 0, load.dram_ratio or 0) >= WORK_FROM_RATIO:
            return (True,) * 7  # This is work by any rule, so other signs would add nothing.
        floats = max(load.fp64_ratio or 0, load.fp32_ratio or 0, load.fp16_ratio or 0)
        activity = max(load.engine_ratio or 0, load.sm_ratio or 0)
        transfer = max(load.pcie_tx_bytes_per_second or 0, load.pcie_rx_bytes_per_second or 0)
        working_watts = (gpu.power_limit_watts or _USUAL_LIMIT_WATTS) * bounds.working_power_ratio
        return (
            False,
            floats >= WORK_FROM_RATIO,
            activity >= WORK_FROM_RATIO or bool(load.gpu_util_percent),
            bool(load.encoder_percent or load.decoder_percent),
            transfer >= bounds.transfer_bytes_per_second,
            (gpu.power_watts or 0) >= working_watts,
            # A device that has just lost its reading may be working.
            load.engine_ratio is None and load.gpu_util_percent is None,
        )

    def _work_changed(self, signs: list[bool], sample: NodeSample) -> bool:
        """Whether a sign shows after a minute without it, or has just been gone for a minute.

        That is when the engine finds that a device has stopped, give or take a sample.
        """
        at_ms, lately = sample.at_ms, self._signs
        kept_ms = STOPPED_AFTER_MS + 2.5 * sample.interval_ms
        while lately and not 0 <= at_ms - lately[0][0] < kept_ms:
            lately.popleft()
        if len(lately) == 1 and lately[0][1] == signs:
            lately[0] = at_ms, signs
            return False
        recent = [each for seen_ms, each in lately if at_ms - seen_ms <= STOPPED_AFTER_MS]
        has_started = _any_of([*recent, signs]) != _any_of(recent)
        if lately and lately[-1][1] == signs:
            lately.pop()
        lately.append((at_ms, signs))
        return has_started or _any_of([*recent, signs]) != _any_of([each for _, each in lately])


def _any_of(signs: list[list[bool]]) -> list[bool]:
    return list(map(any, zip(*signs, strict=True)))


def _health(gpu: GpuSample) -> tuple[object, ...]:
    return (
        gpu.uuid,
        gpu.counters,
        gpu.xid_gauge,
        gpu.recovery_action,
        (gpu.throttle_reasons or 0) & SLOWDOWNS,
        gpu.pcie_link_width,
        gpu.nvlinks_up,
        gpu.temperature_celsius is None,
    )
