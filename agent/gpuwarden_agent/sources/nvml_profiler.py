"""Profiling counters through NVML's GPM, which Hopper and newer GPUs have."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import pynvml

# GPM's metric id, our name for it, and the factor to our unit.
_METRICS: Final = (
    (1, "engine_ratio", 0.01),
    (2, "sm_ratio", 0.01),
    (5, "tensor_ratio", 0.01),
    (10, "dram_ratio", 0.01),
    (11, "fp64_ratio", 0.01),
    (12, "fp32_ratio", 0.01),
    (13, "fp16_ratio", 0.01),
    (4, "integer_ratio", 0.01),
    (20, "pcie_tx_bytes_per_second", 2**20),
    (21, "pcie_rx_bytes_per_second", 2**20),
)
# GPM wants its two samples more than 100 ms apart.
_SPAN_SECONDS_MIN: Final = 0.11


@dataclass
class _Buffers:
    older: Any
    newer: Any
    filled_at: float


class Profiler:
    """One GPU's means since the last call. A device is an instance id, or None for the GPU."""

    def __init__(self, span_seconds_max: float) -> None:
        self._span_seconds_max = span_seconds_max
        self._buffers: dict[int | None, _Buffers] = {}
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._request.numMetrics = len(_METRICS)
        self._results = [self._request.metrics[place] for place in range(len(_METRICS))]
        for result, (metric_id, _, _) in zip(self._results, _METRICS, strict=True):
            result.metricId = metric_id

    def measure(
        self, handle: Any, devices: Sequence[int | None]
    ) -> dict[int | None, dict[str, float]]:
        """Raise NVMLError if the driver refuses."""
        try:
            self._prepare(handle, devices)
            return {device: self._advance(handle, device) for device in devices}
        except pynvml.NVMLError:
            self.release()
            raise

    def release(self) -> None:
        for device in list(self._buffers):
            self._free(device)

    def _prepare(self, handle: Any, devices: Sequence[int | None]) -> None:
        """Give each device an older sample that is neither too young nor too old to be "now"."""
        for device, buffers in list(self._buffers.items()):
            age = time.monotonic() - buffers.filled_at
            if device not in devices or age > self._span_seconds_max:
                self._free(device)
        for device in devices:
            if device not in self._buffers:
                buffers = _Buffers(pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc(), 0)
                self._buffers[device] = buffers
                _fill(handle, device, buffers.older)
                buffers.filled_at = time.monotonic()
        youngest = max((buffers.filled_at for buffers in self._buffers.values()), default=0)
        if (wait := youngest + _SPAN_SECONDS_MIN - time.monotonic()) > 0:
            time.sleep(wait)

    def _advance(self, handle: Any, device: int | None) -> dict[str, float]:
        buffers = self._buffers[device]
        _fill(handle, device, buffers.newer)
        self._request.sample1, self._request.sample2 = buffers.older, buffers.newer
        pynvml.nvmlGpmMetricsGet(self._request)
        self._buffers[device] = _Buffers(buffers.newer, buffers.older, time.monotonic())
        # Rounded as dcgm-exporter does it. Further digits are noise, which does not compress.
        return {
            key: round(result.value * factor, 6 if factor < 1 else 0)
            for result, (_, key, factor) in zip(self._results, _METRICS, strict=True)
            if result.nvmlReturn == pynvml.NVML_SUCCESS
        }

    def _free(self, device: int | None) -> None:
        buffers = self._buffers.pop(device)
        pynvml.nvmlGpmSampleFree(buffers.older)
        pynvml.nvmlGpmSampleFree(buffers.newer)


def _fill(handle: Any, device: int | None, buffer: Any) -> None:
    if device is None:
        pynvml.nvmlGpmSampleGet(handle, buffer)
    else:
        pynvml.nvmlGpmMigSampleGet(handle, device, buffer)
