"""How long `cost` and the Cost page take for 30 days of 10,000 GPUs, beside the 30 days before."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import get_args

import psutil

from bench.meters import note
from bench.warm_up import make_topics
from gpuwarden_common.clock import now_ms
from gpuwarden_common.text import rfc3339
from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import KafkaSettings, Workload
from gpuwarden_sinks.history.daily import day_start, sum_day
from gpuwarden_sinks.history.database import open_to_write
from gpuwarden_sinks.history.requests import CostBy
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.reclaim.savings import Accrual, add_accrual
from gpuwarden_sinks.server.store import FILE_NAME, Store
from tests.support.browser import open_page, wait_until_shown
from tests.support.history import generate
from tests.support.kafka import Kafka
from tests.support.processes import Daemon, eventually, run_cli

_GPUS, _DAYS, _DAYS_STORED = 10_000, 30, 89
_RECLAIMS_A_DAY, _HOURS_RELEASED = 100, 8


def query_seconds():
    """Return the wall seconds of each command and page. Each is asked once, of a new server."""
    until_ms = day_start(now_ms()) - DAY_MS // 2
    with tempfile.TemporaryDirectory() as folder:
        note(f"Generating {_DAYS_STORED} days of history for {_GPUS:,} GPUs")
        note(_generate(Path(folder), day_start(until_ms)))
        with Kafka() as broker:
            asyncio.run(make_topics(KafkaSettings(bootstrap=broker.bootstrap)))
            env = {"GPUWARDEN_STATE_DIR": folder}
            with Daemon("serve", "--kafka", broker.bootstrap, env=env) as server:
                seconds = _time_pages(server, until_ms) | _time_commands(server, until_ms)
                report = server.get(f"/api/v1/cost?hours={_DAYS * 24}&until_ms={until_ms}").json()
    for total in (report["total"], report["previous_total"]):
        assert total["gpu_hours"] == _GPUS * _DAYS * 24, "history is not whole"
        assert total["released_gpu_hours"], "the savings are missing"
    return seconds


def _generate(state_dir, last_day_ms):
    """Repeat one day with new workloads, and return a sentence on the size of the result.

    Each period starts and ends at noon. Those three days have their five-minute rows, and the
    others only the totals, since `cost` reads no more of them.
    """
    path = generate(state_dir, gpus=_GPUS, hours=24, until_ms=last_day_ms + DAY_MS)
    with open_to_write(path, HistorySettings(memory_mib=2048)) as db:
        sum_day(db, last_day_ms)
        for days in range(1, _DAYS_STORED):
            start, end = (f"{name} - {days * DAY_MS} AS {name}" for name in ("from_ms", "to_ms"))
            name = f"workload_name || '-' || md5(workload_name || {days})[:10] AS workload_name"
            changes = dict.fromkeys(("spans", "daily_spans"), f"{start}, {end}")
            changes["daily"] = f"{start}, {name}"
            if days % _DAYS == 0:
                changes["usage"] = f"{start}, {end}, {name}"
            for table, change in changes.items():
                day = f"FROM {table} WHERE from_ms >= {last_day_ms}"
                db.execute(f"INSERT INTO {table} SELECT * REPLACE ({change}) {day}")
        idle = db.execute(f"""
            SELECT from_ms, cluster, team, model, namespace, workload_kind, workload_name
            FROM daily WHERE idle_ms > 0
            QUALIFY row_number() OVER (PARTITION BY from_ms ORDER BY hash(workload_name))
                <= {_RECLAIMS_A_DAY}""").fetchall()
        [(workloads, totals, rows, spans)] = db.execute(f"""
            SELECT count(DISTINCT workload_name) FILTER (from_ms > {last_day_ms - _DAYS * DAY_MS}),
                count(*), (SELECT count(*) FROM usage), (SELECT count(*) FROM spans)
            FROM daily""").fetchall()
    _reclaim(state_dir, idle)
    return (
        f"It has {workloads:,} workloads in {_DAYS} days, {totals:,} daily totals, {rows:,} rows "
        f"of usage, {spans:,} summaries of a node and {len(idle):,} reclaims"
    )


def _reclaim(state_dir, idle):
    store, hour_ms = Store(state_dir / FILE_NAME), DAY_MS // 24
    with store.transaction():
        for day_ms, cluster, team, model, namespace, kind, name in idle:
            for hour in range(_HOURS_RELEASED):
                accrual = Accrual(
                    cluster=cluster,
                    workload=Workload(kind=kind, name=name, namespace=namespace),
                    team=team,
                    model=model,
                    from_ms=day_ms + hour * hour_ms,
                    to_ms=day_ms + (hour + 1) * hour_ms,
                    released_gpu_ms=hour_ms,
                    saved_nano_usd=3 * 10**9,
                )
                add_accrual(store, accrual)
    store.close()


def _time_commands(server, until_ms):
    """Starting the process counts too."""
    last_month = rfc3339(until_ms - int(rfc3339(until_ms)[8:10]) * DAY_MS)[:7]
    days = ("--days", _DAYS, "--until", rfc3339(until_ms))
    commands = {f"cost --by {by}": days for by in get_args(CostBy)}
    commands["cost --by workload --spread-free"] = days
    commands["cost --by workload --json"] = days
    commands["cost --by team --spread-free --csv --month"] = (last_month,)
    commands["cost --by workload --month"] = (last_month,)
    seconds = {}
    for words, period in commands.items():
        started = time.perf_counter()
        result = run_cli(*words.split(), *period, "--server", server.url, env=server.env)
        seconds[words] = round(time.perf_counter() - started, 2)
        assert result.returncode == 0, result.stderr
    return seconds


def _time_pages(server, until_ms):
    """Loading the dashboard's files counts too."""
    seconds = {}
    with open_page() as page:
        # The browser and the server both go on starting for a few seconds, on the same two cores.
        eventually(lambda: psutil.cpu_percent(1) < 20, 120)
        for by in ("namespace", "workload"):
            page.goto("about:blank")  # Or the page would keep the history that it has fetched.
            started = time.perf_counter()
            page.goto(f"{server.url}/#/cost?by={by}&hours={_DAYS * 24}&until_ms={until_ms}")
            wait_until_shown(page, "most waste first")
            seconds[f"Cost page by {by}"] = round(time.perf_counter() - started, 2)
    return seconds
