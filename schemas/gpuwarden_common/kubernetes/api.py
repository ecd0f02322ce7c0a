"""Calls to the Kubernetes API, on plain JSON. The node agent must not import this.

Only this file uses lightkube's private names.
"""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Final

from lightkube import ApiError, AsyncClient
from lightkube import generic_resource as generic
from lightkube.core.generic_client import BasicRequest
from lightkube.resources.core_v1 import Node, Pod
from lightkube.types import PatchType

from gpuwarden_common.kubernetes.errors import Conflict, KubernetesError, Unavailable
from gpuwarden_common.kubernetes.pods import Json, cannot_read
from gpuwarden_common.kubernetes.settings import FIELD_MANAGER
from gpuwarden_schemas import Workload

log = logging.getLogger(__name__)

_STATUS_RACES_MAX: Final = 8
_API_VERSION: Final = re.compile(r"(\w[\w.-]*/)?\w+", re.ASCII)
_NAME: Final = re.compile(r"\w[\w.:-]*", re.ASCII)


@cache
def json_resource(api_version: str, kind: str, plural: str, *, namespaced: bool = True) -> Any:
    """Return a lightkube class whose objects are plain JSON, for a built-in or a custom kind."""
    group, _, version = api_version.rpartition("/")
    base = generic.GenericNamespacedResource if namespaced else generic.GenericGlobalResource
    # Not registered with lightkube, which allows only one class for each kind.
    return type(kind, (base,), {"_api_info": generic.create_api_info(group, version, kind, plural)})


PODS = json_resource("v1", "Pod", "pods")
NODES = json_resource("v1", "Node", "nodes", namespaced=False)
JOBS = json_resource("batch/v1", "Job", "jobs")
BUDGETS = json_resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
LEASES = json_resource("coordination.k8s.io/v1", "Lease", "leases")
EVENTS = json_resource("events.k8s.io/v1", "Event", "events")


