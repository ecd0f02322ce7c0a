"""Alerts from the real engine and the real incident decider."""

import sqlite3
from contextlib import closing

from gpuwarden_sinks.alerts.service import Alerts
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.pages import Pages
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.incidents.service import IncidentService
from gpuwarden_sinks.server.store import Store
from tests.release.samples import RUN_ENV, receivers, unpack
from tests.support.messages import Timeline, facts, gpu, owned, pod
from tests.support.processes import eventually_async as until
from tests.support.sinks import Server, finding

NODES = ("n1", "n2")


def job(fault):
    """Two nodes of one job. GPU 3 on n1 stops in minute 20, and the rest then spin."""

    def one(minute, node, index):
        readings = {"uuid": f"GPU-{node}-{index}", "index": index, "memory_used_mib": 9000.0}
        if minute >= 20 and (node, index) == ("n1", 3):
            xids = (79,) if fault and minute < 20.1 else ()
            return gpu(0.0, pod(node), gpu_util_percent=0, xids=xids, **readings)
        pipes = 0.5 if minute < 21 else 0.0
        readings |= dict.fromkeys(("tensor_ratio", "dram_ratio", "fp32_ratio"), pipes)
        readings |= {"power_watts": 125 + 900 * pipes, "power_limit_watts": 700}
        return gpu(0.99, pod(node), gpu_util_percent=100, sm_ratio=pipes + 0.05, **readings)

    timeline = Timeline()
    decider = Decider(timeline.fleet, Store())
    pages = Pages(timeline.fleet, AlertSettings())
    timeline.pipeline.on_tick += [decider.step, lambda: pages.tick(timeline.fleet.now_ms())]
    for node in NODES:
        timeline.feed(facts(owned(pod(node), "llm", "Job"), node=node, price_usd_per_hour=24))
    timeline.run(80, lambda minute: {n: [one(minute, n, i) for i in range(8)] for n in NODES})
    assert ("stalled", "warning") in timeline.open()
    return pages.listed


def test_a_fault_that_hangs_a_job_is_one_critical_page():
    (page,) = job(fault=True)
    assert (page.severity, page.key) == ("critical", "gpuwarden/health/default/n1/GPU-n1-3")
    assert all(words in page.summary for words in ("Job ml/llm", "16 GPUs", "$48.00 an hour"))


def test_a_hang_with_no_fault_is_one_warning_that_names_the_first_gpu():
    (page,) = job(fault=False)
    assert page.severity == "warning"
    assert "GPU 3 on n1 stopped first" in page.summary


async def test_a_storm_is_five_pages_and_delays_no_other_cluster(tmp_path, everyone, quiet):
    def build(context):
        settings = AlertSettings(settle_seconds=0, **everyone.settings)
        return [Alerts(context, settings), IncidentService(context)]

    storm = [
        finding("health", "critical", node=f"n{n}", gpu=g) for n in range(40) for g in range(8)
    ]
    other = finding("health", "critical", node="far", cluster="other")
    async with Server(tmp_path, build) as server:
        for start in range(0, 320, 40):
            server.open(*storm[start : start + 40])
            await quiet(server)
        server.open(other)
        await quiet(server)
    assert everyone.open() == (6, 321)
    assert len(everyone.pagerduty.requests) <= 13
    assert "36 nodes" in everyone.pagerduty.accepted[-2]["payload"]["summary"]

    server = Server(tmp_path, build, [*reversed(storm), other], caught_up=False)
    server.fleet.set_caught_up(True)
    async with server:
        await quiet(server)
    assert (len(everyone.pagerduty.alerts), everyone.open()) == (6, (6, 321))


async def test_run_keeps_an_incident_and_its_one_page_when_killed_with_no_gpu(tmp_path, daemon):
    unpack(tmp_path, "engine.checkpoint")
    incidents = []

    def stored():
        with closing(sqlite3.connect(tmp_path / "server.sqlite")) as db:
            return db.execute("SELECT key FROM entries WHERE space = 'incidents'").fetchall()

    async with receivers() as sent:
        for _restart in range(2):
            sent["alerts"].clear()
            run = daemon("run", env=RUN_ENV | {"GPUWARDEN_STATE_DIR": str(tmp_path)}, ready=False)
            await until(lambda: sent["alerts"] and sent["pagerduty"] and stored(), 120)
            incidents += run.get("/api/v1/incidents").json()["incidents"]
            run.kill()
    before, after = incidents
    assert (after["id"], after.get("resolved_at_ms")) == (before["id"], None)
    events = {(event["event_action"], event["dedup_key"]) for event in sent["pagerduty"]}
    assert events == {("trigger", "gpuwarden/health/default/faulty-node/lost/critical")}
