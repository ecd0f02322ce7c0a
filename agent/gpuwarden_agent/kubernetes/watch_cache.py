"""A compact copy of all objects of one kind, which knows whether it is up to date."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from lightkube import AsyncClient

from gpuwarden_common.kubernetes.api import api_errors, json_resource
from gpuwarden_common.kubernetes.errors import KubernetesError
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.retry import Backoff

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]
"""Namespace and name."""

_PAGE_SIZE = 500
# A dead connection looks like a quiet cluster, so each watch is restarted after this long.
_WATCH_SECONDS = 60
_RETRY_SECONDS_MAX = 30


@dataclass(frozen=True)
class WatchedKind:
    """What to watch. Without an `optional` kind the agent still works, and knows less.

    `older_version` is tried in turn with `api_version` while the kind is not found.
    """

    api_version: str
    name: str
    plural: str
    namespaced: bool = False
    optional: bool = False
    fields: Mapping[str, str] | None = None
    older_version: str = ""


class WatchCache(Generic[T]):
    """`compact` gets an object and what was kept of it before, and returns what to keep, if any.

    `changed` is called with the old and the new value, whenever they differ.
    """

    def __init__(
        self,
        kind: WatchedKind,
        compact: Callable[[Json, T | None], T | None],
        changed: Callable[[T | None, T | None], None],
    ) -> None:
        self.kind = kind
        self.items: dict[Key, T] = {}
        self.problem: str | None = f"Still listing {kind.plural}."
        self._tried = False
        self._compact = compact
        self._changed = changed
        self._problems = ProblemLog(log, f"Watching {kind.plural} again")
        self._resources = [
            json_resource(version, kind.name, kind.plural, namespaced=kind.namespaced)
            for version in filter(None, (kind.api_version, kind.older_version))
        ]
        self._scope: dict[str, Any] = {"fields": kind.fields}
        if kind.namespaced:
            self._scope["namespace"] = "*"

    @property
    def usable(self) -> bool:
        """After its first attempt, an optional kind is usable with whatever it last listed."""
        return self.problem is None or (self.kind.optional and self._tried)

    async def run(self, client: AsyncClient, absent_retry_seconds: float) -> None:
        """List, then watch, and after any failure list again."""
        clock = asyncio.get_running_loop().time
        backoff = Backoff(maximum=_RETRY_SECONDS_MAX)
        while True:
            began = clock()
            try:
                with api_errors(f"watch {self.kind.plural}"):
                    await self._follow(client)
            except KubernetesError as error:
                self._failed(error)
                if clock() - began > _RETRY_SECONDS_MAX:
                    backoff.succeeded()
                delay = backoff.next_delay(jitter=True)
                if self.kind.optional and error.status in (403, 404):
                    self._replace({})
                    self._resources.reverse()
                    delay = absent_retry_seconds * random.uniform(0.5, 1)
                await asyncio.sleep(delay)

    async def _follow(self, client: AsyncClient) -> None:
        version = await self._list(client)
        self._problems.clear()
        self.problem, self._tried = None, True
        while True:
            watch = client.watch(self._resources[0], resource_version=version, **self._scope)
            deadline = asyncio.timeout(_WATCH_SECONDS)
            with suppress(TimeoutError):
                async with (
                    deadline,
                    aclosing(cast(AsyncGenerator[tuple[str, Json]], watch)) as events,
                ):
                    async for event, body in events:
                        self._apply(event, body)
                        version = body["metadata"]["resourceVersion"]
            if not deadline.expired():
                raise ConnectionError("the watch ended")

    async def _list(self, client: AsyncClient) -> str:
        found: dict[Key, T] = {}
        listing = client.list(self._resources[0], chunk_size=_PAGE_SIZE, **self._scope)
        async for body in listing:
            key = _key(body)
            if (item := self._compacted(key, body)) is not None:
                found[key] = item
        self._replace(found)
        return listing.resourceVersion

    def _apply(self, event: str, body: Json) -> None:
        key = _key(body)
        self._put(key, self._compacted(key, body))
        if event == "DELETED":
            self._put(key, None)

    def _compacted(self, key: Key, body: Json) -> T | None:
        old = self.items.get(key)
        try:
            return self._compact(body, old)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            # One odd object must not hide the whole cluster.
            log.warning("Cannot read %s %s: %r", self.kind.name, "/".join(key).lstrip("/"), error)
            return old

    def _replace(self, found: dict[Key, T]) -> None:
        for key in self.items.keys() - found.keys():
            self._put(key, None)
        for key, item in found.items():
            self._put(key, item)

    def _put(self, key: Key, new: T | None) -> None:
        old = self.items.get(key)
        if new == old:
            return
        if new is None:
            del self.items[key]
        else:
            self.items[key] = new
        self._changed(old, new)

    def _failed(self, error: KubernetesError) -> None:
        plural = self.kind.plural
        self._tried = True
        if error.status == 410 or (error.status == 404 and self.kind.optional):
            self.problem = f"Listing {plural} again."
            return
        if error.status == 403:
            self.problem = f"{error} Grant the cluster agent list and watch on {plural}."
        else:
            self.problem = f"{error} Check the API server and the credentials."
        self._problems.report(self.problem, key=error.status or "no answer")


def _key(body: Json) -> Key:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]
