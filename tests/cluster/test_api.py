"""The shared Kubernetes wrapper, against a real API server."""

import pytest

from gpuwarden_common.kubernetes.api import EVENTS, NODES, PODS, KubernetesApi, api_errors
from gpuwarden_common.kubernetes.errors import Conflict, KubernetesError, Unavailable
from gpuwarden_common.kubernetes.events import event_body
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_schemas import Workload


@pytest.fixture
async def api(kubernetes):
    async with KubernetesSettings(str(kubernetes.kubeconfig)).client() as client:
        yield KubernetesApi(client)


def event(namespace, note):
    pod = Workload(kind="Pod", name="train", namespace=namespace, api_version="v1")
    words = {"reason": "Test", "action": "Test", "controller": "test", "instance": "test"}
    return event_body("test", pod, "", at_ms=1000, warning=True, note=note, **words)


async def test_a_node_is_patched_only_as_it_was_read(api, add_node):
    name = add_node()
    seen = await api.get(NODES, "", name)
    cordoned = await api.merge(NODES, "", name, {"spec": {"unschedulable": True}})
    assert cordoned["spec"]["unschedulable"]
    with pytest.raises(Conflict, match=f"Cannot change Node {name}: "):
        await api.patch(NODES, seen, {"spec": {"unschedulable": False}})
    assert await api.get(PODS, "default", "absent") is None


async def test_a_long_note_is_cut_and_a_repeated_event_is_a_conflict(api, namespace):
    created = await api.create(EVENTS, event(namespace, "é" * 2000))
    assert created["note"] == "é" * 510 + "..."
    with pytest.raises(Conflict):
        await api.create(EVENTS, event(namespace, "again"))


async def test_a_namespace_that_is_being_deleted_is_told_by_its_code(api, kubernetes):
    metadata = {"generateName": "ending-", "finalizers": ["example.com/keep"]}
    namespaces = await api.discover("v1", "Namespace")
    name = (await api.create(namespaces, {"metadata": metadata}))["metadata"]["name"]
    kubernetes.request("DELETE", f"/api/v1/namespaces/{name}")
    # Admission reads namespaces from a cache, which may lag behind the deletion.
    with pytest.raises(KubernetesError) as refused:
        while True:
            await api.create(EVENTS, event(name, "late"), dry_run=True)
    assert (refused.value.status, "NamespaceTerminating" in refused.value.causes) == (403, True)


def test_a_token_in_a_library_error_is_left_out():
    with pytest.raises(Unavailable) as failed, api_errors("read it"):
        raise ValueError("Illegal header value Bearer hunter2")
    assert str(failed.value) == "Cannot read it: Kubernetes does not answer (Illegal header value)."
