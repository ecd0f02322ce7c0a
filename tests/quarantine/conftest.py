import pytest

from gpuwarden_common.kubernetes.api import KubernetesApi
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_sinks.actions.lease import Lease
from gpuwarden_sinks.quarantine.kubernetes import CONDITION, MARK, KubernetesNodes
from gpuwarden_sinks.quarantine.settings import LEASE_NAME
from tests.quarantine.world import ALL_STEPS, World
from tests.support.chart import chart_account

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{LEASE_NAME}"


@pytest.fixture(scope="session")
def quarantine_kubeconfig(kubernetes):
    """The one source of the server's credentials: the chart's own ServiceAccount."""
    return chart_account(kubernetes, "server", quarantine=ALL_STEPS)


@pytest.fixture
async def world(kubernetes, quarantine_kubeconfig):
    """`world.hooks` has the HTTP hooks of the latest server, by `request` and `response`."""
    clients = []

    def connect():
        clients.append(client := KubernetesSettings(str(quarantine_kubeconfig)).client())
        world.hooks = client._client._client.event_hooks
        api = KubernetesApi(client)
        return KubernetesNodes(api), Lease(api, "kube-system", LEASE_NAME, world.fleet.now_ms)

    yield (world := World(connect))
    for client in clients:
        await client.close()
    kubernetes.request("DELETE", LEASE)


class Admin:
    """Nodes through an administrator's eyes."""

    def __init__(self, kubernetes):
        self._kubernetes = kubernetes

    def marks(self, name):
        node = self._kubernetes.request("GET", f"/api/v1/nodes/{name}").json()
        found = {
            "cordoned": node["spec"].get("unschedulable"),
            "annotated": MARK in node["metadata"].get("annotations", {}),
            "condition": CONDITION in [each["type"] for each in node["status"]["conditions"]],
        }
        return {mark for mark, present in found.items() if present}

    def patch(self, name, change):
        answer = self._kubernetes.request("PATCH", f"/api/v1/nodes/{name}", change)
        assert answer.status == 200, answer.text

    def cordon(self, name, cordoned=True):
        self.patch(name, {"spec": {"unschedulable": cordoned}})


@pytest.fixture
def admin(kubernetes):
    return Admin(kubernetes)
