"""`gpuwarden cluster-agent`."""

import asyncio
from typing import TYPE_CHECKING, Protocol

from gpuwarden_cli.options import CLUSTER_AGENT_ADDRESS, Config, Kafka, Listen
from gpuwarden_cli.settings import Settings
from gpuwarden_cli.settings_loader import load_settings
from gpuwarden_schemas._internal.errors import UserError

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from gpuwarden_agent.publisher import Publish


class Watcher(Protocol):
    def not_ready(self) -> str | None: ...

    async def run(self) -> None: ...


def command(
    config: Config = None, kafka: Kafka = None, listen: Listen = CLUSTER_AGENT_ADDRESS
) -> None:
    """Publish what Kubernetes or Slurm knows: owners, prices, waiting requests and outcomes."""
    from gpuwarden_cli.daemon import run_daemon

    settings = load_settings(config, kafka=kafka)
    run_daemon(settings, _work(settings, listen))


def scheduler_watcher(
    settings: Settings, publish: "Publish", registry: "CollectorRegistry"
) -> Watcher | None:
    """Return a watcher of Kubernetes if that is configured, else of Slurm if that is."""
    from prometheus_client import Gauge

    from gpuwarden_agent.slurm.client import is_configured_here

    watcher: Watcher
    if settings.kubernetes.configured:
        watcher = _kubernetes_watcher(settings, publish, registry)
    elif is_configured_here():
        from gpuwarden_agent.slurm.watcher import SlurmWatcher

        watcher = SlurmWatcher(settings.cluster, settings.cluster_agent, settings.prices, publish)
    else:
        return None
    Gauge(
        "gpuwarden_scheduler_up",
        "1 while the view of Kubernetes or Slurm is current. Otherwise no facts are published.",
        registry=registry,
    ).set_function(lambda: watcher.not_ready() is None)
    return watcher


def _kubernetes_watcher(
    settings: Settings, publish: "Publish", registry: "CollectorRegistry"
) -> Watcher:
    from prometheus_client import Gauge

    from gpuwarden_agent.cluster.watcher import KubernetesWatcher

    watcher = KubernetesWatcher(
        settings.cluster,
        settings.kubernetes.client(),
        settings.cluster_agent,
        settings.prices,
        settings.rules.label_keys,
        publish,
    )
    if settings.prices.karpenter_url or settings.prices.prometheus_url:
        Gauge(
            "gpuwarden_karpenter_prices_up",
            "1 if Karpenter's prices were read at the last try. Otherwise the last ones stand.",
            registry=registry,
        ).set_function(lambda: watcher.karpenter.tried and not watcher.karpenter.failing)
    return watcher


async def _work(settings: Settings, listen: str) -> None:
    from gpuwarden_agent.publisher import Publisher
    from gpuwarden_cli.daemon import new_registry, serving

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
