"""How long each command and page takes, with 10,000 live GPUs and a day of their history."""

import asyncio
import tempfile
import time
from pathlib import Path

from bench.meters import note
from bench.pipeline import WINDOW_MS, Stack
from gpuwarden_agent.simulator.nodes import CLUSTER
from gpuwarden_common.clock import now_ms
from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.text import rfc3339
from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_sinks.history.daily import day_start, sum_day
from gpuwarden_sinks.history.database import FILE_NAME, open_to_write
from gpuwarden_sinks.history.settings import HistorySettings
from tests.history.helpers import Server
from tests.support.browser import open_page
from tests.support.history import generate
from tests.support.processes import eventually_async, run_cli

_GPUS, _HOURS = 10_000, 24
_NODE = "h100-100"
_COMMANDS = (
    "status",
    "explain pretrain-30b",
    f"explain {_NODE}",
    "cost --by namespace",
    "cost --by workload",
    "insights",
    f"insights --hours {_HOURS}",
    "diag",
    f"diag --node {_NODE}",
    "fragmentation",
    "reclaim list",
    "ack a100-02:7",
)
# Each page's address, and words that it shows only once it has its data.
_PAGES = {
    "overview": ("", "a month at this rate"),
    "findings": ("findings", "a row remap failed"),
    "cost": ("cost?by=workload", "most waste first"),
    "insights": (f"insights?hours={_HOURS}", "-point gap"),
    "fragmentation": ("fragmentation", "H100"),
    "reclaims": ("reclaims", "Reclaims"),
    "node": (f"node?cluster={CLUSTER}&node={_NODE}&hours={_HOURS}", "Wasted in"),
    "workload": (
        f"workload?cluster={CLUSTER}&namespace=research&kind=PyTorchJob&name=pretrain-30b"
        f"&hours={_HOURS}",
        "Wasted in",
    ),
    "search": ("search?q=chat", "serving/chat-70b"),
}
# Playwright's own waits look again only every half second.
_UNTIL_SHOWN = """async (words) => {
    while (!document.querySelector("main").textContent.includes(words)) {
        if (performance.now() > 60_000) throw new Error(`${location.hash} never showed ${words}`);
        await new Promise(requestAnimationFrame);
    }
}"""
# Readings that repeat exactly would compress, and so be read, better than real ones.
_READINGS = {
    "usage": {"gpu_util_percent": 2, "real_util_percent": 2, "memory_used_mib": 0}
    | {f"{name}_ratio": 4 for name in ("activity", "activity_peak", "sm", "tensor", "dram")},
    "gpus": {"power_watts": 1, "temperature_celsius": 1, "temperature_peak_celsius": 0},
    "spans": {},
}


def latencies():
    """Return the wall seconds of each command, and of each page until its content shows."""
    return asyncio.run(_measure()) | {"month_query_seconds": month_query_seconds()}


