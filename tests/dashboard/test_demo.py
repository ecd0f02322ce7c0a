import asyncio
import json
from typing import get_args

import pytest
from aiokafka import AIOKafkaConsumer
from playwright.sync_api import expect

from gpuwarden_schemas import TELEMETRY, FindingKind, KafkaSettings, NodeSample, WorkloadClass
from gpuwarden_sinks.history.models import Signal
from tests.node.helpers import create_topics
from tests.support.pagerduty import PagerDuty
from tests.support.processes import Daemon, eventually, run_cli

PAGES = {
    "": "a month at this rate",
    "findings": "a row remap failed",
    "cost?by=team": "data-science",
    "insights": "Right-sizing",
    "fragmentation": "Reclaim staging/chat-canary on h100-04",
    "reclaims": "staging/preview-api",
    "node?cluster=simulated&node=a100-mig-01": "MIG 1 (3g.40gb)",
    "workload?cluster=simulated&namespace=research&kind=PyTorchJob&name=pretrain-30b": "HOT",
    "workload?cluster=simulated&namespace=research&kind=Job&name=big-batch": "filling a GPU",
    "search?q=chat": "serving/chat-70b",
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A demo whose user has settings for a real pager and a real cluster."""
    folder = tmp_path_factory.mktemp("demo")
    (folder / "tmp").mkdir()
    with PagerDuty() as pagerduty:
        (folder / "settings.toml").write_text(f"""
            state_dir = "{folder / "state"}"
            kubernetes.kubeconfig = "{folder / "not-to-be-read"}"
            reclaim.mode = "enforce"
            [alerts.pagerduty.oncall]
            url = "{pagerduty.url}"
            routing_key = {{ env = "ROUTING_KEY" }}
        """)
        env = {
            "GPUWARDEN_CONFIG": str(folder / "settings.toml"),
            "ROUTING_KEY": pagerduty.routing_key,
            "TMPDIR": str(folder / "tmp"),
        }
        with Daemon("demo", env=env) as running:
            yield running
            assert running.stop() == 0, running.log
        assert not pagerduty.requests
    assert [path.name for path in (folder / "state").iterdir()] == ["token"]
    assert not list((folder / "tmp").iterdir())


def ask(demo, route):
    return demo.get(f"/api/v1/{route}").json()


def test_it_prints_results_labelled_as_simulated_and_where_to_look(demo):
    assert "Simulated fleet" in demo.log
    assert "Waste: " in demo.log
    assert f"The dashboard is live at {demo.url}" in demo.log


def test_every_finding_kind_class_and_insight_can_be_seen_while_it_runs(demo):
    started_ms = ask(demo, "server")["at_ms"]
    eventually(lambda: ask(demo, "server")["at_ms"] > started_ms, timeout=90, interval=0.5)
    kinds = {kind for group in ask(demo, "findings")["groups"] for kind in group["kinds"]}
    assert kinds == set(get_args(FindingKind))
    classes = {each["device"].get("workload_class") for each in ask(demo, "explain")["devices"]}
    assert classes >= set(get_args(WorkloadClass))
    assert {each["signal"] for each in ask(demo, "insights")["insights"]} == set(get_args(Signal))
    assert ask(demo, "reclaims")["done"][0]["saved_usd"] > 0


def test_it_has_finished_jobs_of_each_sort(demo):
    for name, advice in {
        "distill-3b": "nothing to change",
        "train-detector": "read its log",
        "big-batch": "filling a GPU's memory",
        "unpack-data": "never used its GPUs",
    }.items():
        [job] = ask(demo, f"history/jobs?subject={name}")["jobs"]
        assert advice in job["advice"]


def test_every_command_says_that_its_figures_are_made_up(demo):
    for name in ("status", "cost", "insights", "diag"):
        assert run_cli(name, "--server", demo.url).stdout.startswith("Simulated fleet")


def test_commands_that_change_something_work_against_it(demo):
    def run(*words):
        return run_cli(*words, "--server", demo.url, env=demo.env)

    assert run("ack", "a100-02:7").stdout.startswith("Cleared a100-02:7")
    assert run("reclaim", "undo", "staging/preview-api").returncode == 0


def test_every_page_shows_it_on_a_phone_and_loads_nothing_from_elsewhere(demo, page):
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.set_viewport_size({"width": 390, "height": 844})
    for address, shown in PAGES.items():
        response = page.goto(f"{demo.url}/#/{address}")
        if response:
            assert "default-src 'none'" in response.headers["content-security-policy"]
        main = page.get_by_role("main")
        expect(main).to_contain_text(shown)
        expect(page.get_by_role("status")).to_contain_text("Simulated fleet.")
        assert not any(word in main.inner_text() for word in ("undefined", "NaN", "null", "false"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert all(url.startswith(demo.url) for url in requested)
    assert not complaints


def test_json_is_the_report_of_replay_and_needs_no_state(tmp_path):
    result = run_cli("demo", "--json", "--gpus", 8, env={"GPUWARDEN_STATE_DIR": str(tmp_path)})
    report = json.loads(result.stdout)
    assert report["totals"] | {"devices": 8, "allocated": 7, "idle": 1} == report["totals"]
    assert report["totals"]["idle_cost_usd_per_hour"] == 4
    assert {finding["kind"] for finding in report["findings"]} == {"idle", "memory_held"}
    assert any("Simulated" in note for note in report["notes"])
    assert (result.stderr, list(tmp_path.iterdir())) == ("", [])


async def test_with_kafka_it_publishes_the_past_and_then_goes_on(kafka, topic_prefix, daemon):
    await create_topics(KafkaSettings(bootstrap=kafka.bootstrap, prefix=topic_prefix))
    env = {"GPUWARDEN_KAFKA__PREFIX": topic_prefix}
    running = daemon("demo", "--gpus", 8, "--kafka", kafka.bootstrap, env=env)
    consumer = AIOKafkaConsumer(
        TELEMETRY.name(topic_prefix),
        bootstrap_servers=kafka.bootstrap,
        auto_offset_reset="earliest",
    )
    samples = []
    async with consumer, asyncio.timeout(90):
        while not (samples and samples[-1].sent_at_ms):
            message = TELEMETRY.decode((await consumer.getone()).value)
            samples += [message] if isinstance(message, NodeSample) else []
    assert samples[-1].at_ms - samples[0].at_ms > 8 * 3_600_000
    assert "treats this fleet as real: it pages" in running.log
    assert running.stop() == 0


def test_its_made_up_breakers_log_no_warning(demo):
    assert "breaker_tripped" not in demo.log


def test_only_a_stalled_gpu_is_explained_with_the_missing_pipes(demo):
    def explained(workload):
        return run_cli("explain", workload, "--json", "--server", demo.url).stdout

    assert "can look stalled" in explained("video-diffusion")
    idle = explained("churn-study")
    assert "no other counter shows work" in idle and "can look stalled" not in idle
