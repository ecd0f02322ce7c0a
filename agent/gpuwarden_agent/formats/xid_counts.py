"""Turns dcgm-exporter's counts of XIDs into events, each reported once."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final

from gpuwarden_agent.formats.fields import Readings
from gpuwarden_agent.formats.metric_names import XID_COUNTS
from gpuwarden_schemas import GpuSample

_LAG_MS: Final = 90_000
"""The two counts and the gauge are collected apart, so one may show an XID this much later."""
_XIDS_MAX: Final = 256
_GAUGE: Final = "gauge"


@dataclass(slots=True)
class _History:
    """`counts` has each series' last value, and `shown` how often each metric lately showed an XID.

    Both keep the time of the entry, and forget it after `_LAG_MS`.
    """

    first_ms: int
    gauge: int | None = None
    has_counts: bool = False
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    shown: dict[int, tuple[int, Counter[str]]] = field(default_factory=dict)

    def rises(self, counts: Readings, at_ms: int) -> list[tuple[str, int, int]]:
        """Return the metric, the XID and the number of events for each count that rose."""
        found = []
        for key, value in counts.items():
            metric, _, code = key.partition("=")
            now, before = int(value), self.counts.get(key, (0, 0))[1]
            if now < before and metric == XID_COUNTS[1]:
                before = 0  # The exporter has restarted. The other count falls as its window moves.
            if now > before:
                found.append((metric, int(code), min(now - before, _XIDS_MAX)))
            self.counts[key] = at_ms, now
        self.counts = {k: last for k, last in self.counts.items() if at_ms - last[0] < _LAG_MS}
        return found

    def unreported(self, metric: str, code: int, events: int, at_ms: int) -> list[int]:
        """Return the XID once for each of these events that no other metric has shown."""
        last_ms, shown = self.shown.get(code, (at_ms, Counter()))
        if at_ms - last_ms > _LAG_MS:
            shown.clear()
        reported = max(shown.values(), default=0)
        shown[metric] += events
        self.shown[code] = at_ms, shown
        return [code] * (shown[metric] - reported)


class XidCounts:
    """Follows one node. What a GPU shows in its first `late_ms` was there already."""

    def __init__(self, late_ms: int = 0) -> None:
        self._late_ms = late_ms
        self._gpus: dict[str, _History] = {}

    def apply(self, gpu: GpuSample, counts: Readings, at_ms: int) -> None:
        """Fill in `xids` or `old_xids`. Once a GPU has counts, they include its gauge's changes."""
        history = self._gpus.get(gpu.uuid)
        is_old = history is None or at_ms - history.first_ms < self._late_ms
        if history is None:
            history = self._gpus[gpu.uuid] = _History(at_ms)
        history.has_counts |= bool(counts)
        rises = history.rises(counts, at_ms) if history.has_counts else []
        if gpu.xid_gauge is not None and gpu.xid_gauge != history.gauge:
            history.gauge = gpu.xid_gauge
            rises += [(_GAUGE, gpu.xid_gauge, 1)] if gpu.xid_gauge else []
        xids = [xid for rise in rises for xid in history.unreported(*rise, at_ms)]
        if not history.has_counts:
            return
        if gpu.xid_gauge:
            gpu.xid_gauge = None
        if is_old:
            gpu.old_xids = tuple(dict.fromkeys(xids))[:_XIDS_MAX]
        else:
            # Every code comes before any repeat, so that a storm of one cannot crowd out another.
            repeats = Counter(xids) - Counter(set(xids))
            gpu.xids = (*dict.fromkeys(xids), *repeats.elements())[:_XIDS_MAX]
