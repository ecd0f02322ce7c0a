"""Puts any amount of data in order of time. SQLite's temporary database does the sorting."""

import marshal
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from gpuwarden_agent.formats.exporter_labels import SeriesLabels
from gpuwarden_agent.formats.fields import Readings
from gpuwarden_agent.recordings.context import Row
from gpuwarden_common.errors import UserError

_BATCH: Final = 20_000


@contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot sort the recording on disk: {error}. Set TMPDIR to a folder with more room."
        ) from None


class Spool:
    """Values of built-in types by time. Those with equal times keep their order."""

    def __init__(self) -> None:
        self.first_ms: int | None = None
        self.last_ms: int | None = None
        self._batch: list[tuple[int, bytes]] = []
        self._database = sqlite3.connect("")
        self._database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE spool (at, value)")

    def add(self, at_ms: int, value: Any) -> None:
        self._batch.append((at_ms, marshal.dumps(value)))
        if len(self._batch) >= _BATCH:
            self.flush()

    def close(self) -> None:
        self._database.close()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        self.flush()
        with _disk():
            for at_ms, value in self._database.execute("SELECT * FROM spool ORDER BY at, rowid"):
                yield at_ms, marshal.loads(value)

    def flush(self) -> None:
        """Store what is waiting, and bring `first_ms` and `last_ms` up to date."""
        times = [at_ms for at_ms, _ in self._batch]
        times += [at_ms for at_ms in (self.first_ms, self.last_ms) if at_ms is not None]
        self.first_ms, self.last_ms = min(times, default=None), max(times, default=None)
        with _disk(), self._database:
            self._database.executemany("INSERT INTO spool VALUES (?, ?)", self._batch)
        self._batch.clear()


class RowSpool(Spool):
    """Rows by time. Each set of labels is kept once, in memory."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[SeriesLabels, int] = {}

    def add_row(self, at_ms: int, series: SeriesLabels, readings: Readings) -> None:
        self.add(at_ms, (self._numbers.setdefault(series, len(self._numbers)), readings))

    def rows(self, shift_ms: int = 0) -> Iterator[Row]:
        series = list(self._numbers)
        for at_ms, (number, readings) in self:
            yield at_ms + shift_ms, series[number], readings
