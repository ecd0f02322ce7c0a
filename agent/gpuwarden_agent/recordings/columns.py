"""A page of stored series as columns of readings, for thinning without a row for each point."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import orjson

from gpuwarden_agent.formats.exporter_labels import SeriesLabels, identify
from gpuwarden_agent.formats.fields import BY_KEY, Dropped, Field, Readings, in_usual_units
from gpuwarden_agent.formats.metric_names import XID_COUNTS
from gpuwarden_agent.recordings.prometheus_json import field_of
from gpuwarden_common.prometheus import ResultSeries, UnparsedSeries

_Times = tuple[float, ...]
_Column = tuple[str, _Times, Sequence[float]]


class Stretch(NamedTuple):
    """A node's scrapes from `start` to before `stop`, in which a device has the same series."""

    series: SeriesLabels
    start: int
    stop: int
    columns: dict[str, Sequence[float]]
    constants: Readings


class Columns:
    """Takes in the series of one page, and sorts them by node and device."""

    def __init__(self, dropped: Dropped) -> None:
        self._dropped = dropped
        self._identify = lru_cache(None)(lambda labels: identify(dict(labels)))
        self._constants: defaultdict[SeriesLabels, Readings] = defaultdict(dict)
        self._nodes: defaultdict[tuple[str, str], defaultdict[SeriesLabels, list[_Column]]]
        self._nodes = defaultdict(lambda: defaultdict(list))

    def add_mean(self, result: ResultSeries, field: Field, mean: float) -> None:
        """Take in one value for all of a series' points."""
        if series := self._series(result):
            field.store(mean, self._constants[series], self._dropped)

    def add(self, result: UnparsedSeries) -> None:
        """Take in a series' points. Raise ValueError if they are broken."""
        field, series = field_of(result), self._series(result)
        numbers = bytes(result.values).translate(None, b'[]" \n')
        if not (series and field and numbers):
            return
        try:
            flat = orjson.loads(b"[%s]" % numbers)
        except ValueError:  # JSON has no NaN.
            flat = list(map(float, numbers.split(b",")))
        times, values = tuple(flat[::2]), flat[1::2]
        columns = self._nodes[series.cluster, series.node][series]
        if columns and times == columns[0][1]:
            times = columns[0][1]
        if not field.are_ordinary(values[:1] if values.count(values[0]) == len(values) else values):
            columns.append(("", times, values))  # The device is there, even with no value.
            rows: list[Readings] = [{} for _ in times]
            field.store_each(values, rows, self._dropped)
            times = tuple(at for at, row in zip(times, rows, strict=True) if row)
            values = [row[field.key] for row in rows if row]
        if values:
            key, values = _in_usual_units(field.key, values)
            columns.append((key, times, array("d", values)))

    def _series(self, result: ResultSeries | UnparsedSeries) -> SeriesLabels | None:
        result.metric.pop("__name__", None)
        return self._identify(tuple(result.metric.items()))

    def nodes(self) -> Iterator[tuple[list[int], list[Stretch]]]:
        """Yield the times of each node's scrapes, and its stretches."""
        for devices in self._nodes.values():
            distinct = {id(times): times for columns in devices.values() for _, times, _ in columns}
            places = {at: n for n, at in enumerate(sorted(set().union(*distinct.values())))}
            stretches = [
                Stretch(series, *part, in_usual_units(self._constants[series]))
                for series, columns in devices.items()
                for part in _aligned(columns, places)
            ]
            yield [round(at * 1000) for at in places], stretches


def _in_usual_units(key: str, values: list[float]) -> tuple[str, list[float]]:
    if key in BY_KEY or key.startswith(XID_COUNTS):
        return key, values
    unit = max(values) if max(values) >= 2 else 1
    usual_key, usual = next(iter(in_usual_units({key: unit}).items()))
    return usual_key, [value * usual / unit for value in values]


def _aligned(
    columns: list[_Column], places: dict[float, int]
) -> Iterator[tuple[int, int, dict[str, Sequence[float]]]]:
    """Cut a device's columns wherever one of them starts or stops."""
    runs = []
    for key, times, values in columns:
        cuts = []
        if places[times[-1]] - places[times[0]] >= len(times):
            cuts = [n for n in range(1, len(times)) if places[times[n]] > places[times[n - 1]] + 1]
        for first, last in pairwise([0, *cuts, len(times)]):
            runs.append((places[times[first]], key, values[first:last]))
    edges = sorted({at + offset for at, _, values in runs for offset in (0, len(values))})
    runs.sort(key=itemgetter(0), reverse=True)
    current: list[tuple[int, str, Sequence[float]]] = []
    for start, stop in pairwise(edges):
        current = [run for run in current if run[0] + len(run[2]) > start]
        while runs and runs[-1][0] == start:
            current.append(runs.pop())
        parts: dict[str, Sequence[float]] = {}
        for at, key, values in current:
            part = values[start - at : stop - at]
            parts[key] = list(map(max, part, parts[key])) if key in parts else part
        if parts:
            parts.pop("", None)
            yield start, stop, parts
