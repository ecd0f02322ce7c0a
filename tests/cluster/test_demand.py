"""Kueue's queue, DRA claims and other projects' owners, under the chart's own ServiceAccount."""

import pytest

from gpuwarden_schemas import Demand
from tests.reclaim.conftest import Objects
from tests.support.chart import chart_account
from tests.support.job_kinds import CRDS, KUEUE, conditions, install
from tests.support.manifests import pod_template
from tests.support.processes import eventually

DRA = "resource.k8s.io/v1"


@pytest.fixture
def objects(kubernetes, namespace):
    return Objects(kubernetes, namespace)


@pytest.fixture
def kubeconfig(kubernetes):
    return chart_account(kubernetes, "cluster-agent")


async def until_waiting(agent, namespace, wanted):
    def latest():
        demand = [each for each in agent.messages if isinstance(each, Demand)][-1]
        assert not any(request.waits_for for request in demand.requests)
        requests = (*demand.requests, *demand.other_requests)
        ours = [r for r in requests if r.holder.namespace == namespace]
        assert sorted((r.workload.name, r.waits_for, r.pods, r.count) for r in ours) == wanted
        return demand

    await agent.until(lambda: any(isinstance(each, Demand) for each in agent.messages))
    return await agent.until(latest)


async def test_a_queued_job_counts_until_its_pods_do(
    kubernetes, namespace, objects, kubeconfig, start_agent
):
    install(kubernetes, KUEUE, "Workload")
    template = pod_template(namespace, gpus=2, spec={"restartPolicy": "Never"})
    sets = [{"name": name, "count": n, "template": template} for name, n in (("a", 1), ("b", 3))]
    job = objects.create("batch/v1", "Job", "train", {"template": template, "suspend": True})
    objects.create(KUEUE, "Workload", "job-train", {"podSets": sets}, job)
    objects.create(KUEUE, "Workload", "inactive", {"podSets": sets, "active": False})
    for name in ("Admitted", "Finished"):
        objects.create(KUEUE, "Workload", name.lower(), {"podSets": sets})
        status = conditions(**{name: "True"})
        objects.call("PATCH", KUEUE, f"workloads/{name.lower()}/status", status)
    agent = start_agent(kubeconfig)
    await until_waiting(agent, namespace, [("train", "admission", 4, 2)])

    objects.call("PATCH", "batch/v1", "jobs/train", {"spec": {"suspend": False}})
    await until_waiting(agent, namespace, [("train", "", 1, 2)])


@pytest.mark.long
async def test_an_older_kueue_is_read_too(kubernetes, namespace, objects, kubeconfig, start_agent):
    older, definition = "kueue.x-k8s.io/v1beta1", f"{CRDS}/workloads.kueue.x-k8s.io"

    def uninstall():
        eventually(lambda: kubernetes.request("DELETE", definition).status == 404)

    uninstall()
    install(kubernetes, older, "Workload")
    try:
        sets = [{"name": "main", "template": pod_template(namespace)}]
        objects.create(older, "Workload", "lone", {"podSets": sets})
        agent = start_agent(kubeconfig, repeat_seconds=1)
        await until_waiting(agent, namespace, [("lone", "admission", 1, 1)])
    finally:
        uninstall()


async def test_a_claim_counts_once_and_only_if_it_is_for_gpus(
    namespace, objects, kubeconfig, start_agent
):
    def devices(device_class="gpu.nvidia.com", **more):
        exactly = {"deviceClassName": device_class, **more}
        return {"devices": {"requests": [{"name": "main", "exactly": exactly}]}}

    def pod(name, **source):
        claims = {"resourceClaims": [{"name": "main", **source}]}
        objects.create("v1", "Pod", name, pod_template(namespace, gpus=0, spec=claims)["spec"])

    objects.create(DRA, "ResourceClaimTemplate", "four", {"spec": devices(count=4)})
    pod("templated", resourceClaimTemplateName="four")
    choosy = devices(selectors=[{"cel": {"expression": "true"}}])
    for name, spec in (("shared", devices()), ("nic", devices("nic.test")), ("choosy", choosy)):
        objects.create(DRA, "ResourceClaim", name, spec)
        pod(name, resourceClaimName=name)
    pod("shared-too", resourceClaimName="shared")
    agent = start_agent(kubeconfig)

    def latest():
        demand = [each for each in agent.messages if isinstance(each, Demand)][-1:]
        assert demand and demand[0].omitted == 1
        assert sorted(r.count for r in demand[0].other_requests if r.waits_for == "claim") == [1, 4]
        return demand[0]

    assert (await agent.until(latest)).requests == ()


@pytest.mark.parametrize(
    ("api_version", "kind", "readable"),
    [
        ("batch.volcano.sh/v1alpha1", "Job", True),
        ("ray.io/v1", "RayService", True),
        ("test.gpuwarden.io/v1", "Sealed", False),
    ],
)
async def test_an_owners_team_is_read_or_the_log_says_why_not(
    kubernetes, add_node, objects, kubeconfig, start_agent, caplog, api_version, kind, readable
):
    node = add_node()
    kubernetes.install_crd(*api_version.split("/"), kind)
    owner = objects.create(api_version, kind, "top", {}, labels={"team": "speech"})
    objects.replicated("ReplicaSet", "serve", 1, owner)
    (held,) = (await start_agent(kubeconfig).facts(node, lambda facts: facts.holders)).holders
    assert (held.workload.kind, held.team) == (kind, "speech" if readable else "")
    assert held.owner_unread == (f"cannot read {kind}" in caplog.text) == (not readable)
