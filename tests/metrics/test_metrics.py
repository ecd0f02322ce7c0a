from random import Random

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_schemas import DeviceState, Holder, Holding, NodeFacts, NodeState, Workload
from gpuwarden_sinks.api.models import ServerState
from gpuwarden_sinks.api.summary import Summarizer
from gpuwarden_sinks.fleet.totals import totals
from gpuwarden_sinks.metrics.service import FleetMetrics
from gpuwarden_sinks.metrics.settings import MetricSettings
from tests.history.helpers import incident, victim
from tests.support.prometheus import check_metrics
from tests.support.sinks import T0, Server, finding


def device(verdict, *jobs, price=None, uuid=None, health="OK", **fields):
    """Each job is in a namespace and team of the same name."""
    holdings = tuple(
        Holding(
            holder=Holder(kind="pod", name=job, namespace=job),
            workload=Workload(kind="Job", name=job, namespace=job),
            team=job,
            since_ms=T0,
        )
        for job in jobs
    )
    return DeviceState(
        uuid=uuid or f"GPU-{verdict}-{jobs}",
        verdict=verdict,
        reason="active",
        verdict_since_ms=T0,
        health=health,
        gpu_share=1,
        samples=1,
        holdings=holdings,
        price_usd_per_hour=price,
        **({"model": "T4"} | fields),
    )


def node(name, *devices, **fields):
    fields = {"sampled_at_ms": T0} | fields
    return NodeState(cluster="default", node=name, offset=0, devices=devices, **fields)


@pytest.fixture
def serve(tmp_path):
    def start(*nodes, caught_up=True, **caps):
        server = Server(
            tmp_path, lambda c: [FleetMetrics(c, MetricSettings(**caps))], caught_up=caught_up
        )
        for state in nodes:
            server.fleet.apply(state)
        return server

    return start


def series(server, name=None):
    families = text_string_to_metric_families(generate_latest(server.registry).decode())
    return [s for family in families for s in family.samples if name in (None, s.name)]


def by(server, name, label):
    return {sample.labels[label]: sample.value for sample in series(server, name)}


def test_one_of_two_t4s_is_idle_and_spare_gpus_do_not_dilute_that(serve):
    server = serve(
        node("a", device("idle", "lazy", price=0.526)),
        node("b", device("busy", "train", price=0.526)),
        node("spare", device("free")),
        node("dead", device("idle", "lazy", price=9.0), silent=True),
    )
    assert server.metric("gpuwarden_idle_ratio") == 0.5
    assert server.metric("gpuwarden_idle_cost_usd_per_hour") == 0.526
    assert server.metric("gpuwarden_cost_usd_per_hour") == 1.052
    assert server.metric("gpuwarden_devices", verdict="idle") == 1
    assert server.metric("gpuwarden_unpriced_devices", verdict="free") == 1
    teams = by(server, "gpuwarden_team_idle_cost_usd_per_hour", "team")
    assert teams == {"lazy": 0.526, "train": 0}
    assert by(server, "gpuwarden_workload_idle_cost_usd_per_hour", "workload") == {"lazy": 0.526}


def test_a_shared_gpu_is_priced_once_and_split_evenly(serve):
    server = serve(node("a", device("idle", "x", "y", price=3.0)))
    assert server.metric("gpuwarden_idle_cost_usd_per_hour") == 3
    assert by(server, "gpuwarden_namespace_cost_usd_per_hour", "namespace") == {"x": 1.5, "y": 1.5}
    assert (
        server.metric("gpuwarden_team_devices", cluster="default", team="x", verdict="idle") == 0.5
    )


def test_what_is_unknown_has_no_series(serve):
    server = serve(node("a", device("idle", "x"), sampled_at_ms=None), devices_max=10)
    names = {sample.name for sample in series(server)}
    assert "gpuwarden_device_info" in names
    assert not [n for n in names if any(w in n for w in ("usd", "age_", "watts", "activity"))]


def test_there_are_no_figures_until_the_view_has_caught_up(serve):
    server = serve(node("a", device("idle", "x")), caught_up=False)
    assert [(s.name, s.value) for s in series(server)] == [("gpuwarden_fleet_caught_up", 0)]
    for caught_up in (True, False):
        server.fleet.set_caught_up(caught_up)
        assert server.metric("gpuwarden_idle_ratio") == 1
    assert server.metric("gpuwarden_fleet_caught_up") == 0


def test_health_nodes_and_findings(serve):
    slices = [
        device("free", uuid="GPU-1", instance=n, health="HOT", power_watts=70) for n in (0, 1)
    ]
    removed = NodeFacts(cluster="default", node="c", at_ms=T0, scheduler="slurm", removed=True)
    nodes = node("a", *slices), node("b", silent=True), node("c", silent=True, facts=removed)
    server = serve(*nodes, devices_max=10)
    server.open(fault := finding(), gone := finding(gpu=1))
    server.change(fault, severity="critical")
    server.resolve(gone)
    assert by(server, "gpuwarden_gpus", "health") == {"OK": 0, "WARN": 0, "HOT": 1, "CRIT": 0}
    assert [sample.value for sample in series(server, "gpuwarden_gpu_power_watts")] == [70]
    assert by(server, "gpuwarden_nodes", "state") == {"reporting": 1, "silent": 1}
    (open_,) = [sample for sample in series(server, "gpuwarden_findings") if sample.value]
    assert (open_.labels, open_.value) == ({"kind": "health", "severity": "critical"}, 1)
    server.fleet.now_ms = lambda: T0 + 42_000
    assert server.metric("gpuwarden_newest_sample_age_seconds") == 42