class KubernetesApi:
    """Every failure is a KubernetesError. A `kind` is a `json_resource`.

    The namespace of a cluster-wide object, such as a node, is "". `before_change` is awaited
    before each request that writes, and may raise to prevent it.
    """

    def __init__(
        self, client: AsyncClient, before_change: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._client = client
        self._before_change = before_change
        self._discovered: dict[tuple[str, str], Any] = {}
        self._forbidden: set[tuple[str, str]] = set()

    async def get(self, kind: Any, namespace: str, name: str) -> Json | None:
        """Return the object, or None if it does not exist."""
        try:
            with api_errors(f"read {_label(kind, namespace, name)}"):
                found: Json = await self._client.get(kind, name, namespace=namespace or None)
        except KubernetesError as error:
            if error.status == 404:
                return None
            raise
        return found

    async def list(self, kind: Any, namespace: str) -> AsyncIterator[Json]:
        with api_errors(f"list the {kind.__name__}s in {namespace or 'the cluster'}"):
            # Small pages limit memory use, and let other tasks run in between.
            async for each in self._client.list(kind, namespace=namespace or None, chunk_size=200):
                yield each

    async def create(self, kind: Any, body: Json, *, dry_run: bool = False) -> Json:
        await self._may_change()
        with api_errors(f"create {_label(kind, *_address(body))}"):
            created: Json = await self._client.create(kind(body), dry_run=dry_run)
        return created

    async def replace(self, kind: Any, body: Json) -> Json:
        await self._may_change()
        with api_errors(f"write {_label(kind, *_address(body))}"):
            replaced: Json = await self._client.replace(kind(body))
        return replaced

    async def merge(
        self, kind: Any, namespace: str, name: str, patch: Json, *, dry_run: bool = False
    ) -> Json:
        """Send a merge patch. It has no precondition unless it names a UID or resourceVersion."""
        await self._may_change()
        with api_errors(f"change {_label(kind, namespace, name)}"):
            patched: Json = await self._client.patch(
                kind,
                name,
                dict(patch),
                namespace=namespace or None,
                patch_type=PatchType.MERGE,
                field_manager=FIELD_MANAGER,
                dry_run=dry_run,
            )
        return patched

    async def patch_exactly(
        self, kind: Any, seen: Json, change: Json, *, dry_run: bool = False
    ) -> Json:
        """Merge a change into an object. Raise Conflict if anything has changed since `seen`."""
        patch = {**change, "metadata": {**change.get("metadata", {}), **_preconditions(seen)}}
        return await self.merge(kind, *_address(seen), patch, dry_run=dry_run)

    async def patch(self, kind: Any, seen: Json, change: Json, *, dry_run: bool = False) -> Json:
        """Like `patch_exactly`, but a change of the object's status alone is no conflict."""
        for _ in range(_STATUS_RACES_MAX):
            try:
                return await self.patch_exactly(kind, seen, change, dry_run=dry_run)
            except Conflict:
                now = await self.get(kind, *_address(seen))
                if now is None or _without_status(now) != _without_status(seen):
                    raise
                seen = now
        return await self.patch_exactly(kind, seen, change, dry_run=dry_run)

    async def patch_condition(self, node: str, condition: Json) -> None:
        """Write one condition of a node, and leave its others alone."""
        await self._may_change()
        with api_errors(f"change the conditions of Node {node}"):
            await self._client.patch(
                Node.Status,
                node,
                {"status": {"conditions": [condition]}},
                patch_type=PatchType.STRATEGIC,
                field_manager=FIELD_MANAGER,
            )

    async def evict(self, pod: Json, *, dry_run: bool = False) -> None:
        """Evict a pod. Raise Conflict if it has changed since it was read."""
        namespace, name = _address(pod)
        options = {"preconditions": _preconditions(pod), "dryRun": ["All"] if dry_run else []}
        eviction: Any = Pod.Eviction.from_dict(
            {"metadata": {"name": name, "namespace": namespace}, "deleteOptions": options}
        )
        await self._may_change()
        with api_errors(f"evict Pod {namespace}/{name}"):
            await self._client.create(eviction, name=name, namespace=namespace)

    async def read_owner(self, workload: Workload) -> Json | None:
        """Return an object of any kind, or None if it is gone, was recreated, or is forbidden."""
        # Anyone who can create a pod can write anything into an owner reference.
        if not (_API_VERSION.fullmatch(workload.api_version) and is_valid_name(workload.name)):
            return None
        try:
            kind = await self.discover(workload.api_version, workload.kind)
            found = await self.get(kind, workload.namespace, workload.name) if kind else None
        except KubernetesError as error:
            if error.status == 403:
                self._report_forbidden(workload)
                return None
            raise
        return found if found and workload.uid in ("", found["metadata"].get("uid")) else None

    async def _may_change(self) -> None:
        if self._before_change:
            await self._before_change()

    def _report_forbidden(self, workload: Workload) -> None:
        if (kind := (workload.api_version, workload.kind)) not in self._forbidden:
            self._forbidden.add(kind)
            log.warning("%s", cannot_read(workload))

    async def discover(self, api_version: str, kind: str) -> Any:
        """Return a kind's `json_resource`, or None if it is not served. This needs no RBAC rule."""
        if (api_version, kind) not in self._discovered:
            # lightkube has no call for discovery, so this borrows its connection.
            connection: Any = self._client._client
            request = BasicRequest(
                "GET", f"{'apis' if '/' in api_version else 'api'}/{api_version}"
            )
            with api_errors(f"list the kinds in {api_version}"):
                response = await connection.send(connection.build_adapter_request(request))
                if response.status_code == 404:
                    return None
                connection.raise_for_status(response)
                served = response.json().get("resources") or ()
            for each in served:
                if "/" not in each["name"]:
                    self._discovered[api_version, each["kind"]] = json_resource(
                        api_version, each["kind"], each["name"], namespaced=each["namespaced"]
                    )
        return self._discovered.get((api_version, kind))


@contextmanager
def api_errors(attempt: str) -> Iterator[None]:
    """Turn any failure into a KubernetesError whose message starts "Cannot {attempt}"."""
    try:
        yield
    except KubernetesError:
        raise
    except ApiError as error:
        status, details = error.status.code or 500, error.status.details
        text = (error.status.message or "")[:300].rstrip(". \n")
        message = f"Cannot {attempt}: Kubernetes answered {status}: {text}."
        causes = (details.causes if details else None) or ()
        codes = {code for cause in causes for code in (cause.reason, cause.field) if code}
        if status == 403:
            message += " Check the rights of gpuwarden's ServiceAccount."
        elif status == 401:
            message += " Check that the token or kubeconfig is still valid."
        if status == 429 or status >= 500:
            raise Unavailable(message, status, codes) from None
        raise (Conflict if status == 409 else KubernetesError)(message, status, codes) from None
    # lightkube passes on whatever its HTTP library raises, and has changed that library before.
    except Exception as error:
        # An error about an invalid header quotes the header, including its token.
        cause = str(error).partition("Bearer")[0].strip(" .") or type(error).__name__
        raise Unavailable(f"Cannot {attempt}: Kubernetes does not answer ({cause}).") from None


def is_valid_name(name: str) -> bool:
    """Whether a name can be put in a request's path as it is."""
    return bool(_NAME.fullmatch(name))


def _address(body: Json) -> tuple[str, str]:
    metadata = body.get("metadata", {})
    return metadata.get("namespace", ""), metadata.get("name", "")


def _label(kind: Any, namespace: str, name: str) -> str:
    return f"{kind.__name__} {namespace}{'/' if namespace else ''}{name}".rstrip()


def _preconditions(seen: Json) -> dict[str, str]:
    return {key: seen["metadata"][key] for key in ("uid", "resourceVersion")}


def _without_status(body: Json) -> Json:
    """Blank all that a status update changes, which leaves the spec and most of the metadata."""
    metadata = {**body["metadata"], "resourceVersion": None, "managedFields": None}
    return {**body, "metadata": metadata, "status": None}
