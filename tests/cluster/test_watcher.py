"""The cluster agent against a real API server, under the chart's own ServiceAccount."""

import pytest

from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_schemas import Demand, Requirement, Toleration, encode
from tests.support import manifests
from tests.support.chart import chart_account
from tests.support.manifests import GPU, POOL, gpu_deployment, gpu_job, gpu_pod, pod_template

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def call(kubernetes, method, path, body=None):
    answer = kubernetes.request(method, path, body)
    assert answer.status < 300, answer.text
    return answer.json()


def owned_by(owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return [reference | {"controller": True}]


@pytest.fixture
def kubeconfig(kubernetes):
    return chart_account(kubernetes, "cluster-agent")


async def test_the_first_facts_of_a_node_are_complete(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node(gpus=8, labels={"nvidia.com/gpu.count": "2", "irrelevant": "x"})
    cpu_node = add_node(gpus=0)
    deployment = gpu_deployment("serve", namespace, gpus=2, labels={"tier": "a", "other": "b"})
    deployment.metadata.labels = {"team": "vision", "tier": "z"}
    deployment.metadata.annotations = {
        "gpu-cost.io/reapable": "true",
        "gpuwarden.io/notify": "ann@example.com",
        "gpuwarden.io/snooze-until": "2999-01-01",
    }
    uid = kubernetes.client.create(deployment).metadata.uid
    [pod] = kubernetes.running_pods(namespace)

    agent = start_agent(kubeconfig, label_keys={"tier"})
    await agent.facts(node)

    facts = agent.all_facts(node)[0]
    assert (facts.physical_gpus, facts.allocatable, facts.ready) == (2, {GPU: 8}, True)
    assert facts.labels == {POOL: namespace}
    [held] = facts.holders
    assert (held.holder.name, held.holder.uid) == (pod.metadata.name, pod.metadata.uid)
    assert (held.workload.key, held.workload.uid) == (f"{namespace}/Deployment/serve", uid)
    assert (held.team, held.labels, held.requests) == ("vision", {"tier": "a"}, {GPU: 2})
    assert held.reapable and held.restartable
    assert (held.notify, held.snoozed_until) == ("ann@example.com", "2999-01-01")
    assert not agent.all_facts(cpu_node)


async def test_any_chain_is_followed_until_an_owner_may_not_be_read(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node()
    agent = start_agent(kubeconfig)

    def make(api_version, plural, kind, name, owner=None, spec=None):
        metadata = {"name": name, "ownerReferences": owned_by(owner) if owner else []}
        body = {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec or {}}
        return call(
            kubernetes, "POST", f"/apis/{api_version}/namespaces/{namespace}/{plural}", body
        )

    kubernetes.install_crd("kubeflow.org", "v1", "Notebook")
    kubernetes.install_crd("example.org", "v1", "Study", "studies")
    notebook = make("kubeflow.org/v1", "notebooks", "Notebook", "lab")
    template = pod_template(namespace, labels={"app": "lab"})
    spec = {"selector": {"matchLabels": {"app": "lab"}}, "template": template}
    make("apps/v1", "statefulsets", "StatefulSet", "lab", notebook, spec)
    job = {"template": pod_template(namespace, spec={"restartPolicy": "Never"})}
    nightly = {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": {"spec": job}}
    cron_job = make("batch/v1", "cronjobs", "CronJob", "nightly", spec=nightly)
    make("batch/v1", "jobs", "Job", "nightly-1", cron_job, job)
    unseen = make("example.org/v1", "studies", "Study", "unseen")
    forbidden = make("example.org/v1", "studies", "Study", "forbidden", unseen)
    make("batch/v1", "jobs", "Job", "trial", forbidden, job)
    kubernetes.client.create(gpu_pod("bare", namespace, labels={"team": "own"}))
    notes = {"gpuwarden.io/notify": "lab@example.com", "gpuwarden.io/snooze-until": "2999-01-01"}
    labels = {"metadata": {"labels": {"team": "research"}, "annotations": notes}}
    call(kubernetes, "PATCH", f"/api/v1/namespaces/{namespace}", labels)

    facts = await agent.facts(node, lambda f: sum(bool(h.team) for h in f.holders) == 4)
    assert {(h.workload.kind, h.workload.name, h.team) for h in facts.holders} == {
        ("Notebook", "lab", "research"),
        ("CronJob", "nightly", "research"),
        ("Study", "forbidden", "research"),
        ("Pod", "bare", "own"),
    }
    assert not any(held.restartable or held.reapable for held in facts.holders)
    assert {(h.notify, h.snoozed_until) for h in facts.holders} == {("lab@example.com", "")}


async def test_the_leader_and_workers_of_a_leader_worker_set_are_one_workload(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node()
    kubernetes.install_crd("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet")

    def make(api_version, kind, metadata, spec):
        body = {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
        path = f"/apis/{api_version}/namespaces/{namespace}/{kind.lower()}s"
        return call(kubernetes, "POST", path, body)

    def stateful_set(name, owner):
        template = pod_template(namespace, labels={"app": name})
        spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
        make("apps/v1", "StatefulSet", {"name": name, "ownerReferences": owned_by(owner)}, spec)

    metadata = {"name": "llm", "labels": {"team": "serving"}}
    stateful_set("llm", make("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", metadata, {}))
    kubernetes.running_pods(namespace)
    stateful_set("llm-0", call(kubernetes, "GET", f"/api/v1/namespaces/{namespace}/pods/llm-0"))

    facts = await start_agent(kubeconfig).facts(node, lambda facts: len(facts.holders) == 2)
    assert {(h.workload.key, h.team, h.restartable) for h in facts.holders} == {
        (f"{namespace}/LeaderWorkerSet/llm", "serving", False)
    }


async def test_a_node_is_followed_from_cordon_to_removal(
    kubernetes, add_node, kubeconfig, start_agent
):
    node = add_node()
    agent = start_agent(kubeconfig)
    await agent.facts(node, lambda facts: not facts.cordoned)
    removal = [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]
    client = "nvidia.com/gpu.deploy.client"
    ours = {"annotations": {"gpuwarden.io/quarantine": '{"steps":["cordon"]}'}}
    for patch, expected in [
        ({"spec": {"unschedulable": True}}, (True, "")),
        ({"metadata": ours}, (True, "gpuwarden")),
        ({"spec": {"unschedulable": False}}, (False, "")),
        ({"metadata": {"labels": {client: "paused-for-mig-change"}}}, (True, "automation")),
        ({"metadata": {"labels": {client: "true"}}}, (False, "")),
        ({"spec": {"taints": removal}}, (True, "automation")),
    ]:
        call(kubernetes, "PATCH", f"/api/v1/nodes/{node}", patch)
        await agent.facts(node, lambda f, both=expected: (f.cordoned, f.cordoned_by) == both)
    kubernetes.delete_node(node)
    await agent.facts(node, lambda facts: facts.removed)


async def test_a_late_node_pool_and_what_blocks_the_drain_are_named(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node(labels={"karpenter.sh/nodepool": namespace})
    agent = start_agent(kubeconfig, repeat_seconds=1)
    assert (await agent.facts(node)).node_pool == ""

    definition = manifests.minimal_crd("karpenter.sh", "v1", "NodePool", "nodepools", scale=False)
    definition["spec"]["scope"] = "Cluster"
    kubernetes.request("POST", CRDS, definition)
    pool = {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": namespace}}
    pool["spec"] = {"disruption": {"consolidateAfter": "5m"}}
    await agent.until(lambda: call(kubernetes, "POST", "/apis/karpenter.sh/v1/nodepools", pool))
    marked = {"karpenter.sh/do-not-disrupt": "true"}
    kubernetes.client.create(gpu_pod("debug", namespace, gpus=0, annotations=marked))
    kubernetes.client.create(gpu_deployment("dns", namespace, gpus=0))
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "dns"}}}
    budgets = f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"
    call(kubernetes, "POST", budgets, {"metadata": {"name": "dns"}, "spec": spec})

    facts = await agent.facts(node, lambda f: f.node_pool and len(f.drain_blockers) == 3)
    assert (facts.consolidate_after_seconds, facts.holders) == (300, ())
    assert facts.drain_blockers == (
        f"disruption budget {namespace}/dns allows no eviction",
        f"pod {namespace}/debug has no controller",
        f"pod {namespace}/debug is marked karpenter.sh/do-not-disrupt",
    )
    call(kubernetes, "PATCH", f"{budgets}/dns", {"spec": {"minAvailable": 0}})
    await agent.facts(node, lambda facts: len(facts.drain_blockers) == 2)


async def test_the_price_file_says_how_many_gpus_share_the_price_of_an_unlabelled_node(
    add_node, kubeconfig, start_agent, tmp_path
):
    """The exporter may list only some of them, which would then bear the whole price."""
    file = tmp_path / "prices.toml"
    file.write_text('node = [{name = "*", usd_per_hour = 20, gpus = 8}]')
    unlabelled, labelled = add_node(), add_node(labels={"nvidia.com/gpu.count": "4"})
    agent = start_agent(kubeconfig, prices=PriceSettings(file=str(file)))
    assert [(await agent.facts(node)).physical_gpus for node in (unlabelled, labelled)] == [8, 4]


async def test_price_comes_from_the_annotation_then_karpenter_then_the_file(
    add_node, kubeconfig, start_agent, karpenter, tmp_path
):
    def g4dn(capacity_type, kind="g4dn.xlarge", price=None):
        labels = {
            "node.kubernetes.io/instance-type": kind,
            "topology.kubernetes.io/zone": "a",
            "karpenter.sh/capacity-type": capacity_type,
        }
        stated = {"gpuwarden.io/price-usd-per-hour": price} if price else {}
        return add_node(gpus=1, labels=labels, annotations=stated)

    file = tmp_path / "prices.toml"
    file.write_text('node = [{instance_type = "g4dn.xlarge", usd_per_hour = 0.4}]')
    karpenter.prices = {
        ("g4dn.xlarge", "spot", "a"): 0.2,
        ("g4dn.xlarge", "reserved", "a"): 5.26e-08,
        ("g9.xlarge", "spot", "a"): 0,
    }
    spot, reserved = g4dn("spot", price="0"), g4dn("reserved")
    expected = {
        g4dn("spot", price="0.526"): (0.526, "annotation"),
        spot: (0.2, "karpenter"),
        reserved: (0.4, "file"),
        g4dn("spot", "g9.xlarge"): (None, ""),
    }
    prices = PriceSettings(file=str(file), karpenter_url=karpenter.url, refresh_seconds=0.2)
    agent = start_agent(kubeconfig, prices=prices)
    for node, price in expected.items():
        await agent.facts(node)
        first = agent.all_facts(node)[0]
        assert (first.price_usd_per_hour, first.price_source) == price

    karpenter.prices["g4dn.xlarge", "spot", "a"] = 0.25
    await agent.facts(spot, lambda facts: facts.price_usd_per_hour == 0.25)
    file.write_text('node = [{instance_type = "g4dn.xlarge", usd_per_hour = 0.35}]')
    await agent.facts(reserved, lambda facts: facts.price_usd_per_hour == 0.35)


async def test_demand_is_the_ungated_gpu_pods_that_have_no_node(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node(gpus=2, labels={"fabric": "fast"})
    agent = start_agent(kubeconfig)
    await agent.facts(node, lambda facts: facts.labels == {})
    for pod in (
        gpu_pod("gated", namespace, gpus=4, spec={"schedulingGates": [{"name": "a.io/queue"}]}),
        gpu_pod("no-gpu", namespace, gpus=0, node_selector={"nowhere": "true"}),
        gpu_pod(
            "large",
            namespace,
            gpus=8,
            node_selector={"fabric": "fast"},
            annotations={"gpuwarden.io/needs-nvlink": "true"},
            spec={"tolerations": [{"key": "gpu", "operator": "Exists"}]},
        ),
    ):
        kubernetes.client.create(pod)

    large = (await agent.demand(namespace, ["large"]))["large"]
    assert (large.resource, large.count, large.needs_nvlink) == (GPU, 8, True)
    assert large.node_terms == ((Requirement(key="fabric", operator="In", values=("fast",)),),)
    assert Toleration(key="gpu") in large.tolerations
    await agent.facts(node, lambda facts: facts.labels == {"fabric": "fast"})

    last_seen_gated_ms = next(m.at_ms for m in reversed(agent.messages) if isinstance(m, Demand))
    pods = f"/api/v1/namespaces/{namespace}/pods"
    call(kubernetes, "PATCH", f"{pods}/gated", {"spec": {"schedulingGates": None}})
    call(kubernetes, "DELETE", f"{pods}/large")
    assert (await agent.demand(namespace, ["gated"]))["gated"].since_ms >= last_seen_gated_ms


async def test_demand_always_fits_one_message(kubernetes, namespace, kubeconfig, start_agent):
    hosts = [f"{number:060}" for number in range(800)]
    terms = [{"matchExpressions": [{"key": "host", "operator": "In", "values": hosts}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    spec = {"affinity": {"nodeAffinity": required}, "schedulerName": "none"}
    for number in range(20):
        kubernetes.client.create(gpu_pod(f"p{number}", namespace, spec=spec))
    agent = start_agent(kubeconfig)
    demand = await agent.until(lambda: next((m for m in agent.messages if type(m) is Demand), None))
    assert len(encode(demand)) < MESSAGE_BYTES_MAX
    assert demand.omitted == 20 - len(demand.requests) > 0


async def test_each_job_has_one_outcome_and_a_stopped_service_none(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node()
    agent = start_agent(kubeconfig)
    kubernetes.client.create(gpu_job("train", namespace))
    for name in ("crash", "oom", "cancel"):
        kubernetes.client.create(gpu_pod(name, namespace, spec={"restartPolicy": "Never"}))
    kubernetes.client.create(gpu_pod("service", namespace))
    kubernetes.running_pods(namespace, 5)
    facts = await agent.facts(node, lambda facts: len(facts.holders) == 5)
    [trainer] = [held.holder.name for held in facts.holders if held.workload.kind == "Job"]

    pods = f"/api/v1/namespaces/{namespace}/pods"
    call(kubernetes, "DELETE", f"{pods}/service")
    kubernetes.finish_pod(namespace, "crash", 1)
    call(kubernetes, "PATCH", f"{pods}/crash", {"metadata": {"labels": {"team": "late"}}})
    kubernetes.finish_pod(namespace, "oom", 137, "OOMKilled")
    kubernetes.finish_pod(namespace, trainer)
    await agent.until(lambda: len(agent.outcomes(namespace)) >= 3)
    call(kubernetes, "DELETE", f"{pods}/oom")
    call(kubernetes, "DELETE", f"{pods}/cancel")

    await agent.facts(node, lambda facts: not facts.holders)
    await agent.until(lambda: len(agent.outcomes(namespace)) >= 4)
    assert [(o.workload.name, o.result, o.node) for o in agent.outcomes(namespace)] == [
        ("crash", "failed", node),
        ("oom", "out_of_memory", node),
        ("train", "succeeded", node),
        ("cancel", "cancelled", node),
    ]


async def test_a_node_and_a_pod_that_use_dra_are_reported(
    kubernetes, namespace, add_node, kubeconfig, start_agent
):
    node = add_node(gpus=0)
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool}
    slices = "/apis/resource.k8s.io/v1/resourceslices"
    call(kubernetes, "POST", slices, {"metadata": {"name": node}, "spec": spec})
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    kubernetes.client.create(gpu_pod("claimant", namespace, gpus=0, node=node, spec=claims))
    [held] = (await start_agent(kubeconfig).facts(node, lambda facts: facts.holders)).holders
    call(kubernetes, "DELETE", f"{slices}/{node}")
    assert (held.holder.name, held.requests) == ("claimant", {})


async def test_facts_and_demand_are_repeated(add_node, kubeconfig, start_agent):
    node = add_node()
    agent = start_agent(kubeconfig, repeat_seconds=0.2)
    await agent.until(lambda: len({facts.at_ms for facts in agent.all_facts(node)}) >= 3)
    await agent.until(lambda: sum(isinstance(m, Demand) for m in agent.messages) >= 3)


async def test_without_rights_nothing_is_published_and_the_remedy_is_named(
    kubernetes, namespace, add_node, start_agent
):
    add_node()
    agent = start_agent(kubernetes.kubeconfig_for(namespace, "nobody"))
    await agent.until(lambda: "Grant the cluster agent list" in agent.watcher.not_ready())
    assert agent.messages == []
