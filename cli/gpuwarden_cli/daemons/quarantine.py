"""Chooses the scheduler that quarantine acts on."""

from collections.abc import Awaitable, Callable

from gpuwarden_agent.simulator.nodes import CLUSTER as DEMO_CLUSTER
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import LocalShell
from gpuwarden_common.slurm.client import Slurm, is_configured_here
from gpuwarden_sinks.quarantine.nodes import Nodes
from gpuwarden_sinks.quarantine.slurm import SlurmNodes


def scheduler_nodes(
    settings: Settings, before_change: Callable[[], Awaitable[None]] | None = None
) -> Nodes:
    """Return Kubernetes if that is configured, else Slurm. Refuse steps that cannot work."""
    steps = settings.quarantine.steps
    if steps and settings.cluster == DEMO_CLUSTER:
        raise UserError(
            f"The demo publishes its faults as the cluster `{DEMO_CLUSTER}`. "
            "Give this cluster another name, or turn quarantine off."
        )
    if settings.kubernetes.configured:
        from gpuwarden_common.kubernetes.api import KubernetesApi
        from gpuwarden_sinks.quarantine.kubernetes import KubernetesNodes

        return KubernetesNodes(KubernetesApi(settings.kubernetes.client(), before_change))
    if steps and not is_configured_here():
        raise UserError(
            "Quarantine is on, but there is no Kubernetes or Slurm to act on. Set "
            "kubernetes.kubeconfig, run in a pod or where scontrol works, or turn quarantine off."
        )
    if "condition" in steps or "drain" in steps:
        raise UserError(
            "On Slurm, quarantine has only the step `cordon`, which drains the node and lets its "
            "jobs finish. Turn off quarantine.condition and quarantine.drain."
        )
    return SlurmNodes(Slurm(LocalShell(), before_change))
