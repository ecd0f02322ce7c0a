"""A cache of pods' owners, so that a thousand replicas cost two requests."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuwarden_common.kubernetes.api import KubernetesApi
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_schemas import Workload

log = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 8
_RETRY_SECONDS = 5
_FAILURES_BEFORE_GIVING_UP = 4


class OwnerUnavailable(Exception):
    """An owner could not be read just now. Reporting without it would name the wrong workload."""


@dataclass(slots=True)
class _CachedOwner:
    body: Json | None = None
    expires: float = 0
    failures: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class OwnerCache:
    """Keeps each owner's trimmed `metadata` for up to `keep_seconds`."""

    def __init__(
        self, api: KubernetesApi, trimmed: Callable[[Json], Json], keep_seconds: float
    ) -> None:
        self._api = api
        self._trimmed = trimmed
        self._keep_seconds = keep_seconds
        self._entries: dict[Workload, _CachedOwner] = {}
        self._semaphore = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._swept = time.monotonic()

    async def read(self, owner: Workload) -> Json | None:
        entry = self._entries.get(owner)
        if entry is None:
            self._sweep()
            entry = self._entries[owner] = _CachedOwner()
        if time.monotonic() >= entry.expires:
            async with entry.lock:
                if time.monotonic() >= entry.expires:
                    await self._fetch(owner, entry)
        # A kind whose API stays broken must not hide its node for ever.
        if entry.body is None and 0 < entry.failures < _FAILURES_BEFORE_GIVING_UP:
            raise OwnerUnavailable
        return entry.body

    async def _fetch(self, owner: Workload, entry: _CachedOwner) -> None:
        try:
            async with self._semaphore:
                body = await self._api.read_owner(owner)
        except Exception as error:
            entry.failures += 1
            entry.expires = time.monotonic() + min(
                _RETRY_SECONDS * entry.failures, self._keep_seconds
            )
            if entry.failures == _FAILURES_BEFORE_GIVING_UP:
                log.warning("%s The owners of %s stay unknown.", error, owner.key)
            return
        # Pods outlive a deleted owner by a moment, and are still that owner's.
        if body is not None:
            entry.body = {"metadata": self._trimmed(body["metadata"])}
        entry.failures = 0
        entry.expires = time.monotonic() + self._keep_seconds * random.uniform(0.5, 1)

    def _sweep(self) -> None:
        now = time.monotonic()
        if now - self._swept > self._keep_seconds:
            self._swept = now
            horizon = now - self._keep_seconds
            self._entries = {
                owner: entry
                for owner, entry in self._entries.items()
                if entry.expires > horizon or entry.lock.locked()
            }
