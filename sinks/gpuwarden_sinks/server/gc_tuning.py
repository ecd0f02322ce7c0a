"""Keeps garbage collection and thread switching from delaying a page in a large fleet."""

import asyncio
import gc
import sys

from gpuwarden_sinks.server.service import Service

_FULL_COLLECTION_SECONDS = 900
_NEVER = 2**31 - 1
_SWITCH_INTERVAL_SECONDS = 0.001


class GcTuning(Service):
    name = "interpreter"

    async def run(self) -> None:
        # While history's thread works, every system call for a page waits one switch interval.
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        # A full collection takes 0.5 s at 100,000 GPUs, and Python would run two a minute.
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
        while True:
            await asyncio.sleep(_FULL_COLLECTION_SECONDS)
            gc.collect()
