"""GPU time and cost as Prometheus counters, with a bounded number of series.

The totals are committed with the rows that they count, so a crash loses no count.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from msgspec import Struct
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_schemas import HoldingUsage, NodeUsage, Verdict

OTHER: Final = "(other)"
GROUPS_MAX: Final = 1000
GROUP_KEPT_MS: Final = DAY_MS
WORKLOAD_KEPT_MS: Final = HOUR_MS

Labels = tuple[str, str, str, str]


class CounterValues(Struct, gc=False):
    """The totals of one set of labels. GPU time is in microseconds, as MIG shares are fractions."""

    labels: Labels
    seen_at_ms: int = 0
    gpu_us: dict[Verdict, int] = {}
    nano_usd: dict[Verdict, int] = {}
    unpriced_gpu_us: int = 0

    def add(self, holding: HoldingUsage, at_ms: int) -> None:
        self.seen_at_ms = max(self.seen_at_ms, at_ms)
        scale = holding.gpu_share * 1000
        for verdict, time_ms in holding.verdict_ms.items():
            self.gpu_us[verdict] = self.gpu_us.get(verdict, 0) + round(time_ms * scale)
        for verdict, cost in holding.cost_nano_usd.items():
            self.nano_usd[verdict] = self.nano_usd.get(verdict, 0) + cost
        self.unpriced_gpu_us += round(holding.unpriced_ms * scale)

    def plus(self, other: "CounterValues") -> "CounterValues":
        return CounterValues(
            self.labels,
            max(self.seen_at_ms, other.seen_at_ms),
            _added(self.gpu_us, other.gpu_us),
            _added(self.nano_usd, other.nano_usd),
            self.unpriced_gpu_us + other.unpriced_gpu_us,
        )


class UsageCounters(Struct, frozen=True):
    """Never changed in place: a scrape reads one while the next is being committed."""

    groups: tuple[CounterValues, ...] = ()
    workloads: tuple[CounterValues, ...] = ()

    def plus(self, spans: Sequence[NodeUsage], workloads_max: int) -> "UsageCounters":
        groups: dict[Labels, CounterValues] = {}
        workloads: dict[Labels, CounterValues] = {}
        for span in spans:
            models = {gpu.uuid: gpu.model for gpu in span.gpus}
            for holding in span.holdings:
                owner = holding.workload
                namespace = owner.namespace if owner else ""
                labels = (span.cluster, namespace, holding.team, models.get(holding.uuid, ""))
                _values(groups, labels).add(holding, span.to_ms)
                if owner:
                    labels = (span.cluster, namespace, owner.kind, owner.name)
                    _values(workloads, labels).add(holding, span.to_ms)
        now_ms = max(span.to_ms for span in spans)
        return UsageCounters(
            _merged(self.groups, groups.values(), GROUPS_MAX, now_ms - GROUP_KEPT_MS),
            _merged(self.workloads, workloads.values(), workloads_max, now_ms - WORKLOAD_KEPT_MS),
        )


class UsageCollector(Collector):
    def __init__(self, counters: Callable[[], UsageCounters]) -> None:
        self._ledger = counters

    def collect(self) -> Iterator[CounterMetricFamily]:
        counters = self._ledger()
        yield from _families("gpuwarden", ("team", "model"), counters.groups)
        yield from _families(
            "gpuwarden_workload", ("workload_kind", "workload"), counters.workloads
        )


def _values(series: dict[Labels, CounterValues], labels: Labels) -> CounterValues:
    return series.get(labels) or series.setdefault(labels, CounterValues(labels))


def _added(a: dict[Verdict, int], b: dict[Verdict, int]) -> dict[Verdict, int]:
    return a | {verdict: a.get(verdict, 0) + amount for verdict, amount in b.items()}


def _merged(
    held: Iterable[CounterValues], new: Iterable[CounterValues], most: int, horizon_ms: int
) -> tuple[CounterValues, ...]:
    """Add the new values. Inactive series expire, which makes room for the largest new ones."""
    changes = {values.labels: values for values in new}
    series = {
        values.labels: values
        for values in held
        if values.seen_at_ms >= horizon_ms or values.labels in changes or _is_other(values)
    }
    room = most - sum(not _is_other(values) for values in series.values())
    for change in sorted(changes.values(), key=lambda values: -sum(values.gpu_us.values())):
        labels = change.labels
        if labels not in series:
            if room <= 0:
                labels = (labels[0], OTHER, OTHER, OTHER)
            room -= 1
        series[labels] = _values(series, labels).plus(change)
    return tuple(series.values())


def _is_other(values: CounterValues) -> bool:
    return values.labels[1:] == (OTHER, OTHER, OTHER)


def _families(
    prefix: str, own_labels: tuple[str, str], series: Iterable[CounterValues]
) -> tuple[CounterMetricFamily, ...]:
    names = ("cluster", "namespace", *own_labels)
    seconds = CounterMetricFamily(
        f"{prefix}_gpu_seconds", "Observed GPU time, priced or not.", labels=(*names, "verdict")
    )
    dollars = CounterMetricFamily(
        f"{prefix}_spend_usd", "Cost of the priced GPU time.", labels=(*names, "verdict")
    )
    unpriced = CounterMetricFamily(
        f"{prefix}_unpriced_gpu_seconds", "GPU time that had no price.", labels=names
    )
    for values in series:
        for verdict, gpu_us in values.gpu_us.items():
            seconds.add_metric((*values.labels, verdict), gpu_us / 1e6)
        for verdict, nano_usd in values.nano_usd.items():
            dollars.add_metric((*values.labels, verdict), nano_usd / 1e9)
        if values.unpriced_gpu_us:
            unpriced.add_metric(values.labels, values.unpriced_gpu_us / 1e6)
    return seconds, dollars, unpriced
