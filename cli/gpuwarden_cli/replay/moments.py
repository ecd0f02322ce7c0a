"""Chooses the scrapes of a node that the engine must see. It gets means of those in between.

They are the scrapes at which a holder, a verdict or a sign of health changes, and those at which
a wait that began there is over. Scrapes go by their place in the node's list.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, compress, count, pairwise
from operator import gt, ne
from statistics import median_high
from typing import Final, cast

from gpuwarden_agent.formats.exporter import ROUNDS_WITH_FREE_MIN, UNUSED_BELOW_MIB
from gpuwarden_agent.formats.fields import Readings
from gpuwarden_agent.formats.samples import DEVICE_KEYS, gpu_sample
from gpuwarden_agent.recordings.columns import Stretch
from gpuwarden_common.signs import SLOWDOWNS, WORK_FROM_RATIO
from gpuwarden_common.times import MINUTE_MS
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.agent_tracker import GAP_INTERVALS
from gpuwarden_stream.engine.config import EngineConfig, Thresholds
from gpuwarden_stream.engine.gpu_models import gpu_model, hot_celsius
from gpuwarden_stream.engine.verdicts import judge
from gpuwarden_stream.engine.work import working_watts

STEP_MS_MAX: Final = 60 * MINUTE_MS
_STRIDE_MS: Final = 5 * MINUTE_MS
"""Verdicts are worked out this often, and then scrape by scrape where they have changed."""
_ROUNDING: Final = 1 + 1e-9  # A steady 5% must not read as 4.9999%.
_AVERAGED: Final = {key for key in DEVICE_KEYS if "memory" not in key} | {"power_watts"}
_DRIFTING: Final = ("memory_", "DEV_", "sm_clock", "margin_", "power_")
_RISING: Final = ("pcie_replays", "ecc_corrected_")
_SIGNALS: Final = {
    window.ACTIVITY: ("engine_ratio", 1),
    window.GPU_UTIL: ("gpu_util_percent", 100),
    window.SM: ("sm_ratio", 1),
    window.TENSOR: ("tensor_ratio", 1),
    window.DRAM: ("dram_ratio", 1),
    window.FP64: ("fp64_ratio", 1),
    window.FLOAT: ("fp32_ratio", 1),
    window.INTEGER: ("integer_ratio", 1),
    window.ENCODER: ("encoder_percent", 100),
    window.DECODER: ("decoder_percent", 100),
    window.TRANSFER: ("pcie_rx_bytes_per_second", window.TRANSFER_UNIT),
}


class StretchMeans:
    """A stretch's means over any scrapes. It answers the engine's `judge` as a window does."""

    observed_ms = float("inf")

    def __init__(self, stretch: Stretch, config: EngineConfig) -> None:
        self.stretch, self._rules = stretch, config.rules
        self._sums = {
            key: list(accumulate(values, initial=0.0))
            for key, values in stretch.columns.items()
            if key in _AVERAGED
        }
        self.gpu = gpu_sample("", self.readings(stretch.start - 1, stretch.start))
        self._from_engine = self.gpu.engine_ratio is not None
        signals: dict[int, tuple[str, float]] = dict(_SIGNALS)
        if not self._from_engine:
            signals[window.ACTIVITY] = signals[window.GPU_UTIL]
        limit = self.gpu.power_limit_watts or gpu_model(stretch.series.model).power_limit_watts
        if limit and stretch.series.instance is None:
            signals[window.POWER] = "power_watts", limit
        self._limit_watts = limit
        self._signals = signals
        self._span = 0, 1

    def readings(self, after: int, last: int) -> Readings:
        """Return the mean of the work in these scrapes, and the last of all other readings."""
        start = self.stretch.start
        first, stop = max(after + 1 - start, 0), last + 1 - start
        readings = {key: values[stop - 1] for key, values in self.stretch.columns.items()}
        if stop - first > 1:
            for key, sums in self._sums.items():
                readings[key] = round((sums[stop] - sums[first]) / (stop - first), 8)
        return self.stretch.constants | readings

    def verdict(self, after: int, last: int, thresholds: Thresholds) -> str:
        self._span = max(after + 1 - self.stretch.start, 0), last + 1 - self.stretch.start
        means = cast(window.Averages, self)
        return judge(means, self._from_engine, self._limit_watts, thresholds, self._rules)[0]

    def ratio(self, signal: int) -> float | None:
        if signal == window.UNCOUNTED:
            return (self._mean("power_watts", 1) or 0) >= working_watts(
                self._limit_watts, self._rules
            )
        return self._mean(*self._signals.get(signal, ("", 1)))

    def _mean(self, key: str, unit: float) -> float | None:
        if (sums := self._sums.get(key)) is None:
            value = self.stretch.constants.get(key)
            return None if value is None else value / unit
        first, stop = self._span
        return (sums[stop] - sums[first]) / (stop - first) / unit * _ROUNDING


class Moments:
    """The choice for one node."""

    def __init__(
        self, times_ms: list[int], devices: list[StretchMeans], config: EngineConfig
    ) -> None:
        self._times_ms, self._devices, self._config = times_ms, devices, config
        self._gaps_ms = [later - earlier for earlier, later in pairwise(times_ms)]
        self.interval_ms = min(median_high(self._gaps_ms or [_STRIDE_MS]), _STRIDE_MS)
        self._stride = self._scrapes(_STRIDE_MS)
        self._grace = self._scrapes(config.grace_ms) + 1

    def choose(self, first: int) -> list[int]:
        """Return places from `first` on. Earlier scrapes only show what was already going on."""
        last, outage_ms = len(self._times_ms) - 1, GAP_INTERVALS * self.interval_ms
        # At the edges of a page or an outage, two scrapes in a row show the real interval.
        outages = (n + 1 for n, gap_ms in enumerate(self._gaps_ms) if gap_ms > outage_ms)
        chosen = {n + near for n in (first, last + 1, *outages) for near in (-2, -1, 0, 1)}
        chosen.update(self._holders())
        changing = []
        for device in self._devices:
            chosen.update(self._health(device))
            for thresholds in self._config.all_thresholds if _may_be_held(device) else ():
                if marks := set(self._verdicts(device, thresholds)):
                    chosen |= marks
                    changing.append((device, thresholds))
        marked = sorted(n for n in chosen if first <= n <= last)
        step = self._scrapes(STEP_MS_MAX)
        places = [
            n for one, other in pairwise([*marked, last + 1]) for n in range(one, other, step)
        ]
        # The engine's window takes in a whole mean, even one that began long before it.
        position = len(places)
        while (position := position - 1) > 0:
            for device, thresholds in changing:
                at = places[position]
                edge = at - self._scrapes(thresholds.window_ms)
                after = bisect_left(places, edge)
                if (
                    max(first, device.stretch.start) < edge != places[after]
                    and at < device.stretch.stop
                ):
                    seen = device.verdict(places[after - 1], at, thresholds)
                    if seen != device.verdict(edge, at, thresholds):
                        places.insert(after, edge)
                        position += 1
        return places

    def _scrapes(self, span_ms: float) -> int:
        return max(1, round(span_ms / self.interval_ms))

    def _holders(self) -> Iterator[int]:
        listed = {(each.stretch.series.uuid, each.stretch.start) for each in self._devices}
        for device in self._devices:
            series, start, stop, columns, _ = device.stretch
            yield from (start - 1, start, stop - 1, stop)
            if (series.uuid, stop) not in listed and stop < len(self._times_ms):
                gone = self._scrapes(self._config.rules.health.gone_seconds * 1000)
                yield from range(stop - ROUNDS_WITH_FREE_MIN, stop + gone + self._grace)
            if device.gpu.temperature_celsius is None or device.gpu.power_watts is None:
                yield from self._with_waits([start])  # It may have stopped answering.
            if not series.holder:
                # The holder is a guess from memory or work, and the last one is kept for a while.
                if _may_be_held(device):
                    yield start + self._grace
                used = columns.get("memory_used_mib", ())
                for bound in {UNUSED_BELOW_MIB, self._config.rules.held_from_mib}:
                    for n in _crossings(used, bound, start):
                        yield from (n - 1, n, n + self._grace)

    def _verdicts(self, device: StretchMeans, thresholds: Thresholds) -> Iterator[int]:
        _, start, stop, columns, _ = device.stretch
        width = self._scrapes(thresholds.window_ms)
        if start + width < stop:
            # One more, as uneven scrapes may leave the window a moment short of full.
            yield start + width
            if self._times_ms[start + width] - self._times_ms[start] < thresholds.window_ms:
                yield start + width + 1
        for n, _ in self._flips(
            lambda n: device.verdict(n - width, n, thresholds), start + width, stop
        ):
            yield from (n, n + self._grace)
        # Incidents need the moment at which steady work stopped, and at which it went on.
        since, stopped = start, False
        for n, was in self._flips(lambda n: device.verdict(n - 1, n, thresholds), start, stop):
            stops = was == "busy" and n - since >= 2 * self._stride
            if stops or stopped:
                yield from (n - 1, n, n + self._grace * stops)
            since, stopped = n, stops
        # A moment of work, which a mean would hide, shows that a holder did use its GPU.
        work = columns.get("engine_ratio", ())
        if work and sum(work) / len(work) < WORK_FROM_RATIO <= (peak := max(work)):
            yield from (start + work.index(peak) - 1, start + work.index(peak))

    def _flips(
        self, verdict: Callable[[int], str], start: int, stop: int
    ) -> Iterator[tuple[int, str]]:
        """Yield where the verdict changes, and what it was before."""
        places = [*range(start, stop - 1, self._stride), stop - 1] if start < stop else []
        for (before, was), (after, now) in pairwise((n, verdict(n)) for n in places):
            if now != was:
                yield next(n for n in range(before + 1, after + 1) if verdict(n) != was), was

    def _health(self, device: StretchMeans) -> Iterator[int]:
        series, start, _, columns, _ = device.stretch
        rules = self._config.rules
        for key, values in columns.items():
            if key == "temperature_celsius":
                limit = hot_celsius(series.model, device.gpu.slowdown_celsius, rules.health)
                if max(values) >= limit:
                    for bound in (limit, limit - rules.health.cool_by_celsius + 0.01):
                        yield from self._with_waits(_crossings(values, bound, start))
            elif key == "energy_millijoules":
                # It fails to rise when readings are frozen, and after a reset.
                lag = self._scrapes(self._config.frozen_ms)
                for n in _changes(list(map(gt, values[lag:], values)), start + lag):
                    yield from (n - lag, n - 1, n, n + self._grace)
            elif key == "throttle_reasons":
                slowed = [int(value) & SLOWDOWNS for value in values]
                yield from self._with_waits(_changes(slowed, start))
            elif key.startswith(_RISING):
                # A count that keeps rising needs no more than one scrape in each stride.
                strides = {n // self._stride: n for n in reversed(list(_changes(values, start)))}
                quiet = self._scrapes(rules.health.quiet_seconds * 1000) + 1
                for stride, n in strides.items():
                    yield from (n,) if stride + 1 in strides else (n, n + quiet)
            elif key not in _AVERAGED and not key.startswith(_DRIFTING):
                yield from self._with_waits(_changes(values, start))
                if start > 0 and values[0] and (key.startswith("DCGM_EXP") or key == "xid_gauge"):
                    yield from self._with_waits([start])

    def _with_waits(self, changes: Iterable[int]) -> Iterator[int]:
        rules = self._config.rules.health
        waits = rules.gone_seconds, rules.throttled_seconds, rules.cool_seconds, rules.quiet_seconds
        for n in changes:
            yield from (n - 1, n, *(n + self._scrapes(wait * 1000) + 1 for wait in waits))


def _may_be_held(device: StretchMeans) -> bool:
    used = device.stretch.columns.get("memory_used_mib")
    return bool(device.stretch.series.holder) or not used or max(used) >= UNUSED_BELOW_MIB


def _changes(values: Sequence[float], start: int) -> Iterator[int]:
    return compress(count(start + 1), map(ne, values, values[1:]))


def _crossings(values: Sequence[float], bound: float, start: int) -> Iterator[int]:
    return _changes([value >= bound for value in values], start)
