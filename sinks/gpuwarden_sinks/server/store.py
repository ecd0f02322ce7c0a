"""The server's SQLite store of what it has delivered and what it has done."""

from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from gpuwarden_sinks.server.sqlite_file import FORMAT_VERSION, SqliteFile, StoreError

__all__ = ["FILE_NAME", "FORMAT_VERSION", "Store", "StoreError", "Table"]

FILE_NAME = "server.sqlite"

T = TypeVar("T")


class Store(SqliteFile):
    """Tables of typed values by key. A write is on disk when it returns."""

    def __init__(self, path: Path | None = None) -> None:
        super().__init__(path)

    def table(self, name: str, value_type: type[T]) -> "Table[T]":
        """Return a table. Its type may gain fields with defaults, and never lose one."""
        return Table(self, name, value_type)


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
        encoded = msgspec.json.encode(value)
        self._store.execute("REPLACE INTO entries VALUES (?, ?, ?)", self._name, key, encoded)

    def delete(self, key: str) -> None:
        self._store.execute("DELETE FROM entries WHERE space = ? AND key = ?", self._name, key)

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
