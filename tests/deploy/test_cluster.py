"""The chart and the examples on a real control plane. No container runs."""

import json
import subprocess

import pytest
import yaml
from lightkube import ApiError, Client, KubeConfig
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from tests.deploy.helpers import documents
from tests.support.chart import CHART, DEPLOY, REQUIRED, chart_account, pod_templates, render
from tests.support.manifests import gpu_pod
from tests.support.processes import eventually
from tests.support.programs import program

EVERYTHING = (
    f"--values={DEPLOY / 'examples' / 'strimzi-values.yaml'}",
    "--set=monitoring.enabled=true,agent.sysAdmin=true,image.pullSecrets={pull}",
    "--set=settings.reclaim.mode=enforce,settings.fragmentation.extender.enabled=true",
    "--set=settings.http.token.secret=api,settings.http.token.key=token",
)
READING = {"get", "list", "watch"}


def kubectl(kubeconfig, *args):
    cache = f"--cache-dir={kubeconfig.parent / 'cache'}"
    command = [program("kubectl"), f"--kubeconfig={kubeconfig}", cache, *args]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def helm(kubernetes, namespace):
    """Gives the cluster what the chart expects of it: a runtime, a disk and two kinds."""
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    kubernetes.request("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    disk = {"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"]}
    disk |= {"hostPath": {"path": "/never-mounted"}}
    volumes = "/api/v1/persistentvolumes"
    kubernetes.request("POST", volumes, {"metadata": {"name": namespace}, "spec": disk})
    for kind in ("ServiceMonitor", "PrometheusRule"):
        kubernetes.install_crd("monitoring.coreos.com", "v1", kind)
    yield lambda verb, *args: kubernetes.helm(verb, "gpuwarden", *args, "-n", namespace).stdout
    kubernetes.helm("uninstall", "gpuwarden", "-n", namespace, "--ignore-not-found")
    kubernetes.request("DELETE", f"{volumes}/{namespace}")


def test_it_installs_upgrades_and_leaves_its_volume_behind(kubernetes, namespace, add_node, helm):
    def pods(component, count):
        found = {"app.kubernetes.io/component": component}
        return kubernetes.running_pods(namespace, count, found)

    add_node(gpus=0)
    gpu_node = add_node(labels={"nvidia.com/gpu.present": "true"})
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    kubernetes.request("PATCH", f"/api/v1/nodes/{gpu_node}", {"spec": {"taints": [taint]}})

    # The first server can never start, and must not stand in the way of the mended one.
    notes = helm("install", CHART, *REQUIRED, "--set=server.nodeSelector.place=nowhere")
    assert "Reclaiming is off" in notes
    assert "gpuwarden-server-0 -- cat /var/lib/gpuwarden/token" in notes
    assert [pod.spec.nodeName for pod in pods("agent", 1)] == [gpu_node]
    assert pods("worker", 2) and pods("cluster-agent", 1)

    notes = helm("upgrade", CHART, REQUIRED[0], *EVERYTHING)
    assert "Reclaiming is ON" in notes
    assert [pod.metadata.name for pod in pods("server", 1)] == ["gpuwarden-server-0"]

    helm("uninstall")
    claim = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/gpuwarden-server"
    assert "deletionTimestamp" not in kubernetes.request("GET", claim).json()["metadata"]


def test_every_gpu_node_has_one_agent_except_while_the_operator_pauses_it(
    kubernetes, namespace, add_node, helm
):
    client, exporter = "nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.dcgm-exporter"
    present = {"nvidia.com/gpu.present": "true"}
    new = add_node(labels=present | {client: "true", exporter: "true"})
    old = add_node(labels=present | {exporter: "true"})
    others = [
        add_node(labels=present | {exporter: "false"}),
        add_node(labels={"feature.node.kubernetes.io/pci-0302_10de.present": "true"}),
        add_node(labels={"cloud.google.com/gke-accelerator": "nvidia-l4"}),
    ]
    add_node(labels={"feature.node.kubernetes.io/pci-0300_1a03.present": "true"})

    def agents_run_on(*nodes):
        found = {"app.kubernetes.io/component": "agent"}
        pods = kubernetes.running_pods(namespace, len(nodes), found)
        assert {pod.spec.nodeName for pod in pods} == set(nodes)
        return {pod.spec.nodeName: pod.spec for pod in pods}

    def label(value):
        for node, key in ((new, client), (old, exporter)):
            patch = {"metadata": {"labels": {key: value}}}
            kubernetes.request("PATCH", f"/api/v1/nodes/{node}", patch)

    helm("install", CHART, *REQUIRED, f"--values={DEPLOY / 'examples' / 'gke-values.yaml'}")
    # The operator waits only for the pods that have its label in their nodeSelector.
    assert agents_run_on(new, old, *others)[new].nodeSelector == {client: "true"}
    for pause in ("paused-for-driver-upgrade", "paused-for-mig-change"):
        label(pause)
        agents_run_on(*others)
        label("true")
        agents_run_on(new, old, *others)


def test_a_users_own_placement_is_kept_beside_the_operators_labels():
    pool = {"key": "pool", "operator": "Exists"}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [pool]}]}}}

    def specs(**agent):
        objects = render({"agent": agent})
        names = ("gpuwarden-agent", "gpuwarden-agent-operator")
        return [objects["DaemonSet", name]["spec"]["template"]["spec"] for name in names]

    def rules(spec):
        [term] = spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
        return term["matchExpressions"]

    no_label = {"key": "nvidia.com/gpu.deploy.client", "operator": "DoesNotExist"}
    plain, operator = specs(affinity=affinity)
    assert (rules(plain)[:2], rules(operator)) == ([pool, no_label], [pool])
    plain, operator = specs(nodeSelector={"pool": "a"})
    assert (plain["nodeSelector"], rules(plain)[0]) == ({"pool": "a"}, no_label)
    assert operator["nodeSelector"] == {"pool": "a", no_label["key"]: "true"}


