"""The heartbeat, against a switch on loopback."""

import asyncio

import pytest
from aiohttp import web
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuwarden_cli.daemons.runtime import serving
from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts import heartbeat
from gpuwarden_sinks.alerts.heartbeat import Heartbeat
from tests.support.messages import Timeline, facts, gpu
from tests.support.processes import eventually_async


@pytest.fixture
async def beating(monkeypatch):
    statuses, timeline = [200], Timeline().run(2, [gpu(0.5)])
    timeline.beats, timeline.statuses = [], statuses

    async def switch(request):
        timeline.beats.append(await request.json())
        return web.Response(status=statuses[-1])

    routes = [web.post("/ping/s3cret", switch)]
    async with serving("127.0.0.1:0", CollectorRegistry(), lambda: None, routes) as url:
        monkeypatch.setenv("SWITCH", f"{url}/ping/s3cret")
        monkeypatch.setattr(heartbeat, "PAUSE_SECONDS", 0)
        timeline.service = Heartbeat(timeline.fleet, Secret(env="SWITCH"))
        task = asyncio.create_task(timeline.service.run())
        await asyncio.sleep(0)
        yield timeline
        task.cancel()


async def test_only_a_new_live_sample_sends_one(beating):
    fleet = beating.fleet
    beating.feed(facts(cordoned=True))
    beating.run(2, [gpu(0.5)], replayed=True)
    fleet.set_caught_up(False)
    beating.run(2, [gpu(0.5)])
    fleet.set_caught_up(True)
    beating.wait(30)
    (state,) = fleet.nodes.values()
    fleet.apply(replace(state, silent=False, sampled_at_ms=state.sampled_at_ms + 1))
    assert not beating.service._sampled.is_set()

    beating.step([gpu(0.5)])
    assert await eventually_async(lambda: beating.beats) == [{"status": "alive"}]


async def test_a_failure_is_logged_without_the_url_and_the_next_sample_tries_again(beating, caplog):
    beating.statuses.append(404)
    beating.run(2, [gpu(0.5)])
    await eventually_async(lambda: "Cannot send the heartbeat: it answered 404" in caplog.text)
    await eventually_async(lambda: beating.run(2, [gpu(0.5)]) and len(beating.beats) > 1)
    assert "s3cret" not in caplog.text
