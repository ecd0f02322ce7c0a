"""Keeps garbage collection and thread switching from delaying a page in a large fleet."""

import asyncio
import gc
import itertools
import logging
import sys
import time

from gpuwarden_sinks.server.service import Service

log = logging.getLogger(__name__)

_COLLECTION_SECONDS = 5
_COLLECTIONS_PER_THAW = 720
FIRST_THAW = 48
"""This one comes early, because starting and catching up leave the most garbage."""
_NEVER = 2**31 - 1
_SWITCH_INTERVAL_SECONDS = 0.001


def collect(number: int) -> None:
    """Run a full collection, and freeze what survives, so that the next one need not visit it.

    Visiting a fleet of 100,000 GPUs takes 0.4 s. Frozen objects are still freed with their last
    reference. Only those in a cycle, such as a closed connection, wait for the hourly thaw.
    """
    started = time.monotonic()
    if thaws := number % _COLLECTIONS_PER_THAW == FIRST_THAW:
        gc.unfreeze()
    gc.collect()
    gc.freeze()
    if thaws:
        log.info("Collected all garbage in %.0f ms", (time.monotonic() - started) * 1000)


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
