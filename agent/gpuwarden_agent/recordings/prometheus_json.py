"""Responses of Prometheus's query API, instant or range, live or saved."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Final

import msgspec

from gpuwarden_agent.formats.exporter_labels import SeriesLabels, identify
from gpuwarden_agent.formats.fields import Dropped, Field, Readings
from gpuwarden_agent.formats.metric_names import field_named, is_dcgm_field
from gpuwarden_agent.recordings.assemble import EXPORTER
from gpuwarden_agent.recordings.context import Row
from gpuwarden_agent.recordings.sort_buffer import SortBuffer
from gpuwarden_agent.recordings.text import TextFile
from gpuwarden_common.prometheus import ResultSeries, UnparsedSeries
from gpuwarden_common.times import LATEST_MS

_LIST_START: Final = re.compile(r'"result"\s*:\s*\[|\[(?=\s*\{\s*"metric")')
_BETWEEN: Final = re.compile(r"[\s,]*")
_SERIES_END: Final = re.compile(r"\]\s*\}")
_SERIES_LENGTH_MAX: Final = 1 << 26
_REMEDY: Final = "Query DCGM metrics with no function or sum around them, or use --prometheus URL"


def rows_of(results: Iterable[ResultSeries], dropped: Dropped) -> Iterator[Row]:
    """Yield the series' rows, in no order. Raise ValueError for a broken time or value."""
    # A device's metrics are scraped together, so a table of them makes few rows of many points.
    tables: defaultdict[tuple[SeriesLabels, tuple[float, ...]], list[tuple[Field, list[float]]]]
    tables = defaultdict(list)
    for result in results:
        points = [result.value] if result.value else result.values
        if points and (series := identify(result.metric)):
            times, values = zip(*points, strict=True)
            columns = tables[series, times]
            if field := field_of(result):
                columns.append((field, list(map(float, values))))
    for (series, times), columns in tables.items():
        if not all(0 <= at < LATEST_MS / 1000 for at in times):
            raise ValueError("a time is impossible")
        rows: list[Readings] = [{} for _ in times]
        for field, column in columns:
            field.store_each(column, rows, dropped)
        for at, readings in zip(times, rows, strict=True):
            yield round(at * 1000), series, readings


def field_of(result: ResultSeries | UnparsedSeries) -> Field | None:
    label = result.metric.get
    return field_named(label("__name__") or "", label("xid") or label("clock_event") or "")


def read_responses(text: TextFile, buffer: SortBuffer) -> None:
    """Read a file of one response or several, a series at a time."""
    if failure := re.search(r'"error"\s*:\s*"((?:[^"\\]|\\.){0,200})', text.head[:1000]):
        raise text.error(None, f"Prometheus refused this query: {failure[1]}. {_REMEDY}")
    spool, found = buffer.dated[EXPORTER], False
    for line, item in _Items(text):
        try:
            result = msgspec.convert(item, ResultSeries, strict=False)
            name = result.metric.get("__name__")
            if name is None:
                raise ValueError("the series has no __name__ to say what it measures")
            if not (is_dcgm_field(name) or field_of(result)):
                continue
            if identify(result.metric) is None:
                raise ValueError("the series has no UUID or gpu label")
            for row in list(rows_of([result], text.context.dropped)):
                spool.add_row(*row)
                found = True
        except msgspec.ValidationError:
            text.skip(line, "it is not a series with labels and values")
        except ValueError as error:
            text.skip(line, str(error)[:100])
    if not found:
        raise text.nothing_read(_REMEDY)


class _Items:
    """The items of every `result` list. A week's response is one line, and exceeds memory."""

    def __init__(self, text: TextFile) -> None:
        self._text = text
        self._chunks = text.chunks()
        self._buffer = ""
        self._place = 0
        self._line = 1
        self._decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while True:
            if start := _LIST_START.search(self._buffer, self._place):
                self._advance(start.end())
                yield from self._list()
            else:
                self._advance(max(self._place, len(self._buffer) - 200))
                if not self._extend():
                    return

    def _list(self) -> Iterator[tuple[int, Any]]:
        while True:
            between = _BETWEEN.match(self._buffer, self._place)
            self._advance(between.end() if between else self._place)
            if self._buffer.startswith("]", self._place):
                return
            try:
                item, end = self._decoder.raw_decode(self._buffer, self._place)
            except (ValueError, RecursionError) as error:
                if self._extend_to_series_end():
                    continue
                self._give_up(error)
                return
            yield self._line, item
            self._advance(end)

    def _extend_to_series_end(self) -> bool:
        """Parsing takes ten times a series' size in memory, so it waits for the end."""
        extended = False
        while self._extend():
            extended = True
            if _SERIES_END.search(self._buffer):
                break
            if len(self._buffer) >= _SERIES_LENGTH_MAX:
                raise self._text.error(
                    self._line,
                    f"one series is over {_SERIES_LENGTH_MAX >> 20} MiB long. "
                    "Query shorter ranges, or use --prometheus URL",
                )
        return extended

    def _give_up(self, error: Exception) -> None:
        stop = getattr(error, "pos", self._place)
        line = self._line + self._buffer.count("\n", self._place, stop)
        if re.search(r"[\]}]", self._buffer[stop:]) or next(self._chunks, ""):
            raise self._text.error(line, "the JSON is broken here. Save the response again")
        if self._buffer[self._place :]:
            self._text.skip(line, "it is cut off")
        self._advance(len(self._buffer))

    def _advance(self, place: int) -> None:
        self._line += self._buffer.count("\n", self._place, place)
        self._place = place

    def _extend(self) -> bool:
        """Double what is left, so that a long series is not parsed again for every chunk."""
        parts = [self._buffer[self._place :]]
        added = 0
        wanted = min(len(parts[0]) + 1, _SERIES_LENGTH_MAX - len(parts[0]))
        while added < wanted and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        if added:
            self._buffer, self._place = "".join(parts), 0
        return added > 0
