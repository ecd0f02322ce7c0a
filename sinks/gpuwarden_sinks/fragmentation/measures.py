"""Measures of one cluster, by GPU model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuwarden_sinks.fragmentation.arithmetic import gaps
from gpuwarden_sinks.fragmentation.device_groups import Block, DeviceGroup
from gpuwarden_sinks.fragmentation.models import ModelMeasure, SizeMeasure
from gpuwarden_sinks.fragmentation.supply import QueueEntry, RequestShape, Supply

SIZES_MAX = 16

Size = tuple[int, bool]
"""A number of devices, and whether they must share an NVLink island."""


@dataclass
class _Tally:
    devices: int = 0
    nodes: Counter[int] = field(default_factory=Counter)
    islands: Counter[int] = field(default_factory=Counter)
    granted: set[int] = field(default_factory=set)
    waiting: Counter[Size] = field(default_factory=Counter)
    scattered_prices: list[float | None] = field(default_factory=list)
    oldest_ms: int | None = None

    def add_block(self, block: Block, scattered: bool) -> None:
        self.devices += block.devices
        self.nodes[block.free] += 1
        for free in block.free_by_island:
            self.islands[free] += 1
        if scattered:
            self.scattered_prices += block.free_prices

    def add_requests(self, entries: list[QueueEntry]) -> None:
        shape, since_ms = entries[0].shape, entries[0].request.since_ms
        self.waiting[shape.size, shape.nvlink] += len(entries)
        if shape.size * shape.nodes > 1 and (self.oldest_ms is None or since_ms < self.oldest_ms):
            self.oldest_ms = since_ms

    def seen(self) -> list[Size]:
        return [*self.waiting, *((size, False) for size in sorted(self.granted, reverse=True))]


def scattered_groups(supply: Supply) -> set[DeviceGroup]:
    """Return the groups with free devices that requests may use, but none can."""
    wanted: set[DeviceGroup] = set()
    usable: set[DeviceGroup] = set()
    for entries in _by_shape(supply):
        wanted.update(entries[0].fit.eligible)
        usable.update(entries[0].fit.ready)
    return {group for group in wanted - usable if group.room}


def measure(
    supply: Supply, scattered: set[DeviceGroup], at_ms: int, earlier: Mapping[str, Iterable[Size]]
) -> tuple[list[ModelMeasure], dict[str, list[Size]]]:
    """Return the measures, and the sizes seen now. `earlier` sizes are measured too, by model."""
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    for group in supply.groups:
        for model, block in group.blocks.items():
            tally = tallies[model]
            tally.add_block(block, group in scattered)
            tally.granted |= group.sizes
    for entries in _by_shape(supply):
        for model in entries[0].fit.models:
            tallies[model].add_requests(entries)
    measures = [
        _model(supply, model, tally, at_ms, earlier.get(model, ()))
        for model, tally in sorted(tallies.items())
    ]
    return measures, {model: tally.seen()[:SIZES_MAX] for model, tally in tallies.items()}


def _by_shape(supply: Supply) -> Iterable[list[QueueEntry]]:
    found: defaultdict[RequestShape, list[QueueEntry]] = defaultdict(list)
    for entry in supply.queue:
        found[entry.shape].append(entry)
    return found.values()


def _model(
    supply: Supply, model: str, tally: _Tally, at_ms: int, earlier: Iterable[Size]
) -> ModelMeasure:
    sizes = list(dict.fromkeys((*tally.seen(), *earlier)))[:SIZES_MAX]
    prices = [price for price in tally.scattered_prices if price is not None]
    unpriced = len(tally.scattered_prices) - len(prices)
    known = supply.demand is not None
    whole = gaps(tally.nodes, 1)
    waited_ms = 0 if tally.oldest_ms is None else max(at_ms - tally.oldest_ms, 0)
    return ModelMeasure(
        cluster=supply.cluster,
        model=model,
        devices=tally.devices,
        free=whole.free_total,
        largest_block=whole.largest_block,
        nodes_by_free=dict(sorted(tally.nodes.items())),
        sizes=[_size(tally, size) for size in sorted(sizes)],
        scattered=len(tally.scattered_prices) if known else None,
        scattered_unpriced=unpriced if known else None,
        scattered_cost_usd_per_hour=(
            round(float(sum(prices)), 6) if known and (prices or not unpriced) else None
        ),
        longest_wait_ms=waited_ms if known else None,
    )


def _size(tally: _Tally, size: Size) -> SizeMeasure:
    count, nvlink = size
    found = gaps(tally.islands if nvlink else tally.nodes, count)
    return SizeMeasure(
        size=count,
        nvlink=nvlink,
        stranded_ratio=found.stranded_share,
        requests_fitting=found.requests_fitting,
        waiting=tally.waiting[size],
    )
