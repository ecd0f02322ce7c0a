"""A CronJob's stop takes several writes, and others write in between."""

import itertools

import pytest

from gpuwarden_sinks.server.store import Store
from tests.reclaim.test_owner_kinds import a_cron_job
from tests.reclaim.world import is_stop

SUSPEND, RESUME = b'"suspend":true', b'"suspend":false'


@pytest.fixture(autouse=True)
def _cron_job(kubernetes, add_node, objects):
    add_node(gpus=2)
    a_cron_job(kubernetes, objects)
    objects.pods("hog", 2)


def suspended(objects):
    paths = ("cronjobs/hog", "jobs/hog-1", "jobs/hog-2")
    return [objects.call("GET", "batch/v1", path)["spec"]["suspend"] for path in paths]


def job_of(request, change):
    """Return the path of the Job to which a request makes this change, if it does."""
    _, found, name = request.url.path.partition("/jobs/")
    return f"jobs/{name}" if found and change in request.content else None


@pytest.fixture
def write_status(objects):
    counter = itertools.count()

    def write(path):
        news = {"conditions": [{"type": f"Tested{next(counter)}", "status": "True"}]}
        if path.startswith("cronjobs"):
            news = {"lastSuccessfulTime": f"2020-01-01T00:00:{next(counter):02}Z"}
        objects.call("PATCH", "batch/v1", f"{path}/status", {"status": news})

    return write


async def test_status_updates_hinder_neither_the_stop_nor_its_undo(
    namespace, objects, world, write_status
):
    server, raced = world.serve(), []

    async def get_in_first_twice(request):
        for change in (SUSPEND, RESUME):
            if (job := job_of(request, change)) and raced.count((job, change)) < 2:
                raced.append((job, change))
                write_status(job)
                write_status("cronjobs/hog")

    server.on_http("request", get_in_first_twice)
    await world.until(lambda: server.status().done)
    assert (server.actions()[:2], suspended(objects)) == (["announced", "reclaimed"], [True] * 3)

    await server.commands.undo(f"{namespace}/hog")
    assert (suspended(objects), len(raced)) == ([False] * 3, 8)


async def test_a_new_status_of_the_owner_has_every_check_made_again(objects, world, write_status):
    server, stops = world.serve(), []

    async def get_in_first(request):
        if is_stop(request):
            stops.append(world.now_ms)
            if len(stops) == 1:
                write_status("cronjobs/hog")

    server.on_http("request", get_in_first)
    await world.until(lambda: server.status().done)

    assert stops[0] < stops[1]
    assert (server.actions()[:2], suspended(objects)) == (["announced", "reclaimed"], [True] * 3)


@pytest.mark.parametrize(
    "edit",
    [{"spec": {"parallelism": 2}}, {"metadata": {"labels": {"gpuwarden.io/reapable": "false"}}}],
    ids=["spec", "opt-out"],
)
async def test_an_edit_of_a_job_has_the_rest_put_back(objects, world, edit):
    server = world.serve()

    async def edit_the_second_job(request):
        if job_of(request, SUSPEND) == "jobs/hog-2":
            objects.call("PATCH", "batch/v1", "jobs/hog-2", edit)

    server.on_http("request", edit_the_second_job)
    await world.until(lambda: "cancelled" in server.actions())

    assert suspended(objects) == [False] * 3


async def test_a_roll_back_that_fails_is_tried_again_even_after_a_restart(objects, world, tmp_path):
    disk = tmp_path / "server.sqlite"
    server, attempts = world.serve(store=Store(disk)), []

    async def lose_the_second_job_and_the_roll_back(request):
        if job_of(request, RESUME):
            attempts.append(world.now_ms)
        if job_of(request, RESUME) or job_of(request, SUSPEND) == "jobs/hog-2":
            raise ConnectionResetError

    server.on_http("request", lose_the_second_job_and_the_roll_back)
    await world.until(lambda: len(set(attempts)) == 3)
    assert suspended(objects) == [True, True, False]
    assert [reclaim.phase for reclaim in server.status().announced] == ["stopping"]

    world.servers.clear()
    server.store.close()
    restarted = world.serve(store=Store(disk))
    await world.until(lambda: "cancelled" in restarted.actions())
    assert suspended(objects) == [False] * 3
    assert restarted.status().breaker.reclaimed == 0
