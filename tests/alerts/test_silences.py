"""Silences, and nodes in maintenance."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import NodeState
from gpuwarden_sinks.silences.models import EndRequest, SilenceRequest
from tests.support.incident_records import incident
from tests.support.messages import facts
from tests.support.processes import eventually_async as until
from tests.support.processes import run_cli
from tests.support.sinks import finding


def silence(server, scope, name, **fields):
    asked = {"hours": 1, "reason": "planned work", "by": "oncall"} | fields
    return server.services[1].create(SilenceRequest(scope=scope, name=name, **asked))


def node(name="n1", cluster="default", **fields):
    return NodeState(cluster=cluster, node=name, offset=1, facts=facts(node=name, **fields))


async def test_a_silence_closes_alerts_outlives_a_restart_and_pages_at_its_end(
    serve, everyone, quiet
):
    fault, later = finding("health", "critical"), finding("health", "critical", gpu=1)
    async with serve(fault, **everyone.settings) as server:
        server.fleet.put_incident(incident(fault))
        await quiet(server)
        made = silence(server, "node", "n1").silence
        await quiet(server)
        assert everyone.open() == (0, 0)
    async with serve(fault, later, **everyone.settings) as server:
        server.fleet.put_incident(incident(fault, later))
        await quiet(server)
        assert (everyone.open(), len(everyone.chat.lines)) == ((0, 0), 2)
        server.services[1].end(EndRequest(id=made.id, by="day shift"))
        await quiet(server)
        assert (everyone.open(), len(everyone.chat.lines)) == ((1, 2), 3)

        silence(server, "node", "n1")
        await quiet(server)
        assert everyone.open() == (0, 0)
        clock = server.fleet.now_ms
        server.fleet.now_ms = lambda: clock() + 3_600_000
        await until(lambda: everyone.pagerduty.open_alerts)
        assert [each.ended_by for each in server.services[1].listed().ended] == ["", "day shift"]


@pytest.mark.parametrize(
    ("scope", "name", "fields", "muted"),
    [
        ("node", "n1", {}, {"idle", "health"}),
        ("node", "default/n1", {}, {"idle", "health"}),
        ("node", "n1", {"cluster": "other"}, set()),
        ("node", "n1", {"dry_run": True}, set()),
        ("node", "n", {}, set()),
        ("workload", "ml/job/train", {}, {"idle"}),
        ("workload", " ml/train ", {}, {"idle"}),
        ("workload", "ml/Deployment/train", {}, set()),
        ("namespace", "ml", {}, {"idle"}),
        ("team", "vision", {}, {"idle"}),
    ],
)
async def test_what_a_silence_mutes(serve, chat, quiet, scope, name, fields, muted):
    job = {"job": "train", "team": "vision"}
    found = [finding("idle", **job), finding("health", **job), finding("reclaim", node=None, **job)]
    server = serve(*found, **chat.settings)
    silence(server, scope, name, **fields)
    async with server:
        await quiet(server)
    told = {kind for kind in ("idle", "health", "reclaim") if kind in " ".join(chat.lines)}
    assert told == {"idle", "health", "reclaim"} - muted


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"hours": 0}, "at most 30 days"),
        ({"hours": 721}, "at most 30 days"),
        ({"reason": " "}, "Give a reason"),
        ({"by": ""}, "who asks"),
        ({}, "Write CLUSTER/NODE"),
    ],
)
def test_a_bad_silence_is_refused(serve, fields, error):
    server = serve(node(), node(cluster="other"))
    with pytest.raises(UserError, match=error):
        silence(server, "node", "n1", **fields)
    assert not server.services[1].listed().active
    server.store.close()


async def test_maintenance_pages_only_for_a_hurt_workload(serve, everyone, quiet):
    def paged():
        return sorted(key.split("/")[3] for key in everyone.pagerduty.open_alerts)

    async with serve(**everyone.settings) as server:
        for name, by, job in [
            ("planned", "", None),
            ("hurt", "", "train"),
            ("quarantined", "gpuwarden", None),
            ("scaled-down", "automation", None),
        ]:
            server.fleet.apply(node(name, cordoned=True, cordoned_by=by))
            fault = server.open(finding("health", "critical", node=name, job=job))
            server.fleet.put_incident(incident(fault))
        server.open(finding(node="planned", gpu=1), finding("idle", node="planned", job="j"))
        await quiet(server)
        assert (paged(), everyone.open()) == (["hurt", "quarantined", "scaled-down"], (3, 3))

        server.fleet.apply(node("quarantined", cordoned=True))
        await quiet(server)
        assert everyone.open() == (3, 3)

        server.fleet.apply(node("planned"))
        await quiet(server)
        assert everyone.open() == (6, 6)


async def test_the_command_creates_lists_and_ends(daemon, tmp_path):
    env = {"GPUWARDEN_STATE_DIR": str(tmp_path)}
    demo = daemon("demo", "--gpus", "8", env=env)

    async def run(*words):
        return await asyncio.to_thread(
            run_cli, "silence", *words, "--server", demo.address, env=env
        )

    words = ("create", "team", "nobody", "--reason", "[bold]move", "--by", "oncall", "--for")
    assert "90m, 12h or 2d" in (await run(*words, "2")).stderr
    made = json.loads((await run(*words, "1h30m", "--json")).stdout)
    assert "check the spelling" in made["message"]
    assert made["silence"]["until_ms"] - made["silence"]["created_at_ms"] == 90 * 60_000
    assert "has ended" in (await run("end", made["silence"]["id"], "--by", "next")).stdout
    assert "(ended by next), by oncall: [bold]move" in (await run("list")).stdout


async def test_a_silenced_jobs_hardware_is_muted_only_for_its_own_receiver(serve, everyone, quiet):
    chat = replace(everyone.settings["webhook"]["chat"], namespaces=("ml",))
    faults = [finding("health", "critical", gpu=n, job="train") for n in range(2)]
    server = serve(*faults, **everyone.settings | {"webhook": {"chat": chat}})
    server.fleet.put_incident(incident(*faults))
    silence(server, "namespace", "ml")
    async with server:
        await quiet(server)
    assert (everyone.open(), everyone.chat.lines) == ((1, 2), [])


async def test_a_silenced_storm_is_not_called_resolved(serve, chat, quiet):
    async with serve(fault := finding("health", "critical"), **chat.settings) as server:
        server.fleet.put_incident(incident(fault, storm="first"))
        await quiet(server)
        silence(server, "node", "n1")
        await quiet(server)
    assert ["Still open" in line for line in chat.lines] == [False, True]
