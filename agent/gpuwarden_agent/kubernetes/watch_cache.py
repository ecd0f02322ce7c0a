"""A compact copy of all objects of one kind, which knows whether it is up to date."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from lightkube import ApiError, AsyncClient

from gpuwarden_common.kubernetes.live_objects import json_resource
from gpuwarden_common.kubernetes.pods import Json

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]
"""Namespace and name."""

_PAGE_SIZE = 500
# A connection that died without a word looks like a quiet cluster, so none is trusted for longer.
_WATCH_SECONDS = 60
_RETRY_SECONDS_MIN = 0.25
_RETRY_SECONDS_MAX = 30


@dataclass(frozen=True)
class WatchedKind:
    """What to watch. Without an `optional` kind the agent still works, and knows less."""

    api_version: str
    name: str
    plural: str
    namespaced: bool = False
    optional: bool = False
    fields: Mapping[str, str] | None = None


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
        self._logged = ""
        self._resource = json_resource(
            kind.api_version, kind.name, kind.plural, namespaced=kind.namespaced
        )
        self._scope: dict[str, Any] = {"fields": kind.fields}
        if kind.namespaced:
            self._scope["namespace"] = "*"

    @property
    def usable(self) -> bool:
        """An optional kind holds nothing up once it was tried: its last content stands."""
        return self.problem is None or (self.kind.optional and self._tried)

    async def run(self, client: AsyncClient, absent_retry_seconds: float) -> None:
        """List, then watch, and after any failure list again."""
        clock = asyncio.get_running_loop().time
        delay = _RETRY_SECONDS_MIN
        while True:
            began = clock()
            try:
                await self._follow(client)
            except Exception as error:
                code = error.status.code if isinstance(error, ApiError) else None
                self._failed(error, code)
                if self.kind.optional and code in (403, 404):
                    self._replace({})
                    delay = absent_retry_seconds
                elif clock() - began > _RETRY_SECONDS_MAX:
                    delay = _RETRY_SECONDS_MIN
                else:
                    delay = min(2 * delay, _RETRY_SECONDS_MAX)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _follow(self, client: AsyncClient) -> None:
        version = await self._list(client)
        if self._logged:
            log.info("Watching %s again", self.kind.plural)
        self.problem, self._tried, self._logged = None, True, ""
        while True:
            watch = client.watch(self._resource, resource_version=version, **self._scope)
            lease = asyncio.timeout(_WATCH_SECONDS)
            with suppress(TimeoutError):
                async with lease, aclosing(cast(AsyncGenerator[tuple[str, Json]], watch)) as events:
                    async for event, body in events:
                        self._apply(event, body)
                        version = body["metadata"]["resourceVersion"]
            if not lease.expired():
                raise ConnectionError("the watch ended")

    async def _list(self, client: AsyncClient) -> str:
        found: dict[Key, T] = {}
        listing = client.list(self._resource, chunk_size=_PAGE_SIZE, **self._scope)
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

    def _failed(self, error: Exception, code: int | None) -> None:
        plural = self.kind.plural
        self._tried = True
        if code == 410 or (code == 404 and self.kind.optional):
            self.problem = f"Listing {plural} again."
            return
        if code == 403:
            remedy = f"Grant the cluster agent list and watch on {plural}"
        else:
            remedy = "Check the API server and the credentials"
        cause = f"Kubernetes answered {code}" if code else _cause(error)
        self.problem = f"Cannot watch {plural}: {cause}. {remedy}."
        if self.problem != self._logged:
            self._logged = self.problem
            log.warning("%s", self.problem)


def _cause(error: Exception) -> str:
    # A header that cannot be sent is quoted in the error, token and all.
    return str(error).partition("Bearer")[0].strip(" .") or type(error).__name__


def _key(body: Json) -> Key:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]
