"""Groups time-ordered rows into one sample for each node and moment."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Final

from msgspec.structs import replace

from gpuwarden_agent.formats.exporter import ROUNDS_WITH_FREE_MIN, Scrape
from gpuwarden_agent.formats.exporter_labels import SeriesLabels
from gpuwarden_agent.formats.fields import Readings
from gpuwarden_agent.formats.xid_counts import XidCounts
from gpuwarden_agent.recordings.context import (
    INTERVAL,
    LOOP_ID,
    SPREAD_MS,
    UNNAMED_NODE,
    ReadContext,
    Row,
)
from gpuwarden_common.limits import GPUS_PER_NODE_MAX
from gpuwarden_common.text import duration
from gpuwarden_schemas import GpuSample, NodeSample

EXPORTER: Final = "exporter"

_STALL_MS: Final = 60_000
"""nvidia-smi may stall this long as a GPU fails. After a longer gap, it may be another loop."""
_LABELS_MISSING_MS: Final = 120_000
_SERIES_LATE_MS: Final = 30_000
"""Metrics that were saved by separate queries start this far apart."""
_GAPS_KEPT: Final = 16
_LOOKAHEAD_SAMPLES: Final = 50_000
_INTERVAL_MS_USUAL: Final = 10_000
_INTERVAL_MS_MAX: Final = 300_000
"""A reading says little of the time around it, so rarer samples leave time unobserved."""

_NodeKey = tuple[str, str]


@dataclass(slots=True)
class _PendingSample:
    node: _NodeKey
    at_ms: int
    last_ms: int
    scrape: Scrape
    interval_ms: int = 0
    stretches: dict[str, float | None] = field(default_factory=dict)


@dataclass(slots=True)
class _NodeTiming:
    at_ms: int
    gaps_ms: deque[int] = field(default_factory=lambda: deque(maxlen=_GAPS_KEPT))
    named_at_ms: int | None = None
    rounds_with_free: int = 0
    listed: list[GpuSample] = field(default_factory=list)
    xid_counts: XidCounts = field(default_factory=lambda: XidCounts(_SERIES_LATE_MS))
    stretches: dict[str, float | None] = field(default_factory=dict)


class Assembler:
    """Keeps what it learns of each node, so that later rows may come in later calls."""

    def __init__(self, source: str, context: ReadContext) -> None:
        self._source = source
        self._context = context
        self._nodes: dict[_NodeKey, _NodeTiming] = {}
        self._usual_ms: int | None = None
        self._names_holders = False

    def samples(self, rows: Iterable[Row]) -> Iterator[NodeSample]:
        """Yield samples in order of time, each with the interval that its node shows around it."""
        rounds = _rounds(rows, self._source == EXPORTER, self._context)
        first: list[_PendingSample] = []
        if self._usual_ms is None:
            seen_at_ms = {key: node.at_ms for key, node in self._nodes.items()}
            first, self._usual_ms = _look_ahead(rounds, seen_at_ms)
            if self._usual_ms and self._usual_ms > _INTERVAL_MS_MAX * 1.1:
                apart = duration(self._usual_ms)
                self._context.note(f"Samples are {apart} apart, which may be too far to judge by.")
        return map(self._sample, chain(first, rounds))

    def forget_nodes(self, silent_since_ms: int) -> None:
        self._nodes = {
            key: node for key, node in self._nodes.items() if node.at_ms > silent_since_ms
        }

    def _sample(self, round_: _PendingSample) -> NodeSample:
        context, is_exporter = self._context, self._source == EXPORTER
        node = self._nodes.get(round_.node)
        if node is None:
            node = self._nodes[round_.node] = _NodeTiming(round_.at_ms)
        if self._usual_ms and not node.gaps_ms:
            node.gaps_ms.extend([self._usual_ms] * _GAPS_KEPT)
        if round_.at_ms > node.at_ms:
            node.gaps_ms.append(round_.at_ms - node.at_ms)
        node.at_ms = round_.at_ms
        gpus = round_.scrape.gpus(node.xid_counts if is_exporter else None, round_.at_ms)
        usual_ms = _usual(node.gaps_ms or [context.interval_ms or _INTERVAL_MS_USUAL])
        most_ms = max(_INTERVAL_MS_MAX, context.interval_ms or 0)
        interval_ms = round_.interval_ms or min(usual_ms, most_ms)
        lists_all = _lists_all(round_, node, interval_ms)
        if not is_exporter:
            gpus = _with_absent(gpus, node)
        elif round_.scrape.names_holders:
            self._names_holders, node.named_at_ms = True, round_.at_ms
        elif self._names_holders and not _lately_named(node, round_.at_ms):
            gpus = [_with_no_holder(gpu) for gpu in gpus]
        if is_exporter and self._names_holders:
            # One that maps pods may list only their GPUs, unless it keeps listing free ones too.
            if round_.scrape.names_holders and any(gpu.holders == () for gpu in gpus):
                node.rounds_with_free += 1
            lists_all &= node.rounds_with_free >= ROUNDS_WITH_FREE_MIN
        return NodeSample(
            cluster=round_.node[0] or context.cluster,
            node=round_.node[1] or UNNAMED_NODE,
            at_ms=round_.at_ms,
            interval_ms=interval_ms,
            source=self._source,
            gpus=tuple(gpus),
            lists_all_gpus=lists_all,
        )


def _rounds(rows: Iterable[Row], by_metric: bool, context: ReadContext) -> Iterator[_PendingSample]:
    waiting: deque[_PendingSample] = deque()
    latest: dict[_NodeKey, _PendingSample] = {}
    for at_ms, labelled, readings in rows:
        series = context.on_lasting_node(labelled)
        while waiting and at_ms - waiting[0].at_ms > SPREAD_MS:
            yield waiting.popleft()
        key = series.cluster, series.node
        round_ = latest.get(key)
        if round_ is None or (
            at_ms != round_.last_ms and _is_over(round_, at_ms, series, readings, by_metric)
        ):
            round_ = latest[key] = _PendingSample(key, at_ms, at_ms, Scrape(context.dropped))
            waiting.append(round_)
        round_.last_ms = at_ms
        round_.interval_ms = int(readings.pop(INTERVAL, 0))
        round_.stretches[series.uuid] = 0 if by_metric else readings.pop(LOOP_ID, None)
        if by_metric and series.instance is None and not series.has_uuid:
            context.note_clash(series, round_.scrape.readings_of(series) or {}, readings)
        round_.scrape.merge(series, readings)
    yield from waiting


def _is_over(
    round_: _PendingSample, at_ms: int, series: SeriesLabels, readings: Readings, by_metric: bool
) -> bool:
    if at_ms - round_.at_ms > SPREAD_MS:
        return True
    held = round_.scrape.readings_of(series)
    return held is not None and not (by_metric and held.keys().isdisjoint(readings))


def _look_ahead(
    rounds: Iterator[_PendingSample], seen_at_ms: dict[_NodeKey, int]
) -> tuple[list[_PendingSample], int | None]:
    """Read far enough to know the interval, so that an outage at the start is not taken for it."""
    first: list[_PendingSample] = []
    gaps_ms = []
    for round_ in rounds:
        first.append(round_)
        if round_.interval_ms:
            return first, None
        if round_.node in seen_at_ms:
            gaps_ms.append(round_.at_ms - seen_at_ms[round_.node])
        seen_at_ms[round_.node] = round_.at_ms
        if len(gaps_ms) >= 4 * _GAPS_KEPT or len(first) >= _LOOKAHEAD_SAMPLES:
            break
    return first, _usual(gaps_ms) if gaps_ms else None


def _usual(gaps_ms: Iterable[int]) -> int:
    # Above the median: where two jobs scrape one exporter, half of the gaps may be tiny.
    ordered = sorted(gaps_ms)
    return ordered[(len(ordered) - 1) * 3 // 4]


def _lately_named(node: _NodeTiming, at_ms: int) -> bool:
    """Tell a temporary kubelet failure from the end of a node's last pod."""
    return node.named_at_ms is not None and at_ms - node.named_at_ms <= _LABELS_MISSING_MS


