"""Each kind of owner is warned, stopped so that it stays stopped, and restored."""

import json

import pytest

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.reclaim.savings import read_savings
from gpuwarden_sinks.reclaim.settings import OwnerKind
from tests.reclaim.world import GPU_USD_PER_HOUR, OPT_IN
from tests.support.manifests import gpu_pod
from tests.support.processes import eventually

STOPPED = "kubeflow-resource-stopped"


def job_spec(objects, app):
    return {"template": objects.template(app, spec={"restartPolicy": "Never"})}


def a_deployment(kubernetes, objects):
    objects.replicated("Deployment", "hog", 2)


def a_stateful_set(kubernetes, objects):
    objects.replicated("StatefulSet", "hog", 2)


def a_replica_set(kubernetes, objects):
    objects.replicated("ReplicaSet", "hog", 2)


def a_job(kubernetes, objects):
    objects.create("batch/v1", "Job", "hog", job_spec(objects, "hog") | {"parallelism": 2})


def a_cron_job(kubernetes, objects):
    spec = {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": job_spec(objects, "hog")}}
    cron_job = objects.create("batch/v1", "CronJob", "hog", spec)
    for name in ("hog-1", "hog-2"):
        objects.create("batch/v1", "Job", name, job_spec(objects, "hog"), cron_job)


def a_notebook(kubernetes, objects):
    """Returns Kubeflow's controller in small: the annotation decides the StatefulSet's size."""
    kubernetes.install_crd("kubeflow.org", "v1", "Notebook")
    objects.replicated(
        "StatefulSet", "hog", 2, objects.create("kubeflow.org/v1", "Notebook", "hog", {})
    )

    def reconcile():
        notebook = objects.call("GET", "kubeflow.org/v1", "notebooks/hog")
        replicas = 0 if STOPPED in notebook["metadata"].get("annotations", {}) else 2
        objects.call("PATCH", "apps/v1", "statefulsets/hog", {"spec": {"replicas": replicas}})

    return reconcile


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("Deployment", a_deployment),
        ("StatefulSet", a_stateful_set),
        ("ReplicaSet", a_replica_set),
        ("Job", a_job),
        ("CronJob", a_cron_job),
        ("Notebook", a_notebook),
    ],
)
async def test_an_idle_workload_gives_way_to_a_pending_pod_until_it_is_undone(
    kubernetes, namespace, add_node, objects, world, kind, make
):
    add_node(gpus=2)
    reconcile = make(kubernetes, objects) or (lambda: None)
    objects.pods("hog", 2)
    kubernetes.client.create(gpu_pod("next", namespace, labels={"app": "next"}))
    world.activity["next"] = 0.9
    server = world.serve()

    await world.until(lambda: server.status().announced)
    (warned,) = server.status().announced
    assert (warned.workload.kind, warned.gpus, warned.cost_usd_per_hour) == (kind, 2, 1.052)
    events = objects.events("ReclaimAnnounced")
    assert sorted(event["regarding"]["kind"] for event in events) == sorted([kind, "Pod", "Pod"])
    assert all("cannot bring back lost progress" in event["note"] for event in events)

    await world.until(lambda: server.status().done)
    assert server.status().done[0].reclaimed_at_ms >= warned.announced_at_ms + 60_000
    reconcile()
    objects.pods("hog", 0)
    objects.pods("next", 1)
    await world.until(lambda: server.metric("saved_usd_total"))
    objects.pods("hog", 0)

    # Two GPUs are released, and one of them has found work for a minute.
    by_team_and_model = await read_savings(server.store, 0, world.now_ms, ["team", "model"])
    savings = by_team_and_model["vision", "Tesla T4"]
    assert savings.saved_usd == pytest.approx(GPU_USD_PER_HOUR / 60, abs=1e-6)
    assert server.metric("saved_usd_total") == pytest.approx(GPU_USD_PER_HOUR / 60)
    released = server.metric("released_gpu_seconds_total")
    assert savings.released_gpu_hours == pytest.approx(released / 3600, abs=1e-6)
    await world.run(60)
    assert server.metric("released_gpu_seconds_total") - released == pytest.approx(120)
    assert server.metric("saved_usd_total") == pytest.approx(2 * GPU_USD_PER_HOUR / 60)

    objects.call("DELETE", "v1", "pods/next")
    await server.commands.undo(f"{namespace}/hog")
    reconcile()
    objects.pods("hog", 2)
    await server.commands.reset_breaker()
    await world.until(lambda: "snoozed" in server.codes())
    assert [a for a in server.actions() if "breaker" not in a] == [
        "announced",
        "reclaimed",
        "undone",
    ]


