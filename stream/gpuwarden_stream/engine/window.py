"""Time-weighted means, kept small and cheap.

Samples add to `SliceSums`. About once a minute those are packed into one 48-byte slice of means. A
window is a run of slices in a `bytes`, which a checkpoint copies as it is.
"""

import struct
from math import floor
from operator import mul
from typing import Final

from gpuwarden_schemas import Load
from gpuwarden_stream.engine.stored import Stored, written_often

# A slice: its midpoint, its span, the part of it with an activity reading, mean memory in KiB,
# then 14 ratios in ten-thousandths. Integers keep a steady 5% from reading as 4.9999%.
_SLICE: Final = struct.Struct("<qIII14H")
_RATIOS: Final = struct.Struct("<20x14H")
_MIDPOINT_AND_SPAN: Final = struct.Struct("<qI")
_WORDS, _HALVES = _SLICE.size // 4, _SLICE.size // 2
_SPAN, _OBSERVED, _MEMORY = 2, 3, 4
ACTIVITY, GPU_UTIL, SM, TENSOR, DRAM, FP64, ENCODER, DECODER, POWER, REAL_UTIL = range(10, 20)
FLOAT, INTEGER, TRANSFER, UNCOUNTED = range(20, 24)
"""FLOAT is the busier of the FP32 and FP16 pipes, and TRANSFER the busier PCIe direction.

UNCOUNTED is the share of time in which the GPU drew working power while its activity read idle.
"""
TRANSFER_UNIT: Final = 10**10
"""The bytes per second that make a TRANSFER of 1. A slice holds up to six times that."""
_IN_PERCENT: Final = GPU_UTIL, ENCODER, DECODER, REAL_UTIL
_UNITS: Final = [
    (signal, TRANSFER_UNIT if signal == TRANSFER else 100 if signal in _IN_PERCENT else 1)
    for signal in range(ACTIVITY, UNCOUNTED + 1)
]
_SCALE: Final = 10_000
_EVEN_WITHIN: Final = 1.001
_MISSING: Final = 0xFFFF
_MEMORY_MISSING: Final = 0xFFFF_FFFF


@written_often
class SliceSums(Stored):
    """Each reading times the milliseconds that it covers, and the milliseconds without it."""

    span_ms: int = 0
    activity: float = 0.0
    activity_missing_ms: int = 0
    gpu_util: float = 0.0
    gpu_util_missing_ms: int = 0
    sm: float = 0.0
    sm_missing_ms: int = 0
    tensor: float = 0.0
    tensor_missing_ms: int = 0
    dram: float = 0.0
    dram_missing_ms: int = 0
    fp64: float = 0.0
    fp64_missing_ms: int = 0
    encoder: float = 0.0
    encoder_missing_ms: int = 0
    decoder: float = 0.0
    decoder_missing_ms: int = 0
    power: float = 0.0
    power_missing_ms: int = 0
    real_util: float = 0.0
    real_util_missing_ms: int = 0
    memory: float = 0.0
    memory_missing_ms: int = 0
    # Most sources lack these, so they count the time with a reading instead.
    floats: float = 0.0
    floats_known_ms: int = 0
    integer: float = 0.0
    integer_known_ms: int = 0
    transfer: float = 0.0
    transfer_known_ms: int = 0
    uncounted_ms: int = 0

    def add(
        self,
        span_ms: int,
        load: Load,
        activity: float | None,
        gpu_util_percent: float | None,
        power_ratio: float | None,
        real_util: float | None,
    ) -> None:
        # Written out because it runs for every sample: a loop over fields takes four times as long.
        self.span_ms += span_ms
        weight = span_ms * 1.0
        if activity is None:
            self.activity_missing_ms += span_ms
        elif activity:
            self.activity += activity * weight
        if gpu_util_percent is None:
            self.gpu_util_missing_ms += span_ms
        elif gpu_util_percent:
            self.gpu_util += gpu_util_percent * weight
        if (value := load.sm_ratio) is None:
            self.sm_missing_ms += span_ms
        elif value:
            self.sm += value * weight
        if (value := load.tensor_ratio) is None:
            self.tensor_missing_ms += span_ms
        elif value:
            self.tensor += value * weight
        if (value := load.dram_ratio) is None:
            self.dram_missing_ms += span_ms
        elif value:
            self.dram += value * weight
        if (value := load.fp64_ratio) is None:
            self.fp64_missing_ms += span_ms
        elif value:
            self.fp64 += value * weight
        if (value := load.encoder_percent) is None:
            self.encoder_missing_ms += span_ms
        elif value:
            self.encoder += value * weight
        if (value := load.decoder_percent) is None:
            self.decoder_missing_ms += span_ms
        elif value:
            self.decoder += value * weight
        if power_ratio is None:
            self.power_missing_ms += span_ms
        else:
            self.power += power_ratio * weight
        if real_util is None:
            self.real_util_missing_ms += span_ms
        elif real_util:
            self.real_util += real_util * weight
        if (value := load.memory_used_mib) is None:
            self.memory_missing_ms += span_ms
        elif value:
            self.memory += value * weight
        value, half = load.fp32_ratio, load.fp16_ratio
        if value is None or (half is not None and half > value):
            value = half
        if value is not None:
            self.floats_known_ms += span_ms
            self.floats += value * weight
        if (value := load.integer_ratio) is not None:
            self.integer_known_ms += span_ms
            self.integer += value * weight
        value, received = load.pcie_tx_bytes_per_second, load.pcie_rx_bytes_per_second
        if value is None or (received is not None and received > value):
            value = received
        if value is not None:
            self.transfer_known_ms += span_ms
            self.transfer += value * weight

    def pack(self, end_ms: int) -> bytes:
        """Return the slice that ends at `end_ms`."""
        span = self.span_ms
        memory_ms = span - self.memory_missing_ms
        activity_ms = span - self.activity_missing_ms
        return _SLICE.pack(
            end_ms - span // 2,
            span,
            activity_ms,
            min(round(self.memory * 1024 / memory_ms), _MEMORY_MISSING - 1)
            if memory_ms
            else _MEMORY_MISSING,
            # Never rounded down to nothing: "exactly 0 throughout" is evidence of a stuck counter.
            _fixed(self.activity, activity_ms) or (self.activity > 0),
            _fixed(self.gpu_util / 100, span - self.gpu_util_missing_ms),
            _fixed(self.sm, span - self.sm_missing_ms),
            _fixed(self.tensor, span - self.tensor_missing_ms),
            _fixed(self.dram, span - self.dram_missing_ms),
            _fixed(self.fp64, span - self.fp64_missing_ms),
            _fixed(self.encoder / 100, span - self.encoder_missing_ms),
            _fixed(self.decoder / 100, span - self.decoder_missing_ms),
            _fixed(self.power, span - self.power_missing_ms),
            _fixed(self.real_util, span - self.real_util_missing_ms),
            _fixed(self.floats, self.floats_known_ms),
            _fixed(self.integer, self.integer_known_ms),
            _fixed(
                min(self.transfer / TRANSFER_UNIT, 6 * self.transfer_known_ms),
                self.transfer_known_ms,
            ),
            _fixed(self.uncounted_ms, span),
        )


