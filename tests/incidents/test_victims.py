"""Which GPUs a fault stopped, for how long, and what that cost."""

import pytest
from pytest import approx

from gpuwarden_schemas import Holder, encode
from gpuwarden_sinks.reclaim.judge import Judge
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from tests.incidents.cluster import SPINS, WORKS, Cluster, free, hung, minute, node
from tests.support.messages import MINUTE_MS, START_MS, owned, pod, sample
from tests.support.replay import replay, write

XID_74 = {"xids": (74,)}


def stopped(incident):
    return sum(each.stopped_gpus for each in incident.workloads)


def test_one_fault_hangs_a_job(tmp_path):
    lines = []
    for at in range(80):
        doing, lost = (WORKS, {}) if at < 20 else (SPINS, {"gpu3": "lost"})
        nodes = node("n0", doing, count=8) | node("n1", doing, count=8, **lost)
        at_ms = START_MS + at * MINUTE_MS
        lines += [encode(sample(at_ms, g, name, interval_ms=60_000)) for name, g in nodes.items()]

    report = replay(write(tmp_path, b"\n".join(lines)), "--price", 3)

    (incident,) = report["incidents"]
    assert incident.pop("id").startswith("incident-")
    assert incident == {
        "cause": "lost",
        "node": "n1",
        "opened_at": "2026-01-01T00:20:00Z",
        "resolved_at": None,
        "workloads": ["llm/SlurmJob/77"],
        "gpus": 16,
        "cost_usd_per_hour": 48,
        "cost_usd": approx(47.2),
        "repeats": 0,
    }
    assert [page["severity"] for page in report["backtest"]["pages"]] == ["critical"]
    assert report["totals"]["waste_by_cause"]["hardware"]["cost_usd"] == approx(47.2)


def test_a_listener_finds_the_incident_with_the_job_at_risk_as_the_finding_arrives():
    cluster, seen = Cluster().run(5, node("n0") | node("n1")), []
    cluster.fleet.on_finding.append(lambda finding: seen.append(cluster.fleet.incident_of(finding)))

    cluster.step(node("n0") | node("n1", gpu3="lost"))

    assert "puts SlurmJob llm/77 at risk, with 8 GPUs, at $24.00 an hour" in seen[0].summary
    assert (seen[0].severity, seen[0].victims) == ("critical", ())


def test_victims_are_known_within_two_minutes_and_counted_from_the_fault():
    incident = hung(minutes=2).incident()

    assert (incident.gpus, incident.cost_usd_per_hour, stopped(incident)) == (8, 24, 8)
    assert incident.cost_usd == approx(24 * 110 / 3600)
    assert [entry.kind for entry in incident.timeline] == ["fault", "stopped"]


def test_unpriced_is_unknown_and_a_partial_price_says_what_it_leaves_out():
    unpriced, partly = hung(3, priced=()).incident(), hung(3, priced=["n1"]).incident()

    assert (unpriced.cost_usd, unpriced.cost_usd_per_hour) == (None, None)
    assert "$" not in unpriced.summary
    assert "at $12.00 an hour, not counting 4 unpriced" in partly.summary


@pytest.mark.parametrize("afterwards", [node("n0"), free("n0")], ids=["works", "released"])
def test_a_victims_time_ends(afterwards):
    incident = hung().run(10, afterwards | node("n1", SPINS, gpu3="lost")).incident()

    ends = {victim.node: victim.to_ms and minute(victim.to_ms) for victim in incident.victims}
    assert ends == {"n0": 15, "n1": None}
    assert (incident.gpus, stopped(incident)) == (8, 4)
    assert incident.cost_usd == approx(4 + 2, abs=0.2)


@pytest.mark.parametrize(("stops", "fails"), [(2, 12), (12, 2)], ids=["before", "after"])
def test_a_stop_at_another_time_is_not_the_faults(stops, fails):
    def fleet(at):
        fault = XID_74 if fails < at < fails + 0.2 else {}
        return node("n0", SPINS if at > stops else WORKS) | node("n1", gpu0=fault)

    incident = Cluster().run(16, fleet).incident()

    assert (incident.victims, incident.gpus) == ((), 1)


def test_a_fault_that_worsens_later_has_the_victims_of_that_moment():
    cluster = Cluster().run(2, node("n0") | node("n1"))
    cluster.step(node("n0") | node("n1", gpu3=XID_74)).run(10, node("n0") | node("n1"))

    incident = cluster.run(3, node("n0", SPINS) | node("n1", SPINS, gpu3="lost")).incident()

    assert {minute(victim.from_ms) for victim in incident.victims} == {12}
    assert incident.gpus == 8


