"""Reads Kubernetes objects of any kind as plain JSON. The node agent must not load this."""

import re
from typing import Any, Final

from lightkube import ApiError, AsyncClient
from lightkube import generic_resource as generic
from lightkube.core.generic_client import BasicRequest

from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_schemas.holders import Workload

_API_VERSION: Final = re.compile(r"(\w[\w.-]*/)?\w+", re.ASCII)
_NAME: Final = re.compile(r"\w[\w.:-]*", re.ASCII)


def json_resource(api_version: str, kind: str, plural: str, *, namespaced: bool = True) -> Any:
    """Return a lightkube class whose objects are plain JSON, for a built-in or a custom kind."""
    group, _, version = api_version.rpartition("/")
    base = generic.GenericNamespacedResource if namespaced else generic.GenericGlobalResource
    # Not registered with lightkube, which allows only one class for each kind.
    return type(kind, (base,), {"_api_info": generic.create_api_info(group, version, kind, plural)})


class OwnerReader:
    """Reads objects of any kind from the live API. An outage raises lightkube's own errors."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._resources: dict[tuple[str, str], Any] = {}

    async def resource(self, api_version: str, kind: str) -> Any:
        """Return the `json_resource` for a kind, or None if the API does not serve it."""
        if (api_version, kind) not in self._resources:
            for found in await self._discover(api_version):
                if "/" not in found["name"]:
                    self._resources[api_version, found["kind"]] = json_resource(
                        api_version, found["kind"], found["name"], namespaced=found["namespaced"]
                    )
        return self._resources.get((api_version, kind))

    async def read(self, workload: Workload) -> Json | None:
        """Return the object, or None if it is gone, made anew under its name, or forbidden."""
        # Anyone who can make a pod can write anything into an owner reference.
        if not (_API_VERSION.fullmatch(workload.api_version) and _NAME.fullmatch(workload.name)):
            return None
        try:
            resource = await self.resource(workload.api_version, workload.kind)
            if resource is None:
                return None
            found: Json = await self._client.get(
                resource, workload.name, namespace=workload.namespace
            )
        except ApiError as error:
            if error.status.code in (403, 404):
                return None
            raise
        return found if workload.uid in ("", found["metadata"].get("uid")) else None

    async def _discover(self, api_version: str) -> list[Json]:
        """Ask for plurals, which cannot be guessed. This needs no RBAC rule."""
        # lightkube has no call for discovery, so this borrows its connection.
        connection: Any = self._client._client
        path = f"{'apis' if '/' in api_version else 'api'}/{api_version}"
        answer = await connection.send(connection.build_adapter_request(BasicRequest("GET", path)))
        if answer.status_code == 404:
            return []
        connection.raise_for_status(answer)
        return list(answer.json().get("resources") or ())
