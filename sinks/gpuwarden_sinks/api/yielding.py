"""Long walks that let the server page in between."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_LENGTH = 256


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items as they are now, and give way to other tasks every few milliseconds."""
    for position, item in enumerate(list(items), start=1):
        yield item
        if position % _SLICE_LENGTH == 0:
            await asyncio.sleep(0)
