"""The store's SQLite file. A damaged one is set aside, and replaced by its readable entries."""

import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Final

from gpuwarden_common.damage import set_aside
from gpuwarden_common.errors import UserError

FORMAT_VERSION: Final = 1
_FORMAT_VERSION_MAX: Final = 99
"""No release will come this far, so a higher number is a changed byte."""
_SCHEMA: Final = f"""
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS entries (
        space TEXT, key TEXT, value BLOB, PRIMARY KEY (space, key)
    ) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT_VERSION};
"""
_ENTRIES: Final = "SELECT space, key, value FROM entries"
# Our statements are fixed, so even a plain error, such as an unknown column, is the file's fault.
_DAMAGE_CODES: Final = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_ERRORS: Final = (sqlite3.DatabaseError, UnicodeDecodeError)


class StoreError(UserError):
    """SQLite failed. Nothing was changed, and the write may be retried."""


class SqliteFile:
    """With no path, it is in memory. Others may read the file, unless it opened on a full disk."""

    def __init__(self, path: Path | None) -> None:
        self.on_replaced: list[Callable[[], None]] = []
        """Called once a damaged file has been replaced, which may have lost entries."""
        self._path = path
        self._db = sqlite3.connect(":memory:")
        try:
            self._open()
            self._check()
        except _ERRORS as error:
            self._recover_from(error)

    def execute(self, statement: str, *values: object) -> list[Any]:
        in_transaction = self._db.in_transaction
        try:
            return self._db.execute(statement, values).fetchall()
        except _ERRORS as error:
            if in_transaction:
                raise
            self._recover_from(error)
        with self.transaction():
            return self.execute(statement, *values)

    @contextmanager
    def transaction(self, *, synced: bool = True) -> Iterator[None]:
        """Make several writes one. Do not await inside."""
        try:
            with nullcontext() if synced else self._without_sync(), self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        except _ERRORS as error:
            self._recover_from(error)
            raise StoreError(f"{self._path} was damaged, and has been replaced.") from error

    def discard(self, space: str, keys: Collection[str], cause: str) -> None:
        """Set the file aside because these entries cannot be decoded, and go on without them."""
        # Inside a transaction, or with a full disk, it is left to a later read.
        if not self._db.in_transaction:
            with suppress(StoreError):
                self._replace(cause, {(space, key) for key in keys})

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _without_sync(self) -> Iterator[None]:
        self._db.execute("PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._db.execute("PRAGMA synchronous = FULL")

    def _open(self) -> None:
        try:
            version = self._connect("NORMAL")
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_IOERR_SHM"):
                raise
            # Sharing needs another file, and a full disk must not keep a server from paging.
            version = self._connect("EXCLUSIVE")
        if not 0 <= version <= _FORMAT_VERSION_MAX:
            raise sqlite3.DatabaseError(f"its format number is {version}")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self._path} has format {version}, and this gpuwarden reads up to "
                f"{FORMAT_VERSION}. Run the newer release that wrote it."
            )
        self._db.execute("PRAGMA synchronous = FULL")
        if version == 0:
            self._db.executescript(_SCHEMA)

    def _connect(self, locking: str) -> int:
        """Connect, and return the file's format."""
        self._db.close()
        self._db = sqlite3.connect(self._path or ":memory:", isolation_level=None)
        self._db.execute(f"PRAGMA locking_mode = {locking}")
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def _check(self) -> None:
        [(verdict,)] = self._db.execute("PRAGMA integrity_check(1)").fetchall()
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict.splitlines()[-1])
        if not all(map(_is_entry, self._db.execute(_ENTRIES))):
            raise sqlite3.DatabaseError("an entry has the wrong type")
        # SQLite takes a wrong write version, byte 18, as a reason to refuse every write.
        if self._path and self._db.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            try:
                self._db.executescript("BEGIN; DELETE FROM entries WHERE 0; ROLLBACK")
            except sqlite3.OperationalError as error:
                self._db.rollback()
                refused = error.sqlite_errorcode == sqlite3.SQLITE_READONLY
                if refused and self._path.read_bytes()[18] > 2:
                    raise sqlite3.DatabaseError("its header is wrong") from None

    def _recover_from(self, error: Exception) -> None:
        """Replace the file if the error means damage, and otherwise raise StoreError."""
        # Without a code, it is our own finding, or text that is not UTF-8.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code not in _DAMAGE_CODES or isinstance(error, sqlite3.ProgrammingError):
            raise self._unusable(error) from error
        self._replace(str(error)[:200])

    def _replace(self, cause: str, left_out: Collection[tuple[str, str]] = ()) -> None:
        if self._path is None:
            raise self._unusable(cause)
        entries = [row for row in self._readable() if _is_entry(row) and row[:2] not in left_out]
        draft = Path(f"{self._path}.draft")
        try:
            draft.unlink(missing_ok=True)
            with closing(sqlite3.connect(draft)) as db, db:
                db.executescript(_SCHEMA)
                db.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", entries)
                count = db.total_changes
            self._db.close()
            set_aside(
                self._path,
                cause,
                f"A new file has the {count} entries that could be read. Open alerts may "
                "be sent again, and silences and snoozes may be missing.",
            )
            draft.rename(self._path)
            self._open()
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._unusable(error) from error
        for listener in self.on_replaced:
            listener()

    def _readable(self) -> Iterator[Any]:
        """Yield the entries from each end of the table, as far as the damage."""
        for order in ("space, key", "space DESC, key DESC"):
            with suppress(*_ERRORS):
                self._db.execute("PRAGMA writable_schema = ON")  # This reads a truncated file.
                yield from self._db.execute(f"{_ENTRIES} ORDER BY {order}")

    def _unusable(self, cause: object) -> StoreError:
        return StoreError(
            f"Cannot use {self._path}: {cause}. Check the free space and rights of state_dir."
        )


def _is_entry(row: tuple[object, ...]) -> bool:
    space, key, value = row
    return isinstance(space, str) and isinstance(key, str) and isinstance(value, bytes | str)
