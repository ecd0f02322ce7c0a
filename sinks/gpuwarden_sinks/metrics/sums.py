"""Running sums over the fleet, so that a scrape need not visit every device.

They are integers, so that what a node adds is exactly what it later takes away.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Final, get_args

from gpuwarden_schemas import Finding, FindingKind, NodeState, Severity, Verdict
from gpuwarden_sinks.fleet.totals import waste_cost_usd
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.waste import LIVE_CAUSES, StoppedDevices

VERDICTS: Final[tuple[Verdict, ...]] = get_args(Verdict)
# The units in one device. Any number of holders up to 16 divides it evenly.
_DEVICE: Final = 720_720
_DOLLAR: Final = 10**12

Key = tuple[str, ...]
_Holder = tuple[str, str, str, str]
"""Team, namespace, kind and name of a workload."""
_Use = tuple[Verdict, str | None]
"""A verdict, and the cause of waste if there is one."""
_Row = tuple[str, _Use, float | None, list[_Holder]]
"""Model, use, price and holders of a device."""


class Tally:
    """Devices and their hourly cost, by use. A shared device is split evenly among holders."""

    __slots__ = ("cost", "units", "unpriced")

    def __init__(self) -> None:
        self.units: dict[_Use, int] = {}
        self.unpriced: dict[_Use, int] = {}
        self.cost: dict[_Use, int] = {}

    def add(self, use: _Use, units: int, cost: int | None) -> None:
        _add(self.units, use, units)
        if cost is None:
            _add(self.unpriced, use, units)
        else:
            _add(self.cost, use, cost)

    def merge(self, other: "Tally") -> None:
        pairs = (self.units, other.units), (self.unpriced, other.unpriced), (self.cost, other.cost)
        for mine, theirs in pairs:
            for use, amount in theirs.items():
                _add(mine, use, amount)

    def devices(self, verdict: Verdict) -> float:
        return round(_of_verdict(self.units, verdict) / _DEVICE, 4)

    def unpriced_devices(self, verdict: Verdict) -> float:
        return round(_of_verdict(self.unpriced, verdict) / _DEVICE, 4)

    def wasted_devices(self, cause: str) -> float:
        return round(_of_causes(self.units, cause) / _DEVICE, 4)

    @property
    def size(self) -> int:
        return sum(self.units.values())

    @property
    def waste(self) -> tuple[int, int]:
        """What ranks workloads: the cost, then the count, of wasted devices."""
        return _of_causes(self.cost, *LIVE_CAUSES), _of_causes(self.units, *LIVE_CAUSES)

    @property
    def idle_ratio(self) -> float:
        allocated = self.size - _of_verdict(self.units, "free")
        return _of_verdict(self.units, "idle") / allocated if allocated else 0.0

    @property
    def cost_usd_per_hour(self) -> float | None:
        if self.units == self.unpriced:
            return None
        return round(sum(self.cost.values()) / _DOLLAR, 6)

    @property
    def idle_cost_usd_per_hour(self) -> float | None:
        return self._cost_of(lambda amounts: _of_verdict(amounts, "idle"))

    def waste_cost_usd_per_hour(self, cause: str) -> float | None:
        return self._cost_of(lambda amounts: _of_causes(amounts, cause))

    def _cost_of(self, part: Callable[[dict[_Use, int]], int]) -> float | None:
        units = part(self.units)
        return waste_cost_usd(
            part(self.cost) / _DOLLAR,
            any_waste=units > 0,
            any_waste_priced=units > part(self.unpriced),
            any_priced=self.units != self.unpriced,
        )


def _of_verdict(amounts: dict[_Use, int], verdict: Verdict) -> int:
    return sum(amount for use, amount in amounts.items() if use[0] == verdict)


def _of_causes(amounts: dict[_Use, int], *causes: str) -> int:
    return sum(amount for use, amount in amounts.items() if use[1] in causes)


def _add(amounts: dict[_Use, int], use: _Use, amount: int) -> None:
    if total := amounts.get(use, 0) + amount:
        amounts[use] = total
    else:
        amounts.pop(use, None)


class FleetSums:
    """A group is forgotten with its last device."""

    def __init__(self, fleet: Fleet) -> None:
        self.models: dict[Key, Tally] = {}
        self.namespaces: dict[Key, Tally] = {}
        self.teams: dict[Key, Tally] = {}
        self.workloads: dict[Key, Tally] = {}
        self.wasteful: set[Key] = set()
        self.health: Counter[str] = Counter()
        self.nodes: Counter[str] = Counter()
        self.findings: Counter[tuple[FindingKind, Severity]] = Counter()
        self._counted: dict[str, tuple[FindingKind, Severity]] = {}
        self._fleet = fleet
        self._stopped = StoppedDevices(fleet)
        for node in fleet.nodes.values():
            self._follow_node(None, node)
        for finding in fleet.open.values():
            self._follow_finding(finding)
        fleet.on_node.append(self._follow_node)
        fleet.on_finding.append(self._follow_finding)

    def fleet(self) -> Tally:
        total = Tally()
        for tally in self.models.values():
            total.merge(tally)
        return total

    def follow_victims(self) -> None:
        """Recount the nodes whose victims have changed since the last call."""
        old, new = self._stopped, StoppedDevices(self._fleet)
        self._stopped = new
        for key in old.by_node.keys() | new.by_node.keys():
            if node := self._fleet.nodes.get(key):
                self._recount(node.cluster, _rows(node, old), _rows(node, new))

    def _follow_finding(self, finding: Finding) -> None:
        if (old := self._counted.pop(finding.id, None)) is not None:
            self.findings[old] -= 1
        if finding.resolved_at_ms is None:
            self._counted[finding.id] = finding.kind, finding.severity
            self.findings[finding.kind, finding.severity] += 1

    def _follow_node(self, old: NodeState | None, new: NodeState | None) -> None:
        node = new or old
        assert node is not None
        self.nodes[_presence(old)] -= 1
        self.nodes[_presence(new)] += 1
        if (was := _health(old)) != (now := _health(new)):
            self.health.subtract(was.values())
            self.health.update(now.values())
        self._recount(node.cluster, _rows(old, self._stopped), _rows(new, self._stopped))

    def _recount(self, cluster: str, before: list[_Row], after: list[_Row]) -> None:
        # Most states are heartbeats, and most others change one device.
        if before != after:
            for row, sign in _differences(before, after):
                self._count(cluster, row, sign)

    def _count(self, cluster: str, row: _Row, sign: int) -> None:
        model, use, price, holders = row
        cost = None if price is None else round(price * _DOLLAR)
        _tally(self.models, (cluster, model), use, sign * _DEVICE, cost and sign * cost)
        for team, namespace, kind, name in holders:
            share = (
                use,
                sign * (_DEVICE // len(holders)),
                cost and sign * (cost // len(holders)),
            )
            workload = cluster, namespace, kind, name
            _tally(self.teams, (cluster, team), *share)
            _tally(self.namespaces, (cluster, namespace), *share)
            if _tally(self.workloads, workload, *share).waste[1]:
                self.wasteful.add(workload)
            else:
                self.wasteful.discard(workload)


def _tally(groups: dict[Key, Tally], key: Key, use: _Use, units: int, cost: int | None) -> Tally:
    tally = groups.get(key) or groups.setdefault(key, Tally())
    tally.add(use, units, cost)
    if not tally.units:
        del groups[key]
    return tally


def _differences(before: list[_Row], after: list[_Row]) -> Iterator[tuple[_Row, int]]:
    for position in range(max(len(before), len(after))):
        old, new = before[position : position + 1], after[position : position + 1]
        if old != new:
            yield from ((row, -1) for row in old)
            yield from ((row, 1) for row in new)


def _rows(node: NodeState | None, stopped: StoppedDevices) -> list[_Row]:
    if node is None or node.silent:
        return []
    return [
        (
            device.model,
            (device.verdict, stopped.cause(node, device)),
            device.price_usd_per_hour,
            [
                (h.team, h.workload.namespace, h.workload.kind, h.workload.name)
                for h in device.holdings
            ],
        )
        for device in node.devices
    ]


def _health(node: NodeState | None) -> dict[str, str]:
    """By UUID, so that the instances of one GPU count once."""
    return {} if node is None or node.silent else {d.uuid: d.health for d in node.devices}


def _presence(node: NodeState | None) -> str:
    if node is None or (node.facts is not None and node.facts.removed):
        return "absent"
    if node.silent:
        return "silent"
    return "absent" if node.sampled_at_ms is None else "reporting"
