"""Series, past findings, cost and diag, through their routes."""

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import Counters, Workload
from gpuwarden_sinks.reclaim.savings import Accrual, add_accrual
from tests.history.helpers import HOUR_MS, NASTY, Server, finding, holding, span
from tests.support.history import generate
from tests.support.messages import START_MS, Timeline, facts, gpu, pod, sample

ROUTES = ("history/fleet", "history/findings", "cost", "diag", "insights")


async def test_an_empty_history_answers_with_nulls(server):
    answers = {route: await server.get(route) for route in ROUTES}
    assert answers["history/fleet"]["total"]["cost_usd"] is None
    assert set(answers["history/fleet"]["idle_ratio"]) == {None}
    assert (answers["cost"]["total"], answers["cost"]["rows"]) == (None, [])
    assert answers["diag"]["utilization"]["gpu_util_percent"] is None
    assert answers["insights"]["period"]["newest_ms"] is None
    assert (await server.get("history/node", node="n1"))["devices"] == []


@pytest.mark.parametrize(
    "query", [{"hours": 0}, {"hours": "nan"}, {"by": "1; --"}, {"limit": 10**9}, {"huors": 1}]
)
async def test_a_bad_parameter_is_named(server, query):
    status, body = await server.request("/api/v1/cost", **query)
    assert status == 400
    assert next(iter(query)) in body.decode().partition("The parameters")[0]


async def test_free_gpus_do_not_dilute_the_idle_ratio_and_a_gap_is_null(server):
    rows = (holding("a", "idle"), holding("b", index=1), holding(None, index=2))
    await server.add(span(0, *rows), span(2, *rows))
    series = await server.get("history/fleet")
    assert series["at_ms"][0] == START_MS
    assert series["idle_ratio"][:4] == [0.5, None, 0.5, None]
    assert series["allocated_gpus"][0] == 2
    assert series["cost_usd_per_hour"][:2] == [3.6, None]


async def test_samples_a_quarter_hour_apart_give_the_true_hourly_cost(server):
    node = Timeline().feed(facts(price_usd_per_hour=2.0))
    times = range(START_MS, START_MS + HOUR_MS + 1, 900_000)
    node.feed(*(sample(at_ms, [gpu(0.9, pod("a"))], interval_ms=900_000) for at_ms in times)).rows()
    await server.add(*node.usage)
    series = await server.get("history/fleet")
    assert set(series["cost_usd_per_hour"]) == {2.0, None}
    assert series["period"]["covered_ms"] == HOUR_MS


@pytest.mark.parametrize("hours", [1, 48, 168])
@pytest.mark.parametrize("past_ms", [20_000, 150_000, 320_000, 450_000])
async def test_nodes_that_end_their_spans_apart_give_a_level_hourly_cost(server, hours, past_ms):
    until_ms = START_MS + 3 * HOUR_MS + past_ms
    spans = [
        (span(step, holding(), node=f"n{n}"), n * 11_000) for step in range(40) for n in (0, 5)
    ]
    late = [replace(s, from_ms=s.from_ms + ms, to_ms=s.to_ms + ms) for s, ms in spans]
    await server.add(*(s for s in late if s.to_ms <= until_ms))
    series = await server.get("history/fleet", hours=hours, until_ms=until_ms)
    assert set(series["cost_usd_per_hour"]) == {2.4, None}
    assert set(series["allocated_gpus"]) == {2, None}


async def test_series_follow_a_node_and_a_workload_whatever_they_are_called(server):
    def row(name, index, util):
        return holding(name, index=index, namespace=NASTY, gpu_util_percent=util)

    await server.add(
        span(0, row(NASTY, 0, 80), row("other", 1, 20), node=NASTY),
        span(0, row(NASTY, 0, 40), node="n2"),
    )
    node = await server.get("history/node", cluster="default", node=NASTY)
    assert [d["readings"]["gpu_util_percent"][0] for d in node["devices"]] == [80, 20]
    assert node["mean"]["gpu_util_percent"][:2] == [50, None]
    assert node["mean"]["real_util_percent"][0] is None
    workload = await server.get("history/workload", namespace=NASTY, kind="Job", name=NASTY)
    assert [device["node"] for device in workload["devices"]] == [NASTY, "n2"]
    assert (workload["mean"]["gpu_util_percent"][0], workload["total"]["cost_usd"]) == (60, 0.2)


async def test_answers_are_bounded_on_a_generated_fleet(tmp_path):
    generate(tmp_path, gpus=400, hours=8, until_ms=START_MS + 24 * HOUR_MS)
    async with Server(tmp_path) as server:
        await server.add(*(span(280, holding("wide", index=i), node=f"w{i}") for i in range(70)))
        wide = await server.get("history/workload", namespace="ml", kind="Job", name="wide")
        assert (len(wide["devices"]), wide["devices_omitted"]) == (64, 6)
        assert len((await server.get("history/fleet", hours=24 * 365))["at_ms"]) <= 289
        diag = await server.get("diag", limit=5)
        assert (len(diag["devices"]), diag["devices_omitted"]) == (5, 465)
        assert [gpu["health"] for gpu in diag["gpus"]] == ["CRIT", "HOT", "WARN", "OK", "OK"]
        cost = await server.get("cost", by="workload", limit=5)
        assert len(cost["rows"]) == 6 and cost["omitted"] > 100
        assert cost["total"]["cost_usd"] == 400 * 8 * 3 + 7
        insights = await server.get("insights", hours=8, limit=1)
        assert len({insight["signal"] for insight in insights["insights"]}) == 7
        assert insights["omitted"]["productive"] > 50


