"""Plans that open a node for a waiting request. They are advice: nothing here acts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.text import counted, workload_label
from gpuwarden_schemas import Taint
from gpuwarden_sinks.fragmentation.models import Plan, Step
from gpuwarden_sinks.fragmentation.node_resources import NodeResource, Occupant
from gpuwarden_sinks.fragmentation.search import Cost, Option, Way, cheapest_way, least_cost
from gpuwarden_sinks.fragmentation.supply import Ask, RequestShape, Supply

PLANS_MAX = 20
_SEARCHES_MAX = 256
_STEPS_NAMED = 4

_Likeness = tuple[str, tuple[str, ...], tuple[Taint, ...], int, selectors.NodeTerms]


class _Target(NamedTuple):
    """A node, or one island of it, that lacks `need` devices."""

    least: Cost
    shelf: NodeResource
    need: int
    reclaims: list[Option]
    moves: list[Option]


def unblocking_in(supplies: list[Supply]) -> set[tuple[str, str]]:
    """Return the opted-in idle workloads whose reclaiming would let a waiting request start.

    Each is a cluster and a `Workload.key`.
    """
    return {
        (supply.cluster, step.workload.key)
        for supply in supplies
        for plan in Planner(supply, move_gpus_max=0, only_opted_in=True).plans().values()
        for step in plan.steps
    }


class Planner:
    """Plans for one cluster. No node and no free device is promised twice."""

    def __init__(self, supply: Supply, move_gpus_max: int, *, only_opted_in: bool = False) -> None:
        self._supply = supply
        self._move_gpus_max = move_gpus_max
        self._only_opted_in = only_opted_in
        self._opened: set[NodeResource] = set()
        self._received: Counter[NodeResource] = Counter()
        self._targets: dict[RequestShape, list[_Target]] = {}
        self._homes: dict[_Likeness, list[tuple[NodeResource, int]]] = {}

    def plans(self) -> dict[int, Plan]:
        """Return plans by place in `supply.asks`. Each workload gets one before any gets two."""
        turns: Counter[str] = Counter()
        queue = []
        for place, ask in enumerate(self._supply.asks):
            if ask.fit.state != "fits":
                turns[ask.request.workload.key] += 1
                queue.append((turns[ask.request.workload.key], place))
        return {
            place: self._plan(self._supply.asks[place]) for _, place in sorted(queue)[:PLANS_MAX]
        }

    def _plan(self, ask: Ask) -> Plan:
        before = self._opened.copy(), self._received.copy()
        self._opened.update(ask.fit.ready)
        nodes: list[str] = []
        steps: dict[tuple[str, object], Step] = {}
        for _ in range(ask.shape.nodes - len(ask.fit.ready)):
            found = self._cheapest(ask)
            if found is None:
                self._opened, self._received = before
                return Plan(summary=self._why_not(ask), nodes=(), steps=())
            shelf, way = found
            nodes.append(shelf.node)
            self._opened.add(shelf)
            for option, home in way.moves:
                self._received[home] += option.gpus
            for step in _steps(shelf, way):
                steps.setdefault((step.workload.key, step.holder), step)
        listed = tuple(steps.values())
        return Plan(summary=_advice(nodes, listed), nodes=tuple(nodes), steps=listed)

    def _cheapest(self, ask: Ask) -> tuple[NodeResource, Way] | None:
        if ask.shape not in self._targets:
            found = (t for shelf in ask.fit.eligible for t in self._targets_on(shelf, ask.shape))
            self._targets[ask.shape] = sorted(found, key=lambda target: target.least)
        self._homes.clear()
        best: tuple[NodeResource, Way] | None = None
        unpromised = (
            target
            for target in self._targets[ask.shape]
            if target.shelf not in self._opened and target.shelf not in self._received
        )
        for target in islice(unpromised, _SEARCHES_MAX):
            if best and target.least >= best[1].cost:
                break
            homes = partial(self._homes_for, target.shelf, {})
            way = cheapest_way(target.need, target.reclaims, target.moves, homes)
            if way and (best is None or way.cost < best[1].cost):
                best = target.shelf, way
        return best

    def _targets_on(self, shelf: NodeResource, shape: RequestShape) -> Iterator[_Target]:
        if shelf.shared or shelf.room_for(shape.nvlink) >= shape.size:
            return
        move_max = min(self._move_gpus_max, shape.size - 1)
        if not move_max and self._idle.keys().isdisjoint(shelf.workloads):
            return
        leaving = [
            o
            for o in shelf.occupants
            if o.workload.key in self._idle
            or (o.restartable and o.settled and o.devices <= move_max)
        ]
        if not leaving:
            return
        for island, free in shelf.free_by_island.items() if shape.nvlink else [(None, shelf.room)]:
            reclaims: dict[str, Option] = {}
            moves = []
            for occupant in leaving:
                key = occupant.workload.key
                gain = occupant.devices if island is None else occupant.gives.get(island, 0)
                if gain and key in self._idle:
                    gain += reclaims[key].gain if key in reclaims else 0
                    reclaims[key] = Option(occupant, gain, self._idle[key])
                elif gain:
                    moves.append(Option(occupant, gain, occupant.devices))
            need, options = shape.size - free, list(reclaims.values())
            if least := least_cost(need, options, moves):
                yield _Target(least, shelf, need, options, moves)

    @cached_property
    def _idle(self) -> dict[str, int]:
        """The workloads whose every device is idle, with their number of devices."""
        idling = (o for s in self._supply.shelves if "idle" in s.slots for o in s.occupants)
        candidates = {occupant.workload.key for occupant in idling if self._may_go(occupant)}
        devices: Counter[str] = Counter()
        vetoed = {ask.request.workload.key for ask in self._supply.asks}
        for state in self._supply.unseen:
            vetoed.update(h.workload.key for device in state.devices for h in device.holdings)
            vetoed.update(h.workload.key for h in (state.facts.holders if state.facts else ()))
        for shelf in self._supply.shelves:
            for occupant in () if candidates.isdisjoint(shelf.workloads) else shelf.occupants:
                if self._may_go(occupant):
                    devices[occupant.workload.key] += occupant.devices
                else:
                    vetoed.add(occupant.workload.key)
        return {key: count for key, count in devices.items() if key not in vetoed}

    def _may_go(self, occupant: Occupant) -> bool:
        return occupant.idle and (occupant.reapable or not self._only_opted_in)

    def _homes_for(
        self,
        source: NodeResource,
        memo: dict[_Likeness, list[tuple[NodeResource, int]]],
        pod: Occupant,
    ) -> Sequence[tuple[NodeResource, int]]:
        likeness = source.resource, source.models, source.taints, pod.devices, pod.node_terms
        if likeness not in memo:
            if likeness not in self._homes:
                self._homes[likeness] = self._find_homes(source, pod)
            # The other pods can fill only so many homes, so more are never needed.
            elsewhere = (home for home in self._homes[likeness] if home[0] is not source)
            memo[likeness] = list(islice(elsewhere, len(source.devices)))
        return memo[likeness]

    def _find_homes(self, source: NodeResource, pod: Occupant) -> list[tuple[NodeResource, int]]:
        """The tightest come first, so that a move does not break a whole node."""
        homes = [
            (shelf, room)
            for shelf in self._supply.open_shelves[source.resource]
            if shelf.room >= pod.devices
            and (room := shelf.room - self._received[shelf]) >= pod.devices
            and shelf.models == source.models
            and not (shelf.shared or shelf in self._opened or "sick" in shelf.slots)
            # The pod's tolerations are unknown, but it bears the taints of where it is.
            and all(taint in source.taints for taint in shelf.taints)
            and selectors.node_is_selected(shelf.node, shelf.labels, pod.node_terms)
        ]
        return sorted(homes, key=lambda home: home[1])

    def _why_not(self, ask: Ask) -> str:
        shape, eligible = ask.shape, ask.fit.eligible
        if not eligible:
            return (
                f"No node that takes work offers {shape.resource} and meets the request's "
                "selector and tolerations."
            )
        large = sum(
            shelf.shared or shelf.size_for(shape.nvlink) >= shape.size for shelf in eligible
        )
        if large < shape.nodes:
            where = " on one NVLink island" if shape.nvlink else ""
            return (
                f"{'Too few eligible nodes have' if large else 'No eligible node has'} "
                f"{counted(shape.size, 'healthy GPU')}{where}."
            )
        besides = ", besides the nodes planned for older requests" if self._opened else ""
        return (
            "Reclaiming idle workloads and moving small restartable pods to free GPUs opens "
            f"{'no node' if shape.nodes == 1 else 'too few nodes'}{besides}."
        )


def _steps(shelf: NodeResource, way: Way) -> Iterator[Step]:
    for option, home in (*((option, None) for option in way.reclaims), *way.moves):
        yield Step(
            action="move" if home else "reclaim",
            workload=option.occupant.workload,
            node=shelf.node,
            gpus=option.gpus,
            reapable=option.occupant.reapable,
            holder=option.occupant.holder if home else None,
            to_node=home.node if home else None,
        )


def _advice(nodes: list[str], steps: tuple[Step, ...]) -> str:
    said = [
        f"move pod {step.holder.namespace}/{step.holder.name} to {step.to_node}"
        if step.holder
        else f"reclaim idle {workload_label(step.workload)}"
        for step in steps[:_STEPS_NAMED]
    ]
    if len(steps) > len(said):
        said.append(counted(len(steps) - len(said), "more step"))
    opened = ", ".join(nodes) if len(nodes) <= _STEPS_NAMED else counted(len(nodes), "node")
    return f"To open {opened}: {'; '.join(said)}."
