"""Reads a long past from Prometheus as few samples that lead the engine to the same results."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Final

from gpuwarden_agent.formats.metric_names import field_named
from gpuwarden_agent.recordings.columns import Columns, Stretch
from gpuwarden_agent.recordings.context import INTERVAL, ReadContext, Row
from gpuwarden_agent.recordings.prometheus import RETRIES, PrometheusReader
from gpuwarden_cli.replay.moments import Moments, StretchMeans
from gpuwarden_common.prometheus import PrometheusClient, seconds
from gpuwarden_common.times import HOUR_MS, MINUTE_MS
from gpuwarden_stream.engine.agent_tracker import GAP_INTERVALS
from gpuwarden_stream.engine.config import EngineConfig, ms
from gpuwarden_stream.engine.settings import Rules

_SAMPLES_PER_PAGE: Final = 1_000_000
_PAGE_MS_MIN: Final = 10 * MINUTE_MS
_PAGE_MS_MAX: Final = 12 * HOUR_MS
_LOOKBACK_MS_MAX: Final = 2 * HOUR_MS
_ALWAYS_POINTS: Final = (
    *("engine_ratio", "gpu_util_percent", "memory_used_mib", "power_watts", "temperature_celsius"),
    *("energy_millijoules", "xid_gauge", "DCGM_EXP", "DEV_", "tensor_", "dram_", "sm_ratio"),
    *("pcie_tx_", "pcie_rx_"),
)


class ThinningReader(PrometheusReader):
    """`hourly_samples` is how many GPU-samples are stored for the fullest hour."""

    def __init__(
        self, client: PrometheusClient, context: ReadContext, rules: Rules, hourly_samples: float
    ) -> None:
        super().__init__(client, context, RETRIES)
        self._config = config = EngineConfig(rules)
        page_ms = min(_PAGE_MS_MAX, int(HOUR_MS * _SAMPLES_PER_PAGE / hourly_samples))
        self._steps = self._steps_max = max(page_ms, 3 * _PAGE_MS_MIN) // self._step_ms
        waits_ms = [ms(rules.health.quiet_seconds), *(t.window_ms for t in config.all_thresholds)]
        self._lookback_ms = min(max(waits_ms) + 2 * config.grace_ms, _LOOKBACK_MS_MAX)

    def _rows(self, after_ms: int, end_ms: int) -> list[Row]:
        if self._steps_max * self._step_ms < _PAGE_MS_MIN:
            return super()._rows(after_ms, end_ms)  # The server refuses pages worth thinning.
        columns = Columns(self._context.dropped)
        span, end = f"{(end_ms - after_ms + self._lookback_ms) // 1000}s", seconds(end_ms)
        for name in self.names:
            if not self._add_means(columns, name, span, end):
                ask = partial(self._client.query_unparsed, query=f"{name}[{span}]", time=end)
                for result in self._retrying(ask):
                    columns.add(result)
        rows = (row for node in columns.nodes() for row in self._thinned(*node, after_ms))
        return sorted(rows, key=itemgetter(0))

    def _add_means(self, columns: Columns, name: str, span: str, end: str) -> bool:
        """Add a mean for each series, unless one of them changes in a way that may matter."""
        field, points = field_named(name), f"{name}[{span}]"
        if field is None or field.key.startswith(_ALWAYS_POINTS):
            return False
        query = f"avg_over_time({points})"
        if field.key != "sm_clock_mhz":
            query = f"(changes({points}) > 0) * NaN or {query}"
        if not field.scale.unit:  # A count or a flag may also appear only when it is first set.
            query = f"(max_over_time({points}) > 0 unless {name} offset {span}) * NaN or {query}"
        results = self.query("query", query=query, time=end)
        means = [float(result.value[1]) if result.value else math.nan for result in results]
        if math.isnan(sum(means)):
            return False
        for result, mean in zip(results, means, strict=True):
            columns.add_mean(result, field, round(mean, 6))
        return True

    def _thinned(
        self, times_ms: list[int], stretches: list[Stretch], after_ms: int
    ) -> Iterator[Row]:
        devices = [StretchMeans(stretch, self._config) for stretch in stretches]
        moments, first = Moments(times_ms, devices, self._config), bisect_right(times_ms, after_ms)
        places = moments.choose(first)
        before = [first - 1, *places]
        # An interval must reach to both neighbours, or the time between would pass for an outage.
        skipped_ms = [
            times_ms[n] - times_ms[last] if n > last + 1 else 0
            for last, n in zip(before, places, strict=False)
        ]
        for device in devices:
            series, start, stop, _, _ = device.stretch
            for k in range(bisect_left(places, start), bisect_left(places, stop)):
                readings = device.readings(before[k], places[k])
                reach_ms = max(skipped_ms[k : k + 2]) // (GAP_INTERVALS - 1)
                readings[INTERVAL] = max(moments.interval_ms, reach_ms)
                yield times_ms[places[k]], series, readings
