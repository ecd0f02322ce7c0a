"""Nodes that exist only in memory, so that the demo can quarantine."""

from collections.abc import Callable

from gpuwarden_schemas import Holder
from gpuwarden_sinks.quarantine.nodes import LiveNode


class SimulatedNodes:
    """They can only be cordoned, which is the one step that the demo turns on."""

    def __init__(self) -> None:
        self._cordoned: set[str] = set()

    async def read(self, name: str) -> LiveNode | None:
        cordoned = name in self._cordoned
        return LiveNode(name, opted_out=False, cordoned=cordoned, marked=cordoned, ours=cordoned)

    async def cordon(self, node: LiveNode, reason: str) -> None:
        self._cordoned.add(node.name)

    async def set_condition(self, node: LiveNode, message: str, now_ms: int) -> None:
        """Nothing would read it."""

    async def evict(self, node: LiveNode, pod: Holder, confirm: Callable[[], bool]) -> bool:
        return False

    async def restore(self, node: LiveNode, *, uncordon: bool) -> None:
        if uncordon:
            self._cordoned.discard(node.name)
