"""When in doubt, nothing is touched."""

import pytest

from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from tests.reclaim.test_owner_kinds import a_cron_job
from tests.reclaim.world import OPT_IN, is_stop
from tests.support.processes import eventually

LONG_ENOUGH = 260
"""A workload with nothing in its favour is stopped sooner than this."""


@pytest.fixture(autouse=True)
def _node(add_node):
    add_node(gpus=3)


async def assert_untouched(world, objects, server, *codes, seconds=LONG_ENOUGH):
    generation = objects.deployment()["metadata"]["generation"]
    await world.run(seconds)
    assert objects.deployment()["metadata"]["generation"] == generation
    assert server.actions() == []
    assert set(codes) <= set(server.codes())


def budget(objects, selector, **limit):
    objects.create("policy/v1", "PodDisruptionBudget", "keep", {"selector": selector, **limit})
    path = "poddisruptionbudgets/keep"
    eventually(lambda: objects.call("GET", "policy/v1", path)["status"].get("currentHealthy"))


async def test_the_default_mode(namespace, objects, world):
    objects.deploy()
    server = world.serve(mode=ReclaimSettings().mode)
    requests = []

    async def note(request):
        requests.append(request)

    server.on_http("request", note)
    await assert_untouched(world, objects, server)
    assert requests == []
    answer = server.reclaimer.explain("default", f"{namespace}/Deployment/hog")
    assert [veto.code for veto in answer.vetoes] == ["mode"]


async def test_no_opt_in_is_logged_once(objects, world):
    objects.deploy(labels={})
    server = world.serve()
    await assert_untouched(world, objects, server)
    assert server.codes() == ["not_opted_in"]


async def test_an_opt_in_that_was_taken_off_a_deployment_but_stays_on_its_replica_set(
    objects, world
):
    objects.deploy(labels={})
    objects.mark(OPT_IN)
    eventually(lambda: "reapable" in str(objects.call("GET", "apps/v1", "replicasets")))
    server = world.serve()
    await world.until(lambda: server.status().announced)

    objects.mark(dict.fromkeys(OPT_IN))
    await world.until(lambda: len(server.actions()) > 1)

    assert (objects.replicas(), server.codes("cancelled")) == (1, ["not_opted_in"])


async def test_a_snooze_on_the_job_of_a_cron_job(kubernetes, objects, world):
    a_cron_job(kubernetes, objects)
    objects.pods("hog", 2)
    snooze = {"metadata": {"annotations": {"gpuwarden.io/snooze-until": "2199-01-01"}}}
    objects.call("PATCH", "batch/v1", "jobs/hog-2", snooze)
    server = world.serve()
    await world.until(server.log)
    assert (server.actions(), server.codes()) == ([], ["snoozed"])


async def test_one_busy_gpu_among_idle_ones(objects, world):
    world.activity[objects.deploy(replicas=3)[1]] = 0.8
    await assert_untouched(world, objects, world.serve(), "not_idle")


async def test_a_stuck_counter(objects, world):
    stuck = {"gpu_util_percent": 100.0, "power_watts": 68.0, "power_limit_watts": 70.0}
    world.readings[objects.deploy(replicas=2)[0]] = stuck
    await assert_untouched(world, objects, world.serve(), "not_idle")
    assert "telemetry_fault" in {finding.kind for finding in world.fleet.open.values()}


async def test_a_pending_pod_that_no_sample_shows(objects, world):
    objects.deploy(replicas=2, running=1, gpus=2)
    await assert_untouched(world, objects, world.serve(), "pending")


async def test_a_running_pod_that_no_sample_shows(objects, world):
    objects.deploy()
    await world.sample()
    world.frozen = True
    objects.scale(2, by="kubectl")
    objects.pods("hog", 2)
    await assert_untouched(world, objects, world.serve(), "no_sample")


async def test_a_disruption_budget_in_the_way(objects, world):
    objects.deploy(replicas=2)
    budget(objects, {"matchLabels": {"app": "hog"}}, minAvailable=1)
    server = world.serve()
    await assert_untouched(world, objects, server, "disruption_budget")
    assert "keep allows 1 disruption, and stopping would take 2" in server.log()[0].reason


async def test_two_workloads_cannot_both_spend_one_budget(objects, world):
    objects.deploy("a")
    objects.deploy("b")
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["a", "b"]}]}
    budget(objects, selector, minAvailable=1)
    server = world.serve()

    await world.until(lambda: "cancelled" in server.actions())

    assert server.codes("cancelled") == ["disruption_budget"]
    assert sorted([objects.replicas("a"), objects.replicas("b")]) == [0, 1]


async def test_a_stateful_set_whose_volumes_would_be_deleted(objects, world):
    policy = {"whenScaled": "Delete"}
    objects.replicated("StatefulSet", "hog", persistentVolumeClaimRetentionPolicy=policy)
    objects.pods("hog", 1)
    server = world.serve()
    await world.run(LONG_ENOUGH)
    assert (server.actions(), server.codes()) == ([], ["deletes_volumes"])


async def test_a_workload_of_another_cluster(objects, world):
    objects.deploy()
    await assert_untouched(world, objects, world.serve(cluster_name="elsewhere"))


