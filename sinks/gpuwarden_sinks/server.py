"""The server: parts that share one fleet view, and fail alone."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from gpuwarden_schemas import Acknowledgement
from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_sinks.fleet import Fleet
from gpuwarden_sinks.store import Store

log = logging.getLogger(__name__)

RESTART_DELAY_SECONDS = 5


@dataclass(frozen=True)
class Context:
    """What every part may use.

    `cluster` is the one cluster whose Kubernetes API this server may touch; the fleet view can
    hold others. `public_url` is where people reach the dashboard, or empty. `acknowledge` returns
    once the command is in the engine's input.
    """

    cluster: str
    fleet: Fleet
    store: Store
    registry: CollectorRegistry
    state_dir: Path
    public_url: str
    acknowledge: Callable[[Acknowledgement], Awaitable[None]]
    simulated: bool = False


class Part:
    """A sink, a decider or a group of routes."""

    name: str

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        """Return the HTTP routes that this part serves."""
        return ()

    async def run(self) -> None:
        """Work until cancelled. After an exception it is called again."""


async def run_parts(parts: Sequence[Part], registry: CollectorRegistry) -> None:
    """Run all parts until cancelled. One that fails is started again, and holds up no other."""
    failures = Counter(
        "gpuwarden_server_part_failures",
        "Times that a part of the server failed and was started again.",
        ["part"],
        registry=registry,
    )

    async def keep_running(part: Part) -> None:
        failed = failures.labels(part.name)
        while True:
            try:
                return await part.run()
            except UserError as error:
                log.error("%s: %s", part.name, error)
            except (Exception, asyncio.CancelledError):
                # A library may leak the cancellation of a task of its own. That is a failure too.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                log.exception("%s failed, and will start again", part.name)
            failed.inc()
            await asyncio.sleep(RESTART_DELAY_SECONDS)

    async with asyncio.TaskGroup() as group:
        for part in parts:
            group.create_task(keep_running(part))
        await asyncio.Future()
