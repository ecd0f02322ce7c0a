"""Nothing is lost and nothing counts twice, in the rows and in the ledger's metrics."""

import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import NodeState
from gpuwarden_sinks.history import history
from gpuwarden_sinks.history.counters import UsageCounters
from gpuwarden_sinks.history.database import HistoryError
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.settings import HistorySettings
from tests.history.helpers import HOUR_MS, NASTY, Server, finding, holding, outcome, span
from tests.support.messages import START_MS, Timeline, facts, gpu, owned, pod
from tests.support.processes import Process, eventually_async
from tests.support.prometheus import check_metrics

SPEND = "gpuwarden_spend_usd_total"
SECONDS = "gpuwarden_gpu_seconds_total"


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def test_two_g4dn_with_one_idle_waste_half_of_what_they_cost(server):
    nodes = Timeline()
    web, hog = pod("web-1"), pod("hog-1")
    nodes.feed(
        facts(owned(web, "web", team="search"), node="a", price_usd_per_hour=0.526),
        facts(owned(hog, "hog", team="lab"), node="b", price_usd_per_hour=0.526),
    )
    nodes.run(120, {"a": [gpu(0.9, web)], "b": [gpu(0.0, hog)]}).rows()
    await server.add(*nodes.usage)

    last_hour = {"hours": 1, "until_ms": START_MS + 2 * HOUR_MS}
    total = await server.total(**last_hour)
    assert (total["cost_usd"], total["idle_cost_usd"]) == (1.052, 0.526)
    series = await server.get("history/fleet", **last_hour)
    assert series["cost_usd_per_hour"][:11] == [1.052] * 11
    assert series["idle_cost_usd_per_hour"][:11] == [0.526] * 11
    assert series["idle_ratio"][:11] == [0.5] * 11
    assert server.metric(SPEND) == pytest.approx(2.104)
    assert server.metric(SECONDS, team="search", model="Tesla T4") == 7200
    idle = server.metric("gpuwarden_workload_spend_usd_total", workload="hog", verdict="idle")
    assert idle == pytest.approx(0.526 * 1.75)


async def test_repeats_count_once_in_any_order_and_across_restarts(tmp_path):
    records = [span(step, holding()) for step in range(12)] + [outcome("train", "failed")]
    async with Server(tmp_path) as server:
        await server.add(*records[6:], *records[6:])
    async with Server(tmp_path) as server:
        await server.add(*records[3:9])
        await server.add(*reversed(records))
        assert (await server.total())["cost_usd"] == 1.2
        assert (server.metric(SPEND), server.metric(SECONDS)) == (1.2, 3600)
        _, jobs = await server.request("/api/v1/export", table="jobs")
        assert len(jobs.splitlines()) == 2


async def test_what_was_flushed_survives_kill_9(tmp_path):
    script = f"""
import asyncio, pathlib
from tests.history.helpers import Server, holding, span
async def main():
    async with Server(pathlib.Path({str(tmp_path)!r})) as server:
        for step in range(288):
            await server.add(span(step, holding()))
            print("flushed", step, flush=True)
asyncio.run(main())
"""
    root = str(Path(__file__).parents[2])
    with Process([sys.executable, "-c", script], {"PYTHONPATH": root}) as process:
        await eventually_async(lambda: "flushed 5" in process.log, timeout=120, interval=0.02)
        process.kill()
    async with Server(tmp_path) as server:
        survived = (await server.total())["cost_usd"]
        assert survived >= 0.6
        assert server.metric(SPEND) == pytest.approx(survived)
        await server.add(*(span(step, holding()) for step in range(288)))
        assert (await server.total())["cost_usd"] == server.metric(SPEND) == 28.8


async def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    kept = History(tmp_path, HistorySettings())
    kept.add(span(0, holding()))
    await kept.flush()
    kept.add(span(1, holding()))
    kept.set_positions({("usage", 0): 2})
    with full_disk(), pytest.raises(HistoryError, match="Check the free space"):
        await kept.flush()
    assert await kept.change(lambda writer: writer.positions) == {}
    assert kept.counters.groups[0].nano_usd == {"busy": 10**8}

    await kept.flush()
    assert await kept.change(lambda writer: writer.positions) == {("usage", 0): 2}
    assert kept.counters.groups[0].nano_usd == {"busy": 2 * 10**8}
    await kept.close()


async def test_memory_stays_bounded_while_the_file_refuses(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "BATCH_ROWS", 10)
    monkeypatch.setattr(history, "WAITING_ROWS_MAX", 50)
    (tmp_path / "history.duckdb").mkdir()
    kept = History(tmp_path, HistorySettings())
    kept.add(span(0, holding()))
    with pytest.raises(HistoryError, match="Cannot use"):
        await kept.flush()
    for step in range(500):
        kept.add(span(step, holding()))
    assert kept.waiting_rows <= 70


