"""What release 1.0 wrote on Kubernetes objects still acts."""

import pytest

from tests.reclaim.conftest import Objects
from tests.reclaim.world import World
from tests.release.samples import V1, read_json

UNDO = "gpuwarden.io/reclaim-undo"


@pytest.fixture
async def world(kubernetes, namespace):
    world = World(kubernetes.kubeconfig, kubernetes.kubeconfig, namespace)
    yield world
    await world.close()


async def test_the_undo_record_restores_the_replicas(kubernetes, namespace, world):
    objects = Objects(kubernetes, namespace)
    uid = objects.replicated("Deployment", "hog", replicas=1)["metadata"]["uid"]
    # Kubernetes chooses UIDs, so the record must be pointed at this Deployment.
    stored_uid = read_json("undo-annotation.json")["uid"]
    record = (V1 / "undo-annotation.json").read_text().strip().replace(stored_uid, uid)
    stop = {"metadata": {"annotations": {UNDO: record}}, "spec": {"replicas": 0}}
    objects.call("PATCH", "apps/v1", "deployments/hog?fieldManager=gpuwarden", stop)

    await world.serve(mode="inform").commands.undo(f"{namespace}/deployment/hog")

    assert objects.replicas() == 2
    assert UNDO not in objects.annotations()


async def test_the_breaker_on_the_lease_stays_tripped(kubernetes, namespace, world):
    annotations = {"gpuwarden.io/breaker": (V1 / "breaker-annotation.json").read_text().strip()}
    Objects(kubernetes, namespace).create(
        "coordination.k8s.io/v1", "Lease", "gpuwarden-reclaim", {}, annotations=annotations
    )
    tripped_at_ms = read_json("breaker-annotation.json")["tripped_at_ms"]
    world.now_ms = world.pipeline.driver.now_ms = tripped_at_ms + 60_000
    server = world.serve(lease_namespace=namespace)

    await world.step()

    breaker = server.status().breaker
    assert (breaker.tripped_at_ms, breaker.reclaimed) == (tripped_at_ms, 1)
