"""A server that gets SIGKILL just before it runs scancel, or just as scancel returns."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from gpuwarden_common.shell import LocalShell
from gpuwarden_sinks.server.store import Store
from tests.reclaim.slurm_world import SlurmWorld
from tests.reclaim.test_slurm import Commands


class DyingShell(LocalShell):
    async def run(self, command, timeout_seconds):
        self._die("before", command)
        done = await super().run(command, timeout_seconds)
        self._die("after", command)
        return done

    def _die(self, moment, command):
        if "scancel" in command and moment == sys.argv[2]:
            os.kill(os.getpid(), signal.SIGKILL)


async def main():
    world = SlurmWorld(DyingShell())
    world.serve(lambda _: Commands(), Store(Path(sys.argv[1])), slurm_accounts=("vision",))
    await world.run(300)


if __name__ == "__main__":
    asyncio.run(main())
