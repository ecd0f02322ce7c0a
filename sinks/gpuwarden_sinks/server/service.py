"""The server: services that share one fleet view, and fail independently."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Acknowledgement, NodeState
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.store import Store

log = logging.getLogger(__name__)

RESTART_DELAY_SECONDS = 5


@dataclass(frozen=True)
class ServerContext:
    """What every service may use.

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
    on_acknowledged: list[Callable[[NodeState, str], Awaitable[None]]] = field(default_factory=list)
    """Called with the node and the person after an `ack`, even one that had nothing to clear."""


class Service:
    """A sink, a decider or a group of routes."""

    name: str
    leader_only = False
    """Whether `run` is called only while this server leads, and cancelled when that ends."""

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        """Return the HTTP routes that this service serves."""
        return ()

    async def run(self) -> None:
        """Work until cancelled. After an exception it is called again."""


async def run_services(
    services: Sequence[Service], registry: CollectorRegistry, store: Store | None = None
) -> None:
    """Run all services until cancelled. One that fails is restarted, and blocks no other."""
    failures = Counter(
        "gpuwarden_server_part_failures",
        "Times that a service in the server failed and was restarted.",
        ["part"],
        registry=registry,
    )

    async def keep_running(service: Service) -> None:
        failed = failures.labels(service.name)
        while True:
            try:
                # In its own task, because a TaskGroup that fails can leave its task `cancelling`.
                return await asyncio.create_task(service.run())
            except (Exception, asyncio.CancelledError) as error:
                # An error on the way out must neither end the server nor restart the service.
                if (task := asyncio.current_task()) and task.cancelling():
                    if isinstance(error, Exception):
                        log.exception("%s failed as it stopped", service.name)
                    raise asyncio.CancelledError from None
                # A library may leak the cancellation of a task of its own. That is a failure too.
                if isinstance(error, UserError):
                    log.error("%s: %s", service.name, error)
                else:
                    log.exception("%s failed, and will start again", service.name)
            failed.inc()
            await asyncio.sleep(RESTART_DELAY_SECONDS)

    async def run_while_leading(service: Service, store: Store) -> None:
        role_changed = asyncio.Event()
        store.on_role.append(role_changed.set)
        while True:
            role_changed.clear()
            async with asyncio.TaskGroup() as term:
                task = term.create_task(
                    keep_running(service) if store.leading else asyncio.sleep(0)
                )
                await role_changed.wait()
                task.cancel()

    async with asyncio.TaskGroup() as group:
        for service in services:
            if store and service.leader_only:
                group.create_task(run_while_leading(service, store))
            else:
                group.create_task(keep_running(service))
        await asyncio.Future()
