"""A summary of the fleet, computed once for all requests that arrive at about the same time."""

import asyncio
import sys
import time
from collections import Counter
from functools import cached_property
from typing import Final, get_args

from gpuwarden_common.findings import HEALTH_RANK
from gpuwarden_schemas import DeviceState, Health, Holding, NodeState, Severity, Verdict
from gpuwarden_sinks.actions.freshness import is_fresh
from gpuwarden_sinks.api.evidence import began_ms
from gpuwarden_sinks.api.findings import grouped, page_of
from gpuwarden_sinks.api.models import (
    FindingGroup,
    Findings,
    FleetMap,
    Offender,
    ServerState,
    Status,
    Tile,
    UnhealthyGpu,
)
from gpuwarden_sinks.fleet.links import workload_page
from gpuwarden_sinks.fleet.totals import Likeness, WasteRate, likeness, summed, totals
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.waste import StoppedDevices
from gpuwarden_sinks.server.yielding import cooperatively

MAP_NODES_MAX: Final = 1500

# A larger fleet's summary is cached for longer, so it takes the same share of a core at any size.
_NODES_PER_SECOND_OF_REUSE: Final = 500

_WorkloadKey = tuple[str, str, str, str]


def unhealthy_gpus(node: NodeState) -> list[UnhealthyGpu]:
    """Return the node's physical GPUs that are not OK."""
    by_uuid = {device.uuid: device for device in node.devices if device.health != "OK"}
    return [
        UnhealthyGpu(node.cluster, node.node, d.uuid, d.index, d.model, d.health, d.health_reasons)
        for d in by_uuid.values()
    ]


