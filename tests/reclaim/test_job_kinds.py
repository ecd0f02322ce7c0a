"""Jobs that Kueue has admitted, RayJobs and TrainJobs, under the chart's own rights."""

import json

import pytest

from gpuwarden_common.kubernetes.api import KubernetesApi, json_resource
from gpuwarden_common.kubernetes.errors import KubernetesError
from tests.reclaim.test_owner_kinds import job_spec
from tests.support.job_kinds import KUEUE, conditions, install
from tests.support.processes import eventually_async

UNDO = "gpuwarden.io/reclaim-undo"


def admitted_job(kubernetes, objects, owner=None):
    install(kubernetes, KUEUE, "Workload")
    labels = {"kueue.x-k8s.io/queue-name": "main"}
    job = objects.create("batch/v1", "Job", "hog", job_spec(objects, "hog"), owner, labels=labels)
    spec = {"queueName": "main", "podSets": [{"name": "main", "template": objects.template("hog")}]}
    objects.create(KUEUE, "Workload", "job-hog", spec, job)
    objects.call("PATCH", KUEUE, "workloads/job-hog/status", conditions(Admitted="True"))
    objects.pods("hog", 1)


def is_active(objects):
    return objects.call("GET", KUEUE, "workloads/job-hog")["spec"]["active"]


def act_as_kueue(objects):
    patch = {"spec": {"suspend": not is_active(objects)}}
    objects.call("PATCH", "batch/v1", "jobs/hog?fieldManager=kueue", patch)


@pytest.fixture
async def stopped(kubernetes, add_node, objects, world):
    add_node(gpus=1)
    admitted_job(kubernetes, objects)
    server = world.serve()
    await world.until(lambda: server.status().done)
    return server


async def test_a_kueue_job_is_stopped_and_undone_through_its_workload(
    namespace, objects, world, stopped
):
    job = objects.call("GET", "batch/v1", "jobs/hog")
    assert (is_active(objects), job["spec"]["suspend"]) == (False, False)
    undo = json.loads(job["metadata"]["annotations"][UNDO])
    assert (undo["version"], undo["path"], undo["before"]) == (1, ["spec", "active"], True)
    await world.run(70)
    assert stopped.status().stopped, "A job that Kueue has yet to suspend is not a revert."
    act_as_kueue(objects)
    objects.pods("hog", 0)

    assert "1 Workload back in Kueue's queue" in await stopped.commands.undo(f"{namespace}/hog")
    job = objects.call("GET", "batch/v1", "jobs/hog")
    assert (is_active(objects), job["spec"]["suspend"]) == (True, True)
    assert list(job["metadata"]["annotations"]) == ["gpuwarden.io/snooze-until"]


async def test_activating_the_workload_again_is_a_revert(objects, world, stopped):
    act_as_kueue(objects)
    objects.call("PATCH", KUEUE, "workloads/job-hog?fieldManager=ada", {"spec": {"active": True}})
    await world.until(lambda: not stopped.status().stopped)
    (done,) = stopped.status().done
    assert (done.phase, done.brought_back_by) == ("reverted", "ada")


async def test_the_server_may_change_nothing_else_of_a_workload(namespace, stopped):
    async def is_refused():
        kind, patch = json_resource(KUEUE, "Workload", "workloads"), {"spec": {"priority": 9}}
        try:
            await KubernetesApi(stopped.client).merge(
                kind, namespace, "job-hog", patch, dry_run=True
            )
        except KubernetesError as error:
            return "nothing of a Workload but spec.active" in str(error)

    await eventually_async(is_refused)


async def test_a_failed_deactivation_leaves_no_undo_record(kubernetes, add_node, objects, world):
    add_node(gpus=1)
    admitted_job(kubernetes, objects)
    server = world.serve()

    async def change_it_first(request):
        if b'"active":false' in request.content and "dryRun" not in request.url.params:
            objects.call("PATCH", KUEUE, "workloads/job-hog", {"spec": {"priority": 5}})

    server.on_http("request", change_it_first)
    await world.until(lambda: "cancelled" in server.actions())
    job = objects.call("GET", "batch/v1", "jobs/hog")
    assert is_active(objects) and UNDO not in job["metadata"].get("annotations", {})


async def test_a_cron_job_is_suspended_and_its_kueue_job_deactivated(
    kubernetes, namespace, add_node, objects, world
):
    add_node(gpus=1)
    spec = {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": job_spec(objects, "hog")}}
    admitted_job(kubernetes, objects, objects.create("batch/v1", "CronJob", "hog", spec))
    server = world.serve()

    def state():
        paths = "cronjobs/hog", "jobs/hog"
        specs = (objects.call("GET", "batch/v1", path)["spec"] for path in paths)
        return *(spec["suspend"] for spec in specs), is_active(objects)

    await world.until(lambda: server.status().done)
    assert state() == (True, False, False)
    await server.commands.undo(f"{namespace}/CronJob/hog")
    assert state() == (False, False, True)


@pytest.mark.parametrize(
    ("kind", "spec", "state", "refusal"),
    [
        ("TrainJob", {"runtimeRef": {"name": "torch"}, "suspend": False}, "", None),
        ("RayJob", {"shutdownAfterJobFinishes": True}, "Running", None),
        ("RayJob", {}, "Running", "only if it has shutdownAfterJobFinishes"),
        ("RayJob", {"shutdownAfterJobFinishes": True}, "Complete", "a RayJob that is Complete"),
    ],
)
async def test_a_job_is_suspended_only_if_its_operator_would_obey(
    kubernetes, namespace, add_node, objects, world, kind, spec, state, refusal
):
    add_node(gpus=1)
    api_version = "ray.io/v1" if kind == "RayJob" else "trainer.kubeflow.org/v1alpha1"
    install(kubernetes, api_version, kind)
    objects.replicated("Deployment", "hog", 1, objects.create(api_version, kind, "hog", spec))
    path = f"{kind.lower()}s/hog"
    objects.call("PATCH", api_version, f"{path}/status", {"status": {"jobDeploymentStatus": state}})
    objects.pods("hog", 1)
    server = world.serve()

    await world.until(lambda: server.status().done or server.log("refused"))
    if refusal:
        assert refusal in server.log()[0].reason
    else:
        assert objects.call("GET", api_version, path)["spec"] == spec | {"suspend": True}
        await server.commands.undo(f"{namespace}/hog")
    assert objects.call("GET", api_version, path)["spec"] == spec