def test_other_replicas_are_not_victims_even_if_one_pauses_by_chance():
    cluster, pods = Cluster(priced=()), {name: pod(f"chat-{name}") for name in ("n0", "n1", "n2")}
    for name, holder in pods.items():
        cluster.tell(name, owned(holder, "chat"))
    busy = node("n0", holder=pods["n0"])
    cluster.run(3, busy | node("n1", holder=pods["n1"]) | node("n2", holder=pods["n2"]))

    cluster.run(
        3, busy | node("n1", SPINS, pods["n1"], gpu3="lost") | node("n2", SPINS, pods["n2"])
    )

    assert {victim.node for victim in cluster.incident().victims} == {"n1"}
    assert "stopped 4 of the 12 GPUs of Deployment ml/chat" in cluster.incident().summary


def test_a_process_of_the_same_name_on_another_host_is_another_job():
    python = Holder(kind="process", name="python", uid="7")
    cluster = Cluster().run(3, node("n0", holder=python) | node("n1", holder=python))

    cluster.run(3, node("n0", SPINS, python) | node("n1", SPINS, python, gpu3="lost"))

    assert (cluster.incident().gpus, cluster.incident().workloads[0].gpus) == (4, 4)


@pytest.mark.parametrize("later_minutes", [0, 2, 10])
def test_a_second_fault_under_the_job_counts_no_gpu_twice(later_minutes):
    cluster = hung(later_minutes)
    cluster.run(20 - later_minutes, node("n0", SPINS, gpu0="lost") | node("n1", SPINS, gpu3="lost"))

    incidents = cluster.incidents()

    assert len(incidents) == 2
    assert sum(map(stopped, incidents)) == 8
    assert sum(incident.cost_usd for incident in incidents) == approx(24 * (20 - 1 / 6) / 60)


def test_a_hang_without_hardware_evidence_is_no_incident():
    assert Cluster().run(3, node("n1")).run(5, node("n1", SPINS)).incidents() == []


def test_a_node_that_dies_under_a_job_is_an_incident_until_it_returns():
    cluster = Cluster(priced=["n0"]).run(3, node("n0") | node("n1")).run(8, node("n0", SPINS))

    incident = cluster.incident()
    assert (incident.cause, incident.node, incident.gpus) == ("node_died", "n1", 8)
    assert (minute(incident.since_ms), stopped(incident)) == (3, 8)
    assert minute(cluster.run(1, free("n0") | free("n1")).incident().resolved_at_ms) == 11


@pytest.mark.parametrize(
    ("before", "ready", "causes"),
    [(node("n1"), True, []), (node("n1"), False, ["node_died"]), (free("n1"), False, [])],
    ids=["only its agent died", "not ready", "no work"],
)
def test_silence_alone_is_no_death(before, ready, causes):
    cluster = Cluster().run(3, node("n0") | before).tell("n1", ready=ready).run(8, node("n0"))

    assert [incident.cause for incident in cluster.incidents()] == causes


def test_a_victim_with_only_healthy_gpus_left_is_not_reclaimed():
    cluster, pods = Cluster(priced=()), {name: pod(f"train-{name}") for name in ("n0", "n1")}
    for name, holder in pods.items():
        cluster.tell(name, owned(holder, "train", "Job"))
    cluster.run(3, node("n0", holder=pods["n0"]) | node("n1", holder=pods["n1"]))
    cluster.tell("n1").step(node("n0", SPINS, pods["n0"]) | free("n1", gpu3=XID_74))
    cluster.run(3, node("n0", SPINS, pods["n0"]) | free("n1"))

    judge = Judge(cluster.fleet, ReclaimSettings())

    veto = judge.judge(("default", "ml/Job/train")).vetoes[0]
    assert (veto.code, cluster.incident().id in veto.reason) == ("faulty", True)


RESTARTED = Holder(kind="job", name="78", namespace="llm")


@pytest.mark.parametrize("engine", [0.0, 1.0])
def test_a_restarted_job_that_never_begins_on_the_faulty_gpu_is_a_victim(engine):
    waits = SPINS if engine else {"gpu_util_percent": 0.0, "power_watts": 110.0}
    waits = waits | {"engine_ratio": engine}
    nodes = node("n0", waits, RESTARTED) | node("n1", waits, RESTARTED, gpu3="lost")

    incident = hung(minutes=5).run(20, nodes).incident()

    assert [each.stopped_gpus for each in incident.workloads if not each.released] == [8]
    assert incident.cost_usd == approx(24 * 25 / 60, abs=0.2)


def test_a_restarted_job_that_is_slow_to_begin_is_no_victim():
    loads = {"engine_ratio": 0.0, "gpu_util_percent": 0.0, "power_watts": 110.0}
    cluster = Cluster().run(2, free("n0")).step(free("n0", gpu3=XID_74))

    cluster.run(10, node("n0", loads, RESTARTED)).run(10, node("n0", WORKS, RESTARTED))

    assert cluster.incident().victims == ()


@pytest.mark.parametrize(("minutes", "victims"), [(9, 4), (16, 1)])
def test_a_job_may_stop_some_time_after_its_faulty_gpu(minutes, victims):
    cluster = Cluster().run(5, node("n0")).run(minutes, node("n0", gpu3="lost"))

    assert stopped(cluster.run(3, node("n0", SPINS, gpu3="lost")).incident()) == victims
