"""Months, clusters, shares of free GPUs, cents, CSV and the daily totals."""

import csv
import io
import json
import re
from decimal import Decimal

import duckdb
import pytest
from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import printable
from gpuwarden_sinks.history import cost_table
from gpuwarden_sinks.history.database import FILE_NAME, open_to_read, open_to_write
from gpuwarden_sinks.history.migrations import MIGRATIONS
from gpuwarden_sinks.history.settings import HistorySettings
from tests.history.helpers import HOUR_MS, NASTY, Server, holding, incident, span, victim
from tests.history.test_commands import _own_state_and_no_server, cli  # noqa: F401
from tests.support.messages import START_MS, pod

DAY, DAY_MS = 288, 24 * HOUR_MS
JANUARY = ("cost", "--month", "2026-01")


def spent(report):
    return {(r["cluster"], r["name"]): r["current"]["cost_usd"] for r in report["rows"]}


async def summed_days(server):
    await server.service.sum_days()
    query = "SELECT count(DISTINCT from_ms) FROM daily"
    return await server.service._history.read(lambda db: db.execute(query).fetchone()[0])


async def prune(server):
    await server.service._history.change(lambda writer: writer.prune(server.now_ms))


async def two_clusters(server):
    """In east, a holds two GPUs, b one, and one is free. West has a, and north only a free GPU."""
    ann = replace(pod("train-0"), user="ann")
    a, b = holding(team="a", holder=ann), holding("other", index=2, team="b")
    await server.add(
        span(0, a, replace(a, uuid="GPU-1"), b, holding(None, index=3), cluster="east"),
        span(0, a, cluster="west"),
        span(0, holding(None), cluster="north"),
    )


async def test_a_month_is_compared_with_the_calendar_month_before(server):
    await server.add(*(span(step, holding()) for step in (-1, 0, 31 * DAY - 1, 31 * DAY)))
    server.now_ms = START_MS + 40 * DAY_MS
    january, february = [await server.get("cost", month=m) for m in ("2026-01", "2026-02")]
    assert (january["total"]["cost_usd"], january["previous_total"]["cost_usd"]) == (0.2, 0.1)
    assert february["previous_total"] == january["total"]
    assert february["previous_period"] == january["period"]
    assert february["period"]["to_ms"] == server.now_ms
    assert february["period"]["last_ms"] == START_MS + 31 * DAY_MS + 300_000
    status, body = await server.request("/api/v1/cost", month="2026-03")
    assert status == 400 and b"has not begun" in body


@pytest.mark.parametrize(
    ("args", "remedy"),
    [
        (("--month", "2026-13"), "such as 2026-03"),
        (("--month", "2026-01", "--days", "7"), "Leave out --days"),
        (("--csv", "--json"), "either"),
        (("--by", "model", "--spread-free"), "by team instead"),
    ],
)
async def test_options_that_do_not_go_together_get_a_remedy(args, remedy):
    with pytest.raises(UserError, match=remedy):
        await cli("cost", *args)


async def test_equal_names_in_two_clusters_stay_apart(server):
    await two_clusters(server)
    options = (*JANUARY, "--server", server.url, "--by")
    report = json.loads(await cli(*options, "team", "--json"))
    assert spent(report) == {(None, "a"): 0.3, (None, "b"): 0.1, (None, ""): 0.2}
    assert spent({"rows": report["rows"][0]["clusters"]}) == {
        ("east", "a"): 0.2,
        ("west", "a"): 0.1,
    }
    assert re.search(r"a in west .* \$0.10", await cli(*options, "team"))
    assert spent(await server.get("cost", by="user", cluster="west")) == {("west", "ann"): 0.1}
    by_cluster = spent(await server.get("cost", by="cluster"))
    assert list(by_cluster.values()) == [0.4, 0.1, 0.1]
    assert (await server.get("cost", cluster="west"))["clusters"] == ["east", "north", "west"]
    assert "no cluster called south" in await cli(*options, "team", "--cluster", "south")


async def test_free_gpus_are_spread_within_their_cluster_to_the_cent(server):
    await two_clusters(server)
    query = {"spread_free": "true", "per_cluster": "true", "cents": "true"}
    report = await server.get("cost", by="team", **query)
    assert spent(report) == {
        ("east", "a"): 0.27,
        ("east", "b"): 0.13,
        ("west", "a"): 0.1,
        ("east", ""): 0,
        ("north", ""): 0.1,
    }
    assert (report["total"]["cost_usd"], report["total"]["spread_usd"]) == (0.6, 0.1)
    team = await server.get("cost", by="workload", team="b", **query)
    assert spent(team) == {("east", "Job ml/other"): 0.13}
    assert team["total"]["cost_usd"] == 0.13


