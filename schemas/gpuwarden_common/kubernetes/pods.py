"""How pods and their owners are read, for the cluster agent and the reclaimer alike.

Objects are plain JSON, as the API sends it. For a lightkube object, pass `obj.to_dict()`.
"""

import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Final, NamedTuple

from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_schemas.holders import Workload

Json = Mapping[str, Any]

GPU_RESOURCE: Final = "nvidia.com/gpu"
GPU_DEVICE_CLASS: Final = "gpu.nvidia.com"
MIG_PREFIX: Final = "nvidia.com/mig-"
NEEDS_NVLINK: Final = "gpuwarden.io/needs-nvlink"
NOTIFY: Final = "gpuwarden.io/notify"
SNOOZE: Final = "gpuwarden.io/snooze-until"
OPT_IN_KEYS: Final = ("gpuwarden.io/reapable", "gpu-cost.io/reapable")

_CHAIN_LENGTH_MAX: Final = 16
# The GPU Operator's names for its claims with `adminAccess`. The name of a claim that is made from
# a template has the pod's name before this part.
_ADMIN_CLAIM: Final = re.compile(r"(^|-)(admin-gpus|validation-gpu)(-[a-z0-9]{5})?$")
_OPERATOR_POD: Final = re.compile(
    r"nvidia-(dra|operator|cuda|device-plugin)-validator-|nvidia-dcgm-(exporter|dra)-"
    r"|gpu-feature-discovery-"
)
_QUANTITY: Final = re.compile(r"\+?(\d+(?:\.\d*)?(?:[eE]\d{1,2})?)(m|k|Ki|M|Mi)?")
_SUFFIXES: Final = {None: 1, "m": 1e-3, "k": 1e3, "Ki": 2**10, "M": 1e6, "Mi": 2**20}


def is_gpu_resource(name: str) -> bool:
    """Whether a resource is a GPU, a MIG instance, or a time-sliced share of either."""
    return name.removesuffix(".shared") == GPU_RESOURCE or name.startswith(MIG_PREFIX)


def gpu_counts(resources: Json | None) -> dict[str, int]:
    """Return the GPU resources above zero among a container's limits or a node's allocatable."""
    counts = {name: _whole(n) for name, n in (resources or {}).items() if is_gpu_resource(name)}
    return {name: count for name, count in counts.items() if count}


def gpu_requests(pod: Json) -> dict[str, int]:
    """Return what the scheduler sets aside for a pod, by resource name."""
    spec = pod.get("spec") or {}
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    # Init containers run one at a time, beside the sidecars that started before them.
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _container_requests(container)
        else:
            peak |= running + _container_requests(container)
    for container in spec.get("containers") or ():
        running += _container_requests(container)
    return dict(running | peak)


def has_claims(pod: Json) -> bool:
    """Whether a pod asks for devices through DRA. Those may be GPUs."""
    claims = (pod.get("spec") or {}).get("resourceClaims") or ()
    return not all(is_admin_claim(claim.get("name", "")) for claim in claims)


def is_admin_claim(name: str) -> bool:
    """Whether a DRA claim only watches its GPUs. Neither the kubelet nor a pod says but by name."""
    return _ADMIN_CLAIM.search(name) is not None


def is_operator_pod(name: str) -> bool:
    """Whether a pod is one with which the GPU Operator checks or watches GPUs."""
    return _OPERATOR_POD.match(name) is not None


def has_ended(pod: Json) -> bool:
    """Whether a pod has finished, and so holds no device."""
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def is_marked(metadata: Json, key: str) -> bool:
    """Whether an annotation, or else a label, says `true`."""
    entries = {**(metadata.get("labels") or {}), **(metadata.get("annotations") or {})}
    return str(entries.get(key)).strip().lower() == "true"


def opted_in(metadatas: Iterable[Json]) -> bool:
    """Whether the `metadata` of a pod and of its owners allows reclaiming.

    One label or annotation must say `true`, and none may say anything else: whoever wrote `false`
    anywhere meant it. A `true` that may be a leftover copy is ignored.
    """
    values: set[str] = set()
    for metadata in metadatas:
        annotated = _opt_in_values(metadata.get("annotations"))
        values |= annotated - {"true"} if has_copied_annotations(metadata) else annotated
        values |= _opt_in_values(metadata.get("labels"))
    return values == {"true"}


def has_copied_annotations(metadata: Json) -> bool:
    """A Deployment copies its annotations to its ReplicaSets, and never removes one there."""
    controller = controller_of(metadata)
    return controller is not None and (controller.api_version, controller.kind) == (
        "apps/v1",
        "Deployment",
    )


def controller_of(metadata: Json) -> Workload | None:
    """Return the controller that an object's `metadata` names. A static pod's Node is none."""
    for owner in metadata.get("ownerReferences") or ():
        if owner.get("controller") and (owner["apiVersion"], owner["kind"]) != ("v1", "Node"):
            return Workload(
                kind=owner["kind"][:NAME_LENGTH_MAX],
                name=owner["name"][:NAME_LENGTH_MAX],
                namespace=metadata.get("namespace", ""),
                api_version=owner["apiVersion"][:NAME_LENGTH_MAX],
                uid=owner["uid"][:NAME_LENGTH_MAX],
            )
    return None


class Owner(NamedTuple):
    """One link of a chain. `body` is None when the owner is gone or may not be read."""

    workload: Workload
    body: Json | None


async def owner_chain(
    metadata: Json, read: Callable[[Workload], Awaitable[Json | None]]
) -> list[Owner]:
    """Return an object's controllers, nearest first. The last is the top, or could not be read.

    `read` is `KubernetesApi.read_owner`, or a cache of it.
    """
    chain: list[Owner] = []
    while (workload := controller_of(metadata)) and len(chain) < _CHAIN_LENGTH_MAX:
        if any(link.workload.uid == workload.uid for link in chain):
            break
        body = await read(workload)
        chain.append(Owner(workload, body))
        if body is None:
            break
        metadata = body["metadata"]
    return chain


def cannot_read(owner: Workload) -> str:
    return (
        f"gpuwarden cannot read {owner.kind} {owner.namespace}/{owner.name} ({owner.api_version}), "
        "so its team, its opt-in and its own owner are unknown. Unless it was deleted, grant `get` "
        "on its kind, with ownerResources in the Helm chart."
    )


def top_workload(metadata: Json, chain: list[Owner]) -> Workload:
    """Return the end of a pod's chain, or else the pod itself."""
    if chain:
        return chain[-1].workload
    return Workload(
        kind="Pod",
        name=metadata["name"],
        namespace=metadata.get("namespace", ""),
        api_version="v1",
        uid=metadata.get("uid", ""),
    )


def _opt_in_values(entries: Json | None) -> set[str]:
    return {str(entries[key]).strip().lower() for key in OPT_IN_KEYS if entries and key in entries}


def _container_requests(container: Json) -> Counter[str]:
    resources = container.get("resources") or {}
    return Counter(gpu_counts(resources.get("limits")) | gpu_counts(resources.get("requests")))


def _whole(quantity: object) -> int:
    match = _QUANTITY.fullmatch(str(quantity))
    return min(math.ceil(float(match[1]) * _SUFFIXES[match[2]]), 2**31) if match else 0
