"""Running sums over the fleet, so that a scrape need not visit every device.

They are integers, so that what a node adds is exactly what it later takes away.
"""

from collections import Counter
from collections.abc import Iterator

from gpuwarden_schemas import Finding, FindingKind, NodeState, Severity
from gpuwarden_sinks.fleet.totals import DEVICE, DOLLAR, Tally, Use
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.waste import StoppedDevices

Key = tuple[str, ...]
_Holder = tuple[str, str, str, str]
"""Team, namespace, kind and name of a workload."""
_Row = tuple[str, Use, float | None, list[_Holder]]
"""Model, use, price and holders of a device."""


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
        fleet.on_node_changed.append(self._follow_node)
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
        # Most changes are to one device.
        if before != after:
            for row, sign in _differences(before, after):
                self._count(cluster, row, sign)

    def _count(self, cluster: str, row: _Row, sign: int) -> None:
        model, use, price, holders = row
        cost = None if price is None else round(price * DOLLAR)
        _tally(self.models, (cluster, model), use, sign * DEVICE, cost and sign * cost)
        for team, namespace, kind, name in holders:
            share = (
                use,
                sign * (DEVICE // len(holders)),
                cost and sign * (cost // len(holders)),
            )
            workload = cluster, namespace, kind, name
            _tally(self.teams, (cluster, team), *share)
            _tally(self.namespaces, (cluster, namespace), *share)
            if _tally(self.workloads, workload, *share).waste[1]:
                self.wasteful.add(workload)
            else:
                self.wasteful.discard(workload)


def _tally(groups: dict[Key, Tally], key: Key, use: Use, units: int, cost: int | None) -> Tally:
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