async def test_the_table_and_its_csv_add_up_to_the_cent(server):
    names = [NASTY, *(f"job-{n}" for n in range(39))]
    rows = [
        holding(name, ("idle", "stalled")[n % 2], 1.25 - n / 1000, n, namespace=name)
        for n, name in enumerate(names)
    ]
    await server.add(span(0, *rows, holding("tiny", "idle", 0.001, 40), holding(None, index=41)))
    server.now_ms = START_MS + 40 * DAY_MS
    table = (await cli(*JANUARY, "--server", server.url)).partition("most waste first")[2]
    assert "(16 more namespaces)" in table
    *shown, total = [
        [Decimal(cell.strip("$").replace("-", "0")) for cell in line.split()[-6:-2]]
        for line in table.splitlines()
        if re.search(r"\$\d", line)
    ]
    assert [sum(column) for column in zip(*shown, strict=True)] == total
    assert all(waste == idle + stalled for waste, idle, stalled, _ in shown)
    text = await cli(*JANUARY, "--csv", "--server", server.url)
    assert (await server.request("/api/v1/cost", month="2026-01", format="csv"))[1] == text.encode()
    *lines, last = csv.DictReader(io.StringIO(text))
    assert len(lines) == 42 and lines[0]["namespace"] == f"'{printable(NASTY)}"
    costs = [Decimal(line["cost_usd"]) for line in lines]
    assert costs[:25] == [row[-1] for row in shown[:25]]
    assert sum(costs) == Decimal(last["cost_usd"]) == total[-1] == Decimal("4.20")


async def test_pages_reach_every_row_and_each_adds_up_with_its_rest(server, monkeypatch):
    monkeypatch.setattr(cost_table, "_WORKLOADS_MIN", 1)
    rows = [holding(f"job-{n}", index=n) for n in range(7)]
    await server.add(span(0, *rows, holding(None, index=7)))
    names = []
    for offset in (0, 3, 6):
        page = await server.get("cost", by="workload", limit=3, offset=offset)
        names += [row["name"] for row in page["rows"] if not row["free"]]
        assert page["omitted"] == (6 if offset == 6 else 4)
        whole = sum(spent(page).values()) + page["rest"]["current"]["cost_usd"]
        assert whole == pytest.approx(page["total"]["cost_usd"]) == 0.8
    assert names == [f"Job ml/job-{n}" for n in range(7)]


@pytest.mark.parametrize("hours", [48, 30 * 24])
async def test_a_teams_trend_is_its_mean_over_the_time_that_the_fleet_reported(server, hours):
    await server.add(span(0, holding(team="a")), span(1, holding(None)))
    await server.service.sum_days()
    series = await server.get("history/fleet", team="a", hours=hours)
    assert set(series["cost_usd_per_hour"]) == {0.6, None}
    assert series["total"]["cost_usd"] == 0.1
    assert (await server.total(team="", hours=hours))["cost_usd"] is None


async def test_a_day_gets_no_totals_without_the_time_that_they_cover(server):
    server.now_ms = START_MS + HOUR_MS  # The day is not over, so only this test sums it.
    await server.add(span(0, holding()))

    def totals_after_a_failure(writer):
        writer.db.execute("ALTER TABLE daily_spans RENAME TO hidden")
        with pytest.raises(duckdb.CatalogException):
            writer.sum_day(START_MS)
        writer.db.execute("ALTER TABLE hidden RENAME TO daily_spans")
        return writer.db.execute("SELECT count(*) FROM daily").fetchall()

    assert await server.service._history.change(totals_after_a_failure) == [(0,)]


async def test_daily_totals_follow_late_usage_redelivery_and_incidents(server):
    server.now_ms = START_MS + 5 * DAY_MS

    async def same_from_rows_and_totals():
        queries = [{"hours": 100, "by": "team"}, {"month": "2026-01", "by": "workload"}]
        before = [await server.get("cost", **query) for query in queries]
        assert await summed_days(server) == 3
        assert [await server.get("cost", **query) for query in queries] == before
        total = before[1]["total"]
        return total["cost_usd"], total["waste_by_cause"]["hardware"]["cost_usd"]

    records = [span(step, holding()) for step in (0, DAY - 1, DAY, 2 * DAY)]
    await server.add(*records)
    assert await same_from_rows_and_totals() == (0.4, 0)
    await server.add(*records, span(1, holding()))
    assert await same_from_rows_and_totals() == (0.5, 0)
    await server.add(incident(victim(0)))
    assert await same_from_rows_and_totals() == (0.5, 0.5)
    await server.add(incident(victim(0, 5), minute=70))
    assert await same_from_rows_and_totals() == (0.5, 0.1)


