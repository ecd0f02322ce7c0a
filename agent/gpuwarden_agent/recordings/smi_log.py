"""Logs of `nvidia-smi --query-gpu=... --format=csv`."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Final, NamedTuple

from gpuwarden_agent.formats.exporter import LOST
from gpuwarden_agent.formats.exporter_labels import SeriesLabels
from gpuwarden_agent.formats.smi import LOST_LINE, SmiRow, is_missing
from gpuwarden_agent.recordings.context import LOOP_ID, SPREAD_MS
from gpuwarden_agent.recordings.csv_order import Order, order_by_times
from gpuwarden_agent.recordings.csv_table import CsvLayout
from gpuwarden_agent.recordings.sort_buffer import SortBuffer
from gpuwarden_agent.recordings.spool import RowSpool
from gpuwarden_agent.recordings.text import TextFile
from gpuwarden_agent.recordings.times import Rounds, is_day_first, parse_stamp
from gpuwarden_common.text import bounded, counted

_ROWS_STUDIED: Final = 1000
_BUS_LENGTH: Final = len("0000:3b:00.0")
_INTERVAL: Final = "--interval SECONDS, the time between two rows of one GPU"
_ORDER: Final = "Add --gpus N, the number of GPUs in each round"


class _LogRow(NamedTuple):
    """A row, or with no `row` the place of a broken one. `block` counts the headers above it."""

    line: int
    block: int
    row: SmiRow | None = None
    at_ms: int = 0
    host: str = ""


class SmiLog:
    """One file. `nodes` is shared among files, so that a rotated log stays on its node."""

    def __init__(self, text: TextFile, node: str, nodes: dict[str, str]) -> None:
        self._text = text
        self._context = text.context
        self._node = node
        self._nodes = nodes
        self._uuids: dict[object, str] = {}
        self._lost: set[tuple[str, int]] = set()
        self._lines = [line for line in text.head_lines()[:_ROWS_STUDIED] if line]
        self._table = self._first_table()
        self._day_first: bool | None = None
        self._dated = self._has_times()

    def read(self, buffer: SortBuffer) -> None:
        spool = (buffer.dated if self._dated else buffer.undated)["nvidia-smi"]
        remedy = _INTERVAL
        if not self._table.names_gpus and not self._context.gpus:
            remedy += ", and --gpus N if there are several"
        rounds = Rounds(self._text, remedy)
        latest_ms: dict[SeriesLabels, int] = {}
        entries = self._entries()
        loop_id, before_ms = next(buffer.stretches), 0
        for entry in entries if self._table.names_gpus else self._numbered(entries):
            # Time runs back where logs were joined, and a broken row has no time at all.
            if entry.at_ms < before_ms - SPREAD_MS:
                loop_id = next(buffer.stretches)
            before_ms = entry.at_ms
            if (row := entry.row) is None:
                continue
            if (series := self._series(row, entry.host)) is None:
                self._text.skip(entry.line, "it does not say which GPU it is about")
                continue
            at_ms = entry.at_ms if self._dated else rounds.time_of(series[:3], entry.line)
            if latest_ms.get(series) == at_ms:
                self._text.skip(entry.line, "it repeats the time of the GPU's row before")
                continue
            latest_ms[series] = at_ms
            if row.lost:
                row.readings[LOST] = 1
            if self._dated and self._table.names_gpus:
                row.readings[LOOP_ID] = loop_id
            spool.add_row(at_ms, series, row.readings)
        self._mark_lost(list(latest_ms), spool)
        self._context.note_unread(self._text.name, self._table.unread)
        for heading, column in self._table.parser.guessed.items():
            self._context.note(f"The column {heading} of {self._text.name} was read as {column}.")
        if not latest_ms:
            given = "--columns" if self._context.columns else "the header"
            raise self._text.nothing_read(f"Check that there are rows, and that {given} fits them")

    def _mark_lost(self, listed: list[SeriesLabels], spool: RowSpool) -> None:
        """nvidia-smi names a GPU that it has lost only by its PCI address, and gives no time."""
        by_bus = {series.bus[-_BUS_LENGTH:].lower(): series for series in listed}
        alone = listed[0] if len(listed) == 1 and not listed[0].bus else None
        for bus, at_ms in sorted(self._lost):
            if self._dated and (series := by_bus.get(bus[-_BUS_LENGTH:].lower(), alone)):
                spool.add_row(at_ms, series, {LOST: 1})
            else:
                self._context.note(f"In {self._text.name}, nvidia-smi lost the GPU at {bus}.")

    def _first_table(self) -> CsvLayout:
        headed = next(filter(None, map(CsvLayout.headed_by, self._lines)), None)
        if self._context.columns:
            named = CsvLayout.named(self._context.columns, self._lines[:100])
            return headed if headed and headed.known >= named.known else named
        if headed is None:
            raise self._text.error(
                1,
                "no header names an nvidia-smi field such as utilization.gpu. Add --columns with "
                "the list that followed --query-gpu=, such as timestamp,index,utilization.gpu",
            )
        return headed

    def _has_times(self) -> bool:
        table = self._table
        if table.time is None:
            return False
        rows = [
            cells for line in self._lines if len(cells := table.cells(line)) == len(table.names)
        ]
        stamps = [row[table.time] for row in rows if any(map(str.isdigit, row[table.time]))]
        self._day_first = is_day_first(stamps)
        failures = []
        for stamp in stamps:
            try:
                parse_stamp(stamp, self._day_first)
            except ValueError as error:
                failures.append((stamp, error))
        if len(failures) <= len(stamps) // 2:
            return True
        stamp, cause = failures[1] if len(failures) > 1 else failures[0]
        if self._context.interval_ms is None:
            line = next(n for n, line in enumerate(self._text.head_lines(), 1) if stamp in line)
            raise self._text.error(
                line,
                f"{cause}: {stamp[:40]}. Write times as 2026-03-01 08:00:00, or ignore them "
                f"with {_INTERVAL}",
            )
        self._context.note(f"The times in {self._text.name} are unreadable, so --interval is used.")
        return False

    def _entries(self) -> Iterator[_LogRow]:
        last_cells: deque[str] = deque(maxlen=32)
        block = last_ms = 0
        for number, line in self._text.lines():
            if not line.strip(',;|" \t'):
                continue
            if lost := LOST_LINE.match(line):
                self._lost.add((lost[1], last_ms))
                continue
            cells = self._table.cells(line)
            try:
                if number == self._text.unterminated_line and _is_cut(cells[-1], last_cells):
                    raise ValueError("it is cut off")
                if self._table.parser.guessed and CsvLayout.headed_by(line):
                    raise ValueError("it is a header")  # Words in a guessed column raise nothing.
                entry = self._entry(number, block, cells)
            except ValueError as error:
                looks_like_row = line.lstrip('"')[:1].isdigit() or line.startswith("GPU-")
                if headed := CsvLayout.headed_by(line):
                    block += 1
                    self._table = headed if headed.known >= self._table.known else self._table
                elif looks_like_row or (last_cells and not line.startswith("#")):
                    self._text.skip(number, str(error))
                    if looks_like_row:
                        yield _LogRow(number, block)
                continue
            last_cells.append(cells[-1])
            last_ms = entry.at_ms
            yield entry

    def _entry(self, number: int, block: int, cells: list[str]) -> _LogRow:
        table = self._table
        row = table.parser.parse(cells, self._context.dropped)
        at_ms = 0
        if self._dated:
            at_ms = parse_stamp("" if table.time is None else cells[table.time], self._day_first)
        host = cells[table.names.index("hostname")] if "hostname" in table.names else ""
        return _LogRow(number, block, row, at_ms, "" if is_missing(host) else bounded(host))

    def _numbered(self, entries: Iterator[_LogRow]) -> Iterator[_LogRow]:
        """Give each row its place in its round as an index."""
        first = list(islice(entries, _ROWS_STUDIED))
        gpus, parted_by_ms = self._order([entry for entry in first if entry.row])
        waiting: list[_LogRow] = []
        for entry in chain(first, entries):
            if parted_by_ms is not None:
                if entry.row is None:
                    continue
                if waiting and abs(entry.at_ms - waiting[-1].at_ms) > parted_by_ms:
                    self._skip_round(waiting, gpus)
            waiting.append(entry)
            if len(waiting) == gpus:
                for index, (line, block, row, at_ms, host) in enumerate(waiting):
                    yield _LogRow(line, block, row and row._replace(index=index), at_ms, host)
                waiting.clear()
        self._skip_round(waiting, gpus)

    def _skip_round(self, entries: list[_LogRow], gpus: int) -> None:
        for entry in entries:
            if entry.row:
                self._text.skip(entry.line, f"its round lacks one of the {gpus} GPUs")
        entries.clear()

    def _order(self, entries: list[_LogRow]) -> Order:
        given = self._context.gpus
        found = order_by_times([entry.at_ms for entry in entries]) if self._dated else None
        if given:
            return found if found and found.gpus == given else Order(given)
        blocks = len({entry.block for entry in entries})
        if not self._dated and (blocks < 3 or len(entries) < 2 * blocks):
            found = Order(1)
        if found is None:
            raise self._text.error(
                entries[0].line, f"no column says which GPU a row is about. {_ORDER}"
            )
        if found.gpus > 1 or not (self._dated or blocks == len(entries)):
            self._context.note(
                f"No column of {self._text.name} names the GPU. By the order of its rows it has "
                f"{counted(found.gpus, 'GPU')}; --gpus N says otherwise."
            )
        return found

    def _series(self, row: SmiRow, host: str) -> SeriesLabels | None:
        place = row.bus_id or ("" if row.index is None else str(row.index))
        if row.uuid:
            self._uuids[host, place] = row.uuid
            uuid, node = row.uuid, host or self._nodes.setdefault(row.uuid, self._node)
        elif place:
            # A GPU that fell off the bus may no longer give its UUID.
            uuid = self._uuids.get((host, place), f"gpu-{place}")
            node = host or self._nodes.get(uuid, self._node)
        else:
            return None
        return SeriesLabels(node, uuid, row.index, row.model, serial=row.serial, bus=row.bus_id)


def _is_cut(cell: str, earlier: Sequence[str]) -> bool:
    """Tell whether a last cell with no line end is only the start of one like those before."""
    if not earlier or cell in earlier:
        return False
    lost_its_unit = not cell[-1:].isalpha() and all(other[-1:].isalpha() for other in earlier)
    return (lost_its_unit and not is_missing(cell)) or any(o.startswith(cell) for o in earlier)
