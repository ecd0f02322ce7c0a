"""Each wasted second has one cause, and costs the same in history, the counters and a replay."""

import csv
import io

import duckdb
import pytest
from msgspec.structs import asdict, replace

from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import Counters
from gpuwarden_sinks.backtest.waste import WasteAccumulator
from tests.history.helpers import NASTY, Server, holding, incident, span, victim
from tests.incidents.cluster import SPINS, Cluster, node
from tests.release.samples import unpack
from tests.support.messages import START_MS

MINUTE_MS = 60_000
PRICE = 60  # A minute costs a dollar.
VERDICTS = ["busy", "busy", "stalled", "stalled", "idle", "idle"]
HALF_HOUR = [span(n, holding("train", verdict, PRICE)) for n, verdict in enumerate(VERDICTS)]


def usd(**given):
    return dict.fromkeys(WASTE_CAUSES, 0) | given


def never_used(minutes, name="train", price=PRICE):
    row = holding(name, verdict_ms={}, cost_nano_usd={}, unpriced_ms=0, samples=0)
    cost = {"never_used": minutes * 10**9} if price else {}
    ms = {"never_used": minutes * MINUTE_MS}
    return replace(row, reclassified_ms=ms, reclassified_nano_usd=cost)


def counted(server, name="usd", prefix="gpuwarden"):
    return {
        cause: server.metric(f"{prefix}_waste_{name}_total", cause=cause)
        - server.metric(f"{prefix}_waste_retracted_{name}_total", cause=cause)
        for cause in WASTE_CAUSES
    }


async def play(server, records):
    """Commit each record alone. Return the dollars by cause, on which all three must agree."""
    replay, highest = WasteAccumulator(), {}
    for record in records:
        await server.add(record)
        if hasattr(record, "victims"):
            replay.add_incident(record)
        else:
            replay.add(record, owners_known=True)
        for sample in (each for family in server.registry.collect() for each in family.samples):
            series = sample.name, *sample.labels.values()
            assert sample.value >= highest.get(series, 0)
            highest[series] = sample.value
    replay.close([])
    total = await server.total()
    causes = total["waste_by_cause"]
    assert causes == {cause: asdict(replay.total.waste(cause)) for cause in WASTE_CAUSES}
    dollars = {cause: each["cost_usd"] or 0 for cause, each in causes.items()}
    assert counted(server) == counted(server, prefix="gpuwarden_workload") == pytest.approx(dollars)
    seconds = {cause: each["gpu_hours"] * 3600 for cause, each in causes.items()}
    assert counted(server, "gpu_seconds") == pytest.approx(seconds, abs=0.01)
    assert (total["waste_cost_usd"] or 0) == pytest.approx(sum(dollars.values()))
    assert total["waste_gpu_hours"] <= total["gpu_hours"]
    return dollars


async def exported(server, table):
    _, body = await server.request("/api/v1/export", table=table)
    return list(csv.DictReader(io.StringIO(body.decode())))


@pytest.mark.parametrize("places", [(0, 0), (0, 3), (0, 6), (3, 3), (3, 6), (6, 6)], ids=str)
async def test_hardware_wins_in_whatever_order_the_records_arrive(server, places):
    records = list(HALF_HOUR)
    records.insert(places[1], incident(victim(7, 22), minute=23))
    records.insert(places[0], incident(victim(7), minute=8))
    assert await play(server, records) == usd(hardware=15, idle=8)
    assert (await server.total())["idle_cost_usd"] == 10


async def test_nothing_is_retracted_where_the_incident_came_first(server):
    await play(server, [incident(victim(7)), *HALF_HOUR])
    assert server.metric("gpuwarden_waste_usd_total") == 23
    assert server.metric("gpuwarden_waste_retracted_usd_total") == 0


async def test_overlapping_incidents_count_once_and_touch_only_their_victims(server):
    others = [holding("other", "idle", PRICE), holding("train", "idle", PRICE, index=1)]
    incidents = [incident(victim(5, 15)), incident(victim(10, 20), id_="incident-2", node="n2")]
    elsewhere = span(2, holding("train", "idle", PRICE), node="n2")
    records = [*HALF_HOUR[:2], span(2, *HALF_HOUR[2].holdings, *others), elsewhere, *incidents]
    assert await play(server, records) == usd(hardware=10, idle=15)


async def test_a_restart_and_a_redelivery_count_nothing_again(tmp_path):
    records = [incident(victim(7), minute=8), *HALF_HOUR, incident(victim(7, 22), minute=23)]
    async with Server(tmp_path) as server:
        await server.add(*records[:4])
    async with Server(tmp_path) as server:
        for record in records * 2 + records[:1]:
            await server.add(record)
        assert counted(server) == usd(hardware=15, idle=8)
        assert (await server.total())["waste_cost_usd"] == 23


async def test_hardware_is_never_more_than_was_held(server):
    brief = holding(verdict_ms={"busy": MINUTE_MS}, cost_nano_usd={"busy": 10**9})
    silent_too = incident(victim(0, devices=("GPU-0", "GPU-1")))
    assert await play(server, [silent_too, span(0, brief)]) == usd(hardware=1)


async def test_a_sharer_of_a_mig_instance_loses_its_own_part(server):
    half = {"verdict_ms": {"busy": 150_000}, "cost_nano_usd": {"busy": 10**9}, "sharers": 2}
    rows = [holding(instance=instance, gpu_share=3 / 7, **half) for instance in (1, 2)]
    records = [span(0, *rows), incident(victim(3, devices=("GPU-0/1",)))]
    assert await play(server, records) == usd(hardware=0.4)


async def test_a_victim_that_an_incident_withdraws_was_none(server):
    records = [incident(victim(7), minute=8), *HALF_HOUR, incident(minute=31)]
    assert await play(server, records) == usd(stalled=10, idle=10)


