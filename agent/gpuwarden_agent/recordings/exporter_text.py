"""Saved exporter pages and OpenMetrics, with timestamps or without."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Final

from gpuwarden_agent.formats.exporter import LineParser, Point
from gpuwarden_agent.formats.exporter_labels import SeriesLabels
from gpuwarden_agent.formats.fields import Readings
from gpuwarden_agent.formats.metric_names import is_dcgm
from gpuwarden_agent.recordings.assemble import EXPORTER
from gpuwarden_agent.recordings.sort_buffer import SortBuffer
from gpuwarden_agent.recordings.spool import RowSpool, Spool
from gpuwarden_agent.recordings.text import TextFile
from gpuwarden_common.times import LATEST_MS, epoch_ms
from gpuwarden_schemas import Holder

_ROWS_GATHERED_MAX: Final = 20_000
_PLAINLY_DATED_FROM: Final = 1e8

_Lines = Iterable[tuple[int, str]]


@dataclass
class _Pages:
    """One node's undated pages. `seen` has each metric of the latest, with its block of lines."""

    count: int = 1
    seen: dict[object, tuple[int, set[Holder | None]]] = field(default_factory=dict)
    first: dict[tuple[str, SeriesLabels], str] = field(default_factory=dict)

    def take(self, point: Point, block: int) -> None:
        series = point.series
        key = point.name, series.uuid, series.index, series.instance
        earlier = self.seen.get(key)
        # Pods that share a GPU repeat its metric too, but within one block of lines.
        if earlier and (earlier[0] != block or series.holder in earlier[1]):
            self.count += 1
            self.seen.clear()
        self.seen.setdefault(key, (block, set()))[1].add(series.holder)

    def is_new(self, point: Point) -> bool:
        """Tell whether a later page differs from the first."""
        if self.count == 1:
            self.first[point.name, point.series] = repr(point.value)
        return self.first.get((point.name, point.series)) != repr(point.value)


class ExporterText:
    """Reads any number of files. A node's undated pages follow each other, across files too."""

    def __init__(self, buffer: SortBuffer) -> None:
        self._buffer = buffer
        self._parser = LineParser(1 << 16)
        self._pages: dict[str, _Pages] = {}
        self._block = 0

    def read(self, text: TextFile) -> None:
        self._block += 1
        lines = text.lines()
        number, line, first = self._first(text, lines)
        rest = chain([(number, line)], lines)
        if first.timestamp is None:
            _gather(text, self._undated(text, rest), self._buffer.undated[EXPORTER])
        elif first.timestamp >= _PLAINLY_DATED_FROM:
            _gather(text, self._dated(text, rest, None), self._buffer.dated[EXPORTER])
        else:
            self._read_counted_from_zero(text, rest)

    def _first(self, text: TextFile, lines: _Lines) -> tuple[int, str, Point]:
        for number, line in lines:
            if point := self._parse(text, number, line):
                return number, line, point
        raise text.nothing_read("Save dcgm-exporter's /metrics page with its labels")

    def _read_counted_from_zero(self, text: TextFile, lines: _Lines) -> None:
        """Small timestamps are seconds in OpenMetrics, which only its last line reveals."""
        unit_ms = 1
        with closing(Spool()) as kept:
            for number, line in lines:
                kept.add(number, line)
                unit_ms = 1000 if line == "# EOF" else unit_ms
            _gather(text, self._dated(text, kept, unit_ms), self._buffer.dated[EXPORTER])

    def _dated(
        self, text: TextFile, lines: _Lines, unit_ms: int | None
    ) -> Iterator[tuple[int, Point]]:
        digits = 0
        for number, line in lines:
            if not (point := self._parse(text, number, line)):
                continue
            try:
                if point.timestamp is None:
                    raise ValueError("it has no timestamp, though the file's first line has")
                earlier_digits, digits = digits, len(f"{point.timestamp:.0f}")
                if number == text.unterminated_line and digits < earlier_digits:
                    raise ValueError("it is cut off")
                if unit_ms is None and point.timestamp < _PLAINLY_DATED_FROM:
                    raise ValueError("its time is impossible")
                yield epoch_ms(point.timestamp, unit_ms or 1), point
            except ValueError as error:
                text.skip(number, str(error))

    def _undated(self, text: TextFile, lines: _Lines) -> Iterator[tuple[int, Point]]:
        interval_ms = text.context.interval_ms
        for number, line in lines:
            if not (point := self._parse(text, number, line)):
                self._block += not is_dcgm(line)
                continue
            point = point._replace(series=text.context.on_lasting_node(point.series))
            if (pages := self._pages.get(point.series.node)) is None:
                pages = self._pages[point.series.node] = _Pages()
            pages.take(point, self._block)
            if interval_ms is not None:
                if pages.count * interval_ms >= LATEST_MS:
                    raise text.error(number, "the log would last over a century. Check --interval")
                yield (pages.count - 1) * interval_ms, point
            elif pages.is_new(point) and number != text.unterminated_line:
                raise text.error(
                    number,
                    "a second scrape differs from the first, and neither has a time. "
                    "Add --interval SECONDS, the time between scrapes",
                )
            elif pages.count == 1:
                yield 0, point
            else:
                text.context.note(
                    "The scrapes are all the same and have no times, so they count as one. "
                    "--interval SECONDS makes them a series."
                )

    def _parse(self, text: TextFile, number: int, line: str) -> Point | None:
        try:
            return self._parser.parse(line)
        except ValueError as error:
            text.skip(number, str(error))
            return None


def _gather(text: TextFile, points: Iterable[tuple[int, Point]], spool: RowSpool) -> None:
    """Join the points that lie near each other in the file, which leaves far less to sort."""
    rows: dict[tuple[int, SeriesLabels], Readings] = {}
    for at_ms, point in points:
        readings = rows.setdefault((at_ms, point.series), {})
        if point.field:
            if point.field.key in readings:
                text.context.note_clash(point.series, readings, {point.field.key: point.value})
            point.field.store(point.value, readings, text.context.dropped)
        if len(rows) >= _ROWS_GATHERED_MAX:
            _store(rows, spool)
    _store(rows, spool)


def _store(rows: dict[tuple[int, SeriesLabels], Readings], spool: RowSpool) -> None:
    for (at_ms, series), readings in rows.items():
        spool.add_row(at_ms, series, readings)
    rows.clear()
