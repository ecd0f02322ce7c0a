"""A site's existing DCGM metrics, read in pages from Prometheus.

It asks for the stored points themselves. A range query would repeat a series' last point for five
minutes, and so keep dead nodes alive and show a pod beside the one that replaced it.
"""

import os
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import Final

from gpuwarden_agent.formats.metric_names import NAME_PATTERN
from gpuwarden_agent.recordings.assemble import EXPORTER, assemble
from gpuwarden_agent.recordings.context import Delivery, ReadContext, Row
from gpuwarden_agent.recordings.prometheus_json import rows_of
from gpuwarden_common.errors import UserError
from gpuwarden_common.prometheus import (
    PrometheusClient,
    QueryTooLarge,
    ResultSeries,
    TemporaryFailure,
)
from gpuwarden_common.retry import Backoff
from gpuwarden_common.text import duration, rfc3339
from gpuwarden_common.times import HOUR_MS, MINUTE_MS

_SELECTOR: Final = f'{{__name__=~"{NAME_PATTERN}"}}'
_POINTS_PER_PAGE: Final = 400_000
_PAGE_MS_FIRST: Final = MINUTE_MS
_PAGE_MS_MAX: Final = 2 * HOUR_MS
_RETRIES: Final = 6  # Half a minute in all.
_TOKEN_VARIABLE: Final = "GPUWARDEN_PROMETHEUS_TOKEN"


def read_prometheus(url: str, from_ms: int, to_ms: int, context: ReadContext) -> Iterator[Delivery]:
    """Yield samples by time. With an interval, only the last point of each interval is read."""
    try:
        client = PrometheusClient(
            url,
            token=lambda: os.environ.get(_TOKEN_VARIABLE, ""),
            token_setting=_TOKEN_VARIABLE,
            on_warning=context.note,
        )
    except ValueError:
        raise UserError("--prometheus is not a URL. Write it as http://HOST:9090.") from None
    first_ms = None
    for sample in assemble(_rows(client, from_ms, to_ms, context), EXPORTER, context):
        first_ms = sample.at_ms if first_ms is None else first_ms
        yield Delivery(sample)
    if first_ms is None:
        raise UserError(
            f"{client.name} has no dcgm-exporter metrics, such as DCGM_FI_DEV_GPU_UTIL, from "
            f"{rfc3339(from_ms // 1000 * 1000)} to {rfc3339(to_ms // 1000 * 1000)}. "
            "Check that it scrapes dcgm-exporter, or reach further back with --since."
        )
    if first_ms - from_ms > (to_ms - from_ms) / 10:
        context.note(
            f"{client.name} has no GPU metrics for the first {duration(first_ms - from_ms)}."
        )


def _rows(
    client: PrometheusClient, from_ms: int, to_ms: int, context: ReadContext
) -> Iterator[Row]:
    step_ms = context.interval_ms or 1000
    steps, steps_max = max(1, _PAGE_MS_FIRST // step_ms), max(1, _PAGE_MS_MAX // step_ms)
    # Pages are open at their start, and are whole steps back from the end.
    done_ms = to_ms - ((to_ms - from_ms) // step_ms + 1) * step_ms
    while done_ms < to_ms:
        context.progress(f"Reading {client.name}", (done_ms - from_ms) / (to_ms - from_ms))
        end_ms = min(done_ms + steps * step_ms, to_ms)
        try:
            results = _page(client, done_ms, end_ms, context.interval_ms)
            rows = sorted(rows_of(results, context.dropped), key=itemgetter(0))
        except QueryTooLarge as error:
            if end_ms - done_ms <= step_ms:
                raise UserError(
                    f"Prometheus refuses even {duration(step_ms)} of GPU metrics: {error.cause}. "
                    "Raise its limit, such as --query.max-samples."
                ) from None
            steps = steps_max = (end_ms - done_ms) // step_ms // 2
            continue
        except ValueError as error:
            raise UserError(
                f"{client.name} sent a broken result: {error}. Check the URL."
            ) from None
        points = sum(len(result.values) for result in results)
        del results
        yield from (row for row in rows if row[0] > done_ms and row[0] >= from_ms)
        steps = max(1, min(steps_max, steps * 4, steps * _POINTS_PER_PAGE // max(points, 1)))
        done_ms = end_ms


def _page(
    client: PrometheusClient, after_ms: int, end_ms: int, step_ms: int | None
) -> list[ResultSeries]:
    end = f"{end_ms / 1000:.3f}"
    if step_ms is None:
        return _query(
            client, "query", query=f"{_SELECTOR}[{(end_ms - after_ms) // 1000}s]", time=end
        )
    return _query(
        client,
        "query_range",
        query=f"last_over_time({_SELECTOR}[{step_ms}ms])",
        start=f"{(after_ms + step_ms) / 1000:.3f}",
        end=end,
        step=f"{step_ms / 1000:.3f}",
    )


def _query(client: PrometheusClient, endpoint: str, **parameters: str) -> list[ResultSeries]:
    backoff = Backoff()
    for _ in range(_RETRIES):
        try:
            return client.query(endpoint, **parameters)
        except TemporaryFailure:
            time.sleep(backoff.next_delay())
    return client.query(endpoint, **parameters)
