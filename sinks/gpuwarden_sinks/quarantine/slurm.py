"""Quarantine on Slurm, whose drain is what Kubernetes calls a cordon: running jobs go on."""

from collections.abc import Callable

from gpuwarden_common.slurm.client import Slurm, for_user
from gpuwarden_common.slurm.records import REASON_PREFIX
from gpuwarden_schemas import Holder
from gpuwarden_sinks.quarantine.nodes import LiveNode

OPT_OUT_FEATURE = "gpuwarden-no-quarantine"
_OUT_OF_SERVICE = frozenset({"DRAIN", "DRAINED", "DRAINING", "DOWN", "FAIL", "FAILING"})


class SlurmNodes:
    """See `Nodes` for what each call promises. The node's Reason is the mark."""

    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm

    async def read(self, name: str) -> LiveNode | None:
        # scontrol takes a name such as node[1-9] for a list, and one such as -o for an option.
        found = await for_user(self._slurm.nodes(name)) if name[:1].isalnum() else []
        if [node.name for node in found] != [name]:
            return None
        return LiveNode(
            name=name,
            opted_out=OPT_OUT_FEATURE in found[0].features,
            cordoned=bool(found[0].states & _OUT_OF_SERVICE),
            marked=found[0].drained_by_gpuwarden,
            ours=found[0].drained_by_gpuwarden,
        )

    async def cordon(self, node: LiveNode, reason: str) -> None:
        await self._update(node, "State=DRAIN", f"Reason={REASON_PREFIX}{reason}")

    async def set_condition(self, node: LiveNode, message: str, now_ms: int) -> None:
        """Slurm has no conditions, so the server refuses to start with this step."""

    async def evict(self, node: LiveNode, pod: Holder, confirm: Callable[[], bool]) -> bool:
        """No job is ever cancelled."""
        return False

    async def restore(self, node: LiveNode, *, uncordon: bool) -> None:
        if node.ours and uncordon:
            # RESUME would also lift a DOWN, which gpuwarden did not set.
            await self._update(node, "State=UNDRAIN")
        elif node.ours:
            await self._update(node, "Reason=GPU fault, left to a person")

    async def _update(self, node: LiveNode, *settings: str) -> None:
        await for_user(self._slurm.update_node(node.name, *settings))
