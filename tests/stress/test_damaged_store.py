"""`server.sqlite` with a changed byte or a missing end."""

import random
import sqlite3
from contextlib import closing

import pytest

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.server.store import FILE_NAME, Store, StoreError

ENTRIES = {f"key-{number:03}": [number] * 20 for number in range(200)}


@pytest.fixture
def path(tmp_path):
    with closing(Store(tmp_path / FILE_NAME)) as store, store.transaction():
        for key, value in ENTRIES.items():
            store.table("t", list[int]).put(key, value)
    return tmp_path / FILE_NAME


def kept(path):
    return sorted(path.parent.glob("*.damaged-*[0-9]"))


def use(path):
    with closing(Store(path)) as store:
        table = store.table("t", list[int])
        found = table.items()
        table.put("new", [1])
        assert table.get("new") == [1]
        return found


@pytest.mark.parametrize("step", [29, pytest.param(1, marks=pytest.mark.long)])
def test_no_changed_byte_or_truncation_keeps_the_store_from_working(path, step):
    good, rng = path.read_bytes(), random.Random(1)
    places = [18, *range(0, 120, step), *range(3950, 4200, step)]
    places += rng.sample(range(len(good)), 300 // step)
    changed = [good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :] for at in places]
    for data in [*changed, *(good[:size] for size in range(50, len(good), 300 * step))]:
        for each in path.parent.iterdir():
            each.unlink()
        path.write_bytes(data)
        assert use(path) == ENTRIES or kept(path)


def test_one_bad_entry_costs_only_itself(path, caplog):
    path.write_bytes(bad := path.read_bytes().replace(b"[77,", b"{77,"))
    assert use(path).keys() == ENTRIES.keys() - {"key-077"}
    assert [each.read_bytes() for each in kept(path)] == [bad]
    assert "was set aside" in caplog.text
    assert len(use(path)) == len(ENTRIES)
    assert len(kept(path)) == 1


def test_damage_that_comes_later_fails_one_transaction(path):
    with closing(Store(path)) as store:
        table = store.table("t", list[int])
        with path.open("r+b") as file:
            file.seek(4096)
            file.write(b"\xff")
        store.execute("PRAGMA shrink_memory")
        with pytest.raises(StoreError, match="has been replaced"), store.transaction():
            table.put("new", [1])
        table.put("new", [2])
        assert table.get("new") == [2]
    assert len(kept(path)) == 1


def test_a_newer_format_and_a_full_disk_are_not_damage(path):
    with closing(Store(path)) as store:
        store.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match=r"full.*free space"):
            store.table("t", str).put("large", "x" * 100_000)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 9")
    with pytest.raises(UserError, match="Run the newer release"):
        Store(path)
    assert not kept(path)
