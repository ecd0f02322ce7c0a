"""Iterates over a large collection without blocking the event loop or delaying alerts."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_WORK_SECONDS = 0.008
_REST_SECONDS = 0.002


async def give_way() -> None:
    """A page takes many turns of the event loop, and `sleep(0)` would let it have only one."""
    await asyncio.sleep(_REST_SECONDS)


async def cooperatively(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items as they are now, and give way to other tasks every few milliseconds."""
    rest_at = time.monotonic() + _WORK_SECONDS
    for item in list(items):
        yield item
        if time.monotonic() > rest_at:
            await give_way()
            rest_at = time.monotonic() + _WORK_SECONDS
