"""`gpuwarden run`."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from gpuwarden_cli.config import options
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common import clock
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Acknowledgement, Demand, Telemetry, Tick

log = logging.getLogger(__name__)


def command(
    config: options.Config = None,
    listen: options.Listen = options.SERVER_ADDRESS,
    nodes: options.Nodes = None,
    ssh_user: options.SshUser = None,
    prometheus: options.Prometheus = None,
) -> None:
    """Run agent, engine and server in one process, with no Kafka."""
    from gpuwarden_cli.daemons.runtime import run_daemon

    settings = load_settings(config, prometheus=prometheus).over_ssh(nodes, ssh_user)
    run_daemon(settings, _work(settings, listen))


async def _work(settings: Settings, listen: str) -> None:
    from gpuwarden_agent.node.agent import NodeAgent
    from gpuwarden_agent.prometheus.follower import Follower
    from gpuwarden_cli.daemons.embedded import EmbeddedEngine
    from gpuwarden_cli.daemons.following import Following
    from gpuwarden_cli.daemons.schedulers import scheduler_watcher
    from gpuwarden_cli.daemons.server import Server
    from gpuwarden_cli.daemons.state_folder import StateFolder
    from gpuwarden_sinks.alerts.heartbeat import Heartbeat
    from gpuwarden_sinks.fleet.view import Fleet

    async def acknowledge(command: Acknowledgement) -> None:
        engine.publish(command)

    fleet = Fleet(clock.now_ms)
    server = Server(settings, fleet, acknowledge)
    engine = EmbeddedEngine(settings, fleet, server.history)
    registry = server.context.registry
    server.services += [
        engine,
        StateFolder(settings, server.history, registry, engine.save),
        Heartbeat(fleet, settings.alerts.heartbeat_url),
    ]
    read_gpus: Callable[[], Coroutine[Any, Any, None]]
    if settings.prometheus.url:
        follower = Follower(
            settings.cluster,
            settings.prometheus,
            settings.prices,
            settings.rules.silent_seconds,
            registry,
        )
        following = Following(settings, follower, engine, fleet)
        watcher = scheduler_watcher(settings, following.publish_facts, registry)
        read_gpus, not_ready = partial(following.run, watcher), follower.not_ready
    else:
        agent = NodeAgent(
            settings.cluster,
            settings.agent,
            settings.sources,
            settings.prices,
            engine.publish,
            registry,
        )
        if reason := await agent.why_no_gpus():
            # Where GPUs have been seen before, their absence is a finding and no reason to stop.
            if not engine.memory.nodes:
                await agent.close()
                raise UserError(
                    f"Found no GPU. {reason} Run `gpuwarden doctor` for details, "
                    "or `gpuwarden demo` to see a simulated fleet."
                )
            fleet.set_caught_up(True)
        sampled = {sampler.node for sampler in agent.samplers}

        def publish_facts(message: Telemetry | Demand) -> None:
            # The scheduler knows nodes that this process does not read. They are not silent.
            if isinstance(message, Demand | Tick) or message.node in sampled:
                engine.publish(message)

        watcher = scheduler_watcher(settings, publish_facts, registry)
        read_gpus, not_ready = agent.run, agent.not_ready
    async with server.listening(listen, not_ready) as url, asyncio.TaskGroup() as group:
        log.info("The dashboard is at %s/", url)
        group.create_task(server.run())
        group.create_task(read_gpus())
        if watcher is not None:
            group.create_task(watcher.run())
        try:
            await asyncio.Future()
        finally:
            await engine.save()
