"""What is kept of requests that are not a pod's own: Kueue's Workloads, and DRA claims."""

from collections import Counter
from typing import NamedTuple

from gpuwarden_agent.kubernetes.pods import PodReader, timestamp_ms
from gpuwarden_common.kubernetes import kueue, pods, selectors
from gpuwarden_common.kubernetes.pods import GPU_DEVICE_CLASS, Json
from gpuwarden_schemas import Holder, PendingRequest, Toleration, Workload

_MIG_DEVICE_CLASS = "mig.nvidia.com"
# Free GPUs would not help a Workload that is held back for one of these reasons.
_HELD_BACK = (
    "AdmissionGated",
    "ExceedsMaxQuota",
    "Inadmissible",
    "Misconfigured",
    "NoMatchingFlavor",
    "OnHold",
    "Suspended",
)


class QueuedJob(NamedTuple):
    """The `workload` of each request is still Kueue's Workload, and not the job's top owner."""

    metadata: Json
    requests: tuple[PendingRequest, ...]


class Claim(NamedTuple):
    """An unallocated claim. `gpus` is None if it is for anything but a number of any whole GPUs."""

    gpus: int | None


def compact_queued(reader: PodReader, body: Json, _: QueuedJob | None) -> QueuedJob | None:
    """Once a Workload is admitted, its pods are what waits."""
    metadata, spec = body["metadata"], body["spec"]
    reserved = kueue.condition(body, "QuotaReserved")
    if (
        not kueue.is_active(body)
        or any(kueue.has_condition(body, name) for name in ("Admitted", "Finished"))
        or reserved.get("reason") in _HELD_BACK
        or "deletionTimestamp" in metadata
    ):
        return None
    # A master and its workers usually ask for the same, and must start together.
    alike: Counter[tuple[str, int, selectors.NodeTerms, tuple[Toleration, ...]]] = Counter()
    for pod_set in spec["podSets"]:
        pod = pod_set["template"]
        place = selectors.node_terms(pod["spec"]), selectors.tolerations(pod["spec"])
        for resource, count in pods.gpu_requests(pod).items():
            alike[resource, count, *place] += pod_set.get("minCount") or pod_set.get("count", 1)
    named = {key: metadata[key] for key in ("name", "namespace", "uid")}
    evicted_at = kueue.condition(body, "Evicted").get("lastTransitionTime")
    requests = tuple(
        PendingRequest(
            holder=Holder(kind="pod", **named),
            workload=Workload(kind="Workload", api_version=kueue.API_VERSIONS[0], **named),
            since_ms=timestamp_ms(evicted_at or metadata["creationTimestamp"]),
            resource=resource,
            count=count,
            node_terms=node_terms,
            tolerations=tolerations,
            priority=spec.get("priority", 0),
            waits_for="admission",
            pods=number,
        )
        for (resource, count, node_terms, tolerations), number in (+alike).items()
    )
    return QueuedJob(reader.trimmed(metadata), requests) if requests else None


def compact_claim(body: Json, _: Claim | None) -> Claim | None:
    if (body.get("status") or {}).get("allocation"):
        return None
    devices = body["spec"].get("devices") or {}
    requests = devices.get("requests") or ()
    asked = [
        each
        for request in requests
        for each in request.get("firstAvailable") or [request["exactly"]]
        if each["deviceClassName"] in (GPU_DEVICE_CLASS, _MIG_DEVICE_CLASS)
        and not each.get("adminAccess")
    ]
    if not asked:
        return None
    plain = all(
        each["deviceClassName"] == GPU_DEVICE_CLASS and "count" in each and "selectors" not in each
        for each in asked
    )
    choosy = devices.get("constraints") or any("firstAvailable" in each for each in requests)
    return Claim(sum(each["count"] for each in asked) if plain and not choosy else None)
