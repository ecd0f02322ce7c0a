"""The chart with a Prometheus: one pod, or with Kafka one agent for the whole fleet."""

import tomllib

import msgspec

from gpuwarden_cli.config.settings import Settings
from tests.deploy.test_cluster import helm  # noqa: F401
from tests.support.chart import CHART, REQUIRED, pod_templates, render
from tests.support.manifests import gpu_pod
from tests.support.processes import eventually

ONE_POD = (REQUIRED[0], "--set=settings.prometheus.url=http://127.0.0.1:1")


def test_one_pod_runs_at_the_restricted_level_and_grows_into_kafka_with_its_volume(
    kubernetes,
    namespace,
    add_node,
    helm,  # noqa: F811
):
    def has_the_cluster_agents_rights():
        user = f"system:serviceaccount:{namespace}:gpuwarden-server"
        spec = {"user": user, "resourceAttributes": {"resource": "nodepools", "verb": "watch"}}
        spec["resourceAttributes"]["group"] = "karpenter.sh"
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return kubernetes.request("POST", path, {"spec": spec}).json()["status"]["allowed"]

    add_node(labels={"nvidia.com/gpu.present": "true"})
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    kubernetes.request("PATCH", f"/api/v1/namespaces/{namespace}", level)
    path, plain = f"/api/v1/namespaces/{namespace}/pods?dryRun=All", gpu_pod("plain", namespace)
    eventually(lambda: "PodSecurity" in kubernetes.request("POST", path, plain.to_dict()).text)

    notes = helm("install", CHART, *ONE_POD)
    assert "gpuwarden-server-0 -- gpuwarden doctor" in notes
    assert "and waste to owners with settings.owners.\n" in notes
    (pod,) = kubernetes.running_pods(namespace)
    assert pod.spec.containers[0].args[0] == "run"
    eventually(has_the_cluster_agents_rights)

    helm("upgrade", CHART, *ONE_POD, REQUIRED[1], "--set=worker.replicas=1")
    commands = ["agent", "cluster-agent", "serve", "stream"]
    eventually(
        lambda: (
            sorted(p.spec.containers[0].args[0] for p in kubernetes.running_pods(namespace, 4))
            == commands
        )
    )
    (grown,) = kubernetes.running_pods(namespace, 1, {"app.kubernetes.io/component": "server"})
    claims = [
        [v.persistentVolumeClaim for v in each.spec.volumes if v.name == "state"]
        for each in (pod, grown)
    ]
    assert claims[0] == claims[1] != []
    eventually(lambda: not has_the_cluster_agents_rights())


def test_the_one_pod_gets_its_secrets_and_settings_that_load():
    token = {"secret": "mimir", "key": "token"}
    prometheus = {"token": token, "headers": {"X-Scope-OrgID": "ml"}}
    objects = render({"settings": {"prometheus": prometheus}}, flags=ONE_POD)

    ((component, pod),) = pod_templates(objects).items()
    assert component == "server"
    (secrets,) = [each for each in pod["spec"]["volumes"] if each["name"] == "secrets"]
    assert secrets["projected"]["sources"][0]["secret"]["name"] == "mimir"
    text = objects["ConfigMap", "gpuwarden-settings"]["data"]["gpuwarden.toml"]
    settings = msgspec.convert(tomllib.loads(text), Settings).prometheus
    assert settings.token.file == "/var/run/secrets/gpuwarden/mimir/token"
    assert settings.headers == {"X-Scope-OrgID": "ml"}


def test_with_kafka_the_one_agent_is_told_to_follow():
    pod = pod_templates(render({}, flags=(*ONE_POD, REQUIRED[1])))["agent"]
    assert pod["spec"]["containers"][0]["args"][-2:] == ["--prometheus", "http://127.0.0.1:1"]
