import asyncio
import json

import pytest

from gpuwarden_cli.commands.fragmentation import command
from gpuwarden_common.errors import UserError
from tests.support.gaps import Scene
from tests.support.processes import run_cli
from tests.support.prometheus import check_metrics


@pytest.mark.parametrize(
    ("free", "expected"),
    [
        ("3,2,5,2", (12, 5, 1.0, False)),
        ("0, 8, 8, 8", (24, 8, 0.0, True)),
        ("6,6,6,6", (24, 6, 1.0, False)),
        ("0,0", (0, 0, 0.0, False)),
    ],
)
def test_the_offline_form(free, expected, capsys):
    command(free=free, size="8", json=True)
    answer = json.loads(capsys.readouterr().out)
    keys = "free_total", "largest_block", "stranded_share", "fits"
    assert tuple(answer[key] for key in keys) == expected


@pytest.mark.parametrize(
    "free", ["-1", "3,2.5", "", " ", "3,,2", "3,", "a", "1e3", "²", "9" * 5000]
)
def test_a_wrong_free_value_is_refused(free):
    with pytest.raises(UserError, match=r"--free has .* whole number, 0 or more, like 3,2,5,2"):
        command(free=free, size="8")


@pytest.mark.parametrize("size", ["0", "-8", "1.5", "", None])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(UserError, match="--size"):
        command(free="3", size=size)


def test_a_refusal_is_one_line():
    done = run_cli("fragmentation", "--free", "-1,2", "--size", "8")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "'-1'" in done.stderr


@pytest.fixture
async def server(serve):
    scene = Scene().nodes("i.......", "bb......", device={"price_usd_per_hour": 2.0})
    return await serve(scene.wait("[red]train", 8).fleet, scene.settings)


async def test_the_live_form(server, capsys):
    await asyncio.to_thread(command, server=server.url)
    shown = " ".join(capsys.readouterr().out.split())
    assert "H100 13 of 16 7 1:0%, 2:8%, 8:100% 13 ($26.00/h) 15 min" in shown
    assert "n0 H100 i....... 7" in shown
    assert "Deployment ml/[red]train 8 nvidia.com/gpu 15 min stranded To open n0" in shown

    await asyncio.to_thread(command, server=server.url, size="5", json=True)
    [size] = json.loads(capsys.readouterr().out)["models"][0]["sizes"]
    assert (size["size"], size["requests_fitting"], size["stranded_ratio"]) == (5, 2, 3 / 13)


async def test_the_metrics(server):
    await server.call("/api/v1/fragmentation")
    _, text = await server.call("/metrics")
    check_metrics(text)
    model = 'cluster="default",model="H100"'
    assert {
        f'gpuwarden_stranded_ratio{{{model},nvlink="false",size="8"}} 1.0',
        f"gpuwarden_free_devices{{{model}}} 13.0",
        f"gpuwarden_largest_free_block_devices{{{model}}} 7.0",
        f"gpuwarden_scattered_cost_usd_per_hour{{{model}}} 26.0",
        f"gpuwarden_longest_multi_gpu_wait_seconds{{{model}}} 900.0",
    } <= set(text.splitlines())


async def test_a_server_that_is_behind_decides_nothing(serve):
    scene = Scene().nodes("i.......", "bb......").wait("train", 8)
    scene.fleet.set_caught_up(False)
    server = await serve(scene.fleet, scene.settings)
    assert (await server.call("/api/v1/fragmentation"))[0] == 503
    assert "H100" not in (await server.call("/metrics"))[1]
    assert scene.fleet.open == {}
