"""GPU time and cost as Prometheus counters, with a bounded number of series.

The totals are committed with the rows that they count, so a crash loses no count.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple, TypeVar

from msgspec import Struct
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuwarden_common.metric_families import counter
from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import HoldingUsage, NodeUsage, Verdict
from gpuwarden_sinks.fleet.waste import Amount, booked_in

OTHER: Final = "(other)"
GROUPS_MAX: Final = 1000
GROUP_KEPT_MS: Final = DAY_MS
WORKLOAD_KEPT_MS: Final = HOUR_MS
_RETRACTED: Final = "that a later record of an incident took back from this cause."
_FAMILIES: Final = (
    ("gpu_seconds", "Observed GPU time, priced or not.", "verdict", "gpu_us"),
    ("spend_usd", "Cost of the priced GPU time.", "verdict", "nano_usd"),
    ("waste_gpu_seconds", "Wasted GPU time, priced or not.", "cause", "waste_gpu_us"),
    ("waste_usd", "Cost of the priced waste.", "cause", "waste_nano_usd"),
    ("waste_retracted_gpu_seconds", f"Wasted GPU time {_RETRACTED}", "cause", "retracted_gpu_us"),
    ("waste_retracted_usd", f"Cost of waste {_RETRACTED}", "cause", "retracted_nano_usd"),
)
"""Each one's name, help, last label, and field of `CounterValues`."""

Labels = tuple[str, str, str, str]
K = TypeVar("K", bound=str)


class WasteChange(NamedTuple):
    """What an incident changed in one usage row, by cause."""

    owner: tuple[str, ...]
    """Cluster, namespace, team, model, and the workload's kind and name."""
    at_ms: int
    gpu_share: float
    amounts: Mapping[str, Amount]


class CounterValues(Struct, gc=False):
    """The totals of one set of labels. GPU time is in microseconds, as MIG shares are fractions.

    An incident can change the cause of time that is counted already. A counter cannot fall, so
    what a cause loses is added to `retracted_*`.
    """

    labels: Labels
    seen_at_ms: int = 0
    gpu_us: dict[Verdict, int] = {}
    nano_usd: dict[Verdict, int] = {}
    unpriced_gpu_us: int = 0
    waste_gpu_us: dict[str, int] = {}
    waste_nano_usd: dict[str, int] = {}
    retracted_gpu_us: dict[str, int] = {}
    retracted_nano_usd: dict[str, int] = {}

    def add(self, holding: HoldingUsage, at_ms: int) -> None:
        self.add_waste(booked_in(holding), holding.gpu_share, at_ms)
        scale = holding.gpu_share * 1000
        for verdict, time_ms in holding.verdict_ms.items():
            self.gpu_us[verdict] = self.gpu_us.get(verdict, 0) + round(time_ms * scale)
        for verdict, cost in holding.cost_nano_usd.items():
            self.nano_usd[verdict] = self.nano_usd.get(verdict, 0) + cost
        self.unpriced_gpu_us += round(holding.unpriced_ms * scale)

    def add_waste(self, amounts: Mapping[str, Amount], gpu_share: float, at_ms: int) -> None:
        self.seen_at_ms = max(self.seen_at_ms, at_ms)
        for cause, amount in amounts.items():
            if cause in WASTE_CAUSES:
                self.waste_gpu_us = _added(self.waste_gpu_us, {cause: amount.gpu_us(gpu_share)})
                self.waste_nano_usd = _added(self.waste_nano_usd, {cause: amount.nano_usd})

    def plus(self, other: "CounterValues") -> "CounterValues":
        """`other` is the change of one commit, whose waste may be negative."""
        return CounterValues(
            self.labels,
            max(self.seen_at_ms, other.seen_at_ms),
            _added(self.gpu_us, other.gpu_us),
            _added(self.nano_usd, other.nano_usd),
            self.unpriced_gpu_us + other.unpriced_gpu_us,
            _added(self.waste_gpu_us, _with_sign(other.waste_gpu_us, 1)),
            _added(self.waste_nano_usd, _with_sign(other.waste_nano_usd, 1)),
            _added(self.retracted_gpu_us, _with_sign(other.waste_gpu_us, -1)),
            _added(self.retracted_nano_usd, _with_sign(other.waste_nano_usd, -1)),
        )


class UsageCounters(Struct, frozen=True):
    """Never changed in place: a scrape reads one while the next is being committed."""

    groups: tuple[CounterValues, ...] = ()
    workloads: tuple[CounterValues, ...] = ()

    def plus(
        self,
        spans: Sequence[NodeUsage],
        changes: Sequence[WasteChange],
        workloads_max: int,
        catching_up: bool = False,
    ) -> "UsageCounters":
        """Nothing expires while `catching_up`, as one partition may be hours ahead of another."""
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
        for (cluster, namespace, team, model, kind, name), at_ms, share, amounts in changes:
            _values(groups, (cluster, namespace, team, model)).add_waste(amounts, share, at_ms)
            if kind:
                labels = (cluster, namespace, kind, name)
                _values(workloads, labels).add_waste(amounts, share, at_ms)
        now_ms = 0 if catching_up else max((span.to_ms for span in spans), default=0)
        return UsageCounters(
            _merged(self.groups, groups.values(), GROUPS_MAX, now_ms - GROUP_KEPT_MS),
            _merged(self.workloads, workloads.values(), workloads_max, now_ms - WORKLOAD_KEPT_MS),
        )


class UsageCollector(Collector):
    def __init__(self, counters: Callable[[], UsageCounters]) -> None:
        self._ledger = counters

    def collect(self) -> Iterator[Metric]:
        counters = self._ledger()
        yield from _families("", ("team", "model"), counters.groups)
        yield from _families("workload_", ("workload_kind", "workload"), counters.workloads)


def _values(series: dict[Labels, CounterValues], labels: Labels) -> CounterValues:
    return series.get(labels) or series.setdefault(labels, CounterValues(labels))


def _added(a: dict[K, int], b: dict[K, int]) -> dict[K, int]:
    return a | {key: a.get(key, 0) + amount for key, amount in b.items()}


def _with_sign(amounts: dict[str, int], sign: int) -> dict[str, int]:
    """Return the sizes of the amounts with this sign. The rest are 0, so that series pair up."""
    return {cause: max(0, amount * sign) for cause, amount in amounts.items() if amount}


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
    prefix: str, own_labels: tuple[str, str], series: Sequence[CounterValues]
) -> Iterator[Metric]:
    names = ("cluster", "namespace", *own_labels)
    for name, about, last_label, field in _FAMILIES:
        unit = 1e9 if field.endswith("nano_usd") else 1e6
        rows = [
            ((*values.labels, key), amount / unit)
            for values in series
            for key, amount in getattr(values, field).items()
        ]
        yield counter(prefix + name, about, (*names, last_label), rows)
    unpriced = [(v.labels, v.unpriced_gpu_us / 1e6) for v in series if v.unpriced_gpu_us]
    yield counter(f"{prefix}unpriced_gpu_seconds", "GPU time that had no price.", names, unpriced)
