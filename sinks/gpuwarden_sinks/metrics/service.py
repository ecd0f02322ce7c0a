"""The fleet's figures on /metrics. What is unknown has no series."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Final, get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuwarden_common.metric_families import gauge
from gpuwarden_schemas import FindingKind, Health, Severity, Verdict
from gpuwarden_sinks.fleet.totals import Tally
from gpuwarden_sinks.fleet.waste import LIVE_CAUSES
from gpuwarden_sinks.metrics.devices import device_metrics
from gpuwarden_sinks.metrics.settings import MetricSettings
from gpuwarden_sinks.metrics.sums import FleetSums, Key
from gpuwarden_sinks.server.service import ServerContext, Service

OTHERS: Final = "(other)"
VERDICTS: Final[tuple[Verdict, ...]] = get_args(Verdict)
_HELD: Final = [verdict for verdict in VERDICTS if verdict != "free"]


class FleetMetrics(Service, Collector):
    name = "metrics"

    def __init__(self, context: ServerContext, settings: MetricSettings) -> None:
        fleet = context.fleet
        self._fleet = fleet
        self._settings = settings
        self._sums = FleetSums(fleet)
        self._has_caught_up = False
        context.registry.register(self)

    async def run(self) -> None:
        while not self._fleet.caught_up:
            await asyncio.sleep(0.1)
        self._has_caught_up = True

    def describe(self) -> Iterator[Metric]:
        """Yield every family, also those that have no series now."""
        yield self._caught_up()
        yield from self._figures()

    def collect(self) -> Iterator[Metric]:
        self._has_caught_up |= self._fleet.caught_up
        yield self._caught_up()
        # A partly loaded view would look like a fleet that shrank.
        if self._has_caught_up:
            yield from (family for family in self._figures() if family.samples)

    def _caught_up(self) -> Metric:
        about = "1 if the server has caught up. At 0, it sends nothing and its figures are old."
        return gauge("fleet_caught_up", about, [], [((), self._fleet.caught_up)])

    def _figures(self) -> Iterator[Metric]:
        sums, settings = self._sums, self._settings
        sums.follow_victims()
        total = sums.fleet()
        yield from _tallies("", [], {(): total}, VERDICTS)
        yield gauge(
            "wasted_devices",
            "Held devices that are wasted now. Each has one cause, so the sum is the total.",
            ["cause"],
            [((cause,), total.wasted_devices(cause)) for cause in LIVE_CAUSES],
        )
        yield gauge(
            "idle_ratio",
            "The share of allocated devices that are idle.",
            [],
            [((), total.idle_ratio)],
        )
        yield gauge(
            "unpriced_devices",
            "Devices without a price, which every cost leaves out.",
            ["verdict"],
            [((verdict,), total.unpriced_devices(verdict)) for verdict in VERDICTS],
        )
        groups = {"model": sums.models, "namespace": sums.namespaces, "team": sums.teams}
        for name, tallies in groups.items():
            verdicts = VERDICTS if name == "model" else _HELD
            yield from _tallies(
                name, ["cluster", name], _capped(tallies, settings.groups_max), verdicts
            )
        top = heapq.nlargest(
            settings.workloads_max, sums.wasteful, key=lambda key: (sums.workloads[key].waste, key)
        )
        labels = ["cluster", "namespace", "workload_kind", "workload"]
        yield from _tallies("workload", labels, {key: sums.workloads[key] for key in top}, _HELD)
        yield from self._health_and_findings()
        yield from device_metrics(self._fleet, settings.devices_max)

    def _health_and_findings(self) -> Iterator[Metric]:
        sums = self._sums
        yield gauge(
            "gpus",
            "Physical GPUs, by health.",
            ["health"],
            [((health,), sums.health[health]) for health in get_args(Health)],
        )
        yield gauge(
            "nodes",
            "Nodes that are reporting or silent. Those known to be removed are neither.",
            ["state"],
            [((state,), sums.nodes[state]) for state in ("reporting", "silent")],
        )
        cases = product(get_args(FindingKind), get_args(Severity))
        yield gauge(
            "findings",
            "Open findings.",
            ["kind", "severity"],
            [(case, sums.findings[case]) for case in cases],
        )
        incidents = self._fleet.incidents.values()
        severities = Counter(each.severity for each in incidents if each.resolved_at_ms is None)
        yield gauge(
            "incidents",
            "Open incidents.",
            ["severity"],
            [((severity,), severities[severity]) for severity in get_args(Severity)],
        )
        newest_ms = max((node.sampled_at_ms or 0 for node in self._fleet.nodes.values()), default=0)
        yield gauge(
            "newest_sample_age_seconds",
            "Age of the newest sample in the view. State comes once a minute, so 70 is normal.",
            [],
            [((), max(self._fleet.now_ms() - newest_ms, 0) / 1000 if newest_ms else None)],
        )


def _tallies(
    group: str, labels: Sequence[str], tallies: Mapping[Key, Tally], verdicts: Sequence[Verdict]
) -> Iterator[Metric]:
    prefix, scope = (f"{group}_", f", by {group}") if group else ("", "")
    rows = tallies.items()
    yield gauge(
        f"{prefix}devices",
        f"GPUs and MIG instances with each verdict{scope}.",
        [*labels, "verdict"],
        [((*key, verdict), tally.devices(verdict)) for key, tally in rows for verdict in verdicts],
    )
    yield gauge(
        f"{prefix}cost_usd_per_hour",
        f"Hourly cost of the devices that have a price{scope}.",
        labels,
        [(key, tally.cost_usd_per_hour) for key, tally in rows],
    )
    yield gauge(
        f"{prefix}waste_cost_usd_per_hour",
        f"Hourly cost of the wasted devices that have a price{scope}. The causes add up.",
        [*labels, "cause"],
        [
            ((*key, cause), tally.waste_cost_usd_per_hour(cause))
            for key, tally in rows
            for cause in LIVE_CAUSES
        ],
    )
    yield gauge(
        f"{prefix}idle_cost_usd_per_hour",
        f"Hourly cost of the idle devices that have a price{scope}.",
        labels,
        [(key, tally.idle_cost_usd_per_hour) for key, tally in rows],
    )


def _capped(tallies: Mapping[Key, Tally], count_max: int) -> Mapping[Key, Tally]:
    """Keep the largest groups, and sum the rest of each cluster, so that totals stay right."""
    if len(tallies) <= count_max:
        return tallies
    largest = set(heapq.nlargest(count_max, tallies, key=lambda key: (tallies[key].size, key)))
    capped: dict[Key, Tally] = {}
    for key, tally in tallies.items():
        capped.setdefault(key if key in largest else (key[0], OTHERS), Tally()).merge(tally)
    return capped