@pytest.mark.parametrize(
    ("victims", "expected"),
    [((), usd(never_used=10)), ((victim(6, 10),), usd(never_used=6, hardware=4))],
)
async def test_never_used_time_leaves_out_what_hardware_took(server, victims, expected):
    warming = [span(step, holding("train", "warming", PRICE)) for step in (0, 1)]
    assert await play(server, [*warming, span(2, never_used(10)), incident(*victims)]) == expected


async def test_waste_with_no_price_is_null_and_no_waste_is_zero(server):
    rows = holding("dear", "idle", PRICE, 1), holding("train", "stalled", None)
    brief = holding("brief", "warming", None, 2), never_used(5, "brief", price=None)
    await play(server, [span(0, *rows, *brief), incident(victim(3, 4))])
    causes = (await server.total())["waste_by_cause"]
    assert [causes[cause]["cost_usd"] for cause in WASTE_CAUSES] == [5, None, None, None]
    dear, *_, train = (await server.get("cost", by="workload"))["rows"]
    assert dear["current"]["waste_by_cause"]["stalled"] == {"gpu_hours": 0, "cost_usd": 0}
    assert train["current"]["waste_cost_usd"] is None
    (row,) = (row for row in await exported(server, "usage") if row["stalled_ms"] != "0")
    assert (row["waste_hardware_ms"], row["waste_hardware_usd"]) == ("60000", "")


async def test_cost_ranks_by_all_waste_and_the_export_adds_up_to_it(server):
    rows = holding("lazy", "idle", 12, 1), holding("train", "stalled", PRICE)
    await server.add(span(0, *rows), incident(victim(3)))
    (first,) = (await server.get("cost", by="workload", limit=1))["rows"]
    assert (first["name"], first["current"]["waste_cost_usd"]) == ("Job ml/train", 5)
    rows = await exported(server, "usage")
    sums = {c: sum(float(row[f"waste_{c}_usd"]) for row in rows) for c in WASTE_CAUSES}
    assert sums == usd(idle=1, stalled=3, hardware=2)
    series = await server.get("history/fleet")
    assert (series["waste_cost_usd_per_hour"][0], series["wasted_gpus"][0]) == (72, 2)


async def test_incidents_come_from_the_fleet_view_and_can_be_queried_and_exported(tmp_path):
    server = Server(tmp_path)
    server.fleet.on_incident.clear()
    server.fleet.put_incident(incident(victim(7), node=NASTY))
    async with Server(tmp_path, fleet=server.fleet) as server:
        server.fleet.put_incident(incident(id_="old", minute=5, resolved_at_ms=START_MS + 1))
        await server.add()
        assert len((await server.get("history/incidents"))["incidents"]) == 2
        (found,) = (await server.get("history/incidents", hours=1))["incidents"]
        assert (found["node"], found["victims_omitted"]) == (NASTY, 1)
        assert (await server.get("history/incidents", node="n2"))["incidents"] == []
        rows = await exported(server, "incidents")
        assert {(row["id"], row["node"]) for row in rows} == {
            ("incident-1", f"'{NASTY}"),
            ("old", "n1"),
        }


async def test_an_incident_that_the_server_lost_ends_at_its_last_update(server):
    await server.add(incident(victim(7), minute=12), *HALF_HOUR)
    await server.service.sweep()
    assert counted(server) == usd(hardware=5, stalled=8, idle=10)
    (ended,) = (await server.get("history/incidents"))["incidents"]
    assert ended["resolved_at_ms"] == ended["updated_at_ms"]


async def test_retired_pages_are_kept(server):
    counters = Counters(pages_retired_uncorrected=65, page_retirement_pending=True)
    await server.add(span(0, holding(), counters=counters))
    (gpu,) = (await server.get("diag"))["gpus"]
    assert (gpu["pages_retired_uncorrected"], gpu["page_retirement_pending"]) == (65, True)
    assert gpu["pages_retired_corrected"] is None


async def test_the_stalled_time_in_a_file_of_the_release_is_waste(tmp_path):
    unpack(tmp_path, "history.duckdb")
    with duckdb.connect(tmp_path / "history.duckdb") as db:
        # Nothing in the sample stalled, so half of its idle rows are changed to that verdict.
        db.execute("""
            UPDATE usage SET stalled_ms = idle_ms, stalled_nano_usd = idle_nano_usd,
                idle_ms = 0, idle_nano_usd = 0 WHERE rowid % 2 = 0 AND idle_nano_usd > 0""")
    async with Server(tmp_path) as server:
        rows = await exported(server, "usage")
        total = await server.total(hours=80_000, until_ms=2 * 10**12)
    booked = {v: sum(float(row[f"{v}_usd"] or 0) for row in rows) for v in ("idle", "stalled")}
    assert booked["stalled"] > 0
    assert total["waste_cost_usd"] == pytest.approx(sum(booked.values()))


async def test_one_fault_that_hangs_a_job_is_wasted_once_at_the_cost_of_its_incident(server):
    cluster, records = Cluster(), []
    cluster.pipeline.on_usage.append(records.append)
    cluster.fleet.on_incident.append(records.append)
    cluster.run(20, node("n0") | node("n1"))
    cluster.run(30, node("n0", SPINS) | node("n1", SPINS, gpu3="lost"))
    cluster.pipeline.finish()
    cost_usd = cluster.incident().cost_usd
    assert 11.5 < cost_usd <= 12
    assert await play(server, records) == usd(hardware=pytest.approx(cost_usd, abs=0.1))
    assert server.metric("gpuwarden_spend_usd_total", verdict="stalled") > 0
    assert server.metric("gpuwarden_waste_retracted_usd_total") == 0
