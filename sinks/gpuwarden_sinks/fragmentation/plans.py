"""Plans that open a node for a waiting request. They are advice: nothing here acts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.text import counted, workload_label
from gpuwarden_schemas import Taint
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import workloads_on
from gpuwarden_sinks.fragmentation.device_groups import DeviceGroup, Occupant
from gpuwarden_sinks.fragmentation.models import Plan, Step
from gpuwarden_sinks.fragmentation.search import (
    Cost,
    Option,
    Solution,
    cheapest_solution,
    least_cost,
)
from gpuwarden_sinks.fragmentation.supply import (
    QueueEntry,
    RequestShape,
    Snapshot,
    Supply,
    requests_of,
)

PLANS_MAX = 20
_SEARCHES_MAX = 256
_STEPS_NAMED = 4

_MoveKey = tuple[str, tuple[str, ...], tuple[Taint, ...], int, selectors.NodeTerms]


class _Target(NamedTuple):
    """A node, or one island of it, that lacks `need` devices."""

    least: Cost
    group: DeviceGroup
    need: int
    reclaims: list[Option]
    moves: list[Option]


def unblocking(fleet: Fleet, cluster: str, keys: Collection[str], most: int) -> set[str]:
    """Return up to `most` of these idle workloads whose stop would let waiting requests start.

    A request that needs several to be stopped gets all of them or none. Any thread may call this.
    """
    snapshot = Snapshot(fleet)
    chosen: set[str] = set()
    if not (keys and requests_of(snapshot.demand.get(cluster))):
        return chosen
    supply = next(each for each in snapshot.supplies() if each.cluster == cluster)
    for plan in Planner(supply, move_gpus_max=0, only=keys).plans().values():
        if len(more := chosen | {step.workload.key for step in plan.steps}) <= most:
            chosen = more
    return chosen


class Planner:
    """Plans for one cluster. No node and no free device is promised twice."""

    def __init__(
        self, supply: Supply, move_gpus_max: int, only: Collection[str] | None = None
    ) -> None:
        """If `only` is given, no workloads are reclaimed but those with these keys."""
        self._supply = supply
        self._move_gpus_max = move_gpus_max
        self._only = only
        self._opened: set[DeviceGroup] = set()
        self._received: Counter[DeviceGroup] = Counter()
        self._targets: dict[RequestShape, list[_Target]] = {}
        self._destinations: dict[_MoveKey, list[tuple[DeviceGroup, int]]] = {}

    def plans(self) -> dict[int, Plan]:
        """Return plans by place in `supply.queue`. Each workload gets one before any gets two."""
        turns: Counter[str] = Counter()
        queue = []
        for place, entry in enumerate(self._supply.queue):
            if entry.fit.state != "fits":
                turns[entry.request.workload.key] += 1
                queue.append((turns[entry.request.workload.key], place))
        return {
            place: self._plan(self._supply.queue[place]) for _, place in sorted(queue)[:PLANS_MAX]
        }

    def _plan(self, entry: QueueEntry) -> Plan:
        before = self._opened.copy(), self._received.copy()
        if not entry.shape.packs:  # Otherwise a node that has some room may have to give more.
            self._opened.update(entry.fit.ready)
        nodes: list[str] = []
        steps: dict[tuple[str, object], Step] = {}
        shape = entry.shape
        missing = shape.nodes - sum(shape.served_by(group.room) for group in entry.fit.ready)
        while missing > 0:
            found = self._cheapest(entry)
            if found is None:
                self._opened, self._received = before
                return Plan(summary=self._why_not(entry), nodes=(), steps=())
            group, solution = found
            leaving = (*solution.reclaims, *(option for option, _ in solution.moves))
            room = group.room + sum(option.gain for option in leaving)
            missing -= shape.served_by(room) - shape.served_by(group.room) if shape.packs else 1
            nodes.append(group.node)
            self._opened.add(group)
            for option, destination in solution.moves:
                self._received[destination] += option.gpus
            for step in _steps(group, solution):
                steps.setdefault((step.workload.key, step.holder), step)
        self._opened.update(entry.fit.ready)
        listed = tuple(steps.values())
        return Plan(summary=_advice(nodes, listed), nodes=tuple(nodes), steps=listed)

    def _cheapest(self, entry: QueueEntry) -> tuple[DeviceGroup, Solution] | None:
        if entry.shape not in self._targets:
            found = (
                t for group in entry.fit.eligible for t in self._targets_on(group, entry.shape)
            )
            self._targets[entry.shape] = sorted(found, key=lambda target: target.least)
        self._destinations.clear()
        best: tuple[DeviceGroup, Solution] | None = None
        unpromised = (
            target
            for target in self._targets[entry.shape]
            if target.group not in self._opened and target.group not in self._received
        )
        for target in islice(unpromised, _SEARCHES_MAX):
            if best and target.least >= best[1].cost:
                break
            destinations = partial(self._destinations_for, target.group, {})
            solution = cheapest_solution(target.need, target.reclaims, target.moves, destinations)
            if solution and (best is None or solution.cost < best[1].cost):
                best = target.group, solution
        return best

    def _targets_on(self, group: DeviceGroup, shape: RequestShape) -> Iterator[_Target]:
        if group.shared or (group.room_for(shape.nvlink) >= shape.size and not shape.packs):
            return
        move_max = min(self._move_gpus_max, shape.size - 1)
        if not move_max and self._idle.keys().isdisjoint(group.workloads):
            return
        leaving = [
            o
            for o in group.occupants
            if o.workload.key in self._idle
            or (o.restartable and o.settled and o.devices <= move_max)
        ]
        if not leaving:
            return
        for island, free in group.free_by_island.items() if shape.nvlink else [(None, group.room)]:
            reclaims: dict[str, Option] = {}
            moves = []
            for occupant in leaving:
                key = occupant.workload.key
                gain = (
                    occupant.devices if island is None else occupant.freed_by_island.get(island, 0)
                )
                if gain and key in self._idle:
                    gain += reclaims[key].gain if key in reclaims else 0
                    reclaims[key] = Option(occupant, gain, self._idle[key])
                elif gain:
                    moves.append(Option(occupant, gain, occupant.devices))
            need, options = shape.size - free % shape.size, list(reclaims.values())
            if least := least_cost(need, options, moves):
                yield _Target(least, group, need, options, moves)

    @cached_property
    def _idle(self) -> dict[str, int]:
        """The workloads whose every device is idle, with their number of devices."""
        idling = (o for s in self._supply.groups if "idle" in s.slots for o in s.occupants)
        candidates = {occupant.workload.key for occupant in idling if self._may_go(occupant)}
        devices: Counter[str] = Counter()
        vetoed = {entry.request.workload.key for entry in self._supply.queue}
        for state in self._supply.unseen:
            vetoed.update(workloads_on(state))
        for group in self._supply.groups:
            for occupant in () if candidates.isdisjoint(group.workloads) else group.occupants:
                if self._may_go(occupant):
                    devices[occupant.workload.key] += occupant.devices
                else:
                    vetoed.add(occupant.workload.key)
        return {key: count for key, count in devices.items() if key not in vetoed}

    def _may_go(self, occupant: Occupant) -> bool:
        return occupant.idle and (self._only is None or occupant.workload.key in self._only)

    def _destinations_for(
        self,
        source: DeviceGroup,
        memo: dict[_MoveKey, list[tuple[DeviceGroup, int]]],
        pod: Occupant,
    ) -> Sequence[tuple[DeviceGroup, int]]:
        key = source.resource, source.models, source.taints, pod.devices, pod.node_terms
        if key not in memo:
            if key not in self._destinations:
                self._destinations[key] = self._find_destinations(source, pod)
            # The other pods can fill only so many destinations, so more are never needed.
            elsewhere = (
                destination
                for destination in self._destinations[key]
                if destination[0] is not source
            )
            memo[key] = list(islice(elsewhere, len(source.devices)))
        return memo[key]

    def _find_destinations(
        self, source: DeviceGroup, pod: Occupant
    ) -> list[tuple[DeviceGroup, int]]:
        """The tightest come first, so that a move does not break a whole node."""
        destinations = [
            (group, room)
            for group in self._supply.schedulable_groups[source.resource]
            if group.room >= pod.devices
            and (room := group.room - self._received[group]) >= pod.devices
            and group.models == source.models
            and not (group.shared or group in self._opened or "sick" in group.slots)
            # The pod's tolerations are unknown, but it tolerates the taints of its own node.
            and all(taint in source.taints for taint in group.taints)
            and selectors.node_is_selected(group.node, group.labels, pod.node_terms)
        ]
        return sorted(destinations, key=lambda destination: destination[1])

    def _why_not(self, entry: QueueEntry) -> str:
        shape, eligible = entry.shape, entry.fit.eligible
        if not eligible:
            return (
                f"No schedulable node offers {shape.resource} and meets the request's "
                "selector and tolerations."
            )
        large = sum(
            group.shared or shape.served_by(group.size_for(shape.nvlink)) for group in eligible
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


def _steps(group: DeviceGroup, solution: Solution) -> Iterator[Step]:
    for option, destination in (*((option, None) for option in solution.reclaims), *solution.moves):
        yield Step(
            action="move" if destination else "reclaim",
            workload=option.occupant.workload,
            node=group.node,
            gpus=option.gpus,
            reapable=option.occupant.reapable,
            holder=option.occupant.holder if destination else None,
            to_node=destination.node if destination else None,
        )


def _advice(nodes: list[str], steps: tuple[Step, ...]) -> str:
    phrases = [
        f"move pod {step.holder.namespace}/{step.holder.name} to {step.to_node}"
        if step.holder
        else f"reclaim idle {workload_label(step.workload)}"
        for step in steps[:_STEPS_NAMED]
    ]
    if len(steps) > len(phrases):
        phrases.append(counted(len(steps) - len(phrases), "more step"))
    opened = ", ".join(nodes) if len(nodes) <= _STEPS_NAMED else counted(len(nodes), "node")
    return f"To open {opened}: {'; '.join(phrases)}."