def _with_no_holder(gpu: GpuSample) -> GpuSample:
    if gpu.instances:
        return replace(gpu, instances=tuple(replace(mig, holders=()) for mig in gpu.instances))
    return replace(gpu, holders=())


def _lists_all(round_: _PendingSample, node: _NodeTiming, interval_ms: int) -> bool:
    """Tell whether every absent GPU dropped out of a loop, or an exporter, that still writes.

    A log may be of any choice of GPUs, so absence from another loop means nothing.
    """
    if node.gaps_ms and node.gaps_ms[-1] > max(3 * interval_ms, _STALL_MS):
        node.stretches = dict.fromkeys(node.stretches)
    node.stretches |= round_.stretches
    stretches = set(node.stretches.values())
    return len(stretches) == 1 and None not in stretches


def _with_absent(gpus: list[GpuSample], node: _NodeTiming) -> list[GpuSample]:
    """List a GPU without readings for one round, so that a broken row ends no holding."""
    present = {gpu.uuid for gpu in gpus}
    absent = [gpu for gpu in node.listed if gpu.uuid not in present]
    node.listed = gpus
    blanks = [GpuSample(uuid=gpu.uuid, index=gpu.index, model=gpu.model) for gpu in absent]
    return [*gpus, *blanks][:GPUS_PER_NODE_MAX]
