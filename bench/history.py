"""How long each command and page takes, with 10,000 live GPUs and a day of their history."""

import asyncio
import time
from pathlib import Path

from bench.meters import note
from bench.pipeline import WINDOW_MS, Stack
from gpuwarden_agent.simulator.nodes import CLUSTER
from gpuwarden_common.clock import now_ms
from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.times import HOUR_MS
from gpuwarden_sinks.history.database import FILE_NAME, open_to_write
from gpuwarden_sinks.history.settings import HistorySettings
from tests.support.browser import open_page, wait_until_shown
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
# Readings that repeat exactly would compress, and so be read, better than real ones.
_READINGS = {
    "usage": {"gpu_util_percent": 2, "real_util_percent": 2, "memory_used_mib": 0}
    | {f"{name}_ratio": 4 for name in ("activity", "activity_peak", "sm", "tensor", "dram")},
    "gpus": {"power_watts": 1, "temperature_celsius": 1, "temperature_peak_celsius": 0},
    "spans": {},
}


def latencies():
    """Return the wall seconds of each command, and of each page until its content shows."""
    return asyncio.run(_measure())


async def _measure():
    with Stack() as stack:
        await stack.start(_GPUS, backlog_ms=WINDOW_MS + 3 * USAGE_SPAN_MS)
        feed = stack.feed
        note(f"Filling the windows of {_GPUS:,} GPUs, with a sample a minute")
        worker = stack.start_worker()
        await feed.fill_windows()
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
            wait_until_shown(page, words)
            seconds[name] = round(time.perf_counter() - started, 2)
    return seconds
