"""Writes Events and pod annotations within a rate limit, and counts the results."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Final

from gpuwarden_common.kubernetes.api import EVENTS, NODES, PODS, KubernetesApi, api_errors
from gpuwarden_common.kubernetes.errors import KubernetesError
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.retry import RateWindow
from gpuwarden_sinks.events.objects import ANNOTATION, Target
from gpuwarden_sinks.fleet.view import Fleet

log = logging.getLogger(__name__)

REQUESTS_PER_SECOND_MAX: Final = 20
_TIMEOUT_SECONDS: Final = 10
# The causes that Kubernetes gives when a pod was recreated, or its namespace is being deleted.
_GONE: Final = frozenset(("metadata.uid", "NamespaceTerminating"))


class EventWriter:
    """Each method raises KubernetesError if the request is worth trying again."""

    def __init__(self, api: KubernetesApi, fleet: Fleet, results: Counter[str]) -> None:
        self._api = api
        self._fleet = fleet
        self._results = results
        self._window = RateWindow(1)

    async def look_up(self, target: Target) -> tuple[str, int] | None:
        """Return the UID and the creation time in ms of a pod or node, if it exists."""
        kind = NODES if target.is_node else PODS
        right = f"`get` on {target.kind.lower()}s"
        found = await self._call(lambda: self._api.get(kind, target.namespace, target.name), right)
        if found is None:
            return None
        created = datetime.fromisoformat(found["metadata"]["creationTimestamp"])
        return found["metadata"]["uid"], int(created.timestamp() * 1000)

    async def create(self, event: Json) -> None:
        right = "`create` on events.events.k8s.io"
        await self._call(lambda: self._api.create(EVENTS, event), right)

    async def annotate(self, pod: Target, uid: str, value: str | None) -> None:
        """A UID cannot change, so naming it keeps the patch off a new pod with the old name."""
        patch = {"metadata": {"uid": uid, "annotations": {ANNOTATION: value}}}
        right = "`patch` on pods, or set events.annotate_pods = false"
        await self._call(lambda: self._api.merge(PODS, pod.namespace, pod.name, patch), right)

    async def _call(self, request: Callable[[], Awaitable[Json | None]], right: str) -> Json | None:
        """Return None if the write was already made, is invalid, or its object is gone."""
        while self._window.used(time.monotonic()) >= REQUESTS_PER_SECOND_MAX:
            await asyncio.sleep(1 / REQUESTS_PER_SECOND_MAX)
        while not self._fleet.caught_up:
            await asyncio.sleep(0.1)
        self._window.spend(time.monotonic())
        result = None
        try:
            with api_errors("report findings"):
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    result = await request()
        except KubernetesError as error:
            if error.status not in (404, 409) and _GONE.isdisjoint(error.causes):
                self._results["failed"] += 1
                if error.status == 403:
                    raise KubernetesError(f"{error} Grant the server {right}.", 403) from None
                if error.status not in (400, 422):
                    raise
                log.error("%s The request will not be tried again.", error)
                return None
        self._results["delivered"] += 1
        return result
