"""A part of the server that fails is started again, whatever it fails with."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.server import service
from gpuwarden_sinks.server.store import Store
from tests.support.processes import eventually_async


@pytest.mark.parametrize("error", [UserError("No."), KeyError(), asyncio.CancelledError()])
async def test_it_runs_again_until_the_server_stops(monkeypatch, error):
    monkeypatch.setattr(service, "RESTART_DELAY_SECONDS", 0)
    runs, registry = [], CollectorRegistry()

    class Brittle(service.Service):
        name = "brittle"

        async def run(self):
            runs.append(None)
            if len(runs) == 1:
                raise error
            await asyncio.Future()

    running = asyncio.create_task(service.run_services([Brittle()], registry))
    await eventually_async(lambda: len(runs) == 2)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running

    labels = {"part": "brittle"}
    assert registry.get_sample_value("gpuwarden_server_part_failures_total", labels) == 1


async def test_a_leaders_service_that_fails_as_it_is_deposed_waits_for_the_next_term():
    store, seen = Store(leading=False), asyncio.Queue()

    class Untidy(service.Service):
        name, leader_only = "untidy", True

        async def run(self):
            seen.put_nowait(("started", store.leading))
            try:
                await asyncio.Future()
            finally:
                seen.put_nowait(("stopped", store.leading))
                raise KeyError

    running = asyncio.create_task(service.run_services([Untidy()], CollectorRegistry(), store))
    for leading in (True, False, True):
        store.set_leading(leading)
        happened = await asyncio.wait_for(seen.get(), 30)
        assert happened == ("started" if leading else "stopped", leading)
    assert not running.done()
    running.cancel()


async def test_a_service_whose_task_group_fails_is_started_again(monkeypatch):
    monkeypatch.setattr(service, "RESTART_DELAY_SECONDS", 0)
    runs = []

    async def fail():
        raise UserError("The disk is full.")

    class Grouped(service.Service):
        name = "grouped"

        async def run(self):
            runs.append(self)
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())

    running = asyncio.create_task(service.run_services([Grouped()], CollectorRegistry()))
    await eventually_async(lambda: len(runs) > 1)
    running.cancel()
