"""Sums usage by workload, namespace, team and model."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Final

import msgspec

from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.text import rfc3339, workload_label
from gpuwarden_common.times import HOUR_MS
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import (
    DeviceState,
    Holder,
    HoldingUsage,
    Incident,
    NodeState,
    NodeUsage,
    Verdict,
    Workload,
)
from gpuwarden_sinks.backtest.report_models import Waste, WastePeriod, WasteRow
from gpuwarden_sinks.fleet.incident_index import device_name
from gpuwarden_sinks.fleet.totals import WasteSum, waste_cost_usd
from gpuwarden_sinks.fleet.waste import (
    Amount,
    Stop,
    booked_in,
    stops_of,
    taken_by_hardware,
    waste_moved,
)

# A victim is known some minutes after it stopped, so usage waits this long for its incidents.
_SETTLED_AFTER_MS: Final = 2 * HOUR_MS
_PERIODS_MAX: Final = 60
_PERIODS_MS: Final = (USAGE_SPAN_MS, *(int(h * HOUR_MS) for h in (0.25, 1, 3, 6, 24, 7 * 24)))

# Kubernetes makes random suffixes from these characters alone, so that they never spell a word.
_RANDOM: Final = "[bcdfghjklmnpqrstvwxz2456789]"
_SUFFIX: Final = re.compile(rf"(?:(?:-{_RANDOM}{{6,10}}|-\d+)?-{_RANDOM}{{5}}|-\d{{1,4}})$")


@lru_cache(4096)
def name_stem(pod: str) -> str:
    """Return a pod's name without the suffix of a Deployment, Job, CronJob or StatefulSet."""
    return _SUFFIX.sub("", pod) or pod


@dataclass
class UsageSum:
    """GPU time and money, by verdict and by cause of waste."""

    gpu_ms: defaultdict[Verdict, float] = field(default_factory=lambda: defaultdict(float))
    nano_usd: Counter[Verdict] = field(default_factory=Counter)
    waste_gpu_us: Counter[str] = field(default_factory=Counter)
    waste_nano_usd: Counter[str] = field(default_factory=Counter)
    unpriced_gpu_ms: float = 0
    activity_sum: float = 0
    activity_ms: float = 0
    holders: set[tuple[str, str]] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    idle_at_end: set[tuple[str, str, int | None]] = field(default_factory=set)

    def add(self, usage: HoldingUsage, model: str) -> None:
        """Add all but the waste, which `add_waste` takes."""
        for verdict, span_ms in usage.verdict_ms.items():
            self.gpu_ms[verdict] += span_ms * usage.gpu_share
            if usage.activity_ratio is not None:
                self.activity_sum += usage.activity_ratio * span_ms * usage.gpu_share
                self.activity_ms += span_ms * usage.gpu_share
        for verdict, nano_usd in usage.cost_nano_usd.items():
            self.nano_usd[verdict] += nano_usd
        self.unpriced_gpu_ms += usage.unpriced_ms * usage.gpu_share
        if usage.holder:
            self.holders.add((usage.holder.namespace, usage.holder.name))
        if model:
            self.models.add(model)

    def add_waste(self, amounts: Mapping[str, Amount], gpu_share: float) -> None:
        for cause in amounts.keys() & WASTE_CAUSES:
            self.waste_gpu_us[cause] += amounts[cause].gpu_us(gpu_share)
            self.waste_nano_usd[cause] += amounts[cause].nano_usd

    def waste(self, *causes: str) -> WasteSum:
        gpu_us = sum(self.waste_gpu_us[cause] for cause in causes)
        nano_usd = sum(self.waste_nano_usd[cause] for cause in causes)
        return WasteSum.of(gpu_us / 1000, nano_usd, any_priced=bool(self.nano_usd))

    def hours(self, *verdicts: Verdict) -> float:
        return round(sum(self.gpu_ms.get(verdict, 0) for verdict in verdicts) / HOUR_MS, 6)

    @property
    def held_hours(self) -> float:
        return self.hours(*(verdict for verdict in self.gpu_ms if verdict != "free"))

    @property
    def unpriced_hours(self) -> float:
        return round(self.unpriced_gpu_ms / HOUR_MS, 6)

    @property
    def cost_usd(self) -> float | None:
        return round(self.nano_usd.total() / 1e9, 6) if self.nano_usd else None

    @property
    def idle_cost_usd(self) -> float | None:
        return waste_cost_usd(
            self.nano_usd["idle"] / 1e9,
            any_waste=bool(self.gpu_ms.get("idle")),
            any_waste_priced="idle" in self.nano_usd,
            any_priced=bool(self.nano_usd),
        )

    def row(self, name: str) -> WasteRow:
        activity = self.activity_sum / self.activity_ms if self.activity_ms else None
        waste = self.waste(*WASTE_CAUSES)
        return WasteRow(
            name=name,
            holders=len(self.holders),
            models=sorted(self.models),
            held_gpu_hours=self.held_hours,
            waste_gpu_hours=waste.gpu_hours,
            waste_cost_usd=waste.cost_usd,
            waste_by_cause={cause: self.waste(cause) for cause in WASTE_CAUSES},
            idle_gpu_hours=self.hours("idle"),
            stalled_gpu_hours=self.hours("stalled"),
            unpriced_gpu_hours=self.unpriced_hours,
            cost_usd=self.cost_usd,
            idle_cost_usd=self.idle_cost_usd,
            activity_ratio=None if activity is None else round(activity, 6),
            idle_devices_at_end=len(self.idle_at_end),
        )


