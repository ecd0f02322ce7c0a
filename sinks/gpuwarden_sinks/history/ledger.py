"""The ledger as Prometheus counters, with a bounded number of series.

The totals are committed with the rows that they count, so they go on exactly after a crash.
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


class LedgerTotals(Struct, gc=False):
    """The totals of one set of labels. GPU time is in microseconds, as MIG shares are fractions."""

    labels: Labels
    seen_at_ms: int = 0
    gpu_us: dict[Verdict, int] = {}
    nano_usd: dict[Verdict, int] = {}
    unpriced_gpu_us: int = 0

    def book(self, holding: HoldingUsage, at_ms: int) -> None:
        self.seen_at_ms = max(self.seen_at_ms, at_ms)
        scale = holding.gpu_share * 1000
        for verdict, time_ms in holding.verdict_ms.items():
            self.gpu_us[verdict] = self.gpu_us.get(verdict, 0) + round(time_ms * scale)
        for verdict, cost in holding.cost_nano_usd.items():
            self.nano_usd[verdict] = self.nano_usd.get(verdict, 0) + cost
        self.unpriced_gpu_us += round(holding.unpriced_ms * scale)

    def plus(self, other: "LedgerTotals") -> "LedgerTotals":
        return LedgerTotals(
            self.labels,
            max(self.seen_at_ms, other.seen_at_ms),
            _added(self.gpu_us, other.gpu_us),
            _added(self.nano_usd, other.nano_usd),
            self.unpriced_gpu_us + other.unpriced_gpu_us,
        )


class Ledger(Struct, frozen=True):
    """Never changed in place: a scrape reads one while the next is being committed."""

    groups: tuple[LedgerTotals, ...] = ()
    workloads: tuple[LedgerTotals, ...] = ()

    def plus(self, spans: Sequence[NodeUsage], workloads_max: int) -> "Ledger":
        groups: dict[Labels, LedgerTotals] = {}
        workloads: dict[Labels, LedgerTotals] = {}
        for span in spans:
            models = {gpu.uuid: gpu.model for gpu in span.gpus}
            for holding in span.holdings:
                owner = holding.workload
                namespace = owner.namespace if owner else ""
                labels = (span.cluster, namespace, holding.team, models.get(holding.uuid, ""))
                _account(groups, labels).book(holding, span.to_ms)
                if owner:
                    labels = (span.cluster, namespace, owner.kind, owner.name)
                    _account(workloads, labels).book(holding, span.to_ms)
        now_ms = max(span.to_ms for span in spans)
        return Ledger(
            _merged(self.groups, groups.values(), GROUPS_MAX, now_ms - GROUP_KEPT_MS),
            _merged(self.workloads, workloads.values(), workloads_max, now_ms - WORKLOAD_KEPT_MS),
        )


class LedgerCollector(Collector):
    def __init__(self, ledger: Callable[[], Ledger]) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[CounterMetricFamily]:
        ledger = self._ledger()
        yield from _families("gpuwarden", ("team", "model"), ledger.groups)
        yield from _families("gpuwarden_workload", ("workload_kind", "workload"), ledger.workloads)


def _account(accounts: dict[Labels, LedgerTotals], labels: Labels) -> LedgerTotals:
    return accounts.get(labels) or accounts.setdefault(labels, LedgerTotals(labels))


def _added(a: dict[Verdict, int], b: dict[Verdict, int]) -> dict[Verdict, int]:
    return a | {verdict: a.get(verdict, 0) + amount for verdict, amount in b.items()}


def _merged(
    held: Iterable[LedgerTotals], new: Iterable[LedgerTotals], most: int, horizon_ms: int
) -> tuple[LedgerTotals, ...]:
    """Add up accounts. Places that quiet ones give up go to the largest newcomers."""
    changes = {account.labels: account for account in new}
    accounts = {
        account.labels: account
        for account in held
        if account.seen_at_ms >= horizon_ms or account.labels in changes or _is_rest(account)
    }
    places = most - sum(not _is_rest(account) for account in accounts.values())
    for change in sorted(changes.values(), key=lambda account: -sum(account.gpu_us.values())):
        labels = change.labels
        if labels not in accounts:
            if places <= 0:
                labels = (labels[0], OTHER, OTHER, OTHER)
            places -= 1
        accounts[labels] = _account(accounts, labels).plus(change)
    return tuple(accounts.values())


def _is_rest(account: LedgerTotals) -> bool:
    return account.labels[1:] == (OTHER, OTHER, OTHER)


def _families(
    prefix: str, own_labels: tuple[str, str], accounts: Iterable[LedgerTotals]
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
    for account in accounts:
        for verdict, gpu_us in account.gpu_us.items():
            seconds.add_metric((*account.labels, verdict), gpu_us / 1e6)
        for verdict, nano_usd in account.nano_usd.items():
            dollars.add_metric((*account.labels, verdict), nano_usd / 1e9)
        if account.unpriced_gpu_us:
            unpriced.add_metric(account.labels, account.unpriced_gpu_us / 1e6)
    return seconds, dollars, unpriced