async def test_impossible_numbers_hold_up_no_other_record(server):
    await server.add(
        replace(span(0, holding()), from_ms=2**70, to_ms=2**71),
        span(1, holding(samples=2**70, gpu_util_percent=1e308)),
        span(3, holding(gpu_share=1e308)),
        finding(opened_at_ms=2**70, offset=2**70),
    )
    await server.add(finding(offset=1), span(2, holding()))
    assert (await server.total())["cost_usd"] == 0.2


async def test_retention_deletes_old_rows_and_a_replay_does_not_count_them_again(tmp_path):
    records = [span(step, holding()) for step in range(288)]
    ended = finding("old", resolved_at_ms=START_MS + 1)
    async with Server(tmp_path) as server:
        await server.add(*records, ended, finding("open"))
    async with Server(tmp_path, retention_days=0.5) as server:

        async def pruned():
            return (await server.total())["gpu_hours"] == 12

        await eventually_async(pruned)
        await server.add(*records)
        assert await pruned()
        assert server.metric(SECONDS) == 86_400
        assert [f["id"] for f in (await server.get("history/findings"))["findings"]] == ["open"]


async def test_a_server_clock_far_ahead_deletes_nothing(tmp_path):
    kept = History(tmp_path, HistorySettings())
    kept.add(span(0, holding()))
    await kept.flush()
    await kept.change(lambda writer: writer.prune(2 * START_MS))
    assert await kept.read(lambda db: db.execute("SELECT count(*) FROM usage").fetchone()) == (1,)
    await kept.close()


async def test_unpriced_time_is_apart_and_a_mig_instance_counts_as_its_share(server):
    part = holding("small", usd_per_hour=None, gpu_share=0.25, instance=3, profile="1g.6gb")
    await server.add(span(0, part, holding(NASTY, index=1), holding(None, index=2)))
    assert server.metric("gpuwarden_unpriced_gpu_seconds_total") == 75
    assert server.metric(SECONDS, verdict="free", namespace="") == 300
    priced = server.samples("gpuwarden_workload_spend_usd_total")
    assert [sample.labels["workload"] for sample in priced] == [NASTY]
    check_metrics((await server.request("/metrics"))[1].decode())


async def test_series_stay_flat_under_churn_and_the_cap_loses_no_time(tmp_path):
    name = "gpuwarden_workload_gpu_seconds_total"

    def hour(n):
        names = [f"job-{n}-{index}" for index in range(8)]
        return span(12 * n, *(holding(j, index=i, namespace=j) for i, j in enumerate(names)))

    async with Server(tmp_path, ledger_workloads_max=3) as server:
        await server.add(hour(0))
        assert server.metric(name) == server.metric(SECONDS) == 2400
        assert server.metric(name, workload="(other)") == 1500
        for n in range(6, 170, 6):
            await server.add(hour(n))
            assert len(server.samples(name)) == 4
            assert len(server.samples(SECONDS)) <= 40
        assert server.metric(name, workload="job-168-0") == 300


def test_a_partition_that_is_read_ahead_of_another_expires_none_of_its_counters():
    def workloads(catching_up):
        counters = UsageCounters()
        for number, name in ((0, "behind"), (48, "ahead")):
            counters = counters.plus([span(number, holding(name))], [], 10, catching_up)
        return [values.labels[3] for values in counters.workloads]

    assert (workloads(True), workloads(False)) == (["behind", "ahead"], ["ahead"])


async def stored(server):
    found = (await server.get("history/findings"))["findings"]
    return {f["id"]: f.get("resolved_at_ms") for f in found}


async def test_a_paused_workers_late_record_does_not_reopen_a_finding(server):
    await server.add(finding(offset=20, resolved_at_ms=START_MS + 5), finding(offset=10))
    await server.add(finding(offset=15))
    assert await stored(server) == {"idle-1": START_MS + 5}


async def test_a_finding_that_its_nodes_state_no_longer_lists_ends(server):
    server.fleet.apply(finding())
    await server.add()
    assert await stored(server) == {"idle-1": None}
    state = NodeState(cluster="default", node="n1", offset=30, sampled_at_ms=START_MS + 9)
    server.fleet.apply(state)
    await server.add()
    await server.add(finding())
    assert await stored(server) == {"idle-1": START_MS + 9}

    await server.add(finding(offset=12))
    await server.service.sweep()
    assert await stored(server) == {"idle-1": START_MS + 9}


async def test_a_finding_that_vanished_while_history_was_down_ends_at_the_second_sweep(server):
    server.fleet.apply(finding("live"))
    await server.add(finding("gone"))
    server.fleet.set_caught_up(False)
    await server.service.sweep()
    server.fleet.set_caught_up(True)
    await server.service.sweep()
    assert await stored(server) == {"live": None, "gone": None}
    await server.service.sweep()
    assert await stored(server) == {"live": None, "gone": server.now_ms}
