"""Chooses the watcher of Kubernetes or Slurm, for `cluster-agent` and `run`."""

from typing import Protocol

from prometheus_client import CollectorRegistry, Gauge

from gpuwarden_agent.kafka.publisher import Publish
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.slurm.client import is_configured_here


class Watcher(Protocol):
    def not_ready(self) -> str | None: ...

    async def run(self) -> None: ...


def scheduler_watcher(
    settings: Settings, publish: Publish, registry: CollectorRegistry
) -> Watcher | None:
    """Return a watcher of Kubernetes if that is configured, else of Slurm if that is."""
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
    settings: Settings, publish: Publish, registry: CollectorRegistry
) -> Watcher:
    from gpuwarden_agent.kubernetes.watcher import KubernetesWatcher

    watcher = KubernetesWatcher(
        settings.cluster,
        settings.kubernetes.client(),
        settings.cluster_agent,
        settings.prices,
        settings.rules.label_keys,
        publish,
    )
    if watcher.karpenter.wanted:
        Gauge(
            "gpuwarden_karpenter_prices_up",
            "1 if Karpenter's prices were read at the last try. Otherwise older ones are used.",
            registry=registry,
        ).set_function(lambda: watcher.karpenter.tried and not watcher.karpenter.failing)
    return watcher
