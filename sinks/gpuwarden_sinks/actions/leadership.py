"""Which server may act, and the breaker that it shares with the servers that may follow it."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict
from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.actions.store import ActionStore


class Elected(NamedTuple):
    """`other_leader` is the other server that leads, if one does."""

    other_leader: str | None
    breaker: Breaker


class Election(Protocol):
    """Every call returns within seconds, or raises UserError."""

    async def acquire(self) -> Elected:
        """Take or renew the leadership, unless another server has it."""

    async def save_breaker(self, breaker: Breaker) -> None:
        """Publish the breaker, only if no other server has led since `acquire`."""

    async def release(self) -> None:
        """Let another server take over at once."""


class SoleServer:
    """The election where there is no Lease, as on Slurm. The store alone says who leads."""

    async def acquire(self) -> Elected:
        return Elected(None, Breaker())

    async def save_breaker(self, breaker: Breaker) -> None:
        """The copy in the store is the only one."""

    async def release(self) -> None:
        """There is nothing to give up."""


class Leadership:
    """Keeps the breaker in a service's store in step with the election's copy."""

    def __init__(self, election: Election, store: ActionStore[Any, Any]) -> None:
        self._election = election
        self._store = store

    async def acquire(self) -> str | None:
        """Take or renew the leadership. Return why this server must stand by, if it must."""
        try:
            other_leader = await self._merge_breakers()
        except Conflict:
            other_leader = "unknown"
        return f"Another server ({other_leader}) holds the Lease." if other_leader else None

    async def save_breaker(self, breaker: Breaker) -> None:
        """Call this before each action. It raises Conflict if another server has taken over."""
        await self._store.confirm()
        await self._election.save_breaker(breaker)

    async def reset_breaker(self, now_ms: int, *, shared: bool) -> Breaker | None:
        """Return the breaker to store, or None if it has not tripped. Any server may reset it.

        Unless `shared`, the election's copy is left alone. The reset wins when the two are merged.
        """
        if shared:
            await self._merge_breakers()
        if self._store.breaker.tripped_at_ms is None:
            return None
        breaker = self._store.breaker.reset(now_ms)
        if shared:
            await self.save_breaker(breaker)
        return breaker

    async def release(self) -> None:
        with suppress(UserError, TimeoutError):
            await asyncio.wait_for(self._election.release(), 5)

    async def _merge_breakers(self) -> str | None:
        other_leader, shared = await self._election.acquire()
        breaker = shared.merged(self._store.breaker)
        if breaker != self._store.breaker:
            self._store.write(breaker=breaker)
        if breaker != shared and other_leader is None:
            await self.save_breaker(breaker)
        return other_leader
