"""The commands, with a server and without one."""

import asyncio
import csv
import io
import json
import os
import time
from decimal import Decimal

import duckdb
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from gpuwarden_cli.client import history, server
from gpuwarden_cli.main import build_app
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import printable
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.savings import Accrual, add_accrual
from tests.history.helpers import HOUR_MS, NASTY, SPAN_MS, Server, finding, holding, outcome, span
from tests.support.messages import START_MS
from tests.support.processes import free_port, run_cli

DAY = ("--days", "1", "--until", "2026-01-02")


@pytest.fixture(autouse=True)
def _own_state_and_no_server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPUWARDEN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GPUWARDEN_STATE_DIR", str(tmp_path))
    monkeypatch.setattr(server, "SERVER_ADDRESS", f"127.0.0.1:{free_port()}")


async def cli(*args):
    def invoke():
        return CliRunner().invoke(build_app(args[0]), list(map(str, args)), catch_exceptions=False)

    result = await asyncio.to_thread(invoke)
    assert result.exit_code == 0, result.output
    return result.stdout


async def fill(server, first_step=0):
    readings = {"gpu_util_percent": 54, "real_util_percent": 24, "class_ms": {"mixed": SPAN_MS}}
    rows = (
        holding(NASTY, "idle", namespace="-lab", team="@team", **readings),
        holding("+cheap", usd_per_hour=None, index=1),
    )
    spans = (span(first_step + n, *rows, node=NASTY, temperature_celsius=-5) for n in range(12))
    await server.add(*spans, finding(summary=NASTY), outcome("train", "succeeded"))


