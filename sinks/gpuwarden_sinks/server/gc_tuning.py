"""Keeps garbage collection and thread switching from delaying a page in a large fleet."""

import asyncio
import gc
import itertools
import sys

from gpuwarden_sinks.server.service import Service

_COLLECTION_SECONDS = 5
COLLECTIONS_PER_THAW = 720
_NEVER = 2**31 - 1
_SWITCH_INTERVAL_SECONDS = 0.001


def collect(number: int) -> None:
    """Run a full collection, and freeze what survives, so that the next one need not visit it.

    Visiting a fleet of 100,000 GPUs takes 0.4 s. Frozen objects are still freed with their last
    reference. Only those in a cycle, such as a closed connection, wait for the hourly thaw.
    """
    if number % COLLECTIONS_PER_THAW == 0:
        gc.unfreeze()
    gc.collect()
    gc.freeze()


class GcTuning(Service):
    name = "interpreter"

    async def run(self) -> None:
        # While history's thread works, every system call for a page waits one switch interval.
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
        try:
            for number in itertools.count(1):
                await asyncio.sleep(_COLLECTION_SECONDS)
                collect(number)
        finally:
            gc.unfreeze()