async def test_a_summed_day_covers_the_same_time_when_nodes_report_out_of_step(server):
    def moved(node, from_ms, to_ms):
        record = span(0, holding(), node=node)
        return replace(record, from_ms=START_MS + from_ms, to_ms=START_MS + to_ms)

    times = [(1000, 2000), (2000, 402_000), (3000, 4000), (200_000, 500_000), (250_000, 260_000)]
    await server.add(*(moved(f"n{n}", *each) for n, each in enumerate(times)))
    server.now_ms = START_MS + 2 * DAY_MS
    before = (await server.get("cost", month="2026-01"))["period"]
    assert await summed_days(server) == 1
    assert (await server.get("cost", month="2026-01"))["period"] == before
    found = before["first_ms"] - START_MS, before["last_ms"] - START_MS, before["covered_ms"]
    assert found == (1000, 500_000, 400_000)


async def test_the_csv_has_the_figures_of_the_report_with_and_without_prices(server):
    unpriced, dear = holding("b", "idle", None, 1), holding("c", "stalled", 7.77, 2)
    await server.add(span(-1, holding("gone"), dear), span(0, holding("a"), unpriced, dear))
    await server.add(span(1, holding("c", "idle", None, 2), holding(None)))
    query = {"month": "2026-01", "by": "workload", "cents": "true", "per_cluster": "true"}
    report = await server.get("cost", **query)
    _, body = await server.request("/api/v1/cost", format="csv", **query)
    total = {"current": report["total"], "previous": report["previous_total"]}
    lines = csv.DictReader(io.StringIO(body.decode()))
    for row, line in zip([*report["rows"], total], lines, strict=True):
        now, before = row["current"] or {}, row["previous"] or {}
        figures = {
            "waste_usd": now.get("waste_cost_usd"),
            **{f"waste_{c}_usd": w["cost_usd"] for c, w in now.get("waste_by_cause", {}).items()},
            **{n: now.get(n) for n in ("cost_usd", "gpu_hours", "unpriced_gpu_hours")},
            "previous_waste_usd": before.get("waste_cost_usd"),
            "previous_cost_usd": before.get("cost_usd"),
        }
        assert {name: float(line[name]) if line[name] else None for name in figures} == figures
    assert [row["name"][7:] for row in report["rows"]] == ["c", "b", "a", "gone", ""]


async def test_daily_totals_outlive_the_rows_in_whole_days_for_13_months(server):
    records = [span(step, holding(), holding("x", "idle", None, 1)) for step in (0, 200, DAY)]
    await server.add(*records, span(120 * DAY, holding()))
    server.now_ms = START_MS + 121 * DAY_MS
    before = await server.get("cost", month="2026-01")
    await prune(server)
    await server.add(*records, span(DAY + 5, holding()))
    await prune(server)
    after = await server.get("cost", month="2026-01")
    assert (await server.get("diag", month="2026-01"))["devices"] == []
    assert after["rows"] == before["rows"]
    assert after["period"] == before["period"] | {"whole_days": True}
    assert (await server.total(month="2026-01"))["cost_usd"] == 0.3
    noon = await cli("cost", "--days", "1", "--until", "2026-01-02T12:00", "--server", server.url)
    assert "to 2026-01-02 00:00 UTC" in noon and "$0.20 spent" in noon and "whole UTC days" in noon

    server.now_ms = START_MS + 401 * DAY_MS
    await server.add(span(400 * DAY + 1, holding()))
    await prune(server)
    assert (await server.get("cost", month="2026-01"))["total"]["cost_usd"] == 0.1


async def test_a_retention_that_is_set_limits_the_daily_totals_too(tmp_path):
    async with Server(tmp_path) as server:
        await server.add(*(span(day * DAY, holding()) for day in (0, 100, 120)))
        server.now_ms = START_MS + 121 * DAY_MS
        await prune(server)
        assert await summed_days(server) == 2
    async with Server(tmp_path, retention_days=90) as server:
        server.now_ms = START_MS + 121 * DAY_MS
        await prune(server)
        report = await server.get("cost", hours=200 * 24)
        assert (report["total"]["cost_usd"], report["period"]["covered_ms"]) == (0.2, 600_000)


async def test_a_file_of_the_release_gets_daily_totals(tmp_path):
    path, settings = tmp_path / FILE_NAME, HistorySettings()
    with open_to_write(path, settings, MIGRATIONS[:1]) as db:
        db.execute("INSERT INTO spans VALUES (?, ?, 'default', 'n1')", [START_MS, START_MS + 1])
        db.execute("INSERT INTO usage (from_ms, cost_nano_usd) VALUES (?, 7)", [START_MS])
    async with Server(tmp_path) as server:
        server.now_ms += DAY_MS
        await server.service.sum_days()
    with open_to_read(path, settings) as db:
        assert db.execute("SELECT from_ms, nano_usd FROM daily").fetchall() == [(START_MS, 7)]
