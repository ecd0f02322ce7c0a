"""The DuckDB file: opening it, bringing its format up to date, and explaining its errors."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, TypeVar

import duckdb
import msgspec

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.history.migrations import MIGRATIONS
from gpuwarden_sinks.history.settings import HistorySettings

FILE_NAME: Final = "history.duckdb"
_THREADS: Final = 2
_LOCK_WAIT_SECONDS: Final = 3

Connection = duckdb.DuckDBPyConnection
Migrations = Sequence[tuple[str, ...]]
T = TypeVar("T")


class HistoryError(UserError):
    """The file could not be used. A write that failed changed nothing, and may be tried again."""


class HistoryDamaged(HistoryError):
    """The file's bytes are wrong, so trying again cannot help."""


class HistoryLocked(HistoryError):
    """Another process has the file open. DuckDB allows one writer, or any number of readers."""


def open_to_write(
    path: Path, settings: HistorySettings, migrations: Migrations = MIGRATIONS
) -> Connection:
    """Open or make the file, in the latest format."""
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        db = _connect(path, settings, read_only=False)
        try:
            found = _format(db, path, migrations)
            for version in range(found, len(migrations)):
                _migrate(db, version, migrations[version], checkpoint=found > 0)
        except BaseException:
            db.close()
            raise
        return db


def open_to_read(
    path: Path, settings: HistorySettings, migrations: Migrations = MIGRATIONS
) -> Connection:
    """Open the file for a command. Where there is none, history is empty and none is made."""
    with explained(path):
        if not path.exists():
            db = duckdb.connect(config=_config(settings))
            for statements in migrations:
                db.execute(";".join(statements))
            return db
        db = _connect(path, settings, read_only=True)
        current = False
        try:
            current = _format(db, path, migrations) == len(migrations)
        finally:
            if not current:
                db.close()
        return db if current else open_to_write(path, settings, migrations)


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    db.begin()
    try:
        yield
        db.commit()
    except BaseException:
        with suppress(duckdb.Error):
            db.rollback()
        raise


def copy_to(db: Connection, target: Path) -> None:
    """Write a new file with what is committed now. Writes go on meanwhile."""
    quoted = str(target).replace("'", "''")
    db.execute(f"ATTACH '{quoted}' AS backup")
    try:
        db.execute(f"COPY FROM DATABASE {Path(FILE_NAME).stem} TO backup")
        db.execute("CHECKPOINT backup")
    finally:
        db.execute("DETACH backup")


def get_note(db: Connection, name: str, value_type: type[T]) -> T | None:
    """Return a small value that is kept beside the tables, and committed with them."""
    row = db.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone()
    return None if row is None else msgspec.json.decode(row[0], type=value_type)


def put_note(db: Connection, name: str, value: object) -> None:
    db.execute("DELETE FROM notes WHERE name = ?", [name])
    db.execute("INSERT INTO notes VALUES (?, ?)", [name, msgspec.json.encode(value).decode()])


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a disk or DuckDB error into one line with a remedy."""
    try:
        yield
    except (duckdb.Error, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if _means_damage(error, cause.replace(str(path.absolute()), "")):
            raise HistoryDamaged(
                f"{path} is damaged: {cause}. A server sets it aside, and starts a new one."
            ) from error
        if isinstance(error, duckdb.OutOfMemoryException):
            remedy = "Raise history.memory_mib, or query a shorter period"
        elif "version number" in cause:
            remedy = "Run the newer release that wrote it"
        else:
            remedy = "Check the free space and permissions of state_dir"
        raise HistoryError(f"Cannot use {path}: {cause}. {remedy}.") from error


def _means_damage(error: Exception, cause: str) -> bool:
    """Errors of other types may quote a query's text, which must never cost the file."""
    is_storage = type(error) in (duckdb.Error, duckdb.IOException, duckdb.FatalException)
    signs = ("not a valid DuckDB", "Corrupt ", "WAL does not match", "not read enough bytes")
    return is_storage and any(sign in cause for sign in signs)


def _config(settings: HistorySettings) -> dict[str, str | bool | int | float | list[str]]:
    return {
        "memory_limit": f"{settings.memory_mib}MiB",
        "threads": _THREADS,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
    }


def _connect(path: Path, settings: HistorySettings, *, read_only: bool) -> Connection:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            return duckdb.connect(path.absolute(), read_only=read_only, config=_config(settings))
        except duckdb.IOException as error:
            if "set lock" not in str(error):
                raise
            # A command is soon done with the file, and a server never is.
            if read_only or time.monotonic() > deadline:
                raise HistoryLocked(
                    f"Another process has {path} open. History waits for a command to end; "
                    "a second server needs a state_dir of its own."
                ) from None
            time.sleep(0.1)


def _migrate(db: Connection, version: int, statements: Sequence[str], *, checkpoint: bool) -> None:
    """Go on from `version` to the next format, after the statements that are already done."""
    db.execute("CREATE TABLE IF NOT EXISTS notes (name TEXT, value TEXT)")
    for done in range(get_note(db, "statements_done", int) or 0, len(statements)):
        finished = done + 1 == len(statements)
        with transaction(db):
            db.execute(statements[done]).fetchall()
            put_note(db, "statements_done", 0 if finished else done + 1)
            put_note(db, "format", version + finished)
        if checkpoint:
            db.execute("CHECKPOINT")  # This frees the memory that the statement took.


def _format(db: Connection, path: Path, migrations: Migrations) -> int:
    try:
        version = get_note(db, "format", int) or 0
    except duckdb.CatalogException:
        return 0
    if version > len(migrations):
        raise HistoryError(
            f"{path} has format {version}, and this gpuwarden reads up to {len(migrations)}. "
            "Run the newer release that wrote it."
        )
    return version
