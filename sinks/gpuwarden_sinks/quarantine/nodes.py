"""What quarantine needs of a scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_schemas import Holder


@dataclass(frozen=True)
class LiveNode:
    """A node as its scheduler showed it. What is written next is conditional on this.

    `marked` means that gpuwarden once cordoned it, and `ours` that this cordon is still in force.
    `condition` is the message of gpuwarden's Node condition, or empty.
    """

    name: str
    opted_out: bool
    cordoned: bool
    marked: bool
    ours: bool
    uid: str = ""
    condition: str = ""
    body: Json = field(default_factory=dict)


class Nodes(Protocol):
    """Every call may raise UserError, and is safe to repeat after another `read`."""

    async def read(self, name: str) -> LiveNode | None:
        """Return the node, or None if the scheduler has none of that name."""

    async def cordon(self, node: LiveNode, reason: str) -> None:
        """Keep new work off the node, and in the same write mark that as gpuwarden's doing."""

    async def set_condition(self, node: LiveNode, message: str, now_ms: int) -> None:
        """Publish the fault on the node."""

    async def evict(self, node: LiveNode, pod: Holder, confirm: Callable[[], bool]) -> bool:
        """Evict a pod if `confirm`, called last of all, agrees. Return whether the pod has left."""

    async def restore(self, node: LiveNode, *, uncordon: bool) -> None:
        """Remove gpuwarden's marks. `uncordon` lifts a cordon too, but only if it is `ours`."""
