import json

import pytest

from gpuwarden_schemas import Holder, HolderFacts, JobOutcome, Workload
from tests.support.dashboard import Site
from tests.support.messages import Timeline, facts, gpu, owned, pod
from tests.support.processes import run_cli

TASK = Holder(kind="job", name="4714", uid="4711_3", namespace="lab", user="ana", job_name="sweep")
ARRAY = Workload(kind="SlurmJob", name="4711", namespace="lab")
FULL = {"memory_used_mib": 15_000.0}


def run_jobs(timeline):
    """At $2 a GPU-hour, for half an hour. `stays` never ends, and `quiet` leaves no outcome."""
    names = ("unused", "half", "full", "broken", "host", "victim", "quiet", "stays")
    pods = {name: pod(f"{name}-0", uid=f"uid-{name}") for name in names}
    held = {name: owned(each, name, "Job", team="vision") for name, each in pods.items()}
    held["task"] = HolderFacts(holder=TASK, workload=ARRAY, team="lab")
    price = {"price_usd_per_hour": 20.0, "physical_gpus": 10}
    timeline.feed(facts(*held.values(), **price))

    def gpus(**fault):
        return [
            gpu(0.9, TASK, memory_used_mib=8192.0),
            gpu(0.0, pods["unused"], index=1),
            gpu(0.9, pods["half"], index=2),
            gpu(0.0, pods["half"], index=3),
            gpu(0.9, pods["full"], index=4, **FULL),
            gpu(0.9, pods["broken"], index=5),
            gpu(0.9, pods["host"], index=6),
            gpu(0.9, pods["quiet"], index=7),
            gpu(0.9, pods["stays"], index=8),
            gpu(0.9, pods["victim"], index=9, **FULL, **fault),
        ]

    timeline.run(29.5, gpus()).step(gpus(xids=(119,))).step(gpus())
    results = dict.fromkeys(("task", "unused", "half"), "succeeded") | {"host": "out_of_memory"}
    for name, result in (results | dict.fromkeys(("full", "broken", "victim"), "failed")).items():
        timeline.feed(outcome(held[name], result, timeline.now_ms))
    timeline.feed(outcome(owned(pod("brief-0"), "brief", "Job"), "succeeded", timeline.now_ms))
    timeline.feed(facts(held["stays"], at_ms=timeline.now_ms, **price))
    timeline.run(
        12, [gpu(0.9, pods["stays"], index=n) if n == 8 else gpu(0.0, index=n) for n in range(10)]
    )


def outcome(held, result, at_ms):
    names = {"holder": held.holder, "workload": held.workload, "team": held.team}
    return JobOutcome(cluster="default", node="n1", ended_at_ms=at_ms, result=result, **names)


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    with Site(Timeline(), tmp_path_factory.mktemp("ended")) as site:
        site.change(lambda: run_jobs(site.timeline))
        site.store_history()
        yield site


@pytest.mark.parametrize("subject", ["4714", "4711", "4711_3", "sweep", "lab/SlurmJob/4711"])
def test_a_task_is_found_by_each_of_its_names(ended, subject):
    [job] = ended.get("history/jobs", subject=subject)["jobs"]
    assert (job["holder"]["user"], job["team"], job["result"]) == ("ana", "lab", "succeeded")
    assert job["duration_ms"] == pytest.approx(1_800_000, abs=20_000)
    assert job["total"]["cost_usd"] == pytest.approx(1.0, abs=0.02)
    [device] = job["devices"]
    assert (device["activity_ratio"], device["memory_peak_mib"]) == (pytest.approx(0.9), 8192)


@pytest.mark.parametrize(
    ("name", "result", "advice"),
    [
        ("sweep", "succeeded", "There is nothing to change."),
        ("unused", "succeeded", "It never used its GPUs."),
        ("half", "succeeded", "It never used 1 of its 2 GPUs."),
        ("full", "failed", "It failed after filling a GPU's memory."),
        ("broken", "failed", "so read its log."),
        ("host", "out_of_memory", "It ran out of host memory"),
        ("victim", "failed", "not its owner's doing"),
        ("quiet", None, "There is nothing to change."),
        ("brief", "succeeded", "too few readings"),
    ],
)
def test_each_ending_gets_its_own_advice(ended, name, result, advice):
    [job] = ended.get("history/jobs", subject=name)["jobs"]
    assert (job["result"], job["running"], job["partial"]) == (result, False, False)
    assert advice in job["advice"]


