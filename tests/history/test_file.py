"""The file's format, and sharing it between processes."""

import sys

import duckdb
import pytest

from gpuwarden_sinks.history import database
from gpuwarden_sinks.history.database import (
    FILE_NAME,
    HistoryError,
    HistoryLocked,
    get_note,
    open_to_read,
    open_to_write,
)
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.migrations import MIGRATIONS
from gpuwarden_sinks.history.settings import HistorySettings
from tests.history.helpers import Server, holding, span
from tests.support.processes import Process

SETTINGS = HistorySettings()
NEXT = (*MIGRATIONS, ("ALTER TABLE usage ADD COLUMN zone TEXT DEFAULT 'a'",))


@pytest.fixture
async def path(tmp_path):
    async with Server(tmp_path) as server:
        await server.add(span(0, holding()))
    return tmp_path / FILE_NAME


@pytest.mark.parametrize("opener", [open_to_write, open_to_read])
def test_an_older_file_is_migrated_and_keeps_its_rows(path, opener):
    with opener(path, SETTINGS, NEXT) as db:
        assert db.execute("SELECT workload_name, zone FROM usage").fetchall() == [("train", "a")]
        assert get_note(db, "format", int) == len(NEXT)


def test_a_migration_that_fails_changes_nothing(path):
    with pytest.raises(HistoryError):
        open_to_write(path, SETTINGS, (*MIGRATIONS, ("DELETE FROM usage; SELECT error('no')",)))
    with open_to_read(path, SETTINGS) as db:
        assert db.execute("SELECT count(*) FROM usage").fetchone() == (1,)


def test_a_migration_that_was_cut_short_goes_on_where_it_stopped(tmp_path):
    path, (first, second) = tmp_path / FILE_NAME, MIGRATIONS
    with open_to_write(path, SETTINGS, [first]) as db:
        db.execute("INSERT INTO usage (from_ms) VALUES (1)")
    for done in (3, len(second) - 1):
        with pytest.raises(HistoryError):
            open_to_write(path, SETTINGS, [first, (*second[:done], "SELECT error('crash')")])
    with open_to_read(path, SETTINGS) as db:
        assert db.execute("SELECT from_ms, hardware_ms FROM usage").fetchall() == [(1, 0)]
        assert get_note(db, "format", int) == 2


@pytest.mark.parametrize("opener", [open_to_write, open_to_read])
def test_a_newer_file_is_refused_and_left_alone(path, opener):
    open_to_write(path, SETTINGS, NEXT).close()
    before = path.read_bytes()
    with pytest.raises(HistoryError, match=f"has format {len(NEXT)}.*Run the newer release"):
        opener(path, SETTINGS)
    assert path.read_bytes() == before


def test_duckdb_is_bounded_and_fetches_no_extension(path):
    names = ("threads", "memory_limit", "autoinstall_known_extensions", "autoload_known_extensions")
    with open_to_read(path, SETTINGS) as db:
        values = [db.execute("SELECT current_setting(?)", [name]).fetchone()[0] for name in names]
        assert values == [2, "512.0 MiB", False, False]
        with pytest.raises(duckdb.Error, match="read-only"):
            db.execute("DELETE FROM usage")


async def test_a_server_waits_for_a_command_that_reads_and_loses_nothing(path, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_WAIT_SECONDS", 0)
    script = f"""
import duckdb, signal
db = duckdb.connect({str(path)!r}, read_only=True)
print("reading", flush=True)
signal.pause()
"""
    with Process([sys.executable, "-c", script]) as command:
        command.wait_until(lambda: "reading" in command.log)
        kept = History(path.parent, SETTINGS)
        kept.add(span(1, holding()))
        with pytest.raises(HistoryLocked):
            await kept.flush()
    await kept.flush()
    assert await kept.read(lambda db: db.execute("SELECT count(*) FROM usage").fetchone()) == (2,)
    await kept.close()


@pytest.mark.long
def test_a_large_file_of_the_release_is_migrated_in_the_least_memory(tmp_path):
    path, rows = tmp_path / FILE_NAME, 8_000_000
    with open_to_write(path, SETTINGS, MIGRATIONS[:1]) as db:
        db.execute("INSERT INTO usage (from_ms) FROM range(?)", [rows])
    with open_to_write(path, HistorySettings(memory_mib=128)) as db:
        assert db.execute("SELECT count(hardware_ms) FROM usage").fetchone() == (rows,)
