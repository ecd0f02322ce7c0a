"""What is kept of a node and of a NodePool."""

import logging
import math
import re
import sys

from msgspec import Struct

from gpuwarden_agent.prices.table import USD_PER_HOUR_MAX, Offering
from gpuwarden_common.kubernetes.pods import MIG_PREFIX, Json, gpu_counts
from gpuwarden_schemas import Taint

log = logging.getLogger(__name__)

PRICE_ANNOTATION = "gpuwarden.io/price-usd-per-hour"
POOL_LABEL = "karpenter.sh/nodepool"

_QUARANTINE_ANNOTATION = "gpuwarden.io/quarantine"
_CORDON_TAINT = "node.kubernetes.io/unschedulable"
_REMOVAL_TAINTS = (
    "node.kubernetes.io/out-of-service",
    "node.cloudprovider.kubernetes.io/shutdown",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
)
# The GPU Operator pauses these for a driver upgrade or a MIG change, which takes our agent away.
_PAUSE_LABELS = tuple(
    f"nvidia.com/gpu.deploy.{part}"
    for part in ("client", "dcgm-exporter", "dcgm-exporter-dra", "device-plugin")
)
_KEEP_MARKS = (
    "karpenter.sh/do-not-disrupt",
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
)
# A label, the value that it must have (None: any), and what that means. First match wins.
_GPU_LABELS = (
    ("nvidia.com/gpu.present", "true"),
    ("nvidia.com/gpu.product", None),
    ("karpenter.k8s.aws/instance-gpu-manufacturer", "nvidia"),
)
_CAPACITY_TYPES = (
    ("karpenter.sh/capacity-type", "spot", "spot"),
    ("karpenter.sh/capacity-type", "on-demand", "on-demand"),
    ("karpenter.sh/capacity-type", "reserved", "reserved"),
    ("eks.amazonaws.com/capacityType", "SPOT", "spot"),
    ("eks.amazonaws.com/capacityType", "ON_DEMAND", "on-demand"),
    ("eks.amazonaws.com/capacityType", "CAPACITY_BLOCK", "reserved"),
    ("cloud.google.com/gke-spot", "true", "spot"),
    ("cloud.google.com/gke-preemptible", "true", "spot"),
    ("cloud.google.com/gke-nodepool", None, "on-demand"),
    ("kubernetes.azure.com/scalesetpriority", "spot", "spot"),
    ("kubernetes.azure.com/cluster", None, "on-demand"),
)
_SECONDS = {"s": 1, "m": 60, "h": 3600}


class KubernetesNode(Struct, frozen=True, kw_only=True, gc=False):
    """`stated_price` is the annotation as it was written."""

    name: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    has_gpus: bool
    cordoned: bool
    ready: bool
    stated_price: str
    keep_mark: str
    cordoned_by: str = ""

    @property
    def offering(self) -> Offering:
        meanings = (kind for key, value, kind in _CAPACITY_TYPES if _has(self.labels, key, value))
        return Offering(
            instance_type=self.labels.get("node.kubernetes.io/instance-type", ""),
            capacity_type=next(meanings, ""),
            zone=self.labels.get("topology.kubernetes.io/zone", ""),
        )

    @property
    def physical_gpus(self) -> int | None:
        """Never the node's capacity, which sharing inflates. Without a label, samples tell."""
        counts = [self.labels.get("karpenter.k8s.aws/instance-gpu-count", "")]
        # Under MIG, NVIDIA's label may count instances.
        if "-MIG-" not in self.labels.get("nvidia.com/gpu.product", "") and not any(
            name.startswith(MIG_PREFIX) for name in self.allocatable
        ):
            counts.append(self.labels.get("nvidia.com/gpu.count", ""))
        return next((int(n) for n in counts if re.fullmatch("[1-9][0-9]{0,2}", n)), None)

    @property
    def annotated_price(self) -> float | None:
        return _dollars(self.stated_price) or None


class Pool(Struct, frozen=True, gc=False):
    """With no wait, the pool never consolidates."""

    consolidate_after_seconds: int | None


def compact_node(body: Json, old: KubernetesNode | None) -> KubernetesNode:
    metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    annotations = metadata.get("annotations") or {}
    labels = {sys.intern(k): sys.intern(v) for k, v in (metadata.get("labels") or {}).items()}
    taints = tuple(
        Taint(key=taint["key"], value=taint.get("value", ""), effect=taint.get("effect", ""))
        for taint in spec.get("taints") or ()
    )
    stated = annotations.get(PRICE_ANNOTATION, "")[:64]
    if stated and _dollars(stated) is None and not (old and old.stated_price == stated):
        log.warning(
            "Node %s has %s=%r, which is ignored. Write dollars like 3.06.",
            *(metadata["name"], PRICE_ANNOTATION, stated),
        )
    cordoned = bool(spec.get("unschedulable")) or any(t.key == _CORDON_TAINT for t in taints)
    cordoned_by = ""
    leaving = "deletionTimestamp" in metadata or any(
        t.key.startswith(_REMOVAL_TAINTS) for t in taints
    )
    if leaving or any(labels.get(key, "").startswith("paused-for-") for key in _PAUSE_LABELS):
        cordoned, cordoned_by = True, "automation"
    elif cordoned and "cordon" in annotations.get(_QUARANTINE_ANNOTATION, ""):
        cordoned_by = "gpuwarden"
    return KubernetesNode(
        name=sys.intern(metadata["name"]),
        labels=labels,
        taints=taints,
        allocatable=gpu_counts(status.get("allocatable")),
        has_gpus=bool(gpu_counts(status.get("capacity")))
        or any(_has(labels, key, value) for key, value in _GPU_LABELS),
        cordoned=cordoned,
        cordoned_by=cordoned_by,
        ready=any(
            condition["type"] == "Ready" and condition["status"] == "True"
            for condition in status.get("conditions") or ()
        ),
        stated_price=stated,
        keep_mark=next((mark for mark in _KEEP_MARKS if annotations.get(mark) == "true"), ""),
    )


def compact_pool(body: Json, _: Pool | None) -> Pool:
    wait = ((body.get("spec") or {}).get("disruption") or {}).get("consolidateAfter", "0s")
    if not re.fullmatch(r"([0-9]{1,9}[smh])+", wait):
        return Pool(None)
    return Pool(sum(int(n) * _SECONDS[unit] for n, unit in re.findall(r"([0-9]+)([smh])", wait)))


def _has(labels: dict[str, str], key: str, value: str | None) -> bool:
    return key in labels and value in (None, labels[key])


def _dollars(text: str) -> float | None:
    try:
        usd = float(text.strip().removeprefix("$"))
    except ValueError:
        return None
    return usd if math.isfinite(usd) and 0 <= usd <= USD_PER_HOUR_MAX else None
