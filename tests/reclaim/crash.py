"""A server that gets SIGKILL just before its stop leaves, or just as the answer arrives."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from gpuwarden_sinks.server.store import Store
from tests.reclaim.world import World, is_stop


async def main(admin_kubeconfig, kubeconfig, namespace, store, moment):
    async def die(message):
        if is_stop(message.request if moment == "response" else message):
            os.kill(os.getpid(), signal.SIGKILL)

    world = World(admin_kubeconfig, kubeconfig, namespace)
    world.serve(store=Store(Path(store))).on_http(moment, die)
    await world.run(400)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
