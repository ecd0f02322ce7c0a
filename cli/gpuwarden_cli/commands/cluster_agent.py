"""`gpuwarden cluster-agent`."""

import asyncio

from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import CLUSTER_AGENT_ADDRESS, Config, Kafka, Listen
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.errors import UserError


def command(
    config: Config = None, kafka: Kafka = None, listen: Listen = CLUSTER_AGENT_ADDRESS
) -> None:
    """Publish what Kubernetes or Slurm knows: owners, prices, waiting requests and outcomes."""
    from gpuwarden_cli.daemons.runtime import run_daemon

    settings = load_settings(config, kafka=kafka)
    run_daemon(settings, _work(settings, listen))


async def _work(settings: Settings, listen: str) -> None:
    from gpuwarden_agent.kafka.publisher import Publisher
    from gpuwarden_cli.daemons.runtime import new_registry, serving
    from gpuwarden_cli.daemons.schedulers import scheduler_watcher

    registry = new_registry()
    publisher = Publisher(settings.kafka, registry)
    watcher = scheduler_watcher(settings, publisher.publish, registry)
    if watcher is None:
        raise UserError(
            "Found neither Kubernetes nor Slurm. Run in a pod, set kubernetes.kubeconfig, or put "
            "scontrol on PATH and set SLURM_CONF. Bare hosts need no cluster agent."
        )
    async with (
        serving(listen, registry, lambda: watcher.not_ready() or publisher.not_ready()),
        asyncio.TaskGroup() as group,
    ):
        group.create_task(watcher.run())
        group.create_task(publisher.run())