def recent_step():
    return (time.time_ns() // 1_000_000 - START_MS) // SPAN_MS - 13


async def test_answers_are_the_same_from_the_server_and_from_the_file(tmp_path):
    async def answers(*server):
        found = [json.loads(await cli(name, "--json", *server)) for name in ("diag", "insights")]
        found += [
            json.loads(await cli("cost", "--by", by, "--json", *server))
            for by in ("namespace", "team", "workload", "model")
        ]
        timeless = [{k: v for k, v in a.items() if not k.endswith("period")} for a in found]
        return timeless, await cli("export", "-", *server)

    async with Server(tmp_path) as server:
        server.now_ms = time.time_ns() // 1_000_000
        await fill(server, recent_step())
        times = {"from_ms": server.now_ms - 2 * HOUR_MS, "to_ms": server.now_ms - HOUR_MS}
        gone = Workload(kind="Job", name="gone", namespace="ml")
        saved = {"released_gpu_ms": HOUR_MS, "saved_nano_usd": 10**9}
        add_accrual(
            server.store,
            Accrual(cluster="default", workload=gone, team="", model="L4", **times, **saved),
        )
        served = await answers("--server", server.url)
    assert served == await answers()
    assert served[0][2]["total"]["saved_usd"] == 1
    assert "released 1.0 GPU-hours and saved $1.00" in await cli("cost")


async def test_tables_and_sentences_keep_names_as_text(tmp_path):
    async with Server(tmp_path) as server:
        await fill(server, recent_step())
    cost = await cli("cost", "--by", "workload")
    assert "$1.20 wasted of $1.20 spent" in cost
    assert "History covers only 1 h of it" in cost
    assert "unpriced" in next(line for line in cost.splitlines() if "+cheap" in line)
    diag = await cli("diag", "--node", NASTY)
    assert "a gap of 30 points" in diag and "mixed 100%" in diag
    health = await cli("diag", "--health")
    assert "PCIe replays" in health
    insights, brief = await cli("insights"), await cli("insights", "--brief")
    assert "30-point gap" in brief and "->" in insights and "->" not in brief
    for output in (cost, diag, health, insights, brief):
        assert printable(NASTY) in output and "\x1b" not in output


async def test_empty_states_say_what_to_do(tmp_path):
    for name in ("cost", "diag", "insights"):
        assert "No history yet" in await cli(name)
    assert json.loads(await cli("export", tmp_path / "none.csv", "--json"))["rows"] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["none.csv"]

    async with Server(tmp_path) as server:
        await server.add(span(recent_step() - 120, holding()))
    assert "no node called n9" in await cli("diag", "--node", "n9")
    hours = (await cli("insights")).partition("Try --hours ")[2].rstrip(".\n")
    assert "Nothing needs attention" in await cli("insights", "--hours", hours)


async def test_csv_keeps_formulas_as_text_and_parquet_keeps_names_exact(tmp_path):
    async with Server(tmp_path) as server:
        await fill(server)
        await server.add(replace(span(300, holding()), node="after-the-day"))
        assert "24 rows" in await cli(
            "export", tmp_path / "it's.parquet", *DAY, "--server", server.url
        )

    async def table(name):
        return list(csv.DictReader(io.StringIO(await cli("export", "-", "--table", name, *DAY))))

    idle, cheap, *_ = await table("usage")
    assert [idle[c] for c in ("node", "namespace", "team")] == [f"'{NASTY}", "'-lab", "'@team"]
    assert (idle["from_at"], Decimal(idle["idle_usd"])) == (
        "2026-01-01T00:00:00.000Z",
        Decimal("0.1"),
    )
    assert (cheap["workload_name"], cheap["cost_usd"], cheap["busy_usd"]) == ("'+cheap", "", "")
    assert (await table("gpus"))[0]["temperature_celsius"] == "-5.0"
    assert [row["summary"] for row in await table("findings")] == [f"'{NASTY}"]
    assert [row["result"] for row in await table("jobs")] == ["succeeded"]
    summed = "SELECT min(node), sum(cost_usd), epoch_ms(min(from_at)) FROM read_parquet(?)"
    with duckdb.connect() as db:
        row = db.execute(summed, [str(tmp_path / "it's.parquet")]).fetchone()
    assert row == (NASTY, Decimal("1.2"), START_MS)


@pytest.mark.parametrize(
    ("args", "remedy"),
    [
        (("diag", "--hours", "0"), "Give --hours as a number above 0"),
        (("cost", "--days", "nan"), "Give --days as a number above 0"),
        (("cost", "--until", "March"), "such as 2026-03-01"),
        (("insights", "--node", "n" * 600), "--node"),
        (("export", "out.xlsx"), "End its name in .csv or .parquet"),
        (("export", "/no/such/folder/out.csv"), "Choose another place"),
    ],
)
async def test_bad_options_get_a_remedy(args, remedy):
    with pytest.raises(UserError, match=remedy):
        await cli(*args)


@pytest.mark.parametrize("until", ["1d", "23h60m", "2026-01-02", "2026-01-02T01:00+01:00"])
async def test_until_takes_a_span_or_a_time(server, monkeypatch, tmp_path, until):
    end_ms = START_MS + 24 * HOUR_MS
    monkeypatch.setattr(history, "now_ms", lambda: end_ms + 24 * HOUR_MS)
    await server.add(span(0, holding()), span(24 * HOUR_MS // SPAN_MS, holding()))
    options = ("--until", until, "--json", "--server", server.url)
    assert json.loads(await cli("cost", *options))["period"]["to_ms"] == end_ms
    assert json.loads(await cli("export", tmp_path / "out.csv", *options))["rows"] == 1


async def test_every_command_refuses_a_bad_time_in_the_same_words():
    prometheus = ("--prometheus", f"http://127.0.0.1:{free_port()}")
    messages = set()
    for command in (["cost"], ["export", "-"], ["replay", *prometheus]):
        with pytest.raises(UserError, match="--until March is not a time") as refused:
            await cli(*command, "--until", "March")
        messages.add(str(refused.value))
    assert len(messages) == 1


async def test_a_named_server_must_answer():
    with pytest.raises(UserError, match="No server answers"):
        await cli("cost", "--server", f"127.0.0.1:{free_port()}")


async def test_a_file_held_by_a_server_elsewhere_says_how_to_reach_it(server):
    await server.add(span(0, holding()))
    env = {"GPUWARDEN_HTTP__URL": f"http://127.0.0.1:{free_port()}"}
    result = await asyncio.to_thread(run_cli, "cost", env=env)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "Name it with --server" in result.stderr


async def test_a_server_on_another_port_is_found_through_its_state_dir(tmp_path, daemon):
    async with Server(tmp_path) as server:
        await server.add(span(0, holding()))
    served = daemon("serve", "--kafka", f"127.0.0.1:{free_port()}", ready=False)
    served.wait_until(lambda: served.get("/api/v1/cost").status == 200)
    assert "$0.10 spent" in await cli("cost", *DAY)
