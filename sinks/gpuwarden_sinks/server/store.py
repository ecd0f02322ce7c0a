"""The server's SQLite store of what it has delivered and what it has done."""

import sqlite3
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from gpuwarden_sinks.server.sqlite_file import FORMAT_VERSION, SqliteFile, StoreError

__all__ = ["FILE_NAME", "FORMAT_VERSION", "Store", "StoreError", "Table"]

FILE_NAME = "server.sqlite"

UNSENT = ".unsent"
"""The table that names the entries whose latest change may not be in Kafka yet."""

T = TypeVar("T")
Place = tuple[str, str]
"""A table's name and a key."""


async def _nothing_to_confirm(urgent: bool = False) -> None:
    """Without Kafka, the file is the only copy and this is the only server."""


class Store(SqliteFile):
    """Tables of typed values by key. A write is on disk when it returns, unless it is quick.

    In `serve`, a `Replica` copies the leader's writes to the other servers, and only it may write.
    """

    def __init__(self, path: Path | None = None, *, leading: bool = True) -> None:
        super().__init__(path)
        self.leading = leading
        self.group: str | None = None
        """The name of the servers that share this store, while they do."""
        self.marks_unsent = False
        self.confirm: Callable[..., Awaitable[None]] = _nothing_to_confirm
        """Await it just before each request to another system. It raises StoreError unless Kafka
        has all writes and this server leads. With `urgent`, it waits only briefly for the writes.
        """
        self.on_role: list[Callable[[], None]] = []
        """Called when `leading` changes. Whatever was read from a table may be out of date."""
        self.on_write: list[Callable[[], None]] = []
        self._watchers: list[tuple[str, Callable[[list[str]], None]]] = []

    def table(self, name: str, value_type: type[T]) -> "Table[T]":
        """Return a table. Its type may gain fields with defaults, and never lose one."""
        return Table(self, name, value_type)

    def quick_transaction(self) -> AbstractContextManager[None]:
        """Return a transaction for frequent writes, which are not synced while Kafka gets a copy.

        A sync can take seconds on a busy disk, and holds up every page. Only a crash of the whole
        machine can lose such a write, and the server then gets it back from Kafka or repeats it.
        """
        return self.transaction(synced=self.group is None)

    def set_leading(self, leading: bool) -> None:
        self.leading = leading
        for listener in list(self.on_role):
            listener()

    def watch(self, prefix: str, listener: Callable[[list[str]], None]) -> None:
        """Pass on the keys that another server changed, in the tables whose names start so."""
        self._watchers.append((prefix, listener))

    def announce(self, places: Iterable[Place]) -> None:
        keys = defaultdict(list)
        for table, key in places:
            keys[table].append(key)
        for prefix, listener in self._watchers:
            if changed := [k for table in keys if table.startswith(prefix) for k in keys[table]]:
                listener(changed)

    def write(self, place: Place, value: bytes | None) -> None:
        """Make a change of this server's own. None deletes the entry."""
        if not self.leading:
            raise StoreError("This server no longer leads. Try again.")
        atomic = self._db.in_transaction or not self.marks_unsent
        with nullcontext() if atomic else self.transaction():
            self.set_row(*place, value)
            if self.marks_unsent:
                self.mark(place, unsent=True)
        for listener in self.on_write:
            listener()

    def set_row(self, table: str, key: str, value: bytes | None) -> None:
        if value is None:
            self.execute("DELETE FROM entries WHERE space = ? AND key = ?", table, key)
        else:
            self.execute("REPLACE INTO entries VALUES (?, ?, ?)", table, key, value)

    def mark(self, place: Place, *, unsent: bool) -> None:
        self.set_row(UNSENT, msgspec.json.encode(place).decode(), b"true" if unsent else None)

    def move_to_memory(self) -> None:
        memory = sqlite3.connect(":memory:", isolation_level=None)
        self._db.backup(memory)
        self._db.close()
        self._db, self._path = memory, None


class Table(Generic[T]):
    """Values of one type, in the order of their keys."""

    def __init__(self, store: Store, name: str, value_type: type[T]) -> None:
        self._store = store
        self._name = name
        self._decoder = msgspec.json.Decoder(value_type)

    def get(self, key: str) -> T | None:
        return self._select("key = ?", key).get(key)

    def items(self, start: str = "", stop: str = "\U0010ffff") -> dict[str, T]:
        """Return the entries from `start` up to, but not including, `stop`."""
        return self._select("key >= ? AND key < ?", start, stop)

    def put(self, key: str, value: T) -> None:
        self._store.write((self._name, key), msgspec.json.encode(value))

    def delete(self, key: str) -> None:
        self._store.write((self._name, key), None)

    def _select(self, condition: str, *keys: str) -> dict[str, T]:
        statement = f"SELECT key, value FROM entries WHERE space = ? AND {condition} ORDER BY key"
        rows = self._store.execute(statement, self._name, *keys)
        found, damaged = {}, []
        for key, value in rows:
            try:
                found[key] = self._decoder.decode(value)
            except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
                damaged.append(key)
        if damaged:
            self._store.discard(self._name, damaged, f"an entry of {self._name} cannot be decoded")
        return found
