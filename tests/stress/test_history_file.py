"""`history.duckdb` when it is damaged, and when it is copied."""

import asyncio

import pytest

from gpuwarden_sinks.history.database import FILE_NAME, HistoryError
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.settings import HistorySettings
from tests.history.helpers import Server, holding, span


def count(db):
    return db.execute("SELECT count(*) FROM (SELECT DISTINCT * FROM usage)").fetchone()[0]


async def good_file(folder):
    history = History(folder, HistorySettings())
    for step in range(50):
        history.add(span(step, holding()))
    await history.flush()
    await history.close()
    return (folder / FILE_NAME).read_bytes()


def changed(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:100],
        lambda data: data[:5000],
        lambda data: data[: len(data) // 2],
        lambda data: changed(data, 13),
        lambda data: changed(data, 20_000),
        lambda data: changed(data, len(data) - 1000),
    ],
)
async def test_it_is_set_aside_and_what_waited_is_written(tmp_path, damage):
    (tmp_path / FILE_NAME).write_bytes(bad := damage(await good_file(tmp_path)))
    history = History(tmp_path, HistorySettings())
    with pytest.raises(HistoryError, match="is damaged"):
        await history.read(count)
    history.add(span(60, holding()))
    with pytest.raises(HistoryError, match="a new one is started"):
        await history.flush()
    await history.flush()
    assert await history.read(count) == 1
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*[0-9]")] == [bad]
    await history.close()


async def test_a_query_that_quotes_the_words_for_damage_costs_nothing(tmp_path):
    await good_file(tmp_path)
    history = History(tmp_path, HistorySettings())
    with pytest.raises(HistoryError):
        await history.read(lambda db: db.execute("SELECT 'Corrupt database'::INT"))
    await history.flush()
    assert await history.read(count) == 50
    await history.close()


async def test_a_copy_that_is_taken_during_writes_gives_the_same_answers(tmp_path):
    (copy := tmp_path / "it's a copy").mkdir()
    async with Server(tmp_path) as server:
        await server.add(*(span(step, holding()) for step in range(50)))
        bill = await server.get("cost", hours=48, until_ms=span(50).from_ms)
        later = server.add(*(span(step, holding()) for step in range(60, 70)))
        await asyncio.gather(server.service.copy_to(copy / FILE_NAME), later)
    async with Server(copy) as restored:
        again = await restored.get("cost", hours=48, until_ms=span(50).from_ms)
    assert bill["rows"]
    assert again == bill


@pytest.mark.parametrize("at", [10, 300])
async def test_a_damaged_write_ahead_log_costs_only_its_own_rows(tmp_path, at):
    await good_file(tmp_path)
    history = History(tmp_path, HistorySettings())
    history.add(span(60, holding()))
    await history.flush()
    as_after_a_crash = {path: path.read_bytes() for path in tmp_path.iterdir()}
    await history.close()
    for path, data in as_after_a_crash.items():
        path.write_bytes(changed(data, at) if path.suffix == ".wal" else data)
    with pytest.raises(HistoryError, match="a new one is started"):
        await history.change(lambda writer: None)
    assert await history.read(count) == 50
    assert len(list(tmp_path.glob("history.duckdb.wal.damaged-*"))) == 1
    await history.close()
