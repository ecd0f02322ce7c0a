"""Iterates over a large collection without blocking the event loop or delaying alerts."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_BATCH_LENGTH = 256


async def cooperatively(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items as they are now, and give way to other tasks every few milliseconds."""
    for position, item in enumerate(list(items), start=1):
        yield item
        if position % _BATCH_LENGTH == 0:
            await asyncio.sleep(0)
