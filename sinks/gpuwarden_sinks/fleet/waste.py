"""Gives each wasted second one cause. History, the replay report and the live figures share this.

Time in which a device was an incident's victim is `hardware`, whatever its verdict was.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.waste import HARDWARE, NEVER_USED, WASTE_CAUSES
from gpuwarden_schemas import DeviceState, HoldingUsage, Incident, NodeState
from gpuwarden_sinks.fleet.incident_index import device_name
from gpuwarden_sinks.fleet.view import Fleet

HOLDER_CAUSES: Final = tuple(cause for cause in WASTE_CAUSES if cause != HARDWARE)
"""The causes that a device's holder answers for."""
LIVE_CAUSES: Final = tuple(cause for cause in WASTE_CAUSES if cause != NEVER_USED)
"""The causes that are known while they last, and so have an hourly cost."""
HELD_VERDICTS: Final = ("stalled", "idle", "unknown", "warming", "busy")
"""Usage does not say when in a span each verdict held, so a stop takes their time in this order."""


class Amount(NamedTuple):
    """Device time, and the cost of the part that has a price."""

    ms: int = 0
    nano_usd: int = 0

    def gpu_us(self, gpu_share: float) -> int:
        """Return the GPU time, in a unit fine enough for a MIG instance's."""
        return round(self.ms * gpu_share * 1000)

    def minus(self, other: "Amount") -> "Amount":
        return Amount(self.ms - other.ms, self.nano_usd - other.nano_usd)

    def part(self, most_ms: int) -> "Amount":
        if most_ms >= self.ms:
            return self
        return Amount(most_ms, self.nano_usd * most_ms // self.ms)


class Stop(NamedTuple):
    """The time in which an incident kept one holder's device from working."""

    incident: str
    cluster: str
    node: str
    device: str
    namespace: str
    holder_name: str
    from_ms: int
    to_ms: int | None


def stops_of(incident: Incident) -> Iterator[Stop]:
    for victim in incident.victims:
        holder = victim.holder.namespace, victim.holder.name
        span = victim.from_ms, incident.resolved_at_ms if victim.to_ms is None else victim.to_ms
        for device in victim.devices:
            yield Stop(incident.id, incident.cluster, victim.node, device, *holder, *span)


def booked_in(usage: HoldingUsage) -> dict[str, Amount]:
    """Return what the engine booked, by verdict and by the causes that it knew only afterwards."""
    times = [*usage.verdict_ms.items(), *usage.reclassified_ms.items()]
    costs = dict([*usage.cost_nano_usd.items(), *usage.reclassified_nano_usd.items()])
    return {name: Amount(ms, costs.get(name, 0)) for name, ms in times}


def taken_by_hardware(
    booked: Mapping[str, Amount],
    sharers: int,
    from_ms: int,
    to_ms: int,
    stops: Iterable[tuple[int, int | None]],
) -> dict[str, Amount]:
    """Return a usage row's `hardware` time, and what that takes from each of HOLDER_CAUSES.

    `stops` are the starts and ends of those of the row's holder and device, and may overlap.
    """
    ordered = sorted((start, to_ms if end is None else min(end, to_ms)) for start, end in stops)

    def lost_since(at_ms: int) -> int:
        lost_ms = 0
        for start, end in ordered:
            lost_ms += max(0, end - max(start, at_ms))
            at_ms = max(at_ms, end)
        return lost_ms // max(1, sharers)

    taken, left_ms = {}, lost_since(from_ms)
    for verdict in HELD_VERDICTS:
        taken[verdict] = booked.get(verdict, Amount()).part(left_ms)
        left_ms -= taken[verdict].ms
    hardware = Amount(*map(sum, zip(*taken.values(), strict=True)))
    # This is a holder's whole life, up to a span ago. Earlier rows have what hardware took of it.
    unused = booked.get(NEVER_USED, Amount())
    taken[NEVER_USED] = unused.part(lost_since(from_ms - USAGE_SPAN_MS - unused.ms * sharers))
    return {cause: taken[cause] for cause in HOLDER_CAUSES} | {HARDWARE: hardware}


def waste_moved(taken: Mapping[str, Amount]) -> dict[str, Amount]:
    """Return the change in each cause, given what `taken_by_hardware` returned."""
    return {
        cause: amount if cause == HARDWARE else Amount().minus(amount)
        for cause, amount in taken.items()
    }


def verdict_cause(device: DeviceState) -> str | None:
    """Return why a device is wasted now, if it is no incident's victim."""
    return device.verdict if device.verdict in WASTE_CAUSES else None


class StoppedDevices:
    """The victims of the open incidents, at one moment."""

    def __init__(self, fleet: Fleet) -> None:
        self.by_node: dict[str, dict[str, int]] = {}
        """When each device stopped."""
        for incident in fleet.incidents.values():
            for stop in stops_of(incident):
                if stop.to_ms is None:
                    devices = self.by_node.setdefault(f"{stop.cluster}/{stop.node}", {})
                    devices[stop.device] = stop.from_ms

    def since_ms(self, node: NodeState, device: DeviceState) -> int | None:
        stopped = self.by_node.get(node.key) if self.by_node and device.holdings else None
        return stopped.get(device_name(device.uuid, device.instance)) if stopped else None

    def cause(self, node: NodeState, device: DeviceState) -> str | None:
        """Return why a device is wasted now, if it is."""
        return verdict_cause(device) if self.since_ms(node, device) is None else HARDWARE
