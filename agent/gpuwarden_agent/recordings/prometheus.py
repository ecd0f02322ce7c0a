"""A site's existing DCGM metrics, read in pages from Prometheus.

It asks for the stored points themselves. A range query would repeat a series' last point for five
minutes, and so keep dead nodes alive and show a pod beside the one that replaced it.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import Final

from gpuwarden_agent.formats.fields import BY_NAME
from gpuwarden_agent.recordings.assemble import EXPORTER, assemble
from gpuwarden_agent.recordings.context import Delivery, ReadContext, Row
from gpuwarden_agent.recordings.prometheus_api import PrometheusApi, TooMuch
from gpuwarden_agent.recordings.prometheus_json import Result, rows_of
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import duration, rfc3339

_NAMES: Final = "|".join(name.removeprefix("DCGM_FI_") for name in BY_NAME)
_SELECTOR: Final = f'{{__name__=~"DCGM_FI_({_NAMES})(_total)?"}}'
_POINTS_PER_PAGE: Final = 400_000
_PAGE_MS_FIRST: Final = 60_000
_PAGE_MS_MAX: Final = 2 * 3_600_000


def read_prometheus(url: str, from_ms: int, to_ms: int, context: ReadContext) -> Iterator[Delivery]:
    """Yield samples by time. With an interval, only the last point of each interval is read."""
    api = PrometheusApi(url, context)
    first_ms = None
    for sample in assemble(_rows(api, from_ms, to_ms, context), EXPORTER, context):
        first_ms = sample.at_ms if first_ms is None else first_ms
        yield Delivery(sample)
    if first_ms is None:
        raise UserError(
            f"{api.name} has no dcgm-exporter metrics, such as DCGM_FI_DEV_GPU_UTIL, from "
            f"{rfc3339(from_ms // 1000 * 1000)} to {rfc3339(to_ms // 1000 * 1000)}. "
            "Check that it scrapes dcgm-exporter, or reach further back with --since."
        )
    if first_ms - from_ms > (to_ms - from_ms) / 10:
        context.note(f"{api.name} has no GPU metrics for the first {duration(first_ms - from_ms)}.")


def _rows(api: PrometheusApi, from_ms: int, to_ms: int, context: ReadContext) -> Iterator[Row]:
    step_ms = context.interval_ms or 1000
    steps, steps_max = max(1, _PAGE_MS_FIRST // step_ms), max(1, _PAGE_MS_MAX // step_ms)
    # Pages are open at their start, and are whole steps back from the end.
    done_ms = to_ms - ((to_ms - from_ms) // step_ms + 1) * step_ms
    while done_ms < to_ms:
        context.progress(f"Reading {api.name}", (done_ms - from_ms) / (to_ms - from_ms))
        end_ms = min(done_ms + steps * step_ms, to_ms)
        try:
            results = _page(api, done_ms, end_ms, context.interval_ms)
            rows = sorted(rows_of(results, context.dropped), key=itemgetter(0))
        except TooMuch as refusal:
            if end_ms - done_ms <= step_ms:
                raise UserError(
                    f"{api.name} refuses even {duration(step_ms)} of GPU metrics: {refusal}. "
                    "Raise its limit, such as --query.max-samples."
                ) from None
            steps = steps_max = (end_ms - done_ms) // step_ms // 2
            continue
        except ValueError as error:
            raise UserError(f"{api.name} gave a broken answer: {error}. Check the URL.") from None
        points = sum(len(result.values) for result in results)
        del results
        yield from (row for row in rows if row[0] > done_ms and row[0] >= from_ms)
        steps = max(1, min(steps_max, steps * 4, steps * _POINTS_PER_PAGE // max(points, 1)))
        done_ms = end_ms


def _page(api: PrometheusApi, after_ms: int, end_ms: int, step_ms: int | None) -> list[Result]:
    end = f"{end_ms / 1000:.3f}"
    if step_ms is None:
        return api.ask("query", query=f"{_SELECTOR}[{(end_ms - after_ms) // 1000}s]", time=end)
    return api.ask(
        "query_range",
        query=f"last_over_time({_SELECTOR}[{step_ms}ms])",
        start=f"{(after_ms + step_ms) / 1000:.3f}",
        end=end,
        step=f"{step_ms / 1000:.3f}",
    )