@pytest.mark.parametrize(
    ("api_version", "kind", "spec", "stopped"),
    [
        ("jobset.x-k8s.io/v1alpha2", "JobSet", {}, {"suspend": True}),
        ("ray.io/v1", "RayCluster", {"suspend": False}, {"suspend": True}),
        ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"replicas": 3}, {"replicas": 0}),
        ("serving.kserve.io/v1beta1", "InferenceService", {}, {}),
        (
            "kubeflow.org/v1",
            "PyTorchJob",
            {"runPolicy": {"backoffLimit": 1}},
            {"runPolicy": {"backoffLimit": 1, "suspend": True}},
        ),
        ("test.gpuwarden.io/v1", "Trainer", {"state": "on"}, {"state": "off"}),
    ],
)
async def test_a_custom_resource_gets_its_own_kind_of_stop_and_nothing_else(
    kubernetes, namespace, add_node, objects, world, api_version, kind, spec, stopped
):
    add_node(gpus=1)
    kubernetes.install_crd(*api_version.split("/"), kind)
    objects.replicated("Deployment", "hog", 1, objects.create(api_version, kind, "hog", spec))
    objects.pods("hog", 1)
    trainer = OwnerKind("test.gpuwarden.io/v1", "Trainer", "trainers", "off", "spec.state")
    server = world.serve(owners=(trainer,))

    def read():
        body = objects.call("GET", api_version, f"{kind.lower()}s/hog")
        return body["spec"], dict(body["metadata"]["annotations"])

    await world.until(lambda: server.status().done)
    now, annotations = read()
    assert now == stopped
    assert json.loads(annotations.pop("gpuwarden.io/reclaim-undo"))["version"] == 1
    assert annotations == ({"serving.kserve.io/stop": "true"} if kind == "InferenceService" else {})
    assert objects.replicas() == 1

    await server.commands.undo(f"{namespace}/{kind}/hog")
    now, annotations = read()
    assert (now, list(annotations)) == (spec, ["gpuwarden.io/snooze-until"])


async def test_a_pod_with_no_controller_is_evicted_and_cannot_be_restored(
    kubernetes, namespace, add_node, objects, world
):
    add_node(gpus=1)
    labels = {"app": "hog", "gpu-cost.io/reapable": "true"}
    kubernetes.client.create(gpu_pod("hog", namespace, labels=labels))
    objects.pods("hog", 1)
    server = world.serve()

    await world.until(lambda: server.status().announced)
    objects.pods("hog", 1)
    await world.until(lambda: server.status().done)

    eventually(lambda: not objects.call("GET", "v1", "pods")["items"])
    with pytest.raises(UserError, match="evicted pod cannot be restored"):
        await server.commands.undo(f"{namespace}/hog")


async def test_an_unknown_kind_is_reported_and_left_alone(kubernetes, add_node, objects, world):
    add_node(gpus=1)
    kubernetes.install_crd("test.gpuwarden.io", "v1", "Job")
    owner = objects.create("test.gpuwarden.io/v1", "Job", "hog", {}, labels=OPT_IN)
    objects.replicated("Deployment", "hog", 1, owner)
    objects.pods("hog", 1)
    server = world.serve()

    await world.run(240)

    (entry,) = server.log()
    assert (entry.code, "reclaim.owners" in entry.reason) == ("unknown_kind", True)
    assert objects.call("GET", "test.gpuwarden.io/v1", "jobs/hog") == owner
    assert objects.replicas() == 1


async def test_nobody_is_warned_of_a_stop_that_would_do_nothing(add_node, objects, world):
    add_node(gpus=1)
    objects.deploy()
    server = world.serve(owners=(OwnerKind("apps/v1", "Deployment", "deployments", 0, "spec.x"),))

    await world.until(server.log)

    assert "ignores spec.x" in server.log()[0].reason
    assert objects.annotations() == {}
