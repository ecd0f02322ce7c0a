"""Leader election. The Lease also holds the breaker, so that a new leader inherits it."""

import secrets
import socket
from collections.abc import Callable

import msgspec

from gpuwarden_common.kubernetes.api import LEASES, KubernetesApi
from gpuwarden_common.kubernetes.events import micro_time
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.actions.leadership import Elected

BREAKER = "gpuwarden.io/breaker"
DURATION_SECONDS = 30


class Lease:
    """An `Election`. Safety does not depend on clocks: each action follows a compare-and-swap.

    Servers that share a store hold it under the name of their `group`, so a standby need not wait.
    """

    def __init__(
        self,
        api: KubernetesApi,
        namespace: str,
        name: str,
        now_ms: Callable[[], int],
        group: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._now_ms = now_ms
        self._group = group
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._lease = self._blank()
        self._leader_seen: tuple[Json, int] = {}, 0

    async def acquire(self) -> Elected:
        self._lease = await self._api.get(LEASES, self._namespace, self._name) or self._blank()
        other_leader = self._other_leader()
        if other_leader is None:
            await self._write(spec=self._spec(self._group() or self._identity))
        return Elected(other_leader, self._breaker())

    async def save_breaker(self, breaker: Breaker) -> None:
        values = {**self._annotations(), BREAKER: msgspec.json.encode(breaker).decode()}
        await self._write(metadata={**self._lease["metadata"], "annotations": values})

    async def release(self) -> None:
        if self._lease["spec"].get("holderIdentity", "") in (self._identity, self._group()):
            await self._write(spec=self._spec(""))

    def _other_leader(self) -> str | None:
        """Time the holder by when it was last seen to renew, as its clock may be wrong."""
        spec = self._lease["spec"]
        holder: str = spec.get("holderIdentity", "")
        if holder in ("", self._identity, self._group()):
            return None
        if spec != self._leader_seen[0]:
            self._leader_seen = spec, self._now_ms()
        return holder if self._now_ms() - self._leader_seen[1] <= DURATION_SECONDS * 1000 else None

    def _annotations(self) -> Json:
        return self._lease["metadata"].get("annotations") or {}

    def _breaker(self) -> Breaker:
        try:
            return msgspec.json.decode(self._annotations().get(BREAKER, "{}"), type=Breaker)
        except msgspec.DecodeError:
            return Breaker(tripped_at_ms=self._now_ms())

    async def _write(self, **parts: Json) -> None:
        # Replacing creates a missing Lease too, and unlike POST, RBAC can limit that to one name.
        self._lease = await self._api.replace(LEASES, {**self._lease, **parts})

    def _spec(self, holder: str) -> Json:
        return {
            "holderIdentity": holder,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": micro_time(self._now_ms()),
        }

    def _blank(self) -> Json:
        return {"metadata": {"name": self._name, "namespace": self._namespace}, "spec": {}}
