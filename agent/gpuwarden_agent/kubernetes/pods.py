"""What is kept of a pod."""

import sys
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from gpuwarden_common.clock import now_ms
from gpuwarden_common.kubernetes import pods, selectors
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_schemas import Holder, Toleration
from gpuwarden_schemas.facts import JobResult

_KEEP_MARKS = {
    "karpenter.sh/do-not-disrupt": "true",
    "karpenter.sh/do-not-evict": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
_ANNOTATION_KEYS = (*pods.OPT_IN_KEYS, pods.NOTIFY, pods.SNOOZE)
_REPLACING_KINDS = ("ReplicaSet", "StatefulSet", "ReplicationController")


class Ending(NamedTuple):
    """How a pod ended. With no `result` it was a service that was stopped, and not a job."""

    result: JobResult | None
    at_ms: int


class GpuUse(Struct, frozen=True, kw_only=True, gc=False):
    """The part that only pods with GPUs need. `if_deleted` is how a deletion now would count."""

    holder: Holder
    metadata: Json
    requests: dict[str, int]
    claims: tuple[str, ...]
    node_terms: selectors.NodeTerms
    tolerations: tuple[Toleration, ...]
    needs_nvlink: bool
    priority: int
    replaced: bool
    gated: bool
    waiting_since_ms: int | None
    ending: Ending | None
    if_deleted: JobResult | None


class Pod(Struct, frozen=True, kw_only=True, gc=False):
    """`evicted_by_drain` is false for pods that a drain ignores, such as a DaemonSet's."""

    namespace: str
    name: str
    node: str
    labels: dict[str, str]
    evicted_by_drain: bool
    has_controller: bool
    keep_mark: str
    gpu: GpuUse | None


class PodReader:
    """Reduces pods and their owners to what is reported. `label_keys` are those worth keeping."""

    def __init__(self, label_keys: Iterable[str]) -> None:
        self._label_keys = frozenset((*label_keys, *pods.OPT_IN_KEYS))

    def compact(self, body: Json, old: Pod | None) -> Pod | None:
        metadata = body["metadata"]
        node = body["spec"].get("nodeName", "")
        annotations = metadata.get("annotations") or {}
        controller = pods.controller_of(metadata)
        kind = controller.kind if controller else ""
        evicted = bool(node) and not (
            pods.has_ended(body)
            or "deletionTimestamp" in metadata
            or kind == "DaemonSet"
            or "kubernetes.io/config.mirror" in annotations
        )
        gpu = self._gpu_use(body, kind, old.gpu if old else None)
        if not (gpu or evicted):
            return None
        labels = tuple((metadata.get("labels") or {}).items()) if evicted else ()
        return Pod(
            namespace=sys.intern(metadata["namespace"]),
            name=metadata["name"],
            node=sys.intern(node),
            labels=_shared(labels),
            evicted_by_drain=evicted,
            has_controller=controller is not None,
            keep_mark=next((k for k, v in _KEEP_MARKS.items() if annotations.get(k) == v), ""),
            gpu=gpu,
        )

    def trimmed(self, metadata: Json) -> Json:
        """Return the `metadata` that the owner walk, teams, policies, opt-in and notices need."""
        kept: dict[str, Any] = {
            k: metadata[k] for k in ("name", "namespace", "uid") if k in metadata
        }
        parts = {
            "labels": _only(metadata.get("labels"), self._label_keys),
            "annotations": _only(metadata.get("annotations"), _ANNOTATION_KEYS),
            "ownerReferences": [
                owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")
            ],
        }
        return kept | {name: part for name, part in parts.items() if part}

    def _gpu_use(self, body: Json, controller_kind: str, old: GpuUse | None) -> GpuUse | None:
        requests = pods.gpu_requests(body)
        if not (requests or pods.has_claims(body)) or pods.is_operator_pod(
            body["metadata"]["name"]
        ):
            return None
        metadata, spec = body["metadata"], body["spec"]
        if old and old.holder.uid != metadata["uid"]:
            old = None
        since_ms = _waiting_since_ms(body, old)
        replaced = controller_kind in _REPLACING_KINDS
        return GpuUse(
            holder=Holder(
                kind="pod",
                name=metadata["name"],
                namespace=sys.intern(metadata["namespace"]),
                uid=metadata["uid"],
            ),
            metadata=self.trimmed(metadata),
            requests=requests,
            claims=_claim_names(body) if since_ms else (),
            node_terms=selectors.node_terms(spec) if since_ms or replaced else (),
            tolerations=selectors.tolerations(spec) if since_ms else (),
            needs_nvlink=pods.is_marked(metadata, pods.NEEDS_NVLINK),
            priority=spec.get("priority", 0),
            replaced=replaced,
            gated=bool(spec.get("schedulingGates")),
            waiting_since_ms=since_ms,
            ending=(old and old.ending) or _ending(body),
            if_deleted=_result_of_deletion(body),
        )


def _claim_names(body: Json) -> tuple[str, ...]:
    """The name of a claim that is made from a template is only in the status."""
    made = (body.get("status") or {}).get("resourceClaimStatuses") or ()
    entries = (*(body["spec"].get("resourceClaims") or ()), *made)
    return tuple(sorted({name for entry in entries if (name := entry.get("resourceClaimName"))}))


def _waiting_since_ms(body: Json, old: GpuUse | None) -> int | None:
    metadata, spec = body["metadata"], body["spec"]
    if spec.get("nodeName") or spec.get("schedulingGates"):
        return None
    if "deletionTimestamp" in metadata or pods.has_ended(body):
        return None
    if old and old.gated:
        return now_ms()  # Time in a queue such as Kueue's was not spent waiting for a node.
    return (old and old.waiting_since_ms) or timestamp_ms(metadata["creationTimestamp"])


def _ending(body: Json) -> Ending | None:
    if not pods.has_ended(body):
        return None
    status = body["status"]
    exits = _exits(body, "state")
    conditions = status.get("conditions") or ()
    times = [exit_["finishedAt"] for exit_ in exits if exit_.get("finishedAt")]
    times = times or [c["lastTransitionTime"] for c in conditions if c.get("lastTransitionTime")]
    at_ms = max(timestamp_ms(text) for text in (*times, body["metadata"]["creationTimestamp"]))
    stopped = "deletionTimestamp" in body["metadata"] or any(
        c["type"] == "DisruptionTarget" and c["status"] == "True" for c in conditions
    )
    if stopped and _is_service(body):
        return Ending(None, at_ms)
    if status["phase"] == "Succeeded":
        return Ending("succeeded", at_ms)
    if any(exit_.get("reason") == "OOMKilled" for exit_ in exits):
        return Ending("out_of_memory", at_ms)
    return Ending("cancelled" if stopped else "failed", at_ms)


def _result_of_deletion(body: Json) -> JobResult | None:
    if _is_service(body) or not body["spec"].get("nodeName"):
        return None
    # A Job whose pods restart in place deletes them once they have crashed too often.
    crashes = [exit_ for exit_ in _exits(body, "lastState") if exit_.get("exitCode")]
    if not crashes or any("running" in c.get("state", ()) for c in _statuses(body)):
        return "cancelled"
    return "out_of_memory" if any(c.get("reason") == "OOMKilled" for c in crashes) else "failed"


def _is_service(body: Json) -> bool:
    return bool(body["spec"].get("restartPolicy", "Always") == "Always")


def _statuses(body: Json) -> list[Json]:
    status = body.get("status") or {}
    return [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]


def _exits(body: Json, state: str) -> list[Json]:
    states = (container.get(state) or {} for container in _statuses(body))
    return [found["terminated"] for found in states if "terminated" in found]


def _only(marks: Json | None, keys: Iterable[str]) -> dict[str, str]:
    return {key: marks[key][:NAME_LENGTH_MAX] for key in keys if key in marks} if marks else {}


@lru_cache(maxsize=4096)
def _shared(labels: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Replicas have the same labels, so they share one copy."""
    return {sys.intern(key): value for key, value in labels}


def timestamp_ms(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * 1000)
