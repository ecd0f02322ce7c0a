"""Where a pod should not go, and where it had best go."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuwarden_schemas import NodeState
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.expected import Applicant, Expected
from gpuwarden_sinks.fragmentation.models import HeldNode
from gpuwarden_sinks.fragmentation.node_resources import NodeResource
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings
from gpuwarden_sinks.fragmentation.supply import is_fresh, stock_of

# State is sent at least once a minute, and facts at least every five.
_SAMPLE_FRESH_MS = 150_000
_FACTS_FRESH_MS = 420_000

# The best node stands well clear of the others. On a tie the scheduler would choose at random, and
# where a burst of pods went could not be known.
_BEST_SCORE = 10
_RUNNER_UP_SCORE = 6
_UNKNOWN_SCORE = 3
_ACTIVITY_OF_A_NEW_POD = 0.5

_Family = tuple[str, tuple[str, ...]]
_Rank = tuple[bool, float, bool, int]


class _Standing(NamedTuple):
    """How a shelf counts toward the reserve: `kept` is whole, or in the hands of a large job."""

    family: _Family
    kept: bool


class Placer:
    """Answers for one cluster. A node with stale or no data is never refused."""

    def __init__(self, fleet: Fleet, cluster: str, settings: ExtenderSettings) -> None:
        self.holds: list[HeldNode] = []
        self._fleet = fleet
        self._cluster = cluster
        self._settings = settings
        self._stock = stock_of(fleet)
        self._expected = Expected()
        self._changed = {state.node for state in fleet.nodes.values() if state.cluster == cluster}
        self._shelves: dict[str, dict[str, NodeResource]] = {}
        self._standings: dict[str, list[_Standing]] = {}
        self._census: Counter[_Standing] = Counter()
        fleet.on_node.append(self._note_change)

    def catch_up(self, most: int | None = None) -> bool:
        """Read the nodes that changed, and return whether none is left."""
        for _ in range(min(len(self._changed), most or len(self._changed))):
            self._read(self._changed.pop())
        return not self._changed

    def refusals(self, pod: Applicant, nodes: Sequence[str]) -> dict[str, str]:
        """Return the nodes that the pod must not have, each with the reason."""
        known = self._known(pod, nodes)
        holds = {hold.node: hold for hold in self.holds if _is_kept_out(pod, hold)}
        spare = self._spare_whole_nodes()
        refused = {}
        for shelf in known:
            if reason := self._refusal(pod, shelf, holds.get(shelf.node), spare):
                refused[shelf.node] = reason
        # The scheduler asks for no scores when one node is left.
        left = [node for node in nodes if node not in refused]
        if known and len(left) == 1:
            self._expected.add(pod, left[0], self._fleet.now_ms())
        return refused

    def scores(self, pod: Applicant, nodes: Sequence[str]) -> list[int]:
        """Return a score from 0 to 10 for each node."""
        ranks = {shelf.node: self._rank(pod, shelf) for shelf in self._known(pod, nodes)}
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
            self._expected.add(pod, best, self._fleet.now_ms())
        return [scores.get(node, _UNKNOWN_SCORE) for node in nodes]

    def _known(self, pod: Applicant, nodes: Iterable[str]) -> list[NodeResource]:
        now_ms = self._fleet.now_ms()
        demand = self._fleet.demand.get(self._cluster)
        if not self._fleet.caught_up or (demand and not is_fresh(demand, now_ms)):
            return []
        self.catch_up()
        self._expected.expire(now_ms)
        self._expected.drop(pod.uid)
        shelves = (self._shelves.get(node, {}).get(pod.resource) for node in nodes)
        return [shelf for shelf in shelves if shelf and _is_current(shelf.state, now_ms)]

    def _refusal(
        self, pod: Applicant, shelf: NodeResource, hold: HeldNode | None, spare: Counter[_Family]
    ) -> str | None:
        # The scheduler counts nodes by reason, and shows each in an Event that the pod's owner
        # reads. So reasons repeat, and name nobody else's workload.
        if hold:
            return "gpuwarden lets this node drain for a larger pod that has waited long"
        room = self._room(shelf)
        if room < pod.count and "sick" in shelf.slots:
            return "gpuwarden sees a failing GPU here, and too few healthy ones"
        if pod.nvlink and not shelf.shared and not _has_island_for(shelf, pod.count):
            return "gpuwarden sees no NVLink island here with enough free GPUs"
        if spare and _breaks_whole(shelf, room, pod) and spare[_family(shelf)] <= 0:
            return "gpuwarden keeps this node whole for a large pod"
        return None

    def _rank(self, pod: Applicant, shelf: NodeResource) -> _Rank:
        """Lower is better: sick last, then the least crowded if that matters, then the tightest."""
        room = self._room(shelf)
        crowd = 0.0
        if pod.spread_prefix:
            holders = [claim.holder for claim in shelf.claims]
            holders = holders or [occupant.holder for occupant in shelf.occupants]
            crowd += sum(pod.is_sibling(h.namespace, h.name) for h in holders)
            crowd += sum(pod.is_sibling(p.namespace, p.name) for p in self._expected.on(shelf.node))
        if shelf.shared:
            crowd += self._activity(shelf)
        # The scheduler has found room here, so a count that says otherwise is behind.
        left = -room if shelf.shared else max(room - pod.count, 0)
        return "sick" in shelf.slots, crowd, _breaks_whole(shelf, room, pod), left

    def _activity(self, shelf: NodeResource) -> float:
        """Return the mean activity. A held device with no reading counts as fully busy."""
        held = [device.activity_ratio for device in shelf.devices if device.holdings]
        seen = sum(len(device.holdings) for device in shelf.devices)
        unseen = max(len(shelf.claims) - seen, 0) + len(self._expected.on(shelf.node))
        total = sum(1 if ratio is None else ratio for ratio in held)
        return round((total + unseen * _ACTIVITY_OF_A_NEW_POD) / len(shelf.devices), 2)

    def _room(self, shelf: NodeResource) -> int:
        expected = self._expected.on(shelf.node)
        if not expected:
            return shelf.placeable
        return shelf.placeable - sum(p.count for p in expected if p.resource == shelf.resource)

    def _spare_whole_nodes(self) -> Counter[_Family]:
        """Return how many whole nodes small pods may still break. It is empty with no reserve."""
        spare: Counter[_Family] = Counter()
        if not self._settings.whole_node_ratio:
            return spare
        for family in {standing.family for standing in self._census}:
            kept, broken = (self._census[_Standing(family, kept)] for kept in (True, False))
            # The small addition keeps 0.29 of 100 from rounding down to 28.
            spare[family] = kept - int(self._settings.whole_node_ratio * (kept + broken) + 1e-9)
        for node in self._expected.nodes():
            for shelf in self._shelves.get(node, {}).values():
                pods = (p for p in self._expected.on(node) if p.resource == shelf.resource)
                if any(_breaks_whole(shelf, shelf.placeable, pod) for pod in pods):
                    spare[_family(shelf)] -= 1
        return spare

    def _note_change(self, old: NodeState | None, new: NodeState | None) -> None:
        if (state := new or old) and state.cluster == self._cluster:
            self._changed.add(state.node)

    def _read(self, node: str) -> None:
        key = f"{self._cluster}/{node}"
        state = self._fleet.nodes.get(key)
        self._shelves.pop(node, None)
        self._census.subtract(self._standings.pop(node, ()))
        if state is None:
            return
        shelves = [shelf for shelf in self._stock.shelves(key, state) if not shelf.closed]
        self._shelves[node] = {shelf.resource: shelf for shelf in shelves}
        self._standings[node] = [_standing(shelf) for shelf in shelves if _can_be_whole(shelf)]
        self._census.update(self._standings[node])
        for held in state.facts.holders if state.facts else ():
            self._expected.drop(held.holder.uid)


def _is_current(state: NodeState, now_ms: int) -> bool:
    return now_ms - (state.sampled_at_ms or 0) <= _SAMPLE_FRESH_MS and (
        state.facts is None or now_ms - state.facts.at_ms <= _FACTS_FRESH_MS
    )


def _is_kept_out(pod: Applicant, hold: HeldNode) -> bool:
    return pod.count < hold.count and pod.priority <= hold.priority and pod.uid != hold.holder.uid


def _has_island_for(shelf: NodeResource, count: int) -> bool:
    # GPUs that the scheduler has got back and samples still show as held may be on any island.
    returned = max(shelf.placeable - shelf.room, 0)
    known = len(shelf.free_by_island) > 1
    return not known or min(shelf.room_for(True) + returned, shelf.size_for(True)) >= count


def _can_be_whole(shelf: NodeResource) -> bool:
    return len(shelf.devices) > 1 and not shelf.shared and shelf.devices[0].instance is None


def _breaks_whole(shelf: NodeResource, room: int, pod: Applicant) -> bool:
    return pod.count < len(shelf.devices) <= room and _can_be_whole(shelf)


def _family(shelf: NodeResource) -> _Family:
    return shelf.resource, shelf.models


def _standing(shelf: NodeResource) -> _Standing:
    size = len(shelf.devices)
    return _Standing(_family(shelf), shelf.placeable >= size or size in shelf.sizes)