class WasteAccumulator:
    """Takes usage and incidents. Where nothing names a pod's owner, replicas are found by name."""

    def __init__(self) -> None:
        self.total = UsageSum()
        self.nodes: set[str] = set()
        self.gpus: set[tuple[str, str]] = set()
        self._clusters: set[str] = set()
        self._workloads: defaultdict[tuple[str, str, bool], UsageSum] = defaultdict(UsageSum)
        self._namespaces: defaultdict[str, UsageSum] = defaultdict(UsageSum)
        self._teams: defaultdict[str, UsageSum] = defaultdict(UsageSum)
        self._models: defaultdict[str, UsageSum] = defaultdict(UsageSum)
        self._spans: defaultdict[int, UsageSum] = defaultdict(UsageSum)
        """Waste only, by the number of its usage span."""
        self._stops: dict[str, dict[str, list[Stop]]] = {}
        """By node and incident."""
        self._unsettled: deque[tuple[int, str, bool, bytes]] = deque()

    def add(self, usage: NodeUsage, owners_known: bool) -> None:
        self._see(usage.cluster, usage.key, (gpu.uuid for gpu in usage.gpus))
        span = self._spans[usage.from_ms // USAGE_SPAN_MS]
        for holding, model, all_sums in self._sums_of(usage, owners_known):
            for sums in all_sums:
                sums.add(holding, model)
            booked = booked_in(holding)
            for sums in (span, *all_sums):
                sums.add_waste(booked, holding.gpu_share)
        # Encoded, it takes a fraction of the memory.
        self._unsettled.append(
            (usage.to_ms, usage.key, owners_known, msgspec.msgpack.encode(usage))
        )
        while self._unsettled[0][0] < usage.to_ms - _SETTLED_AFTER_MS:
            self._book_hardware()

    def add_incident(self, incident: Incident) -> None:
        for by_incident in self._stops.values():
            by_incident.pop(incident.id, None)
        for stop in stops_of(incident):
            by_incident = self._stops.setdefault(f"{stop.cluster}/{stop.node}", {})
            by_incident.setdefault(incident.id, []).append(stop)

    def close(self, devices: Iterable[tuple[NodeState, DeviceState]]) -> Waste:
        """Return the sums, given the devices as they are at the end."""
        while self._unsettled:
            self._book_hardware()
        for node, device in devices:
            self._see(node.cluster, node.key, [device.uuid])
            for holding in device.holdings if device.verdict == "idle" else ():
                owner = self._workload(node.cluster, holding.workload, node.facts is not None)
                for sums in (owner, *self._groups(holding.holder, holding.team, device.model)):
                    sums.idle_at_end.add((node.key, device.uuid, device.instance))
        workloads = self._workloads.items()
        return Waste(
            owners_guessed=any(key[2] and len(sums.holders) > 1 for key, sums in workloads),
            by_workload=_ranked((self._label(*key, sums), sums) for key, sums in workloads),
            by_namespace=_ranked(self._namespaces.items()),
            by_team=_ranked(self._teams.items()),
            by_model=_ranked(self._models.items()),
            over_time=self._over_time() if self._spans else [],
        )

    def _over_time(self) -> list[WastePeriod]:
        first_ms, last_ms = (pick(self._spans) * USAGE_SPAN_MS for pick in (min, max))
        fitting = (ms for ms in _PERIODS_MS if last_ms // ms - first_ms // ms < _PERIODS_MAX)
        period_ms = next(fitting, _PERIODS_MS[-1])
        # The whole span's prices decide whether a period without waste cost 0 or is unpriced.
        periods = {
            number: UsageSum(nano_usd=self.total.nano_usd)
            for number in range(first_ms // period_ms, last_ms // period_ms + 1)
        }
        for number, span in self._spans.items():
            sums = periods[number * USAGE_SPAN_MS // period_ms]
            sums.waste_gpu_us.update(span.waste_gpu_us)
            sums.waste_nano_usd.update(span.waste_nano_usd)
        return [
            WastePeriod(
                started_at=rfc3339(number * period_ms),
                ended_at=rfc3339((number + 1) * period_ms),
                seconds=period_ms // 1000,
                waste=sums.waste(*WASTE_CAUSES),
                waste_by_cause={cause: sums.waste(cause) for cause in WASTE_CAUSES},
            )
            for number, sums in periods.items()
        ]

    def _book_hardware(self) -> None:
        """Book the victims' time in the oldest usage that waits."""
        _, node_key, owners_known, encoded = self._unsettled.popleft()
        if node_key not in self._stops:
            return
        usage = msgspec.msgpack.decode(encoded, type=NodeUsage)
        stops = [stop for each in self._stops[node_key].values() for stop in each]
        for holding, _, all_sums in self._sums_of(usage, owners_known):
            if holder := holding.holder:
                own = device_name(holding.uuid, holding.instance), holder.namespace, holder.name
                times = [
                    (s.from_ms, s.to_ms)
                    for s in stops
                    if (s.device, s.namespace, s.holder_name) == own
                ]
                taken = taken_by_hardware(
                    booked_in(holding), holding.sharers, usage.from_ms, usage.to_ms, times
                )
                for sums in (*all_sums, self._spans[usage.from_ms // USAGE_SPAN_MS]):
                    sums.add_waste(waste_moved(taken), holding.gpu_share)

    def _sums_of(
        self, usage: NodeUsage, owners_known: bool
    ) -> Iterator[tuple[HoldingUsage, str, list[UsageSum]]]:
        """Yield each holding with its model, and the sums that it belongs to."""
        models = {gpu.uuid: gpu.model for gpu in usage.gpus}
        for holding in usage.holdings:
            model, sums = models.get(holding.uuid, ""), [self.total]
            if holding.holder and holding.workload:
                sums.append(self._workload(usage.cluster, holding.workload, owners_known))
                sums += self._groups(holding.holder, holding.team, model)
            yield holding, model, sums

    def _see(self, cluster: str, node_key: str, uuids: Iterable[str]) -> None:
        self._clusters.add(cluster)
        self.nodes.add(node_key)
        self.gpus.update((node_key, uuid) for uuid in uuids)

    def _workload(self, cluster: str, workload: Workload, owners_known: bool) -> UsageSum:
        if workload.kind == "Pod" and not owners_known:
            stem = f"{workload.namespace}/{name_stem(workload.name)}".removeprefix("/")
            return self._workloads[cluster, stem, True]
        return self._workloads[cluster, workload_label(workload), False]

    def _groups(self, holder: Holder, team: str, model: str) -> list[UsageSum]:
        return [self._namespaces[holder.namespace], self._teams[team], self._models[model]]

    def _label(self, cluster: str, name: str, guessed: bool, sums: UsageSum) -> str:
        if guessed and len(sums.holders) == 1:
            ((namespace, pod),) = sums.holders
            name = workload_label(Workload(kind="Pod", namespace=namespace, name=pod))
        elif guessed:
            name = f"Pods {name}-*"
        return f"{name} in {cluster}" if len(self._clusters) > 1 else name


def _ranked(groups: Iterable[tuple[str, UsageSum]]) -> list[WasteRow]:
    rows = [sums.row(name) for name, sums in groups]
    # Rank by cost only if every row has one. Otherwise large unpriced waste would sort last.
    by_cost = all(row.waste_cost_usd is not None for row in rows)
    return sorted(
        rows,
        key=lambda row: (
            -(row.waste_cost_usd or 0) * by_cost,
            -row.waste_gpu_hours,
            -row.held_gpu_hours,
            row.name,
        ),
    )
