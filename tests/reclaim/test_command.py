"""`gpuwarden reclaim`, through the server's API."""

import asyncio
import getpass
import json
import sys

import pytest
from rich.text import Text

from gpuwarden_cli.commands.reclaim import list_reclaims
from gpuwarden_cli.config.settings import HttpSettings
from gpuwarden_cli.daemons.access import Access
from gpuwarden_cli.daemons.runtime import serving
from gpuwarden_schemas import Secret
from tests.support import loopback
from tests.support.processes import run_cli


@pytest.fixture
async def server(add_node, objects, world, monkeypatch):
    add_node(gpus=2)
    objects.deploy(replicas=2)
    server = world.serve()
    await world.until(lambda: server.status().done)
    monkeypatch.setenv("GPUWARDEN_HTTP__TOKEN", "a-token-for-tests")
    routes = server.reclaimer.routes()
    access = Access(Secret(env="GPUWARDEN_HTTP__TOKEN"), HttpSettings())
    async with serving("127.0.0.1:0", server.registry, lambda: None, routes, access) as server.url:
        yield server


async def test_list_undo_snooze_and_reset(namespace, objects, server):
    async def reclaim(*args):
        return await asyncio.to_thread(run_cli, "reclaim", *args, "--server", server.url)

    name = f"{namespace}/Deployment/hog"
    listing = (await reclaim("list")).stdout
    assert all(text in listing for text in (name, "$1.052", "The breaker tripped", "announced"))

    assert "spec.replicas is 2 again" in (await reclaim("undo", name)).stdout
    assert objects.replicas() == 2
    again = await reclaim("undo", name)
    assert (again.returncode, again.stderr.count("\n")) == (1, 1)

    assert "snoozed until" in (await reclaim("snooze", name, "--hours", 2)).stdout
    assert "breaker is reset" in (await reclaim("reset-breaker")).stdout
    answer = json.loads((await reclaim("list", "--json", "--limit", 3)).stdout)
    assert [entry["action"] for entry in answer["log"]] == ["breaker_reset", "snoozed", "undone"]
    assert {entry["by"] for entry in answer["log"]} == {getpass.getuser()}
    assert f"Since undone by {getpass.getuser()}." in (await reclaim("list")).stdout
    assert (answer["done"][0]["phase"], answer["breaker"]["tripped_at_ms"]) == ("undone", None)


async def test_the_list_splits_no_word_at_80_columns(server, capsys, monkeypatch):
    async def words():
        await asyncio.to_thread(list_reclaims, server=server.url)
        return Text.from_ansi(capsys.readouterr().out).plain.split()

    piped = await words()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    assert await words() == piped
    assert "$0.00." in piped


async def test_bad_requests_get_one_clear_line(namespace, objects, server):
    async def ask(method, path, body=None, token="a-token-for-tests"):
        url, headers = f"{server.url}/api/v1/reclaims{path}", {"Authorization": f"Bearer {token}"}
        return await asyncio.to_thread(loopback.request, method, url, body, headers=headers)

    for path, body, complaint in (
        ("/undo", {"workload": "hog"}, "NAMESPACE/KIND/NAME"),
        ("/undo", {"workload": f"{namespace}/Deployment/../x"}, "NAMESPACE/KIND/NAME"),
        ("/undo", {"workload": f"{namespace}/other"}, f"{namespace}/KIND/other"),
        ("/undo", {"workload": f"{namespace}/Deployment/other"}, "There is no Deployment"),
        ("/undo", {"workload": f"{namespace}/DaemonSet/hog"}, "never stops a DaemonSet"),
        ("/undo", [], "Cannot read the request"),
        ("/snooze", {"workload": f"{namespace}/hog", "hours": -1}, "hours"),
    ):
        answer = await ask("POST", path, body)
        assert (answer.status, complaint in answer.json()["error"]) == (400, True), answer.text
    assert (await ask("POST", "/undo", {"workload": f"{namespace}/hog"}, token="")).status == 401
    assert objects.replicas() == 0
    explained = (await ask("GET", f"/workload?workload={namespace}/Deployment/hog")).json()
    assert explained["summary"].startswith("Stopped Deployment")
