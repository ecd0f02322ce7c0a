import pytest

from gpuwarden_agent.kubernetes.nodes import compact_node, compact_pool
from gpuwarden_agent.kubernetes.pods import PodReader
from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.kubernetes.pods import gpu_requests, opted_in
from gpuwarden_schemas import Taint

GPU = "nvidia.com/gpu"


def container(count, resource=GPU, **more):
    return {"resources": {"limits": {resource: count}}, **more}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [container("1"), container("2"), {}]}, {GPU: 3}),
        ({"containers": [container("0"), container("4", "cpu")]}, {}),
        ({"containers": [container("1")], "initContainers": [container("4")]}, {GPU: 4}),
        (
            {
                "containers": [container("1")],
                "initContainers": [container("1", restartPolicy="Always"), container("2")],
            },
            {GPU: 3},
        ),
        ({"containers": [container("1k", f"{GPU}.shared")]}, {f"{GPU}.shared": 1000}),
        ({"containers": [container("2", "nvidia.com/mig-1g.5gb")]}, {"nvidia.com/mig-1g.5gb": 2}),
    ],
)
def test_requests_are_what_the_scheduler_sets_aside(spec, expected):
    assert gpu_requests({"spec": spec}) == expected


@pytest.mark.parametrize(
    ("metadatas", "expected"),
    [
        ([{}], False),
        ([{"labels": {"gpuwarden.io/reapable": "true"}}], True),
        ([{}, {"annotations": {"gpu-cost.io/reapable": "True"}}], True),
        ([{"labels": {"gpuwarden.io/reapable": "yes"}}], False),
        ([{"labels": {"gpuwarden.io/reapable": v}} for v in ("false", "true")], False),
    ],
)
def test_opting_in_takes_a_true_and_no_objection(metadatas, expected):
    assert opted_in(metadatas) is expected


def affinity(*terms):
    required = {"nodeSelectorTerms": list(terms)}
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    }


def term(key, operator, *values, part="matchExpressions"):
    return {part: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, True),
        ({"nodeSelector": {"zone": "b"}}, False),
        (affinity(term("zone", "In", "b"), term("memory", "Gt", "40")), True),
        (affinity(term("memory", "Lt", "40")), False),
        (affinity(term("zone", "Gt", "1")), False),
        (affinity(term("absent", "NotIn", "x")), True),
        (affinity(term("zone", "DoesNotExist")), False),
        (affinity(term("metadata.name", "In", "n", part="matchFields")), True),
        (affinity(term("zone", "Exists")) | {"nodeSelector": {"memory": "1"}}, False),
        (affinity({}), False),
    ],
)
def test_selection_follows_kubernetes(spec, expected):
    labels = {"zone": "a", "memory": "80"}
    assert selectors.node_is_selected("n", labels, selectors.node_terms(spec)) is expected


@pytest.mark.parametrize(
    ("toleration", "expected"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "gpu", "value": "big"}, True),
        ({"key": "gpu"}, False),
        ({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}, False),
    ],
)
def test_tolerations_follow_kubernetes(toleration, expected):
    taints = [
        Taint(key="gpu", value="big", effect="NoSchedule"),
        Taint(key="soft", effect="PreferNoSchedule"),
    ]
    given = selectors.tolerations({"tolerations": [toleration]})
    assert selectors.tolerates(given, taints) is expected


@pytest.mark.parametrize(
    ("labels", "resource", "expected"),
    [
        ({}, GPU, None),
        ({"nvidia.com/gpu.count": "2", "nvidia.com/gpu.replicas": "7"}, GPU, 2),
        ({"karpenter.k8s.aws/instance-gpu-count": "2", "nvidia.com/gpu.count": "14"}, GPU, 2),
        ({"nvidia.com/gpu.count": "14", "nvidia.com/gpu.product": "A100-MIG-1g.5gb"}, GPU, None),
        ({"nvidia.com/gpu.count": "1"}, "nvidia.com/mig-1g.5gb", None),
    ],
)
def test_sharing_does_not_inflate_physical_gpus(labels, resource, expected):
    body = {
        "metadata": {"name": "n", "labels": labels},
        "status": {"allocatable": {resource: "14"}},
    }
    assert compact_node(body, None).physical_gpus == expected


@pytest.mark.parametrize("stated", ["0", "-1", "nan", "inf", "1,5", "cheap", ""])
def test_an_annotation_that_is_no_price_falls_through(stated):
    metadata = {"name": "n", "annotations": {"gpuwarden.io/price-usd-per-hour": stated}}
    assert compact_node({"metadata": metadata}, None).annotated_price is None


@pytest.mark.parametrize(("wait", "seconds"), [("0s", 0), ("1h30m5s", 5405), ("Never", None)])
def test_a_pools_wait_is_read(wait, seconds):
    body = {"spec": {"disruption": {"consolidateAfter": wait}}}
    assert compact_pool(body, None).consolidate_after_seconds == seconds


def gpu_use(status, restart_policy="Never", **metadata):
    metadata |= {"name": "p", "namespace": "n", "uid": "u"}
    body = {
        "metadata": metadata | {"creationTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {"nodeName": "a", "restartPolicy": restart_policy, "containers": [container("1")]},
        "status": status,
    }
    return PodReader(()).compact(body, None).gpu


def test_a_pod_killed_by_a_deletion_or_a_preemption_did_not_fail():
    killed = {
        "phase": "Failed",
        "containerStatuses": [{"state": {"terminated": {"exitCode": 137}}}],
    }
    preempted = killed | {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}
    assert gpu_use(killed).ending.result == "failed"
    assert gpu_use(preempted).ending.result == "cancelled"
    assert gpu_use(killed, deletionTimestamp="now").ending.result == "cancelled"
    assert gpu_use(killed, "Always", deletionTimestamp="now").ending.result is None


def test_a_job_that_gives_up_on_a_crashing_pod_failed_for_that_reason():
    crash = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    status = {"phase": "Running", "containerStatuses": [{"state": {}, "lastState": crash}]}
    assert gpu_use(status, "OnFailure").if_deleted == "out_of_memory"


@pytest.mark.parametrize(
    ("pod", "claim", "holds"),
    [
        ("train", "gpu", True),
        ("probe", "admin-gpus", False),
        ("nvidia-dra-validator-x2k4p", "gpu", False),
    ],
)
def test_a_claim_that_only_watches_makes_no_holder(pod, claim, holds):
    body = {
        "metadata": {"name": pod, "namespace": "ml", "uid": "u"},
        "spec": {"nodeName": "n1", "resourceClaims": [{"name": claim}]},
    }
    assert (PodReader(()).compact(body, None).gpu is not None) == holds