class FleetSummary:
    """The fleet's counts, map, offenders and findings at one moment."""

    def __init__(self) -> None:
        self._tiles: list[Tile] = []
        self._verdicts: Counter[Verdict] = Counter()
        self._physical_gpus = 0
        self._unhealthy: list[UnhealthyGpu] = []
        self._devices_held: Counter[_WorkloadKey] = Counter()
        self._offenders: dict[_WorkloadKey, Offender] = {}
        self._severities: Counter[Severity] = Counter()
        self._groups: list[FindingGroup] = []
        self._stale_nodes = 0
        self._totals = totals(())

    async def take(self, fleet: Fleet) -> None:
        alike: Counter[Likeness] = Counter()
        stopped, now_ms = StoppedDevices(fleet), fleet.now_ms()
        async for node in cooperatively(fleet.nodes.values()):
            if node.devices and not (node.facts and node.facts.removed):
                self._tiles.append(_tile(node))
            if not node.silent:
                alike.update(map(likeness, node.devices, self._count(node, stopped)))
                self._stale_nodes += bool(node.devices) and not is_fresh(node, now_ms)
        self._totals = summed(alike)
        for key, offender in self._offenders.items():
            offender.devices = self._devices_held[key]
        self._devices_held.clear()
        self._unhealthy.sort(key=lambda gpu: (-HEALTH_RANK[gpu.health], gpu.node, gpu.uuid))
        self._severities.update(finding.severity for finding in fleet.open.values())
        self._groups = (await grouped(fleet.open.values(), sys.maxsize)).groups

    def status(self, server: ServerState, limit: int, offset: int = 0) -> Status:
        ranked = sorted(
            self._offenders.values(),
            key=lambda o: (-(o.waste_cost_usd_per_hour or 0), -o.wasted, o.wasted_since_ms),
        )
        offenders, offenders_omitted = page_of(ranked, limit, offset)
        sick, sick_omitted = page_of(self._unhealthy, limit, offset)
        groups = Counter(group.finding.severity for group in self._groups)
        health = Counter(gpu.health for gpu in self._unhealthy)
        health["OK"] = self._physical_gpus - len(self._unhealthy)
        return Status(
            server=server,
            clusters=sorted({tile.cluster for tile in self._tiles}),
            nodes=len(self._tiles),
            silent_nodes=sum(tile.silent for tile in self._tiles),
            totals=self._totals,
            verdicts={verdict: self._verdicts[verdict] for verdict in get_args(Verdict)},
            health={state: health[state] for state in get_args(Health)},
            severities={severity: self._severities[severity] for severity in get_args(Severity)},
            offenders=offenders,
            offenders_omitted=offenders_omitted,
            sick=sick,
            sick_omitted=sick_omitted,
            findings=self.findings(limit, offset),
            stale_nodes=self._stale_nodes,
            group_severities={severity: groups[severity] for severity in get_args(Severity)},
        )

    def findings(self, limit: int, offset: int) -> Findings:
        return Findings(*page_of(self._groups, limit, offset))

    @cached_property
    def fleet_map(self) -> FleetMap:
        """Every node, or in a large fleet those that need attention most."""
        tiles = self._tiles
        if len(tiles) > MAP_NODES_MAX:
            tiles = sorted(tiles, key=_urgency, reverse=True)[:MAP_NODES_MAX]
        ordered = sorted(tiles, key=lambda tile: (tile.cluster, tile.node))
        return FleetMap(ordered, len(self._tiles) - len(ordered))

    def _count(self, node: NodeState, stopped: StoppedDevices) -> list[str | None]:
        """Count a node, and return each device's cause of waste."""
        self._physical_gpus += len({device.uuid for device in node.devices})
        self._unhealthy += unhealthy_gpus(node)
        causes = [stopped.cause(node, device) for device in node.devices]
        for device, cause in zip(node.devices, causes, strict=True):
            self._verdicts[device.verdict] += 1
            # Two pods of one workload may share a device, which then counts once.
            for key, holding in {_key(node, h): h for h in device.holdings}.items():
                self._devices_held[key] += 1
                if cause:
                    self._count_waste(node, device, holding, cause, stopped.since_ms(node, device))
        return causes

    def _count_waste(
        self,
        node: NodeState,
        device: DeviceState,
        holding: Holding,
        cause: str,
        stopped_ms: int | None,
    ) -> None:
        key, judged_ms = _key(node, holding), max(holding.since_ms, began_ms(device))
        since_ms = judged_ms if stopped_ms is None else stopped_ms
        if (offender := self._offenders.get(key)) is None:
            page = workload_page(node.cluster, holding.workload)
            offender = self._offenders[key] = Offender(
                node.cluster, holding.workload, holding.team, device.model, page, since_ms
            )
            offender.wasted_since_ms = since_ms
        cost = device.price_usd_per_hour
        if cost is not None:
            cost *= sum(_key(node, h) == key for h in device.holdings) / len(device.holdings)
        offender.wasted += 1
        offender.wasted_since_ms = min(offender.wasted_since_ms, since_ms)
        offender.waste_cost_usd_per_hour = _plus(offender.waste_cost_usd_per_hour, cost)
        rate = offender.waste_by_cause.setdefault(cause, WasteRate())
        rate.devices += 1
        rate.cost_usd_per_hour = _plus(rate.cost_usd_per_hour, cost)
        if device.verdict == "idle":
            earlier_ms = offender.idle_since_ms if offender.idle else judged_ms
            offender.idle += 1
            offender.idle_since_ms = min(earlier_ms, judged_ms)
            offender.idle_cost_usd_per_hour = _plus(offender.idle_cost_usd_per_hour, cost)
        elif not offender.idle:
            offender.idle_since_ms = offender.wasted_since_ms


class Summarizer:
    """Computes the summary on demand, and caches it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lock = asyncio.Lock()
        self._summary = FleetSummary()
        self._expires_at = 0.0

    async def latest(self) -> FleetSummary:
        async with self._lock:
            if time.monotonic() >= self._expires_at:
                caught_up, summary = self._fleet.caught_up, FleetSummary()
                await summary.take(self._fleet)
                reuse_seconds = len(self._fleet.nodes) // _NODES_PER_SECOND_OF_REUSE
                # A view that was behind must not be served once the server says it has caught up.
                self._summary = summary
                self._expires_at = time.monotonic() + (reuse_seconds if caught_up else 0)
            return self._summary


def _plus(total: float | None, cost: float | None) -> float | None:
    return total if cost is None else round((total or 0) + cost, 6)


def _key(node: NodeState, holding: Holding) -> _WorkloadKey:
    workload = holding.workload
    return node.cluster, workload.namespace, workload.kind, workload.name


def _tile(node: NodeState) -> Tile:
    verdicts = [device.verdict for device in node.devices]
    health = [device.health for device in node.devices]
    return Tile(node.cluster, node.node, node.devices[0].model, node.silent, verdicts, health)


def _urgency(tile: Tile) -> tuple[int, bool, int]:
    wasted = tile.verdicts.count("idle") + tile.verdicts.count("stalled")
    return max(map(HEALTH_RANK.__getitem__, tile.health)), tile.silent, wasted