def test_a_running_job_is_listed_only_on_request(ended):
    assert ended.get("history/jobs", subject="stays")["count"] == 0
    assert ended.get("history/jobs", subject="stays", running="true")["jobs"][0]["running"]
    assert ended.ask("history/jobs").status == 400


def test_search_and_the_workload_route_know_what_has_ended(ended):
    def found(text):
        return [(hit["name"], hit["ended"]) for hit in ended.get("search", q=text)["hits"]]

    assert found("ANA sweep") == found("4711_3") == [("lab/4711", True)]
    assert found("quiet") == [("ml/quiet", True)]
    assert found("stays") == [("ml/stays", False)]
    for name, known in {"quiet": True, "brief": True, "stays": True, "qiuet": False}.items():
        assert ended.get("workload", namespace="ml", kind="Job", name=name)["known"] is known


def test_a_name_used_again_is_a_job_each_time_and_pages_add_up(site):
    def run_twice():
        for uid, result in (("first", "failed"), ("second", "succeeded")):
            held = owned(pod("db-0", uid=uid), "db", "StatefulSet")
            site.timeline.run(1, [gpu(0.9, pod("db-0"))])
            site.timeline.feed(facts(held, at_ms=site.timeline.now_ms))
            site.timeline.run(10, [gpu(0.9, pod("db-0"))])
            now_ms = site.timeline.now_ms
            site.timeline.feed(outcome(held, result, now_ms), facts(at_ms=now_ms))
            site.timeline.run(20, [gpu(0.0)])

    site.change(run_twice)
    site.store_history()
    pages = [site.get("history/jobs", subject="db-0", limit=1, offset=n) for n in (0, 1)]
    assert [(page["count"], page["omitted"]) for page in pages] == [(2, 1), (2, 0)]
    jobs = [page["jobs"][0] for page in pages]
    assert [job["result"] for job in jobs] == ["succeeded", "failed"]
    assert [round(job["duration_ms"] / 60_000) for job in jobs] == [11, 11]
    hours = sum(job["total"]["gpu_hours"] for job in jobs)
    assert hours == pytest.approx(pages[0]["total"]["gpu_hours"], abs=1e-5)


def test_explain_answers_from_the_server_and_then_from_the_file(tmp_path):
    with Site(Timeline(), tmp_path) as site:
        site.change(lambda: run_jobs(site.timeline))
        site.store_history()
        served = site.cli("explain", "unused").stdout
        assert "Pod unused-0 succeeded" in served
        assert "It held 1 GPU for 30 min: $1.00, of which" in served
        assert "now or in history" in site.cli("explain", "unusde").stderr
        site.close_history()
    env = {"GPUWARDEN_STATE_DIR": str(tmp_path), "GPUWARDEN_HTTP__URL": site.url}
    assert run_cli("explain", "unused", env=env).stdout == served
    output = json.loads(run_cli("explain", "4711_3", "--json", env=env).stdout)
    assert (output["server"], output["ended"]["jobs"][0]["holder"]["name"]) == (None, "4714")


def test_a_pod_that_failed_through_another_nodes_gpu_is_not_blamed(site):
    def hang_and_fail():
        timeline, pods = site.timeline, {"n1": pod("ranks-0"), "n2": pod("ranks-1")}
        held = {node: owned(each, "ranks", "Job") for node, each in pods.items()}
        timeline.pipeline.on_tick.append(site.server.incidents.decider.step)
        timeline.feed(*(facts(each, node=node) for node, each in held.items()))
        working = {node: [gpu(0.9, each, uuid=f"GPU-{node}")] for node, each in pods.items()}
        timeline.run(20, working)
        timeline.step(working | {"n2": [gpu(0.9, pods["n2"], uuid="GPU-n2", xids=(119,))]})
        timeline.run(1, working).feed(outcome(held["n1"], "failed", timeline.now_ms))
        timeline.run(10, {node: [gpu(0.0, uuid=f"GPU-{node}")] for node in pods})

    site.change(hang_and_fail)
    site.store_history()
    [incident] = site.get("history/incidents")["incidents"]
    [job] = site.get("history/jobs", subject="ranks-0")["jobs"]
    assert f"not its owner's doing. See `gpuwarden incidents {incident['id']}`" in job["advice"]
    assert site.cli("incidents", incident["id"]).returncode == 0
