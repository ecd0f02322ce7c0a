"""The alerts, Events, reclaims and history that release 1.0 stored still count."""

import asyncio
import csv
import io
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_sinks.events.reporter import Reporter
from gpuwarden_sinks.events.settings import EventSettings
from tests.history.helpers import Server as HistoryServer
from tests.release.samples import RUN_ENV, V1, assert_includes, read_json, receivers, unpack
from tests.release.telemetry import FAULTY_NODE
from tests.release.test_checkpoints import restore
from tests.support.processes import eventually_async as until
from tests.support.processes import run_cli
from tests.support.sinks import Server, finding
from tests.support.stack import metric

FIXED_GPU = "reset-xid-79"


async def test_run_repeats_no_alert_and_resolves_one_under_its_old_key(tmp_path, daemon):
    unpack(tmp_path, "engine.checkpoint", "server.sqlite", "history.duckdb")
    env = RUN_ENV | {"GPUWARDEN_STATE_DIR": str(tmp_path)}
    delivered = read_json("delivered.json")
    (key,) = (key for key in delivered["pagerduty"] if FIXED_GPU in key)
    (labels,) = (labels for labels in delivered["alertmanager"] if FIXED_GPU in labels.values())

    def ended():
        now = datetime.now(UTC)
        return [a["labels"] for a in sent["alerts"] if datetime.fromisoformat(a["endsAt"]) < now]

    def settled():
        # One alert fewer is open at each of the three receivers, and nothing is due.
        still_open = metric(run, "gpuwarden_alerts_open") == 3 * (len(delivered["pagerduty"]) - 1)
        return still_open and metric(run, "gpuwarden_alert_delay_seconds") == 0

    async with receivers() as sent:
        # With no GPU here it never becomes ready, but it serves what the checkpoint holds.
        run = daemon("run", env=env, ready=False)
        await until(lambda: len(sent["alerts"]) >= len(delivered["alertmanager"]), 120)
        ack = await asyncio.to_thread(run_cli, "ack", FIXED_GPU, "--server", run.address, env=env)
        assert ack.returncode == 0, ack.stderr
        await until(settled)
        reclaims = run.get("/api/v1/reclaims").json()
        run.kill()

    assert [(e["event_action"], e["dedup_key"]) for e in sent["pagerduty"]] == [("resolve", key)]
    (post,) = sent["webhook"]
    assert len(post["text"].splitlines()) == 1
    # Alertmanager must hear of open alerts again, and knows them by their labels.
    assert all(alert["labels"] in delivered["alertmanager"] for alert in sent["alerts"])
    assert ended() == [labels]

    stored = read_json("reclaims.json")
    assert_includes(reclaims["log"], stored["log"])
    assert_includes(reclaims["breaker"]["tripped_at_ms"], stored["breaker"]["tripped_at_ms"])
    for name in ("id", "workload", "phase", "reclaimed_at_ms", "released_gpu_hours", "saved_usd"):
        assert [each[name] for each in reclaims["done"]] == [each[name] for each in stored["done"]]


async def test_an_event_is_not_repeated_and_its_end_is_reported(tmp_path, kubernetes, add_node):
    unpack(tmp_path, "server.sqlite")
    uid = kubernetes.request("GET", f"/api/v1/nodes/{add_node(FAULTY_NODE)}").json()["metadata"][
        "uid"
    ]
    with closing(sqlite3.connect(tmp_path / "server.sqlite")) as db, db:
        # Kubernetes chooses UIDs, so the row must be pointed at this cluster's node.
        db.execute(
            "UPDATE entries SET value = CAST(replace(CAST(value AS TEXT), ?, ?) AS BLOB) "
            "WHERE space = 'events'",
            (read_json("delivered.json")["event_node_uid"], uid),
        )

    def reasons():
        selector = f"involvedObject.uid={uid},reportingComponent=gpuwarden.io/server"
        events = kubernetes.request("GET", f"/api/v1/events?fieldSelector={selector}").json()
        return sorted(event["reason"] for event in events["items"])

    (fault,) = (f for f in restore().fleet.open.values() if f.uuid == FIXED_GPU)
    reach = KubernetesSettings(kubeconfig=str(kubernetes.kubeconfig))
    news = finding("node_unclaimed", node=FAULTY_NODE)
    async with Server(
        tmp_path, lambda c: [Reporter(c, EventSettings(), reach)], [fault, news]
    ) as server:
        await until(reasons)
        server.resolve(fault)
        await until(lambda: any(reason.endswith("Resolved") for reason in reasons()))
    assert reasons() == ["GPUNodeUnclaimed", "GPUUnhealthyResolved"]


async def test_history_answers_the_same_dollars_and_exports_the_same_rows(tmp_path):
    unpack(tmp_path, "history.duckdb", "server.sqlite")
    async with HistoryServer(tmp_path) as server:
        for route, stored in read_json("history-answers.json").items():
            assert_includes(await server.get(route), stored, route)
        for table in ("usage", "gpus", "findings", "jobs"):
            _, body = await server.request("/api/v1/export", table=table, format="csv")
            stored = csv.DictReader(
                io.StringIO((V1 / "exports" / f"{table}.csv").read_text("utf-8"))
            )
            found = list(csv.DictReader(io.StringIO(body.decode("utf-8"))))
            rows = [sorted(row.items()) for row in stored]
            assert rows
            assert sorted(rows) == sorted(
                sorted((name, row[name]) for name in stored.fieldnames) for row in found
            )
