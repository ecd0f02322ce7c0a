"""The few calls that reclaiming makes, on plain JSON, with errors that a person can act on."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import Any

import httpx2
from lightkube import ApiError, AsyncClient
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from gpuwarden_common.kubernetes.live_objects import OwnerReader, json_resource
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.cluster import Changed, ClusterError

FIELD_MANAGER = "gpuwarden"
_NOTE_BYTES_MAX = 1024
_STATUS_RACES_MAX = 8

resource = cache(json_resource)
PODS = resource("v1", "Pod", "pods")
JOBS = resource("batch/v1", "Job", "jobs")
BUDGETS = resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
LEASES = resource("coordination.k8s.io/v1", "Lease", "leases")
_EVENTS = resource("events.k8s.io/v1", "Event", "events")


class Api:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._owners = OwnerReader(client)

    async def get(self, kind: Any, namespace: str, name: str) -> Json | None:
        try:
            with _errors(f"read {kind.__name__} {namespace}/{name}"):
                found: Json = await self._client.get(kind, name, namespace=namespace)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise
        return found

    async def read_owner(self, workload: Workload) -> Json | None:
        with _errors(f"read {workload.kind} {workload.namespace}/{workload.name}"):
            return await self._owners.read(workload)

    async def list(self, kind: Any, namespace: str) -> AsyncIterator[Json]:
        with _errors(f"list the {kind.__name__}s in {namespace}"):
            # Small chunks bound memory, and let the server's other parts run in between.
            async for each in self._client.list(kind, namespace=namespace, chunk_size=200):
                yield each

    async def patch(self, kind: Any, seen: Json, change: Json, *, dry_run: bool = False) -> Json:
        """Merge a change into an object, only if nothing but its status has changed since."""
        for _ in range(_STATUS_RACES_MAX):
            try:
                return await self.patch_exactly(kind, seen, change, dry_run=dry_run)
            except Changed:
                now = await self.get(kind, seen["metadata"]["namespace"], seen["metadata"]["name"])
                if now is None or _without_status(now) != _without_status(seen):
                    raise
                seen = now
        return await self.patch_exactly(kind, seen, change, dry_run=dry_run)

    async def patch_exactly(
        self, kind: Any, seen: Json, change: Json, *, dry_run: bool = False
    ) -> Json:
        """Merge a change into an object, only if it is still as it was seen, status and all."""
        metadata = seen["metadata"]
        body = {**change, "metadata": {**change.get("metadata", {}), **_preconditions(seen)}}
        with _errors(f"change {kind.__name__} {metadata['namespace']}/{metadata['name']}"):
            patched: Json = await self._client.patch(
                kind,
                metadata["name"],
                body,
                namespace=metadata["namespace"],
                patch_type=PatchType.MERGE,
                field_manager=FIELD_MANAGER,
                dry_run=dry_run,
            )
        return patched

    async def replace(self, kind: Any, body: Json) -> Json:
        metadata = body["metadata"]
        with _errors(f"write {kind.__name__} {metadata['namespace']}/{metadata['name']}"):
            replaced: Json = await self._client.replace(kind(body))
        return replaced

    async def evict(self, pod: Json, *, dry_run: bool = False) -> None:
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        options = {"preconditions": _preconditions(pod), "dryRun": ["All"] if dry_run else []}
        eviction: Any = Pod.Eviction.from_dict(
            {"metadata": {"name": name, "namespace": namespace}, "deleteOptions": options}
        )
        with _errors(f"evict Pod {namespace}/{name}"):
            await self._client.create(eviction, name=name, namespace=namespace)

    async def record_event(
        self, workload: Workload, reason: str, note: str, at_ms: int, *, dry_run: bool = False
    ) -> None:
        event = {
            "metadata": {
                "name": f"gpuwarden-reclaim.{secrets.token_hex(8)}",
                "namespace": workload.namespace,
            },
            "eventTime": micro_time(at_ms),
            "type": "Warning",
            "reportingController": "gpuwarden.io/reclaimer",
            "reportingInstance": "gpuwarden",
            "action": "Reclaim",
            "reason": reason,
            "note": note.encode()[:_NOTE_BYTES_MAX].decode(errors="ignore"),
            "regarding": {
                "apiVersion": workload.api_version,
                "kind": workload.kind,
                "namespace": workload.namespace,
                "name": workload.name,
                "uid": workload.uid,
            },
        }
        with _errors(f"write an Event in {workload.namespace}"):
            await self._client.create(_EVENTS(event), dry_run=dry_run)


def micro_time(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _preconditions(seen: Json) -> dict[str, str]:
    return {key: seen["metadata"][key] for key in ("uid", "resourceVersion")}


def _without_status(body: Json) -> Json:
    """Blank what a write of the status moves. The UID, generation, marks and spec remain."""
    metadata = {**body["metadata"], "resourceVersion": None, "managedFields": None}
    return {**body, "metadata": metadata, "status": None}


@contextmanager
def _errors(attempt: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        status = error.status.code or 500
        said = (error.status.message or "")[:300].rstrip(". \n")
        message = f"Cannot {attempt}: Kubernetes answered {status}: {said}."
        if status == 403:
            message += " Check the rights of gpuwarden's ServiceAccount."
        raise (Changed if status == 409 else ClusterError)(message, status) from None
    except (httpx2.HTTPError, OSError) as error:
        cause = str(error) or type(error).__name__
        raise ClusterError(f"Cannot {attempt}: Kubernetes does not answer ({cause}).") from None