def _fixed(total: float, known_ms: int) -> int:
    return floor(total * _SCALE / known_ms + 0.5) if known_ms else _MISSING


def latest(slices: bytes, now_ms: int, window_ms: int) -> bytes:
    """Return the slices that lie mostly in the window, or partly if they are a large part of it."""
    first = 0
    while first < len(slices):
        midpoint_ms, span_ms = _MIDPOINT_AND_SPAN.unpack_from(slices, first)
        reach_ms = span_ms // 2 if span_ms * 4 > window_ms else 0
        if midpoint_ms + reach_ms > now_ms - window_ms:
            break
        first += _SLICE.size
    return slices[first:]


class Averages:
    """The means of a run of slices, each worked out only when asked for."""

    __slots__ = ("_even", "_halves", "_observed", "_slices", "_spans", "_words", "observed_ms")

    def __init__(self, slices: bytes) -> None:
        self._slices, view = slices, memoryview(slices)
        self._words, self._halves = view.cast("I"), view.cast("H")
        self._spans = spans = self._words[_SPAN::_WORDS].tolist()
        self._observed = self._words[_OBSERVED::_WORDS].tolist()
        self.observed_ms = sum(self._observed)
        # A steady agent's slices differ by jitter alone, and a plain mean is four times as quick.
        self._even = bool(spans) and max(spans) * len(spans) <= self.observed_ms * _EVEN_WITHIN

    def ratio(self, signal: int) -> float | None:
        """Return a signal's mean from 0 to 1, or None if it was never read."""
        values = self._halves[signal::_HALVES].tolist()
        if self._even and _MISSING not in values:
            return sum(values) / (len(values) * _SCALE)
        weights = self._observed if signal == ACTIVITY else self._spans
        return _mean(values, weights, _MISSING, _SCALE)

    def memory_mib(self) -> float | None:
        return _mean(self._words[_MEMORY::_WORDS].tolist(), self._spans, _MEMORY_MISSING, 1024)

    def shown(self, signal: int, scale: int = 1) -> float | None:
        """Return a mean as it is published: rounded, and with `scale` 100 in percent."""
        ratio = self.ratio(signal)
        return None if ratio is None else floor(ratio * _SCALE + 0.5) * scale / _SCALE

    def all_shown(self) -> list[float | None]:
        """Return `shown` for each signal in order, in its unit. One pass over them is quickest."""
        spans, count = self._spans, len(self._spans)
        if not (span_ms := sum(spans)) or self._observed != spans:
            return [self.shown(signal, unit) for signal, unit in _UNITS]
        columns = zip(*_RATIOS.iter_unpack(self._slices), strict=True)
        divisor = (count if self._even else span_ms) * _SCALE
        means: list[float | None] = []
        for (signal, unit), values in zip(_UNITS, columns, strict=True):
            if not (total := sum(values)):
                means.append(0.0)
            elif total == count * _MISSING:
                means.append(None)
            elif total >= _MISSING and _MISSING in values:
                means.append(self.shown(signal, unit))
            else:
                total = total if self._even else sum(map(mul, values, spans))
                means.append(floor(total / divisor * _SCALE + 0.5) * unit / _SCALE)
        return means


def _mean(values: list[int], weights: list[int], missing: int, scale: int) -> float | None:
    if missing in values:
        if min(values) == missing:
            return None
        weights = [0 if v == missing else weight for v, weight in zip(values, weights, strict=True)]
    total = sum(weights)
    return sum(map(mul, values, weights)) / (total * scale) if total else None
