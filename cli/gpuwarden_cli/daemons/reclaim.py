"""Chooses the scheduler that the reclaimer acts on."""

from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import LocalShell
from gpuwarden_common.slurm.client import Slurm, is_configured_here
from gpuwarden_sinks.actions.notifier import Notifier
from gpuwarden_sinks.reclaim.cluster import Cluster
from gpuwarden_sinks.reclaim.slurm.cluster import SlurmCluster
from gpuwarden_sinks.server.service import ServerContext


def scheduler_cluster(
    settings: Settings, context: ServerContext, notifier: Notifier
) -> Cluster | None:
    """Return Kubernetes if that is configured, else Slurm. Refuse settings that cannot work."""
    reclaim = settings.reclaim
    enforcing = reclaim.mode == "enforce"
    if settings.kubernetes.configured:
        if enforcing and (reclaim.slurm_partitions or reclaim.slurm_accounts):
            raise UserError(
                "A server that has Kubernetes configured cancels no Slurm job. Remove "
                "reclaim.slurm_partitions and reclaim.slurm_accounts, or give Slurm its own server."
            )
        from gpuwarden_sinks.reclaim.kubernetes.cluster import KubernetesCluster

        return KubernetesCluster(
            settings.kubernetes.client(), reclaim, context.fleet.now_ms, context.store.confirm
        )
    if is_configured_here():
        return SlurmCluster(context, reclaim, Slurm(LocalShell(), context.store.confirm), notifier)
    if enforcing:
        raise UserError(
            "reclaim.mode is enforce, but there is no Kubernetes to act on, and no Slurm. "
            "Set kubernetes.kubeconfig, run in a pod or where scontrol works, "
            "or set the mode to inform."
        )
    return None