async def test_yesterdays_findings_replayed(objects, world):
    objects.deploy()
    await world.run(LONG_ENOUGH)
    yesterday = [*world.fleet.open.values(), *world.fleet.nodes.values()]
    clock = [world.now_ms + 86_400_000]
    world.fleet = Fleet(lambda: clock[0])
    world.fleet.set_caught_up(True)
    server = world.serve()

    for _ in range(LONG_ENOUGH // 10):
        for record in yesterday:
            world.fleet.apply(record)
        await server.reclaimer.step()
        clock[0] += 10_000

    assert (server.actions(), server.codes()) == ([], ["stale"])
    assert (objects.replicas(), objects.annotations()) == (1, {})


async def test_a_warning_that_does_not_arrive_starts_no_grace(objects, world):
    objects.deploy()
    server = world.serve()

    async def lose_events(request):
        if request.url.path.endswith("/events") and "dryRun" not in request.url.params:
            raise ConnectionResetError

    server.on_http("request", lose_events)
    await world.run(LONG_ENOUGH)

    assert (server.actions(), server.codes()) == ([], ["kubernetes"])
    assert (objects.replicas(), objects.annotations()) == (1, {})


class TestAfterTheWarning:
    @pytest.fixture
    async def server(self, objects, world):
        objects.deploy()
        server = world.serve()
        await world.until(lambda: server.status().announced)
        assert "will stop" in objects.annotations()["gpuwarden.io/reclaim-warning"]
        return server

    async def assert_called_off(self, world, objects, server, code):
        await world.until(lambda: "cancelled" in server.actions(), seconds=1000)
        assert server.codes("cancelled") == [code]
        assert "reclaimed" not in server.actions()
        assert objects.replicas() == 1
        assert "gpuwarden.io/reclaim-warning" not in objects.annotations()
        assert len(objects.events("ReclaimCancelled")) == 1

    async def test_one_sample_of_work_though_the_mean_stays_low(self, objects, world, server):
        world.activity["hog"] = 0.1
        await world.sample()
        world.activity.clear()
        assert [d.verdict for _, d in world.fleet.devices() if d.holdings] == ["idle"]
        await self.assert_called_off(world, objects, server, "active")

    async def test_work_that_begins_during_the_last_check(self, objects, world, server):
        async def work_when_the_stop_is_counted(request):
            if b'stops\\":{\\"' in request.content and not world.activity:
                world.activity["hog"] = 0.1
                await world.sample()

        server.on_http("request", work_when_the_stop_is_counted)
        await self.assert_called_off(world, objects, server, "active")
        assert server.status().breaker.reclaimed == 0

    async def test_a_new_owner_under_the_old_name(self, objects, world, server):
        world.frozen = True
        objects.call("DELETE", "apps/v1", "deployments/hog")
        objects.pods("hog", 0)
        objects.deploy()
        await self.assert_called_off(world, objects, server, "replaced")

    async def test_an_opt_out_that_the_samples_do_not_show_yet(self, objects, world, server):
        objects.mark(dict.fromkeys(OPT_IN, "false"))
        await self.assert_called_off(world, objects, server, "not_opted_in")

    @pytest.mark.parametrize("until", ["2199-01-01T00:00:00Z", "next week"])
    async def test_a_snooze_annotation(self, objects, world, server, until):
        objects.mark({"gpuwarden.io/snooze-until": until})
        await self.assert_called_off(world, objects, server, "snoozed")

    async def test_a_snooze_only_postpones(self, namespace, objects, world, server):
        await server.commands.snooze(f"{namespace}/hog", hours=0.05)
        snoozed_at_ms = world.now_ms
        await self.assert_called_off(world, objects, server, "snoozed")
        await world.until(lambda: server.status().done)
        assert server.status().done[0].announced_at_ms >= snoozed_at_ms + 180_000

    async def test_a_snooze_ends_though_the_replica_set_keeps_a_copy(
        self, namespace, objects, world, server
    ):
        await server.commands.snooze(f"{namespace}/hog", hours=9)
        eventually(lambda: "snooze-until" in str(objects.call("GET", "apps/v1", "replicasets")))
        await server.commands.snooze(f"{namespace}/hog", hours=0)
        await world.until(lambda: server.status().announced)

    async def test_an_edit_between_the_last_check_and_the_stop(self, objects, world, server):
        async def opt_out_just_in_time(request):
            if is_stop(request):
                objects.mark(dict.fromkeys(OPT_IN, "false"))

        server.on_http("request", opt_out_just_in_time)
        await self.assert_called_off(world, objects, server, "not_opted_in")
        assert server.status().breaker.tripped_at_ms is None

    async def test_a_worker_that_falls_behind(self, objects, world, server):
        """The last state is idle and recent, but from before the grace ended."""
        await world.run(50)
        for seconds in (20, 60, 1000):
            world.pipeline.driver.now_ms += seconds * 1000
            await server.reclaimer.step()
        assert server.actions() == ["announced", "cancelled"]
        assert "lapsed" in server.log("cancelled")[0].reason
        assert (objects.replicas(), objects.annotations()) == (1, {})

    async def test_holders_that_cannot_be_told_make_it_wait(self, objects, world, server):
        world.readings["hog"] = {"holders": None}
        await world.run(180)
        assert server.actions() == ["announced"]
        world.readings.clear()
        await world.until(lambda: objects.replicas() == 0)

    async def test_a_restart_into_inform_mode(self, objects, world, server):
        world.servers.clear()
        informing = world.serve(store=server.store, mode="inform")
        await self.assert_called_off(world, objects, informing, "mode")