def month_query_seconds():
    """Time `cost` and its route for 30 days of 10,000 GPUs, beside the 30 days before."""
    with tempfile.TemporaryDirectory() as folder:
        note(f"Generating 61 days of history for {_GPUS:,} GPUs")
        last_day_ms = day_start(now_ms()) - DAY_MS
        _generate_months(Path(folder), last_day_ms)
        return asyncio.run(_time_months(Path(folder), last_day_ms + DAY_MS // 2))


def _generate_months(state_dir, last_day_ms):
    """Repeat one day with new workloads. Only the days at the periods' edges need their rows."""
    path = generate(state_dir, gpus=_GPUS, hours=24, until_ms=last_day_ms + DAY_MS)
    with open_to_write(path, HistorySettings(memory_mib=2048)) as db:
        sum_day(db, last_day_ms)
        for days in range(1, 61):
            start, end = (f"{name} - {days * DAY_MS} AS {name}" for name in ("from_ms", "to_ms"))
            name = f"workload_name || '-{days}' AS workload_name"
            changes = {"spans": f"{start}, {end}", "daily": f"{start}, {name}"}
            if days % 30 == 0:
                changes["usage"] = f"{start}, {end}, {name}"
            for table, change in changes.items():
                day = f"FROM {table} WHERE from_ms >= {last_day_ms}"
                db.execute(f"INSERT INTO {table} SELECT * REPLACE ({change}) {day}")


async def _time_months(state_dir, until_ms):
    seconds = {}
    async with Server(state_dir) as server:
        server.now_ms = until_ms
        await server.service.sum_days()
        for by in ("team", "workload"):
            started = time.perf_counter()
            report = await server.get("cost", by=by, hours=30 * 24)
            seconds[f"route by {by}"] = round(time.perf_counter() - started, 2)
            assert report["total"]["gpu_hours"] == _GPUS * 30 * 24, "history is not whole"
            words = f"cost --by {by} --days 30 --until {rfc3339(until_ms)} --server {server.url}"
            started = time.perf_counter()
            result = await asyncio.to_thread(run_cli, *words.split())
            seconds[f"cost --by {by}"] = round(time.perf_counter() - started, 2)
            assert result.returncode == 0, result.stderr
    return seconds


async def _measure():
    with Stack() as stack:
        await stack.start(_GPUS, backlog_ms=WINDOW_MS + 3 * USAGE_SPAN_MS)
        feed = stack.feed
        note(f"Filling the windows of {_GPUS:,} GPUs, with a sample a minute")
        worker = stack.start_worker()
        await feed.backlog(now_ms, interval_ms=60_000)
        await stack.drained(worker)
        span_ms = (feed.at_ms - 60_000) // USAGE_SPAN_MS * USAGE_SPAN_MS - USAGE_SPAN_MS
        server = stack.start_server()
        await eventually_async(lambda: _has_stored(server, span_ms), 120, 1)
        server.stop()
        note(f"Repeating five minutes of their history over {_HOURS} hours")
        await asyncio.to_thread(_repeat_backwards, Path(stack.state_dir), span_ms)
        await feed.backlog(now_ms)
        await stack.drained(worker)
        live = asyncio.create_task(feed.live(3600))
        await asyncio.to_thread(server.start().wait_ready)
        note("Asking")
        _check_size(server)
        commands = await asyncio.to_thread(_time_commands, server)
        pages = await asyncio.to_thread(_time_pages, server)
        assert not live.done(), live.exception()
        live.cancel()
    return {"command_seconds": commands, "page_seconds": pages}


def _has_stored(server, span_ms):
    """The simulated fleet has a silent node, so a few GPUs are always missing."""
    query = f"until_ms={span_ms + USAGE_SPAN_MS}&hours={USAGE_SPAN_MS / HOUR_MS}&limit=1"
    return sum(server.get(f"/api/v1/diag?{query}").json()["gpus_by_health"].values()) > _GPUS - 32


def _repeat_backwards(state_dir, span_ms):
    """Put copies of the span that starts at `span_ms` in place of all that came before it."""
    with open_to_write(state_dir / FILE_NAME, HistorySettings(memory_mib=2048)) as db:
        db.begin()
        for table, readings in _READINGS.items():
            changes = [f"{end} - $1 AS {end}" for end in ("from_ms", "to_ms")]
            changes += [
                f"round({name} * (1 - random() / 10), {decimals}) AS {name}"
                for name, decimals in readings.items()
            ]
            db.execute(f"DELETE FROM {table} WHERE from_ms < {span_ms}")
            one_span = f"FROM {table} WHERE from_ms < {span_ms + USAGE_SPAN_MS}"
            db.execute(f"CREATE OR REPLACE TEMP TABLE span AS {one_span}")
            # Oldest first, as a server writes them: DuckDB skips blocks by their range of times.
            copy = f"INSERT INTO {table} SELECT * REPLACE ({', '.join(changes)}) FROM span"
            db.executemany(
                copy, [[back_ms] for back_ms in range(_HOURS * HOUR_MS, 0, -USAGE_SPAN_MS)]
            )
        db.commit()


def _check_size(server):
    status = server.get("/api/v1/status").json()
    assert status["totals"]["devices"] > 0.99 * _GPUS, "not all GPUs are live"
    history = server.get(f"/api/v1/history/fleet?hours={_HOURS}").json()
    assert history["total"]["gpu_hours"] > 0.98 * _GPUS * _HOURS, "history is not whole"


def _time_commands(server):
    seconds = {}
    for words in _COMMANDS:
        started = time.perf_counter()
        result = run_cli(*words.split(), "--server", server.url, env=server.env)
        seconds[words] = round(time.perf_counter() - started, 2)
        assert result.returncode == 0, result.stderr
    return seconds


def _time_pages(server):
    seconds = {}
    with open_page() as page:
        for name, (address, words) in _PAGES.items():
            page.goto("about:blank")  # Or the page would keep the history that it has fetched.
            started = time.perf_counter()
            page.goto(f"{server.url}/#/{address}")
            page.evaluate(_UNTIL_SHOWN, words)
            seconds[name] = round(time.perf_counter() - started, 2)
    return seconds
