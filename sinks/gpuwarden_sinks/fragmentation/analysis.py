"""One analysis of the whole fleet: measures, plans, the map and the stranded requests."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpuwarden_sinks.fragmentation.device_groups import DeviceGroup, model_of
from gpuwarden_sinks.fragmentation.measures import SIZES_MAX, Size, measure, scattered_groups
from gpuwarden_sinks.fragmentation.models import (
    Fragmentation,
    HeldNode,
    ModelMeasure,
    NodeMap,
    Slot,
    Waiting,
)
from gpuwarden_sinks.fragmentation.plans import Planner
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings
from gpuwarden_sinks.fragmentation.supply import QueueEntry, Snapshot, Supply

WAITING_SHOWN = 200
NODES_SHOWN = 500
# A size stays measured between jobs, when it matters most whether the next one would fit.
_SIZE_KEPT_MS = 86_400_000


class Queued(NamedTuple):
    """`model` is empty when the request may use several."""

    waiting: Waiting
    model: str


@dataclass
class Analysis:
    """`queue` has every request that was judged.

    Plans and the map are most of the work, so they are made only when something needs them.
    """

    at_ms: int
    supplies: list[Supply]
    models: list[ModelMeasure]
    queue: list[Queued]
    scattered: set[DeviceGroup]
    move_gpus_max: int
    holds: list[HeldNode] = field(default_factory=list)
    _planned: bool = False

    def add_plans(self) -> None:
        """Give the requests in `queue` their plans."""
        if self._planned:
            return
        first = 0
        for supply in self.supplies:
            for place, plan in Planner(supply, self.move_gpus_max).plans().items():
                self.queue[first + place].waiting.plan = plan
            first += len(supply.queue)
        self._planned = True

    @cached_property
    def report(self) -> Fragmentation:
        self.add_plans()
        shown = _shown([queued.waiting for queued in self.queue])
        unjudged = sum(supply.omitted for supply in self.supplies)
        nodes, nodes_omitted = _map(self.supplies, self.scattered)
        return Fragmentation(
            at_ms=self.at_ms,
            models=self.models,
            waiting=shown,
            waiting_omitted=len(self.queue) - len(shown) + unjudged,
            nodes=nodes,
            nodes_omitted=nodes_omitted,
            without_demand=[s.cluster for s in self.supplies if s.demand is None and s.groups],
            holds=self.holds,
        )


class Analyser:
    """Remembers only the request sizes of the last day."""

    def __init__(self, settings: FragmentationSettings) -> None:
        self._settings = settings
        self._seen_at_ms: dict[str, dict[str, dict[Size, int]]] = {}

    def analyse(self, snapshot: Snapshot) -> Analysis:
        supplies = snapshot.supplies()
        earlier, self._seen_at_ms = self._seen_at_ms, {}
        horizon_ms = snapshot.at_ms - _SIZE_KEPT_MS
        models: list[ModelMeasure] = []
        queue: list[Queued] = []
        scattered: set[DeviceGroup] = set()
        for supply in supplies:
            scattered |= scattered_groups(supply)
            before = {
                model: {size: ms for size, ms in sizes.items() if ms > horizon_ms}
                for model, sizes in earlier.get(supply.cluster, {}).items()
            }
            measures, seen = measure(supply, scattered, snapshot.at_ms, before)
            self._seen_at_ms[supply.cluster] = {
                model: _recent(sizes, before.get(model, {}), snapshot.at_ms)
                for model, sizes in seen.items()
            }
            models += measures
            queue += (_queued(supply.cluster, entry) for entry in supply.queue)
        move_gpus_max = self._settings.move_gpus_max
        return Analysis(snapshot.at_ms, supplies, models, queue, scattered, move_gpus_max)


def _recent(now: list[Size], before: dict[Size, int], at_ms: int) -> dict[Size, int]:
    seen = before | dict.fromkeys(now, at_ms)
    newest = sorted(seen, key=lambda size: -seen[size])[:SIZES_MAX]
    return {size: seen[size] for size in newest}


def _shown(queue: list[Waiting]) -> list[Waiting]:
    """Return those with a plan and the oldest of the others, oldest first."""
    queue = sorted(queue, key=lambda waiting: waiting.since_ms)
    places = sorted(range(len(queue)), key=lambda place: queue[place].plan is None)
    return [queue[place] for place in sorted(places[:WAITING_SHOWN])]


def _queued(cluster: str, entry: QueueEntry) -> Queued:
    request = entry.request
    waiting = Waiting(
        cluster=cluster,
        holder=request.holder,
        workload=request.workload,
        since_ms=request.since_ms,
        resource=request.resource,
        count=request.count,
        nodes=max(request.nodes, 1),
        needs_nvlink=entry.shape.nvlink,
        state=entry.fit.state,
        free=entry.fit.free,
        largest_block=entry.fit.largest_block,
        plan=None,
        waits_for=request.waits_for,
        pods=request.pods,
        models=entry.fit.models,
    )
    return Queued(waiting, entry.fit.models[0] if len(entry.fit.models) == 1 else "")


def _map(supplies: list[Supply], scattered: set[DeviceGroup]) -> tuple[list[NodeMap], int]:
    """Models take turns, so that a large one does not crowd out the others."""
    rows = [
        (not 0 < block.free < block.devices, -block.free, model, group)
        for supply in supplies
        for group in supply.groups
        for model, block in group.blocks.items()
    ]
    rows.sort(key=lambda row: row[:2])
    seen: Counter[tuple[str, str]] = Counter()
    turns = []
    for place, (_, _, model, group) in enumerate(rows):
        seen[group.state.cluster, model] += 1
        turns.append((seen[group.state.cluster, model], place))
    shown = (rows[place] for place in sorted(p for _, p in heapq.nsmallest(NODES_SHOWN, turns)))
    maps = [_node_map(group, model, group in scattered) for _, _, model, group in shown]
    return maps, len(rows) - len(maps)


def _node_map(group: DeviceGroup, model: str, scattered: bool) -> NodeMap:
    slots = [
        Slot(
            state=state,
            index=device.index,
            instance=device.instance,
            island=device.nvlink_island,
            workload=device.holdings[0].workload if device.holdings else None,
        )
        for device, state in zip(group.devices, group.slots, strict=True)
        if model_of(device) == model
    ]
    return NodeMap(
        cluster=group.state.cluster,
        node=group.node,
        model=model,
        free=group.blocks[model].free,
        cordoned=group.closed,
        scattered=scattered,
        slots=slots,
    )
