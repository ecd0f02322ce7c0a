"""After a stop: reverts, undo, and what counts as saved."""

import json

import pytest

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.reclaim.savings import read_savings
from tests.reclaim.test_owner_kinds import a_cron_job
from tests.reclaim.world import GPU_USD_PER_HOUR
from tests.support.kubelet import HANDS_OFF

UNDO = "gpuwarden.io/reclaim-undo"
SNOOZE = "gpuwarden.io/snooze-until"


@pytest.fixture
def node(add_node):
    return add_node(gpus=2)


@pytest.fixture
async def server(node, objects, world):
    """A server that has just scaled `hog` from two replicas to none."""
    objects.deploy(replicas=2)
    server = world.serve(verify_seconds=600)
    await world.until(lambda: server.status().done)
    await server.commands.reset_breaker()
    objects.pods("hog", 0)
    return server


def news(world):
    return [f.summary for f in world.fleet.open.values() if f.kind == "reclaim"]


async def test_a_controller_that_scales_it_back_is_named_once_and_not_fought(
    namespace, objects, world, server
):
    objects.scale(2, by="argocd-controller")
    objects.pods("hog", 2)

    await world.run(300)

    (entry,) = server.log("reverted")
    assert "reverted by argocd-controller" in entry.reason
    assert server.log()[-1] == entry
    assert news(world) == [entry.reason]
    assert objects.replicas() == 2
    assert server.metric("released_gpu_seconds_total") == 0

    world.servers.clear()
    with_new_disk = world.serve()
    await world.until(with_new_disk.log)
    assert with_new_disk.codes() == ["reverted"]

    world.servers[:] = [server]
    await server.commands.snooze(f"{namespace}/hog", hours=0)
    await world.until(lambda: server.status().announced)


async def test_undo_needs_only_the_record_on_the_owner(namespace, objects, world, server):
    with_new_disk = world.serve(mode="inform")

    said = await with_new_disk.commands.undo(f"{namespace}/deployment/hog")

    assert "spec.replicas is 2 again" in said
    assert (objects.replicas(), list(objects.annotations())) == (2, [SNOOZE])
    await world.until(lambda: server.status().done[0].phase == "undone")
    with pytest.raises(UserError, match="has no undo record"):
        await server.commands.undo(f"{namespace}/hog")


async def test_undo_does_not_shorten_a_snooze(namespace, objects, server):
    await server.commands.snooze(f"{namespace}/hog", hours=720)
    snooze = objects.annotations()[SNOOZE]
    await server.commands.undo(f"{namespace}/hog")
    assert (objects.replicas(), objects.annotations()) == (2, {SNOOZE: snooze})


async def test_undo_resumes_the_jobs_of_a_cron_job_that_a_controller_has_resumed(
    kubernetes, namespace, node, objects, world
):
    a_cron_job(kubernetes, objects)
    objects.pods("hog", 2)
    server = world.serve()
    await world.until(lambda: server.status().done)
    objects.pods("hog", 0)
    resume = {"spec": {"suspend": False}}
    objects.call("PATCH", "batch/v1", "cronjobs/hog?fieldManager=argocd-controller", resume)
    await world.until(lambda: server.log("reverted"))
    with pytest.raises(UserError, match="still suspended"):
        await server.commands.snooze(f"{namespace}/hog", hours=0)

    said = await server.commands.undo(f"{namespace}/hog")

    assert "2 Jobs resumed" in said
    objects.pods("hog", 2)


@pytest.mark.parametrize("sizes", [[1], [1, 0]])
async def test_undo_leaves_what_someone_has_changed_since(namespace, objects, server, sizes):
    for replicas in sizes:
        objects.scale(replicas, by="kubectl")
    with pytest.raises(UserError, match=r"Nothing was restored: .* before which it was 2"):
        await server.commands.undo(f"{namespace}/hog")
    assert objects.replicas() == sizes[-1]


async def test_undo_refuses_a_record_that_it_cannot_trust(namespace, objects, server):
    record = json.loads(objects.annotations()[UNDO])
    for edit, complaint in (
        ({"version": 2}, "from a newer gpuwarden"),
        ({"before": {"a": 1}}, "is damaged"),
        ({"path": ["spec", "paused"]}, "names another field"),
        ({"uid": "copied-from-another"}, "has no undo record"),
    ):
        objects.mark({UNDO: json.dumps(record | edit)})
        with pytest.raises(UserError, match=complaint):
            await server.commands.undo(f"{namespace}/hog")
    assert objects.replicas() == 0


async def test_a_free_gpu_is_released_but_saves_only_once_its_node_is_gone(node, world, server):
    await world.run(180)
    assert server.metric("released_gpu_seconds_total") > 0
    assert server.metric("saved_usd_total") == 0

    world.removed.add(node)
    await world.until(lambda: server.metric("saved_usd_total"))
    assert server.metric("saved_usd_total") == pytest.approx(2 * GPU_USD_PER_HOUR / 60)

    await world.until(lambda: server.status().done[0].ended_at_ms, seconds=600)
    await world.run(120)
    (done,) = server.status().done
    savings = (await read_savings(server.store, 0, world.now_ms))[()]
    assert 2 * 8 / 60 <= savings.released_gpu_hours <= 2 * 10 / 60
    assert savings.released_gpu_hours == pytest.approx(done.released_gpu_hours, abs=1e-6)
    assert savings.saved_usd == pytest.approx(done.saved_usd, abs=1e-6)


async def test_another_idle_holder_saves_nothing(objects, world, server):
    objects.deploy("squatter", labels={})
    await world.run(240)
    assert server.metric("released_gpu_seconds_total") > 0
    assert server.metric("saved_usd_total") == 0


async def test_a_gpu_that_is_reclaimed_twice_counts_once(objects, world, server):
    objects.deploy("second", replicas=2)
    await world.until(lambda: len(server.status().done) == 2)
    objects.pods("second", 0)
    await world.run(120)
    before = server.metric("released_gpu_seconds_total")
    await world.run(60)
    assert server.metric("released_gpu_seconds_total") - before == pytest.approx(120)


async def test_a_pod_that_will_not_end_releases_nothing_and_is_named(node, objects, world):
    (pod,) = objects.deploy()
    objects.call("PATCH", "v1", f"pods/{pod}", {"metadata": {"annotations": {HANDS_OFF: "true"}}})
    server = world.serve()

    await world.until(lambda: server.log("not_released"), seconds=1300)

    assert pod in server.log("not_released")[0].reason
    assert server.metric("released_gpu_seconds_total") == 0
