"""Builds the reclaimer for a server."""

from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_schemas._internal.kubernetes import KubernetesSettings
from gpuwarden_sinks.reclaim.announcer import Unblocking
from gpuwarden_sinks.reclaim.cluster import Cluster
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.server import Context, Part


def build(
    context: Context,
    settings: ReclaimSettings,
    kubernetes: KubernetesSettings,
    unblocking: Unblocking | None = None,
    cluster: Cluster | None = None,
) -> list[Part]:
    """A simulated server never reaches Kubernetes. Give it a SimulatedCluster as `cluster`."""
    if cluster is None and kubernetes.configured and not context.simulated:
        from gpuwarden_sinks.reclaim.kubernetes.cluster import KubernetesCluster

        cluster = KubernetesCluster(kubernetes.client(), settings, context.fleet.now_ms)
    if cluster is None and settings.mode == "enforce":
        raise UserError(
            "reclaim.mode is enforce, but there is no Kubernetes to act on. "
            "Set kubernetes.kubeconfig, run in a pod, or set the mode to inform."
        )
    return [Reclaimer(context, settings, cluster, unblocking)]
