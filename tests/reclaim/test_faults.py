"""The breaker, two servers, crashes and a full disk."""

import asyncio
import signal
import sys
from pathlib import Path

import pytest

from gpuwarden_sinks.server.store import Store, StoreError
from tests.reclaim.conftest import LEASE
from tests.reclaim.world import is_stop
from tests.support.processes import Process, eventually_async


@pytest.fixture(autouse=True)
def _node(add_node):
    add_node(gpus=4)


@pytest.fixture
def sizes(objects):
    """Three idle Deployments, of which `c` is the dearest. Returns their replicas."""
    for name, replicas in (("a", 1), ("b", 1), ("c", 2)):
        objects.deploy(name, replicas)
    return lambda: [objects.replicas(name) for name in "abc"]


@pytest.fixture
def crash(kubernetes, world, tmp_path):
    """Runs a server until it is killed, and returns another on the same disk, a little later."""

    def run(moment):
        store = tmp_path / "server.sqlite"
        arguments = [kubernetes.kubeconfig, world.kubeconfig, world.namespace, store, moment]
        env = {"PYTHONPATH": str(Path(__file__).parents[2])}
        with Process([sys.executable, "-m", "tests.reclaim.crash", *arguments], env) as process:
            assert process.wait(200) == -signal.SIGKILL, process.log
        server = world.serve(store=Store(store))
        (intent,) = server.status().announced
        assert intent.phase == "stopping"
        world.now_ms = world.pipeline.driver.now_ms = intent.reclaimed_at_ms
        return server

    return run


async def test_a_tripped_breaker_outlasts_restarts_and_time_until_a_person_resets_it(
    kubernetes, world, sizes
):
    options = {"breaker_ratio": 0.3, "breaker_window_seconds": 60}
    first = world.serve(**options)
    await world.until(lambda: first.status().done)
    assert sizes() == [1, 1, 0]
    assert first.actions() == ["announced", "reclaimed", "breaker_tripped"]
    assert first.metric("breaker_tripped") == 1
    reclaims = [f for f in world.fleet.open.values() if f.kind == "reclaim"]
    assert sorted(finding.severity for finding in reclaims) == ["notice", "warning"]

    world.servers.clear()
    kubernetes.request("DELETE", LEASE)
    restarted = world.serve(store=first.store, **options)
    await world.run(200)
    world.servers.clear()
    with_new_disk = world.serve(**options)
    await world.run(200)
    assert sizes() == [1, 1, 0]
    assert with_new_disk.codes() == ["breaker", "breaker"]

    await restarted.commands.reset_breaker()
    await world.until(lambda: with_new_disk.status().done)
    assert sizes() == [0, 1, 0]


async def test_workloads_that_unblock_a_waiting_request_go_first(namespace, world, sizes):
    wanted = {f"{namespace}/Deployment/b"}
    server = world.serve(breaker_workloads=1, unblocking=lambda *_: wanted)
    await world.until(lambda: server.status().done)
    assert sizes() == [1, 0, 2]


async def test_of_two_servers_only_one_acts(world, sizes):
    first, second = world.serve(breaker_workloads=2), world.serve(breaker_workloads=2)
    told = []
    world.fleet.on_finding.append(told.append)

    await world.run(300)

    assert not [each for each in told if "Stopped" in each.summary and each.resolved_at_ms]
    assert sizes() == [0, 1, 0]
    assert second.log() == []
    assert "holds the Lease" in second.status().paused
    assert (first.metric("enforcing"), second.metric("enforcing")) == (1, 0)


async def test_a_server_that_is_shut_down_hands_over_at_once(world):
    first, second = world.serve(), world.serve()
    running = asyncio.create_task(first.reclaimer.run())
    await eventually_async(lambda: first.status().paused is None)

    running.cancel()
    await asyncio.wait([running])
    await second.reclaimer.step()

    assert second.status().paused is None


async def test_a_server_that_wakes_after_another_took_over_does_not_act(objects, world):
    objects.deploy()
    first = world.serve()
    await world.until(lambda: first.status().announced)

    async def sleep_through_a_takeover(request):
        if b'stops\\":{\\"' in request.content and world.servers == [first]:
            world.servers.clear()
            second = world.serve()
            await world.until(lambda: second.status().paused is None)

    first.on_http("request", sleep_through_a_takeover)
    await world.until(lambda: first not in world.servers)

    assert (objects.replicas(), first.actions()) == (1, ["announced"])
    pages = [finding for finding in world.fleet.open.values() if "breaker" in finding.summary]
    assert pages == []
    world.servers[:] = [informing := world.serve(store=first.store, mode="inform")]
    await world.step()
    assert informing.actions() == ["announced", "cancelled"]
    assert informing.status().breaker.tripped_at_ms is None


async def test_kill_before_the_stop_leaves_acts_only_after_a_new_warning(objects, world, crash):
    objects.deploy(replicas=2)
    server = crash("request")

    await world.until(lambda: "cancelled" in server.actions())
    assert (objects.replicas(), objects.annotations()) == (2, {})
    assert server.status().breaker.reclaimed == 0

    await world.until(lambda: server.status().done)
    assert server.actions()[:4] == ["announced", "cancelled", "announced", "reclaimed"]


async def test_kill_after_the_stop_neither_acts_twice_nor_loses_the_undo(
    namespace, objects, world, crash
):
    objects.deploy(replicas=2)
    server = crash("response")
    stopped = objects.deployment()
    assert stopped["spec"]["replicas"] == 0

    await world.run(200)

    assert server.actions() == ["announced", "reclaimed", "breaker_tripped"]
    assert objects.deployment()["metadata"]["generation"] == stopped["metadata"]["generation"]
    await server.commands.undo(f"{namespace}/hog")
    objects.pods("hog", 2)


async def test_a_stop_whose_answer_is_lost_is_found_to_be_done(objects, world):
    objects.deploy()
    server = world.serve()

    async def lose_the_answer(response):
        if is_stop(response.request):
            raise ConnectionResetError

    server.on_http("response", lose_the_answer)
    await world.until(lambda: server.status().done)

    assert server.actions() == ["announced", "reclaimed", "breaker_tripped"]


async def test_a_disk_that_refuses_writes_stops_reclaiming_but_not_undo(namespace, objects, world):
    objects.deploy()
    server = world.serve()
    await world.until(lambda: server.status().announced)

    server.store.execute("PRAGMA query_only = ON")
    with pytest.raises(StoreError):
        await world.run(200)
    assert objects.replicas() == 1
    assert "free space" in server.status().paused

    server.store.execute("PRAGMA query_only = OFF")
    await world.until(lambda: server.status().done)
    server.store.execute("PRAGMA query_only = ON")
    await server.commands.undo(f"{namespace}/hog")
    assert objects.replicas() == 1
