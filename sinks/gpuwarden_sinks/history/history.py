"""The server's asynchronous access to the history file."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

import duckdb

from gpuwarden_common.damage import set_aside
from gpuwarden_sinks.history.counters import UsageCounters
from gpuwarden_sinks.history.database import (
    FILE_NAME,
    Connection,
    HistoryDamaged,
    HistoryError,
    explained,
    open_to_write,
)
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.history.writer import Positions, Record, WriteBatch, Writer

log = logging.getLogger(__name__)

BATCH_ROWS: Final = 8000
WAITING_ROWS_MAX: Final = 200_000

T = TypeVar("T")


class History:
    """Writes, queries and exports each have one thread, so that none waits for another.

    The file is opened on first use, and again after any failure. A damaged one is set aside by
    the next change, which then fails, so that the service starts again from the new file.
    """

    def __init__(self, state_dir: Path, settings: HistorySettings) -> None:
        self.path = state_dir / FILE_NAME
        self.counters = UsageCounters()
        self.catching_up = False
        self._settings = settings
        self._writer: Writer | None = None
        self._opening = threading.RLock()
        self._cursors: set[Connection] = set()
        self._writing, self._querying, self._exporting = (
            ThreadPoolExecutor(1, f"history-{job}") for job in ("write", "query", "export")
        )
        self._batches = [WriteBatch()]
        self._flushing = asyncio.Lock()
        self._failing = False
        self._damage: HistoryDamaged | None = None
        """What a query has found."""
        self._replaced = 0

    @property
    def has_waiting(self) -> bool:
        return any(self._batches) or self._damage is not None

    @property
    def waiting_rows(self) -> int:
        return sum(batch.rows for batch in self._batches)

    def add(self, record: Record) -> None:
        """Keep a record for the next flush. One that is stored already changes nothing."""
        if self._batches[-1].rows >= BATCH_ROWS:
            self._batches.append(WriteBatch())
            if self._failing and self.waiting_rows > WAITING_ROWS_MAX:
                # The first batch may be being written.
                lost = self._batches.pop(1)
                for later in self._batches[1:]:
                    later.positions = None  # The lost rows are then read from Kafka again.
                log.error("Dropped %d rows that could not be written to %s", lost.rows, self.path)
        self._batches[-1].add(record)

    def set_positions(self, positions: Positions) -> None:
        """Set the Kafka offsets to commit together with the records added so far."""
        self._batches[-1].positions = positions

    def forget_positions(self) -> None:
        """Commit the waiting records without offsets, so that Kafka is read from the file's own."""
        for batch in self._batches:
            batch.positions = None

    async def flush(self) -> None:
        """Return once every added record is on disk. After a HistoryError, they stay queued."""
        async with self._flushing:
            for _ in range(len(self._batches)):
                if len(self._batches) == 1:
                    if not self.has_waiting:
                        return
                    self._batches.append(WriteBatch())
                write = partial(Writer.write, batch=self._batches[0], catching_up=self.catching_up)
                await self.change(write)
                del self._batches[0]

    async def change(self, action: Callable[[Writer], T]) -> T:
        """Run an action in the writer's thread."""
        return await asyncio.wrap_future(self._writing.submit(self._change, action))

    async def read(self, query: Callable[[Connection], T], *, slow: bool = False) -> T:
        """Run a query on what is committed."""
        threads = self._exporting if slow else self._querying
        return await asyncio.wrap_future(threads.submit(self._read, query))

    async def close(self) -> None:
        """Close the file, so that commands can open it. Queued records are not written."""
        await asyncio.wrap_future(self._writing.submit(self._close))

    def _open(self) -> Writer:
        if self._writer is None:
            self._writer = Writer(open_to_write(self.path, self._settings), self._settings)
            self.counters = self._writer.counters
        return self._writer

    def _change(self, action: Callable[[Writer], T]) -> T:
        try:
            if self._damage is not None:
                raise self._damage
            with explained(self.path):
                with self._opening:
                    writer = self._open()
                result = action(writer)
        except HistoryDamaged as error:
            with self._opening:
                self._close()
                self._set_aside(str(error.__cause__).partition("\n")[0])
                self._damage, self._replaced = None, self._replaced + 1
            raise HistoryError(f"{self.path} was damaged, and a new one is started.") from error
        except Exception:
            # After a failed checkpoint, DuckDB refuses everything until it is reopened.
            self._close()
            self._failing = True
            raise
        self.counters, self._failing = writer.counters, False
        return result

    def _set_aside(self, cause: str) -> None:
        """A damaged write-ahead log costs only the latest rows."""
        wal = Path(f"{self.path}.wal")
        path = wal if " WAL " in cause and wal.exists() else self.path
        set_aside(path, cause, "What it held is read again, as far as Kafka still has it.")

    def _read(self, query: Callable[[Connection], T]) -> T:
        replaced = self._replaced
        try:
            with explained(self.path):
                with self._opening:
                    cursor = self._open().root.cursor()
                    self._cursors.add(cursor)
                try:
                    return query(cursor)
                finally:
                    self._cursors.discard(cursor)
                    cursor.close()
        except HistoryDamaged as error:
            with self._opening:
                if replaced == self._replaced:  # Or else it is about a file that is gone.
                    self._damage = error
            raise

    def _close(self) -> None:
        with self._opening:
            writer, self._writer = self._writer, None
            for cursor in list(self._cursors):
                with suppress(duckdb.Error):
                    cursor.interrupt()
            if writer is not None:
                with suppress(duckdb.Error):
                    writer.root.close()
