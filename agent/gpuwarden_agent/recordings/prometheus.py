"""A site's existing DCGM metrics, read in pages from Prometheus.

It asks for the stored points themselves. A range query would repeat a series' last point for five
minutes, and so keep dead nodes alive and show a pod beside the one that replaced it. Each metric
is asked for by its exact name, as Google's service refuses a regular expression on names.
"""

import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Final, TypeVar

from gpuwarden_agent.formats.metric_names import is_read
from gpuwarden_agent.recordings.assemble import EXPORTER, Assembler
from gpuwarden_agent.recordings.context import ReadContext, Row
from gpuwarden_agent.recordings.prometheus_json import rows_of
from gpuwarden_common.prometheus import (
    PrometheusClient,
    PrometheusError,
    QueryTooLarge,
    ResultSeries,
    TemporaryFailure,
    seconds,
)
from gpuwarden_common.retry import Backoff
from gpuwarden_common.text import duration
from gpuwarden_common.times import HOUR_MS, MINUTE_MS
from gpuwarden_schemas import NodeSample

_POINTS_PER_PAGE: Final = 400_000
_PAGE_MS_FIRST: Final = MINUTE_MS
_PAGE_MS_MAX: Final = 2 * HOUR_MS
_NAMES_KEPT_MS: Final = 5 * MINUTE_MS
_NODES_KEPT_MS: Final = 24 * HOUR_MS
RETRIES: Final = 6  # Half a minute in all.
_T = TypeVar("_T")


class PrometheusReader:
    """Turns one range of time after another into samples. It blocks, and raises UserError.

    `names` are the exporter's metrics that were found. `read_to_ms` is the end of the last page
    that was taken in, from where a caller goes on after a failure.
    """

    def __init__(self, client: PrometheusClient, context: ReadContext, retries: int = 0) -> None:
        self.names: list[str] = []
        self.read_to_ms = 0
        self._client = client
        self._context = context
        self._retries = retries
        self._assembler = Assembler(EXPORTER, context)
        self._names_until_ms = 0
        self._step_ms = context.interval_ms or 1000
        self._steps = max(1, _PAGE_MS_FIRST // self._step_ms)
        self._steps_max = max(1, _PAGE_MS_MAX // self._step_ms)

    def pages(self, after_ms: int, to_ms: int) -> Iterator[list[NodeSample]]:
        """Yield the samples later than `after_ms`, up to and including `to_ms`, in order of time.

        A page is read whole or not at all. With an interval, only the last point of each is read.
        """
        if not self.names or to_ms > self._names_until_ms:
            names = self._retrying(lambda: self._client.metric_names(after_ms, to_ms))
            self.names = sorted(filter(is_read, names))
            self._names_until_ms = to_ms + _NAMES_KEPT_MS
        self._assembler.forget_nodes(after_ms - _NODES_KEPT_MS)
        step_ms = self._step_ms
        # Pages are open at their start, and are whole steps back from the end.
        done_ms = after_ms - (after_ms - to_ms) % step_ms
        while done_ms < to_ms and self.names:
            share = (done_ms - after_ms) / (to_ms - after_ms)
            self._context.progress(f"Reading {self._client.name}", share)
            end_ms = min(done_ms + self._steps * step_ms, to_ms)
            try:
                rows = self._rows(done_ms, end_ms)
            except QueryTooLarge as error:
                if end_ms - done_ms <= step_ms:
                    least = duration(step_ms)
                    raise PrometheusError(
                        f"Prometheus refuses even {least} of GPU metrics: {error.cause}",
                        "Raise its limit, such as --query.max-samples",
                    ) from None
                self._steps = self._steps_max = (end_ms - done_ms) // step_ms // 2
                continue
            except ValueError as error:
                cause = f"{self._client.name} sent a broken result: {error}"
                raise PrometheusError(cause, "Check the URL") from None
            start_ms = max(done_ms, after_ms)
            self.read_to_ms = done_ms = end_ms
            yield list(self._assembler.samples(row for row in rows if row[0] > start_ms))

    def _rows(self, after_ms: int, end_ms: int) -> list[Row]:
        results = [series for name in self.names for series in self._points(name, after_ms, end_ms)]
        points = sum(len(result.values) for result in results)
        fitting = (end_ms - after_ms) // self._step_ms * _POINTS_PER_PAGE // max(points, 1)
        self._steps = max(1, min(self._steps_max, self._steps * 4, fitting))
        return sorted(rows_of(results, self._context.dropped), key=itemgetter(0))

    def _points(self, name: str, after_ms: int, end_ms: int) -> list[ResultSeries]:
        step_ms, end = self._context.interval_ms, seconds(end_ms)
        if step_ms is None:
            return self.query("query", query=f"{name}[{(end_ms - after_ms) // 1000}s]", time=end)
        return self.query(
            "query_range",
            query=f"last_over_time({name}[{step_ms}ms])",
            start=seconds(after_ms + step_ms),
            end=end,
            step=seconds(step_ms),
        )

    def query(self, endpoint: str, **parameters: str) -> list[ResultSeries]:
        """Make one query, with retries."""
        return self._retrying(lambda: self._client.query(endpoint, **parameters))

    def _retrying(self, attempt: Callable[[], _T]) -> _T:
        backoff = Backoff()
        for _ in range(self._retries):
            try:
                return attempt()
            except TemporaryFailure:
                time.sleep(backoff.next_delay())
        return attempt()
