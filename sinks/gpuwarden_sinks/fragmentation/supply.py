"""One cluster's device groups and waiting requests at one moment."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.kubernetes.pods import GPU_DEVICE_CLASS, GPU_RESOURCE
from gpuwarden_common.kubernetes.selectors import NodeTerms
from gpuwarden_schemas import Demand, NodeState, PendingRequest, Taint, Toleration
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.device_groups import DeviceGroup, device_groups

# Demand is repeated every minute, so this allows one lost message and a clock that is a little off.
DEMAND_FRESH_MS = 180_000
# Each shape is tried against every node.
_SHAPES_MAX = 256

_CacheEntry = tuple[NodeState, list[DeviceGroup]]


class DeviceGroupCache:
    """Remembers groups, so that only nodes that have changed are read again."""

    def __init__(self) -> None:
        self._known: dict[str, _CacheEntry] = {}

    def groups(self, key: str, state: NodeState) -> list[DeviceGroup]:
        known = self._known.get(key)
        if known is None or known[0] is not state:
            known = self._known[key] = state, device_groups(state)
        return known[1]

    def follow(self, fleet: Fleet) -> None:
        """Keep groups over heartbeats. Old states are then freed one by one, not in one pause."""
        fleet.on_node_changed.append(self._drop)
        fleet.on_node.append(self._take_readings)

    def keep_only(self, nodes: dict[str, NodeState]) -> None:
        for key in self._known.copy().keys() - nodes.keys():
            self._known.pop(key, None)

    def _drop(self, old: NodeState | None, _: NodeState | None) -> None:
        if old is not None:
            self._known.pop(old.key, None)

    def _take_readings(self, old: NodeState | None, new: NodeState | None) -> None:
        if new is not None and (known := self._known.get(new.key)) and known[0] is old:
            for group in known[1]:
                group.take_readings(new)
            self._known[new.key] = new, known[1]


_CACHES: WeakKeyDictionary[Fleet, DeviceGroupCache] = WeakKeyDictionary()


def cache_of(fleet: Fleet) -> DeviceGroupCache:
    return _CACHES.setdefault(fleet, DeviceGroupCache())


class RequestShape(NamedTuple):
    """All that decides where a request fits. Replicas share one.

    `nodes` is how many times it needs `size` devices. With `packs`, one node may serve several.
    """

    resource: str
    size: int
    nodes: int
    nvlink: bool
    node_terms: NodeTerms
    tolerations: tuple[Toleration, ...]
    packs: bool = False

    def served_by(self, room: int) -> int:
        """Return how many of `nodes` one node with this much room serves."""
        return room // self.size if self.packs else int(room >= self.size)


class Fit(NamedTuple):
    """Whether a shape fits. `ready` are the eligible groups that have room for it."""

    state: Literal["fits", "stranded", "short"]
    eligible: list[DeviceGroup]
    ready: list[DeviceGroup]
    free: int
    largest_block: int
    models: list[str]


class QueueEntry(NamedTuple):
    request: PendingRequest
    shape: RequestShape
    fit: Fit


@dataclass
class Supply:
    """`demand` is None when it is unknown or stale. `unseen` nodes have no samples to judge by."""

    cluster: str
    groups: list[DeviceGroup]
    unseen: list[NodeState]
    demand: Demand | None

    @cached_property
    def queue(self) -> list[QueueEntry]:
        """The waiting requests, oldest first."""
        fits: dict[RequestShape, Fit] = {}
        entries = []
        for request in self._unplaced:
            shape = RequestShape(
                resource=request.resource,
                size=request.count,
                nodes=max(request.nodes, request.pods, 1),
                nvlink=request.needs_nvlink and request.count > 1,
                node_terms=request.node_terms,
                tolerations=request.tolerations,
                packs=request.pods > 1,
            )
            if shape not in fits and len(fits) < _SHAPES_MAX:
                fits[shape] = self._fit(shape)
            if fit := fits.get(shape):
                entries.append(QueueEntry(request, shape, fit))
        return entries

    @cached_property
    def schedulable_groups(self) -> dict[str, list[DeviceGroup]]:
        """The groups that the scheduler can allocate from, by resource."""
        found = defaultdict(list)
        for group in self.groups:
            if group.offered and not group.closed:
                found[group.resource].append(group)
            facts = group.state.facts
            if facts and facts.dra and group.resource == GPU_RESOURCE and not group.closed:
                found[GPU_DEVICE_CLASS].append(group)
        return dict(found)

    @property
    def omitted(self) -> int:
        """How many more requests wait than `queue` has."""
        return self.demand.omitted + len(self._unplaced) - len(self.queue) if self.demand else 0

    @cached_property
    def _unplaced(self) -> list[PendingRequest]:
        """A pod can appear in its node's facts while the demand still lists it."""
        if not (requests := requests_of(self.demand)):
            return []
        placed = {claim.holder for group in self.groups for claim in group.claims}
        unplaced = (r for r in requests if r.count and r.holder not in placed)
        return sorted(unplaced, key=lambda request: request.since_ms)

    def _fit(self, shape: RequestShape) -> Fit:
        eligible = self._eligible(shape)
        rooms = [group.room_for(shape.nvlink) for group in eligible]
        ready = [group for group, room in zip(eligible, rooms, strict=True) if room >= shape.size]
        free = sum(group.room for group in eligible)
        models = {model for models in {group.models for group in eligible} for model in models}
        fit = Fit("fits", eligible, ready, free, max(rooms, default=0), sorted(models))
        if sum(map(shape.served_by, rooms)) >= shape.nodes:
            return fit
        return fit._replace(state="stranded" if free >= shape.size * shape.nodes else "short")

    def _eligible(self, shape: RequestShape) -> list[DeviceGroup]:
        # Most nodes are alike in the few things that one request tests.
        keys = {test.key for term in shape.node_terms for test in term}
        by_name = selectors.NODE_NAME_KEY in keys
        verdicts: dict[tuple[str, tuple[Taint, ...], tuple[str | None, ...]], bool] = {}
        eligible = []
        for group in self.schedulable_groups.get(shape.resource, ()):
            key = group.node if by_name else "", group.taints, (*map(group.labels.get, keys),)
            verdict = verdicts.get(key)
            if verdict is None:
                verdict = verdicts[key] = selectors.tolerates(
                    shape.tolerations, group.taints
                ) and selectors.node_is_selected(group.node, group.labels, shape.node_terms)
            if verdict:
                eligible.append(group)
        return eligible


class Snapshot:
    """Quick to take. The work is in `supplies`, which another thread may call."""

    def __init__(self, fleet: Fleet) -> None:
        self.at_ms = fleet.now_ms()
        self.demand = {c: d for c, d in fleet.demand.copy().items() if is_fresh(d, self.at_ms)}
        self._nodes = fleet.nodes.copy()
        self._cache = cache_of(fleet)

    def supplies(self) -> list[Supply]:
        self._cache.keep_only(self._nodes)
        found = {cluster: Supply(cluster, [], [], d) for cluster, d in self.demand.items()}
        for key in sorted(self._nodes):
            state = self._nodes[key]
            if state.cluster not in found:
                found[state.cluster] = Supply(state.cluster, [], [], None)
            if groups := self._cache.groups(key, state):
                found[state.cluster].groups += groups
            elif not (state.facts and state.facts.removed):
                found[state.cluster].unseen.append(state)
        return [found[cluster] for cluster in sorted(found)]


def requests_of(demand: Demand | None) -> tuple[PendingRequest, ...]:
    return demand.requests + demand.other_requests if demand else ()


def is_fresh(demand: Demand, now_ms: int) -> bool:
    return now_ms - demand.at_ms <= DEMAND_FRESH_MS