def test_caps_keep_the_dearest_and_lose_no_dollar(serve):
    nodes = [node(f"n{n}", device("idle", f"j{n}", price=n + 1.0)) for n in range(50)]
    server = serve(*nodes, workloads_max=2, groups_max=3, devices_max=4)
    workloads = by(server, "gpuwarden_workload_idle_cost_usd_per_hour", "workload")
    assert workloads == {"j49": 50, "j48": 49}
    namespaces = by(server, "gpuwarden_namespace_idle_cost_usd_per_hour", "namespace")
    assert len(namespaces) == 4
    assert sum(namespaces.values()) == server.metric("gpuwarden_idle_cost_usd_per_hour")
    assert len(series(server, "gpuwarden_device_info")) == 4


@pytest.mark.parametrize("seed", range(3))
def test_under_churn_the_sums_stay_exact_and_leave_nothing_behind(serve, seed):
    random, server = Random(seed), serve()
    empty = series(server)

    def any_device(number):
        verdict = random.choice(["free", "idle", "busy", "stalled", "warming", "unknown"])
        jobs = [f"j{random.randrange(99)}" for _ in range(random.choice([1, 1, 3, 17]))]
        price = random.choice([None, 0.526, 98.32 / 7])
        return device(verdict, *(() if verdict == "free" else jobs), price=price, uuid=str(number))

    for step in range(200):
        devices = [any_device(number) for number in range(random.randrange(4))]
        server.fleet.apply(node(f"n{random.randrange(4)}", *devices, silent=random.random() < 0.2))
        if step % 5 == 0:
            expected = totals(state for _, state in server.fleet.devices())
            for name in ("idle_ratio", "cost_usd_per_hour", "idle_cost_usd_per_hour"):
                assert server.metric(f"gpuwarden_{name}") == pytest.approx(getattr(expected, name))
    for state in list(server.fleet.nodes.values()):
        server.fleet.apply(node(state.node, silent=True))
        server.fleet.forget_node(state.key)
    assert series(server) == empty


def test_hostile_names_stay_text_and_promtool_is_content(serve):
    name = 'x"} 1\ngpuwarden_forged{a="\\ 😀'
    readings = ("activity_ratio", "real_util_percent", "memory_used_mib", "temperature_celsius")
    full = device("idle", name, price=1.0, model=name, power_watts=1, **dict.fromkeys(readings, 1))
    server = serve(node(name, full), devices_max=1)
    check_metrics(generate_latest(server.registry).decode())
    assert by(server, "gpuwarden_workload_cost_usd_per_hour", "workload") == {name: 1}
    assert not series(server, "gpuwarden_forged")


async def test_status_and_the_gauges_give_each_wasted_device_one_cause(serve):
    hung = [device(verdict, "train", price=3.0, uuid=verdict) for verdict in ("busy", "idle")]
    others = device("stalled", "spin", price=2.0), device("idle", "lazy", price=1.0)
    server = serve(node("n1", *hung, *others))

    async def status():
        """Return the status, after checking that the gauges say the same."""
        now = (await Summarizer(server.fleet).latest()).status(ServerState(T0, True, False), 10)
        causes = now.totals.waste_by_cause.items()
        for name in ("waste", "team_waste", "workload_waste"):
            found = series(server, f"gpuwarden_{name}_cost_usd_per_hour")
            for cause, rate in causes:
                costs = [each.value for each in found if each.labels["cause"] == cause]
                assert sum(costs) == rate.cost_usd_per_hour
        assert by(server, "gpuwarden_wasted_devices", "cause") == {c: r.devices for c, r in causes}
        return now

    before = await status()
    assert before.totals.waste_cost_usd_per_hour == 6
    assert [each.workload.name for each in before.offenders] == ["train", "spin", "lazy"]

    for id_ in ("first", "overlapping"):
        server.fleet.put_incident(incident(victim(0, devices=("busy", "idle")), id_=id_))
    during = await status()
    assert (during.totals.waste_cost_usd_per_hour, during.totals.idle_cost_usd_per_hour) == (9, 4)
    worst = during.offenders[0]
    assert (list(worst.waste_by_cause), worst.wasted, worst.idle) == (["hardware"], 2, 1)
    assert server.metric("gpuwarden_incidents", severity="critical") == 2

    for id_ in ("first", "overlapping"):
        server.fleet.put_incident(incident(victim(0, 5, devices=("busy", "idle")), id_=id_))
    assert (await status()).totals == before.totals
