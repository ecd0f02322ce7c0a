import pytest

from tests.reclaim.world import OPT_IN, World
from tests.support.chart import chart_account
from tests.support.manifests import gpu_deployment, pod_template

LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/gpuwarden-reclaim"


@pytest.fixture(scope="session")
def reclaimer_kubeconfig(kubernetes):
    """The one source of the reclaimer's credentials: the chart's own ServiceAccount."""
    trainer = {"api_version": "test.gpuwarden.io/v1", "kind": "Trainer", "plural": "trainers"}
    owners = [trainer | {"field": "spec.state", "value": "off"}]
    return chart_account(kubernetes, "server", reclaim={"mode": "enforce", "owners": owners})


@pytest.fixture
async def world(kubernetes, namespace, reclaimer_kubeconfig):
    world = World(kubernetes.kubeconfig, reclaimer_kubeconfig, namespace)
    yield world
    await world.close()
    kubernetes.request("DELETE", LEASE)


class Objects:
    """The test's namespace as plain JSON, through an administrator's eyes."""

    def __init__(self, kubernetes, namespace):
        self._kubernetes = kubernetes
        self._namespace = namespace

    def call(self, method, api_version, path, body=None):
        root = f"/{'apis' if '/' in api_version else 'api'}/{api_version}"
        answer = self._kubernetes.request(
            method, f"{root}/namespaces/{self._namespace}/{path}", body
        )
        assert answer.status < 300, answer.text
        return answer.json()

    def create(self, api_version, kind, name, spec, owner=None, plural="", **metadata):
        if owner:
            reference = {key: owner[key] for key in ("apiVersion", "kind")}
            reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
            metadata["ownerReferences"] = [reference | {"controller": True}]
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}}
        return self.call("POST", api_version, plural or f"{kind.lower()}s", body | {"spec": spec})

    def template(self, app, **options):
        return pod_template(self._namespace, labels={"app": app, **OPT_IN}, **options)

    def replicated(self, kind, name, replicas=1, owner=None, **spec):
        spec |= {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
        return self.create("apps/v1", kind, name, spec | {"template": self.template(name)}, owner)

    def deploy(self, name="hog", replicas=1, running=None, labels=OPT_IN, **options):
        deployment = gpu_deployment(
            name, self._namespace, replicas=replicas, labels=labels, **options
        )
        self._kubernetes.client.create(deployment)
        return self.pods(name, replicas if running is None else running)

    def pods(self, app, count):
        found = self._kubernetes.running_pods(self._namespace, count, {"app": app})
        return [pod.metadata.name for pod in found]

    def deployment(self, name="hog"):
        return self.call("GET", "apps/v1", f"deployments/{name}")

    def replicas(self, name="hog"):
        return self.deployment(name)["spec"]["replicas"]

    def annotations(self, name="hog"):
        annotations = self.deployment(name)["metadata"].get("annotations", {})
        return {key: text for key, text in annotations.items() if key.startswith("gpuwarden.io/")}

    def mark(self, annotations, name="hog"):
        patch = {"metadata": {"annotations": annotations}}
        self.call("PATCH", "apps/v1", f"deployments/{name}", patch)

    def scale(self, replicas, by, name="hog"):
        path = f"deployments/{name}/scale?fieldManager={by}"
        self.call("PATCH", "apps/v1", path, {"spec": {"replicas": replicas}})

    def events(self, reason):
        events = self.call("GET", "events.k8s.io/v1", "events")["items"]
        return [event for event in events if event["reason"] == reason]


@pytest.fixture
def objects(kubernetes, namespace):
    return Objects(kubernetes, namespace)
