"""The three calls that Events and annotations need, paced, with their failures sorted."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Final, TypeVar

from lightkube import ApiError, AsyncClient
from lightkube.models.core_v1 import ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Node, Pod
from lightkube.resources.events_v1 import Event
from lightkube.types import PatchType

from gpuwarden_common.errors import UserError
from gpuwarden_common.retry import RateWindow
from gpuwarden_sinks.events.objects import ANNOTATION, Target
from gpuwarden_sinks.fleet.view import Fleet

log = logging.getLogger(__name__)

REQUESTS_PER_SECOND_MAX: Final = 20
_TIMEOUT_SECONDS: Final = 10

T = TypeVar("T")


class Unavailable(Exception):
    """The API is away or overloaded. All must wait."""


class Denied(Exception):
    """The API refuses this request. Others may still pass."""


class Api:
    def __init__(self, client: AsyncClient, fleet: Fleet, results: Counter[str]) -> None:
        self._client = client
        self._fleet = fleet
        self._results = results
        self._window = RateWindow(1)

    async def look_up(self, target: Target) -> tuple[str, int] | None:
        """Return the UID and the creation time in ms of a pod or node, if it exists."""

        async def get() -> Pod | Node:
            if target.is_node:
                return await self._client.get(Node, target.name)
            return await self._client.get(Pod, target.name, namespace=target.namespace)

        found = await self._call(get, f"`get` on {target.kind.lower()}s", moot=(404,))
        metadata = found.metadata if found else None
        if not (metadata and metadata.uid and metadata.creationTimestamp):
            return None
        return metadata.uid, int(metadata.creationTimestamp.timestamp() * 1000)

    async def create(self, body: dict[str, Any]) -> None:
        # eventTime stays text: as a datetime it would lose the six digits that the API demands.
        parts: dict[str, Any] = {
            "metadata": ObjectMeta(**body["metadata"]),
            "regarding": ObjectReference(**body["regarding"]),
        }
        event = Event(**(body | parts))
        right = "`create` on events.events.k8s.io"
        await self._call(lambda: self._client.create(event), right, moot=(404, 409))

    async def annotate(self, pod: Target, uid: str, value: str | None) -> None:
        """A UID cannot change, so naming it keeps the patch off a new pod with the old name."""
        patch = {"metadata": {"uid": uid, "annotations": {ANNOTATION: value}}}

        async def send() -> Pod:
            return await self._client.patch(
                Pod, pod.name, patch, namespace=pod.namespace, patch_type=PatchType.MERGE
            )

        right = "`patch` on pods, or set events.annotate_pods = false"
        await self._call(send, right, moot=(404,))

    async def _call(
        self, request: Callable[[], Awaitable[T]], right: str, moot: Collection[int]
    ) -> T | None:
        """Return None where the request has lost its point: it is done, or its object is gone."""
        while self._window.used(time.monotonic()) >= REQUESTS_PER_SECOND_MAX:
            await asyncio.sleep(1 / REQUESTS_PER_SECOND_MAX)
        while not self._fleet.caught_up:
            await asyncio.sleep(0.1)
        self._window.spend(time.monotonic())
        result = None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                result = await request()
        except ApiError as error:
            code, message = error.status.code or 500, error.status.message or ""
            if code not in moot and not _is_gone(code, message):
                self._results["failed"] += 1
                if code not in (400, 422):
                    raise _failure(code, message, right) from None
                log.error("Kubernetes refused a request for good: %s", message[:300])
                return None
        except Exception as error:
            # lightkube passes on whatever its HTTP library raises, and has changed that library.
            self._results["failed"] += 1
            raise Unavailable(f"cannot reach it ({type(error).__name__})") from error
        self._results["delivered"] += 1
        return result


def _is_gone(code: int, message: str) -> bool:
    replaced = code in (409, 422) and "uid" in message.lower()
    return replaced or (code == 403 and "being terminated" in message)


def _failure(code: int, message: str, right: str) -> Exception:
    if code == 401:
        # The part starts again with a new client, which reads a rotated token.
        return UserError("Kubernetes answered 401. Check the server's credentials.")
    if code == 429 or code >= 500:
        return Unavailable(f"it answered {code}")
    if code == 403:
        return Denied(f"it answered 403. Grant the server {right}.")
    return Denied(f"it answered {code}: {message[:300]}")
