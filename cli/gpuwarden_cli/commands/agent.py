"""`gpuwarden agent`."""

import asyncio
import os
import sys

from gpuwarden_agent.kafka.batching import Batcher
from gpuwarden_agent.kafka.news import Bounds
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import (
    AGENT_ADDRESS,
    Config,
    Kafka,
    Listen,
    Nodes,
    Prometheus,
    SshUser,
)
from gpuwarden_cli.config.settings import Settings


def command(
    config: Config = None,
    kafka: Kafka = None,
    listen: Listen = AGENT_ADDRESS,
    nodes: Nodes = None,
    ssh_user: SshUser = None,
    prometheus: Prometheus = None,
) -> None:
    """Sample this node's GPUs, other nodes' over SSH or a Prometheus, and publish to Kafka."""
    settings = load_settings(config, kafka=kafka, prometheus=prometheus).over_ssh(nodes, ssh_user)
    # Node agents may share a settings file that has prometheus.url, so only the flag counts.
    if prometheus:
        from gpuwarden_cli.daemons.following_to_kafka import follow_to_kafka
        from gpuwarden_cli.daemons.runtime import run_daemon

        run_daemon(settings, follow_to_kafka(settings, listen))
        return
    # aiohttp uses frozenlist only for its hooks, and the compiled form takes 1 MB of our 60.
    os.environ.setdefault("FROZENLIST_NO_EXTENSIONS", "1")
    # The agent needs only gzip, so keep aiokafka from loading its other codecs: 1.6 MB.
    sys.modules.setdefault("cramjam", None)  # type: ignore[arg-type]
    from gpuwarden_cli.daemons.runtime import run_daemon

    run_daemon(settings, _work(settings, listen))


def new_batcher(settings: Settings) -> Batcher:
    rules = settings.rules
    bounds = Bounds(
        hot_celsius=min([rules.health.hot_celsius, *rules.health.hot_celsius_by_model.values()]),
        held_from_mib=rules.held_from_mib,
        working_power_ratio=rules.stuck_power_from_ratio,
        transfer_bytes_per_second=rules.transfer_from_bytes_per_second,
    )
    return Batcher(settings.agent.batch_samples, bounds)


async def _work(settings: Settings, listen: str) -> None:
    from gpuwarden_agent.kafka.publisher import Publisher
    from gpuwarden_agent.node.agent import NodeAgent, shells
    from gpuwarden_cli.daemons.runtime import new_registry, serving

    registry = new_registry()
    buffer_bytes = int(settings.agent.buffer_mib * 2**20) * len(shells(settings.agent))
    publisher = Publisher(settings.kafka, registry, buffer_bytes, new_batcher(settings))
    agent = NodeAgent(
        settings.cluster,
        settings.agent,
        settings.sources,
        settings.prices,
        publisher.publish,
        registry,
    )
    async with (
        serving(
            listen,
            registry,
            lambda: agent.not_ready() or publisher.not_ready(),
            needs_restart=lambda: None if publisher.unsent_in_outage() else agent.needs_restart(),
        ),
        asyncio.TaskGroup() as group,
    ):
        group.create_task(agent.run())
        group.create_task(publisher.run())
