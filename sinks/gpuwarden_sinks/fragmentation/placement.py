"""Filters and scores nodes for a pod."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuwarden_schemas import NodeState
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import scheduled_on
from gpuwarden_sinks.fragmentation.assumed_pods import AssumedPods, GpuPod
from gpuwarden_sinks.fragmentation.device_groups import DeviceGroup
from gpuwarden_sinks.fragmentation.models import HeldNode
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings
from gpuwarden_sinks.fragmentation.supply import cache_of, is_fresh

# State is sent at least once a minute, and facts at least every five.
_SAMPLE_FRESH_MS = 150_000
_FACTS_FRESH_MS = 420_000

# The best node scores far above the others. On a tie the scheduler would choose at random, and
# we could not know where a burst of pods went.
_BEST_SCORE = 10
_RUNNER_UP_SCORE = 6
_UNKNOWN_SCORE = 3
_ACTIVITY_OF_A_NEW_POD = 0.5

_NodeType = tuple[str, tuple[str, ...]]
_Rank = tuple[bool, float, bool, int]


class _ReserveState(NamedTuple):
    """How a group counts toward the reserve: `kept` means all free, or held by one job."""

    node_type: _NodeType
    kept: bool


class Placer:
    """Places the pods of one cluster. A node with stale or no data is never refused."""

    def __init__(self, fleet: Fleet, cluster: str, settings: ExtenderSettings) -> None:
        self.holds: list[HeldNode] = []
        self._fleet = fleet
        self._cluster = cluster
        self._settings = settings
        self._cache = cache_of(fleet)
        self._assumed = AssumedPods()
        self._changed = {state.node for state in fleet.nodes.values() if state.cluster == cluster}
        self._groups: dict[str, dict[str, DeviceGroup]] = {}
        self._reserve_states: dict[str, list[_ReserveState]] = {}
        self._reserve_counts: Counter[_ReserveState] = Counter()
        fleet.on_node.append(self._note_change)

    def catch_up(self, most: int | None = None) -> bool:
        """Read the nodes that changed, and return whether none is left."""
        for _ in range(min(len(self._changed), most or len(self._changed))):
            self._read(self._changed.pop())
        return not self._changed

    def refusals(self, pod: GpuPod, nodes: Sequence[str]) -> dict[str, str]:
        """Return the nodes that the pod must not have, each with the reason."""
        known = self._known(pod, nodes)
        holds = {hold.node: hold for hold in self.holds if _is_kept_out(pod, hold)}
        spare = self._spare_whole_nodes()
        refused = {}
        for group in known:
            if reason := self._refusal(pod, group, holds.get(group.node), spare):
                refused[group.node] = reason
        # The scheduler asks for no scores when one node is left.
        left = [node for node in nodes if node not in refused]
        if known and len(left) == 1:
            self._assumed.add(pod, left[0], self._fleet.now_ms())
        return refused

    def scores(self, pod: GpuPod, nodes: Sequence[str]) -> list[int]:
        """Return a score from 0 to 10 for each node."""
        ranks = {group.node: self._rank(pod, group) for group in self._known(pod, nodes)}
        if not ranks:
            return [0] * len(nodes)
        graded = {
            rank: 0 if rank[0] else max(_RUNNER_UP_SCORE - place, 1)
            for place, rank in enumerate(sorted(set(ranks.values())))
        }
        scores = {node: graded[rank] for node, rank in ranks.items()}
        best = min(ranks, key=lambda node: (ranks[node], node))
        if scores[best] or len(ranks) == len(nodes):
            scores[best] = _BEST_SCORE
            self._assumed.add(pod, best, self._fleet.now_ms())
        return [scores.get(node, _UNKNOWN_SCORE) for node in nodes]

    def _known(self, pod: GpuPod, nodes: Iterable[str]) -> list[DeviceGroup]:
        now_ms = self._fleet.now_ms()
        demand = self._fleet.demand.get(self._cluster)
        if not self._fleet.caught_up or (demand and not is_fresh(demand, now_ms)):
            return []
        self.catch_up()
        self._assumed.expire(now_ms)
        self._assumed.drop(pod.uid)
        groups = (self._groups.get(node, {}).get(pod.resource) for node in nodes)
        return [group for group in groups if group and _is_current(group.state, now_ms)]

    def _refusal(
        self, pod: GpuPod, group: DeviceGroup, hold: HeldNode | None, spare: Counter[_NodeType]
    ) -> str | None:
        # The scheduler counts nodes by reason, and shows each in an Event that the pod's owner
        # reads. So reasons repeat, and name nobody else's workload.
        if hold:
            return "gpuwarden is letting this node drain for a larger pod that has waited long"
        room = self._room(group)
        if room < pod.count and "sick" in group.slots:
            return "gpuwarden sees a failing GPU here, and too few healthy ones"
        if pod.nvlink and not group.shared and not _has_island_for(group, pod.count):
            return "gpuwarden sees no NVLink island here with enough free GPUs"
        if spare and _breaks_whole(group, room, pod) and spare[_node_type(group)] <= 0:
            return "gpuwarden keeps this node whole for a large pod"
        return None

    def _rank(self, pod: GpuPod, group: DeviceGroup) -> _Rank:
        """Lower is better: sick last, then the least crowded if that matters, then the tightest."""
        room = self._room(group)
        crowd = 0.0
        if pod.spread_prefix:
            holders = [claim.holder for claim in group.claims]
            holders = holders or [occupant.holder for occupant in group.occupants]
            crowd += sum(pod.is_sibling(h.namespace, h.name) for h in holders)
            crowd += sum(pod.is_sibling(p.namespace, p.name) for p in self._assumed.on(group.node))
        if group.shared:
            crowd += self._activity(group)
        # The scheduler has found room here, so a count that says otherwise is behind.
        left = -room if group.shared else max(room - pod.count, 0)
        return "sick" in group.slots, crowd, _breaks_whole(group, room, pod), left

    def _activity(self, group: DeviceGroup) -> float:
        """Return the mean activity. A held device with no reading counts as fully busy."""
        held = [device.activity_ratio for device in group.devices if device.holdings]
        seen = sum(len(device.holdings) for device in group.devices)
        unseen = max(len(group.claims) - seen, 0) + len(self._assumed.on(group.node))
        total = sum(1 if ratio is None else ratio for ratio in held)
        return round((total + unseen * _ACTIVITY_OF_A_NEW_POD) / len(group.devices), 2)

    def _room(self, group: DeviceGroup) -> int:
        assumed = self._assumed.on(group.node)
        if not assumed:
            return group.placeable
        return group.placeable - sum(p.count for p in assumed if p.resource == group.resource)

    def _spare_whole_nodes(self) -> Counter[_NodeType]:
        """Return how many whole nodes small pods may still break. It is empty with no reserve."""
        spare: Counter[_NodeType] = Counter()
        if not self._settings.whole_node_ratio:
            return spare
        for node_type in {state.node_type for state in self._reserve_counts}:
            kept, broken = (
                self._reserve_counts[_ReserveState(node_type, kept)] for kept in (True, False)
            )
            # The small addition keeps 0.29 of 100 from rounding down to 28.
            spare[node_type] = kept - int(self._settings.whole_node_ratio * (kept + broken) + 1e-9)
        for node in self._assumed.nodes():
            for group in self._groups.get(node, {}).values():
                pods = (p for p in self._assumed.on(node) if p.resource == group.resource)
                if any(_breaks_whole(group, group.placeable, pod) for pod in pods):
                    spare[_node_type(group)] -= 1
        return spare

    def _note_change(self, old: NodeState | None, new: NodeState | None) -> None:
        if (state := new or old) and state.cluster == self._cluster:
            self._changed.add(state.node)

    def _read(self, node: str) -> None:
        key = f"{self._cluster}/{node}"
        state = self._fleet.nodes.get(key)
        self._groups.pop(node, None)
        self._reserve_counts.subtract(self._reserve_states.pop(node, ()))
        if state is None:
            return
        groups = [group for group in self._cache.groups(key, state) if not group.closed]
        self._groups[node] = {group.resource: group for group in groups}
        self._reserve_states[node] = [
            _reserve_state(group) for group in groups if _can_be_whole(group)
        ]
        self._reserve_counts.update(self._reserve_states[node])
        for held in scheduled_on(state):
            self._assumed.drop(held.holder.uid)


def _is_current(state: NodeState, now_ms: int) -> bool:
    return now_ms - (state.sampled_at_ms or 0) <= _SAMPLE_FRESH_MS and (
        state.facts is None or now_ms - state.facts.at_ms <= _FACTS_FRESH_MS
    )


def _is_kept_out(pod: GpuPod, hold: HeldNode) -> bool:
    return pod.count < hold.count and pod.priority <= hold.priority and pod.uid != hold.holder.uid


def _has_island_for(group: DeviceGroup, count: int) -> bool:
    # GPUs that the scheduler has got back and samples still show as held may be on any island.
    returned = max(group.placeable - group.room, 0)
    known = len(group.free_by_island) > 1
    return not known or min(group.room_for(True) + returned, group.size_for(True)) >= count


def _can_be_whole(group: DeviceGroup) -> bool:
    return len(group.devices) > 1 and not group.shared and group.devices[0].instance is None


def _breaks_whole(group: DeviceGroup, room: int, pod: GpuPod) -> bool:
    return pod.count < len(group.devices) <= room and _can_be_whole(group)


def _node_type(group: DeviceGroup) -> _NodeType:
    return group.resource, group.models


def _reserve_state(group: DeviceGroup) -> _ReserveState:
    size = len(group.devices)
    return _ReserveState(_node_type(group), group.placeable >= size or size in group.sizes)
