"""The server's SQLite store of what it has delivered and what it has done."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from gpuwarden_common.errors import UserError

FILE_NAME = "server.sqlite"
FORMAT_VERSION = 1

T = TypeVar("T")


class StoreError(UserError):
    """SQLite failed. Nothing was changed, and the write may be retried."""


class Store:
    """Tables of typed values by key, in one SQLite file; with no path, in memory.

    A write is on disk when it returns. Others may read the file, unless it opened on a full disk.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path or ":memory:"
        with self._errors():
            try:
                version = self._open("NORMAL")
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_IOERR_SHM"):
                    raise
                # Sharing needs another file, and a full disk must not keep a server from paging.
                self._db.close()
                version = self._open("EXCLUSIVE")
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, and this gpuwarden reads up to "
                    f"{FORMAT_VERSION}. Run the newer release that wrote it."
                )
            self._db.execute("PRAGMA synchronous = FULL")
            if version == 0:
                self._db.executescript(f"""
                    PRAGMA journal_mode = WAL;
                    CREATE TABLE IF NOT EXISTS entries (
                        space TEXT, key TEXT, value BLOB, PRIMARY KEY (space, key)
                    ) WITHOUT ROWID;
                    PRAGMA user_version = {FORMAT_VERSION};
                """)

    def table(self, name: str, value_type: type[T]) -> "Table[T]":
        """Return a table. Its type may gain fields with defaults, and never lose one."""
        return Table(self, name, value_type)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make several writes one. Do not await inside."""
        with self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def execute(self, statement: str, *values: object) -> list[tuple[str, bytes]]:
        """Run one statement for a Table."""
        with self._errors():
            return self._db.execute(statement, values).fetchall()

    def close(self) -> None:
        self._db.close()

    def _open(self, locking: str) -> int:
        """Connect, and return the file's format."""
        self._db = sqlite3.connect(self._path, isolation_level=None)
        self._db.execute(f"PRAGMA locking_mode = {locking}")
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise StoreError(
                f"Cannot use {self._path}: {error}. Check the free space and rights of state_dir."
            ) from error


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
        return {key: self._decoder.decode(value) for key, value in rows}