def test_without_a_runtime_class_the_agent_asks_the_nri_plugin_for_the_gpus():
    context = {"runAsNonRoot": True}
    values = {"agent": {"runtimeClassName": ""}, "worker": {"podSecurityContext": context}}
    templates = pod_templates(render(values))
    devices = templates["agent"]["metadata"]["annotations"]["nvidia.cdi.k8s.io/container.agent"]
    assert devices == "management.nvidia.com/gpu=all"
    assert "runtimeClassName" not in templates["agent"]["spec"]
    assert templates["worker"]["spec"]["securityContext"] == context


def test_all_but_the_agent_meet_the_restricted_pod_security_standard(kubernetes, namespace):
    path = f"/api/v1/namespaces/{namespace}"
    strict = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubernetes.request("PATCH", path, {"metadata": {"labels": strict}})
    templates = pod_templates(render({"agent": {"runtimeClassName": ""}}))

    def admit(name):
        spec = templates[name]["spec"] | {"serviceAccountName": "default"}
        pod = {"metadata": {"name": name}, "spec": spec}
        return kubernetes.request("POST", f"{path}/pods?dryRun=All", pod)

    eventually(lambda: "violates PodSecurity" in admit("agent").text)
    for name in ("server", "worker", "cluster-agent"):
        assert (answer := admit(name)).status == 201, answer.text


def test_without_reclaiming_no_account_may_write_more_than_events_and_pod_patches():
    def writes(**settings):
        objects = render({"settings": settings})
        roles = [body for (kind, _), body in objects.items() if kind in ("ClusterRole", "Role")]
        rules = [rule for role in roles for rule in role["rules"] or ()]
        assert not {"*", "secrets"} & {name for rule in rules for name in rule["resources"]}
        return {(v, *rule["resources"]) for rule in rules for v in set(rule["verbs"]) - READING}

    assert writes() == {("create", "events"), ("patch", "pods")}
    assert writes(events={"annotate_pods": False}) == {("create", "events")}
    assert writes(events={"enabled": False}) == set()


def test_and_that_patch_can_change_only_gpuwardens_own_annotations(kubernetes, namespace):
    pod = gpu_pod("train", namespace, labels={"app": "train"}, annotations={"theirs": "kept"})
    container = kubernetes.client.create(pod).spec.containers[0].name
    server = Client(KubeConfig.from_file(chart_account(kubernetes, "server")))

    def refusal(patch, client=server):
        try:
            client.patch(
                Pod,
                "train",
                patch,
                namespace=namespace,
                patch_type=PatchType.STRATEGIC,
                dry_run=True,
            )
        except ApiError as error:
            return error.status.message
        return ""

    relabel = {"metadata": {"labels": {"app": None}}}
    eventually(lambda: refusal(relabel))
    for patch in (
        relabel,
        {"spec": {"containers": [{"name": container, "image": "another"}]}},
        {"spec": {"activeDeadlineSeconds": 1}},
        {"metadata": {"annotations": {"theirs": None}}},
        {"metadata": {"annotations": {"new": "one"}}},
        {"metadata": {"finalizers": ["example.org/stay"]}},
    ):
        assert "may change nothing of a pod but" in refusal(patch), patch
    assert not refusal({"metadata": {"annotations": {"gpuwarden.io/findings": "{}"}}})
    assert not refusal(relabel, kubernetes.client)


def test_the_three_workloads_are_accepted_and_their_programs_compile(kubernetes, namespace):
    folder = f"--filename={DEPLOY / 'examples' / 'workloads'}"
    flags = ("--dry-run=server", "--validate=strict", "--output=json", f"--namespace={namespace}")
    accepted = json.loads(kubectl(kubernetes.kubeconfig, "apply", folder, *flags))["items"]
    assert [each["metadata"]["name"] for each in accepted] == ["burst", "hog", "trainer"]
    for each in accepted:
        [container] = each["spec"]["template"]["spec"]["containers"]
        compile(container["command"][-1], each["metadata"]["name"], "exec")


def test_kube_scheduler_accepts_the_example(kubernetes, tmp_path):
    [example] = documents("examples/kube-scheduler.yaml")
    example["clientConnection"]["kubeconfig"] = str(kubernetes.kubeconfig)
    given, understood = tmp_path / "given.yaml", tmp_path / "understood.yaml"
    given.write_text(json.dumps(example))
    # With the last flag it checks the file and exits, before it would call an extender.
    flags = [f"--config={given}", "--secure-port=0", f"--write-config-to={understood}"]
    done = subprocess.run([program("kube-scheduler"), *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [extender] = yaml.safe_load(understood.read_text())["extenders"]
    assert extender["ignorable"] and extender["urlPrefix"].endswith(":9470/extender/v1")
