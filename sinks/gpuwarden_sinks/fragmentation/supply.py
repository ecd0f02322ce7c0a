"""One cluster's shelves and waiting requests at one moment."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.kubernetes.selectors import NodeTerms
from gpuwarden_schemas import Demand, NodeState, PendingRequest, Taint, Toleration
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.node_resources import NodeResource, shelves_of

# Demand is repeated every minute, so this allows one lost message and a clock that is a little off.
DEMAND_FRESH_MS = 180_000
# Each shape is tried against every node.
_SHAPES_MAX = 256

_Stocked = tuple[NodeState, list[NodeResource]]


class Stock:
    """Remembers shelves, so that only nodes with a new state are read again."""

    def __init__(self) -> None:
        self._known: dict[str, _Stocked] = {}

    def shelves(self, key: str, state: NodeState) -> list[NodeResource]:
        known = self._known.get(key)
        if known is None or known[0] is not state:
            known = self._known[key] = state, shelves_of(state)
        return known[1]

    def keep_only(self, nodes: dict[str, NodeState]) -> None:
        for key in self._known.copy().keys() - nodes.keys():
            self._known.pop(key, None)


_STOCKS: WeakKeyDictionary[Fleet, Stock] = WeakKeyDictionary()


def stock_of(fleet: Fleet) -> Stock:
    return _STOCKS.setdefault(fleet, Stock())


class RequestShape(NamedTuple):
    """All that decides where a request fits. Replicas share one."""

    resource: str
    size: int
    nodes: int
    nvlink: bool
    node_terms: NodeTerms
    tolerations: tuple[Toleration, ...]


class Fit(NamedTuple):
    """How a shape stands. `ready` are the eligible shelves that have room for it."""

    state: Literal["fits", "stranded", "short"]
    eligible: list[NodeResource]
    ready: list[NodeResource]
    free: int
    largest_block: int
    models: list[str]


class Ask(NamedTuple):
    request: PendingRequest
    shape: RequestShape
    fit: Fit


@dataclass
class Supply:
    """`demand` is None when it is unknown or stale. `unseen` nodes have no samples to judge by."""

    cluster: str
    shelves: list[NodeResource]
    unseen: list[NodeState]
    demand: Demand | None

    @cached_property
    def asks(self) -> list[Ask]:
        """The waiting requests, oldest first."""
        fits: dict[RequestShape, Fit] = {}
        asks = []
        for request in self._unplaced:
            shape = RequestShape(
                resource=request.resource,
                size=request.count,
                nodes=max(request.nodes, 1),
                nvlink=request.needs_nvlink and request.count > 1,
                node_terms=request.node_terms,
                tolerations=request.tolerations,
            )
            if shape not in fits and len(fits) < _SHAPES_MAX:
                fits[shape] = self._fit(shape)
            if fit := fits.get(shape):
                asks.append(Ask(request, shape, fit))
        return asks

    @cached_property
    def open_shelves(self) -> dict[str, list[NodeResource]]:
        """The shelves that the scheduler can give from, by resource."""
        found = defaultdict(list)
        for shelf in self.shelves:
            if shelf.offered and not shelf.closed:
                found[shelf.resource].append(shelf)
        return dict(found)

    @property
    def omitted(self) -> int:
        """How many more requests wait than `asks` has."""
        return self.demand.omitted + len(self._unplaced) - len(self.asks) if self.demand else 0

    @cached_property
    def _unplaced(self) -> list[PendingRequest]:
        """Facts can show a pod on its node before demand has let it go."""
        if not (self.demand and self.demand.requests):
            return []
        placed = {claim.holder for shelf in self.shelves for claim in shelf.claims}
        unplaced = (r for r in self.demand.requests if r.count and r.holder not in placed)
        return sorted(unplaced, key=lambda request: request.since_ms)

    def _fit(self, shape: RequestShape) -> Fit:
        eligible = self._eligible(shape)
        rooms = [shelf.room_for(shape.nvlink) for shelf in eligible]
        ready = [shelf for shelf, room in zip(eligible, rooms, strict=True) if room >= shape.size]
        free = sum(shelf.room for shelf in eligible)
        models = {model for models in {shelf.models for shelf in eligible} for model in models}
        fit = Fit("fits", eligible, ready, free, max(rooms, default=0), sorted(models))
        if len(ready) >= shape.nodes:
            return fit
        return fit._replace(state="stranded" if free >= shape.size * shape.nodes else "short")

    def _eligible(self, shape: RequestShape) -> list[NodeResource]:
        # Most nodes are alike in the few things that one request tests.
        keys = {test.key for term in shape.node_terms for test in term}
        by_name = selectors.NODE_NAME_KEY in keys
        verdicts: dict[tuple[str, tuple[Taint, ...], tuple[str | None, ...]], bool] = {}
        eligible = []
        for shelf in self.open_shelves.get(shape.resource, ()):
            likeness = shelf.node if by_name else "", shelf.taints, (*map(shelf.labels.get, keys),)
            verdict = verdicts.get(likeness)
            if verdict is None:
                verdict = verdicts[likeness] = selectors.tolerates(
                    shape.tolerations, shelf.taints
                ) and selectors.node_is_selected(shelf.node, shelf.labels, shape.node_terms)
            if verdict:
                eligible.append(shelf)
        return eligible


class Snapshot:
    """Quick to take. The work is in `supplies`, which another thread may call."""

    def __init__(self, fleet: Fleet) -> None:
        self.at_ms = fleet.now_ms()
        self.demand = {c: d for c, d in fleet.demand.items() if is_fresh(d, self.at_ms)}
        self._nodes = fleet.nodes.copy()
        self._stock = stock_of(fleet)

    def supplies(self) -> list[Supply]:
        self._stock.keep_only(self._nodes)
        found = {cluster: Supply(cluster, [], [], d) for cluster, d in self.demand.items()}
        for key in sorted(self._nodes):
            state = self._nodes[key]
            if state.cluster not in found:
                found[state.cluster] = Supply(state.cluster, [], [], None)
            if shelves := self._stock.shelves(key, state):
                found[state.cluster].shelves += shelves
            elif not (state.facts and state.facts.removed):
                found[state.cluster].unseen.append(state)
        return [found[cluster] for cluster in sorted(found)]


def is_fresh(demand: Demand, now_ms: int) -> bool:
    return now_ms - demand.at_ms <= DEMAND_FRESH_MS
