"""Builds GPU nodes and workloads as lightkube objects, which a test may edit before creating them.

    client.create(gpu_pod("train", namespace, gpus=2, labels={"team": "vision"}))
    client.create(gpu_deployment("serve", namespace, replicas=3))
    client.create(gpu_job("batch", namespace))
    template = pod_template(namespace, labels={"app": "db"})  # A dict, for any other kind.

Pods select the nodes whose POOL label equals their namespace, which are those made by the same
test's `add_node` fixture. Pass `node_selector={}` for a pod that may land anywhere, or `node=NAME`
to bind it without the scheduler.
"""

from collections.abc import Mapping
from typing import Any

from lightkube.resources.apps_v1 import Deployment
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Node, Pod

from tests.support.kubelet import Manifest, ready_condition

GPU = "nvidia.com/gpu"
POOL = "test.gpuwarden/pool"

Strings = Mapping[str, str]


def gpu_node(
    name: str,
    gpus: int = 8,
    labels: Strings | None = None,
    annotations: Strings | None = None,
    resources: Strings | None = None,
) -> Node:
    """`resources` adds to the capacity, as in {"nvidia.com/mig-1g.10gb": "7"}."""
    capacity = {"cpu": "64", "memory": "512Gi", "pods": "110"}
    capacity |= {**({GPU: str(gpus)} if gpus else {}), **(resources or {})}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})}
    status = {"capacity": capacity, "allocatable": capacity, "conditions": [ready_condition()]}
    metadata = {"name": name, "labels": labels, "annotations": dict(annotations or {})}
    return Node.from_dict({"metadata": metadata, "status": status})


def pod_template(
    namespace: str,
    *,
    gpus: int = 1,
    resource: str = GPU,
    labels: Strings | None = None,
    annotations: Strings | None = None,
    node: str | None = None,
    node_selector: Strings | None = None,
    spec: Manifest | None = None,
) -> Manifest:
    """`spec` overrides fields of the pod's spec, as in {"priorityClassName": "high"}."""
    limits = {resource: str(gpus)} if gpus else {}
    container = {"name": "main", "image": "never-pulled", "resources": {"limits": limits}}
    selector = {POOL: namespace} if node_selector is None else dict(node_selector)
    placement = {"nodeName": node} if node else {"nodeSelector": selector}
    return {
        "metadata": {"labels": dict(labels or {}), "annotations": dict(annotations or {})},
        "spec": {"containers": [container], **placement, **(spec or {})},
    }


def gpu_pod(name: str, namespace: str, **options: Any) -> Pod:
    """Takes the options of `pod_template`."""
    pod = pod_template(namespace, **options)
    pod["metadata"] |= {"name": name, "namespace": namespace}
    return Pod.from_dict(pod)


def gpu_deployment(name: str, namespace: str, *, replicas: int = 1, **options: Any) -> Deployment:
    """Takes the options of `pod_template`. Its pods also have the label `app: NAME`."""
    template = pod_template(namespace, **options)
    template["metadata"]["labels"]["app"] = name
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return Deployment.from_dict({"metadata": {"name": name, "namespace": namespace}, "spec": spec})


def gpu_job(name: str, namespace: str, *, parallelism: int = 1, **options: Any) -> Job:
    """Takes the options of `pod_template`. Its pods also have the label `app: NAME`."""
    template = pod_template(namespace, **options)
    template["metadata"]["labels"]["app"] = name
    template["spec"].setdefault("restartPolicy", "Never")
    spec = {"parallelism": parallelism, "template": template}
    return Job.from_dict({"metadata": {"name": name, "namespace": namespace}, "spec": spec})


def minimal_crd(group: str, version: str, kind: str, plural: str, *, scale: bool) -> Manifest:
    """A namespaced kind that accepts any fields."""
    subresources: Manifest = {"status": {}}
    if scale:
        paths = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        subresources["scale"] = paths
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": anything},
        "subresources": subresources,
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            # Groups under k8s.io are refused without it.
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served],
        },
    }