async def test_past_findings_are_those_open_in_the_period_latest_first(server):
    workload = Workload(kind="Job", name="train", namespace="ml")
    await server.add(
        finding("over", resolved_at_ms=START_MS + 1),
        finding("long", workload=workload),
        finding("new", opened_at_ms=START_MS + 23 * HOUR_MS, node="n2", kind="health"),
    )

    async def ids(**query):
        return [f["id"] for f in (await server.get("history/findings", **query))["findings"]]

    assert await ids(hours=2) == ["new", "long"]
    assert await ids(node="n2") == await ids(finding_kind="health") == ["new"]
    assert await ids(namespace="ml", kind="Job", name="train") == ["long"]
    pages = [await server.get("history/findings", limit=1, offset=offset) for offset in range(4)]
    assert [page["omitted"] for page in pages] == [2, 1, 0, 0]


async def test_cost_sets_two_periods_side_by_side_and_says_what_they_cover(server):
    free, unpriced = holding(None, index=1), holding("x", "idle", None, index=2, namespace="lab")
    await server.add(
        *(span(step, holding()) for step in range(132, 144)),
        *(span(step, holding(verdict="idle"), free, unpriced) for step in range(144, 288)),
    )
    report = await server.get("cost", hours=12)
    ml, lab, spare = report["rows"]
    assert (ml["name"], ml["current"]["idle_cost_usd"]) == ("ml", 14.4)
    assert (ml["previous"]["cost_usd"], ml["previous"]["idle_cost_usd"]) == (1.2, 0)
    assert lab["current"]["cost_usd"] is lab["current"]["idle_cost_usd"] is lab["previous"] is None
    assert lab["current"]["unpriced_gpu_hours"] == 12
    assert spare["free"] and spare["current"]["cost_usd"] == 14.4
    assert (report["total"]["cost_usd"], report["total"]["saved_usd"]) == (28.8, None)
    assert not report["period"]["partial"]
    assert report["previous_period"]["partial"]
    assert report["previous_period"]["covered_ms"] == HOUR_MS
    [model] = (await server.get("cost", hours=12, by="model"))["rows"]
    assert (model["name"], model["current"]) == ("Tesla T4", report["total"])


async def test_waste_that_had_no_price_is_unknown_beside_priced_work(server):
    await server.add(span(0, holding(), holding("x", "idle", None, index=1)))
    total = await server.total()
    assert (total["cost_usd"], total["idle_cost_usd"]) == (0.1, None)


async def test_a_shared_gpu_costs_once_and_a_price_change_rewrites_nothing(server):
    node = Timeline().feed(facts(price_usd_per_hour=3.0))
    shared = [gpu(0.9, pod("a"), pod("b"), pod("c"))]
    node.run(10, shared).feed(facts(at_ms=node.now_ms, price_usd_per_hour=6.0))
    node.run(10, shared).rows()
    await server.add(*node.usage)
    report = await server.get("cost", by="workload")
    assert [row["current"]["cost_usd"] for row in report["rows"]] == [0.5] * 3
    assert report["total"]["gpu_hours"] == pytest.approx(1 / 3, abs=1e-6)


@pytest.mark.parametrize(
    ("by", "name"),
    [("namespace", "lab"), ("team", "vision"), ("workload", "Job lab/gone"), ("model", "L4")],
)
async def test_verified_savings_show_though_the_workload_holds_nothing(server, by, name):
    gone = Workload(kind="Job", name="gone", namespace="lab")
    times = {"from_ms": START_MS, "to_ms": START_MS + HOUR_MS}
    amounts = {"released_gpu_ms": HOUR_MS, "saved_nano_usd": 800_000_000}
    accrual = Accrual(
        cluster="default", workload=gone, team="vision", model="L4", **times, **amounts
    )
    add_accrual(server.store, accrual)
    await server.add(span(0, holding()))
    report = await server.get("cost", by=by)
    saved = {row["name"]: row["current"]["saved_usd"] for row in report["rows"]}
    assert saved.pop(name) == report["total"]["saved_usd"] == 0.8
    assert (list(saved.values()), report["omitted"]) == ([None], 0)


async def test_diag_tells_use_classes_temperatures_and_counters_from_samples(server):
    def gpus(minute):
        work = {"sm_ratio": 0.7, "tensor_ratio": 0.6, "dram_ratio": 0.3, "gpu_util_percent": 100}
        counters = Counters(pcie_replays=100 + 30 * (minute > 2), ecc_corrected_volatile=4)
        hot = {"temperature_celsius": 70, "power_watts": 60, "counters": counters}
        return [gpu(0.9, pod("a"), **work, **hot), gpu(None, index=1)]

    node = Timeline().run(10, gpus)
    node.rows()
    await server.add(*node.usage)
    diag = await server.get("diag", node="n1")
    used, unread = (device["utilization"] for device in diag["devices"])
    assert (used["real_util_percent"], used["gap_points"]) == (60.5, 39.5)
    assert used["class_ratios"] == {"tensor_heavy": 1}
    assert (unread["gpu_util_percent"], unread["held_ratio"]) == (None, 0)
    worst, other = diag["gpus"]
    assert (worst["health"], worst["temperature_peak_celsius"]) == ("WARN", 70)
    assert (worst["new_pcie_replays"], worst["pcie_replays_peak_per_second"]) == (30, 0.1)
    assert (worst["ecc_corrected_volatile"], other["ecc_corrected_volatile"]) == (4, None)
