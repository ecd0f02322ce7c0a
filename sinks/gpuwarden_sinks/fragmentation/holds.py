"""Which nodes the extender lets drain for large requests."""

from collections.abc import Iterable

from gpuwarden_schemas import Holder
from gpuwarden_sinks.fragmentation.device_groups import DeviceGroup
from gpuwarden_sinks.fragmentation.models import HeldNode
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings
from gpuwarden_sinks.fragmentation.supply import QueueEntry, Supply

_HOLDS_MAX = 20
# Free GPUs on a held node do nothing, so a long queue must not stop the whole cluster.
_NODES_PER_HOLD = 10


def choose_holds(
    supply: Supply, earlier: Iterable[HeldNode], settings: ExtenderSettings, now_ms: int
) -> list[HeldNode]:
    """Return the holds, oldest request first. A request keeps its node, or none would drain."""
    node_of = {hold.holder: hold.node for hold in earlier}
    due = [entry for entry in supply.queue if _is_due(entry, settings, now_ms)]
    holds: dict[str, HeldNode] = {}
    for entry in sorted(due, key=lambda entry: entry.request.holder not in node_of)[
        : 5 * _HOLDS_MAX
    ]:
        if len(holds) < _HOLDS_MAX and (group := _choose(entry, node_of, holds)):
            request = entry.request
            holds[group.node] = HeldNode(
                node=group.node,
                holder=request.holder,
                workload=request.workload,
                count=request.count,
                priority=request.priority,
            )
    return list(holds.values())


def _is_due(entry: QueueEntry, settings: ExtenderSettings, now_ms: int) -> bool:
    if entry.shape.size < 2 or entry.request.holder.kind != "pod" or not settings.hold_for_seconds:
        return False
    if entry.request.waits_for:
        return False  # The extender is not asked about these.
    overdue = (now_ms - entry.request.since_ms) / 1000 - settings.hold_after_seconds
    # A node that runs a service never drains, so holds alternate with pauses.
    return overdue >= 0 and overdue // settings.hold_for_seconds % 2 == 0


def _choose(
    entry: QueueEntry, node_of: dict[Holder, str], holds: dict[str, HeldNode]
) -> DeviceGroup | None:
    shape = entry.shape
    able = [
        s for s in entry.fit.eligible if not s.shared and s.size_for(shape.nvlink) >= shape.size
    ]
    unheld = [group for group in able if group.node not in holds]
    if len(able) - len(unheld) >= max(len(able) // _NODES_PER_HOLD, 1):
        return None
    kept = node_of.get(entry.request.holder)
    if group := next((group for group in unheld if group.node == kept), None):
        return group
    if entry.fit.state == "fits":
        return None  # It waits for something other than GPUs.
    return max(unheld, key=lambda s: (s.room_for(shape.nvlink), -len(s.claims)), default=None)
