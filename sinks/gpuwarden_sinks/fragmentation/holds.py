"""Which nodes the extender lets drain for large requests."""

from collections.abc import Iterable

from gpuwarden_schemas import Holder
from gpuwarden_sinks.fragmentation.models import HeldNode
from gpuwarden_sinks.fragmentation.node_resources import NodeResource
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings
from gpuwarden_sinks.fragmentation.supply import Ask, Supply

_HOLDS_MAX = 20
# Free GPUs on a held node do nothing, so a long queue must not stop the whole cluster.
_NODES_PER_HOLD = 10


def choose_holds(
    supply: Supply, earlier: Iterable[HeldNode], settings: ExtenderSettings, now_ms: int
) -> list[HeldNode]:
    """Return the holds, oldest request first. A request keeps its node, or none would drain."""
    node_of = {hold.holder: hold.node for hold in earlier}
    due = [ask for ask in supply.asks if _is_due(ask, settings, now_ms)]
    holds: dict[str, HeldNode] = {}
    for ask in sorted(due, key=lambda ask: ask.request.holder not in node_of)[: 5 * _HOLDS_MAX]:
        if len(holds) < _HOLDS_MAX and (shelf := _choose(ask, node_of, holds)):
            request = ask.request
            holds[shelf.node] = HeldNode(
                node=shelf.node,
                holder=request.holder,
                workload=request.workload,
                count=request.count,
                priority=request.priority,
            )
    return list(holds.values())


def _is_due(ask: Ask, settings: ExtenderSettings, now_ms: int) -> bool:
    if ask.shape.size < 2 or ask.request.holder.kind != "pod" or not settings.hold_for_seconds:
        return False
    overdue = (now_ms - ask.request.since_ms) / 1000 - settings.hold_after_seconds
    # A node that runs a service never drains, so holding and pausing take turns.
    return overdue >= 0 and overdue // settings.hold_for_seconds % 2 == 0


def _choose(
    ask: Ask, node_of: dict[Holder, str], holds: dict[str, HeldNode]
) -> NodeResource | None:
    shape = ask.shape
    able = [s for s in ask.fit.eligible if not s.shared and s.size_for(shape.nvlink) >= shape.size]
    unheld = [shelf for shelf in able if shelf.node not in holds]
    if len(able) - len(unheld) >= max(len(able) // _NODES_PER_HOLD, 1):
        return None
    kept = node_of.get(ask.request.holder)
    if shelf := next((shelf for shelf in unheld if shelf.node == kept), None):
        return shelf
    if ask.fit.state == "fits":
        return None  # It waits for something other than GPUs.
    return max(unheld, key=lambda s: (s.room_for(shape.nvlink), -len(s.claims)), default=None)
