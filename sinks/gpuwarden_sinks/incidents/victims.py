"""Decides which devices a fault keeps from working, and from when to when."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from gpuwarden_schemas import DeviceState, Fault, Holder, Incident, NodeState, Victim, Workload
from gpuwarden_sinks.fleet.incident_index import device_name
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import Held, held_on
from gpuwarden_sinks.incidents.jobs import REPLICATED_KINDS, Jobs, job_key
from gpuwarden_sinks.incidents.records import node_key

# Some faults take minutes to recognize, and a job takes a step or two to notice a dead rank.
TOGETHER_MS: Final = 300_000
_FOLLOWING_MS: Final = 900_000
"""Once the faulty GPU has stopped, the others may still work off what is queued, or a timeout."""
_LATELY_MS: Final = 120_000
OPEN_END_MS: Final = 2**62

_Place = tuple[str, str, str, str]
"""A node, a device, and a holder's namespace and name. Its uid may become known later."""


def was_working(held: Held) -> bool:
    """Whether the device was at work in its node's last sample."""
    active_ms = held.device.last_active_at_ms
    return (
        held.device.stopped_since_ms is None
        and active_ms is not None
        and active_ms >= (held.node.sampled_at_ms or 0) - _LATELY_MS
    )


class VictimFinder:
    """Make one for each step. It remembers which devices some incident already counts."""

    def __init__(self, fleet: Fleet, jobs: Jobs) -> None:
        self._fleet = fleet
        self._jobs = jobs
        self._unclaimed: dict[tuple[str, str, str], list[tuple[int, int, Held]]] = {}

    def end(self, incident: Incident) -> tuple[Victim, ...]:
        """Return the victims, with an end for those that work again or were released."""
        victims: list[Victim] = []
        for victim in incident.victims:
            if victim.to_ms is not None:
                victims.append(victim)
                continue
            node = self._fleet.nodes.get(f"{incident.cluster}/{victim.node}")
            devices = {device_name(d.uuid, d.instance): d for d in node.devices} if node else {}
            ends: defaultdict[int | None, list[str]] = defaultdict(list)
            for name in victim.devices:
                ends[self._end_ms(incident, victim, node, devices.get(name))].append(name)
            victims += (part(victim, names, to_ms) for to_ms, names in ends.items())
        return tuple(victims)

    def find(self, incident: Incident) -> tuple[Victim, ...]:
        """Return the new victims. Those that `end` ended must be in the fleet view by now."""
        groups: defaultdict[tuple[object, ...], list[tuple[int, Held]]] = defaultdict(list)
        for affected in incident.workloads:
            for from_ms, held in self._claim(incident, affected.workload):
                place = held.node.node, held.holding.holder
                groups[*place, from_ms, held.gpus, held.cost_usd_per_hour].append((from_ms, held))
        return tuple(_victim(group[0][0], [held for _, held in group]) for group in groups.values())

    def _end_ms(
        self, incident: Incident, victim: Victim, node: NodeState | None, device: DeviceState | None
    ) -> int | None:
        if node is None or device is None:
            return incident.updated_at_ms
        holdings = [h for h in device.holdings if _name(h.holder) == _name(victim.holder)]
        held = Held(node, device, holdings[0]) if holdings else None
        stopped_ms = held and self._stopped_ms(held, incident)
        if stopped_ms is not None and stopped_ms <= victim.from_ms:
            # Hardware that fails too is counted by its own node's incident from then on.
            return self._fault_ms(node, device) if node.node != incident.node else None
        if node.silent:
            return max(incident.updated_at_ms, node.sampled_at_ms or 0)
        # After a pause of the server, the state may show that it happened earlier than now.
        times = [stopped_ms, device.verdict_since_ms]
        later = [at_ms for at_ms in times if at_ms is not None and at_ms > incident.updated_at_ms]
        return min([*later, node.sampled_at_ms or 0])

    def _claim(self, incident: Incident, workload: Workload) -> Iterator[tuple[int, Held]]:
        node = node_key(incident)
        key = job_key(node, incident.cluster, workload)
        job = self._jobs.on(node, incident.cluster, workload).held
        if key not in self._unclaimed:
            self._unclaimed[key] = self._stopped(job, incident, workload)
        if not (stopped := self._unclaimed[key]):
            return
        faults = [fault for fault in incident.faults if fault.cleared_at_ms is None]
        on_faults = [
            held
            for held in held_on(self._fleet.nodes.get(node))
            if held.holding.workload.key == workload.key and _covering(faults, held.device)
        ]
        # A job that is started on faulty hardware meets the fault at its start.
        moments = {max(held.holding.since_ms, incident.since_ms) for held in on_faults}
        moments |= {at_ms for f in faults for at_ms in (f.since_ms, f.worsened_at_ms) if at_ms}
        stops = [held.device.stopped_since_ms for held in on_faults]
        stopped_at_once = any(
            abs(s - at_ms) <= TOGETHER_MS for s in stops if s for at_ms in moments
        )
        after_ms = _FOLLOWING_MS if stopped_at_once else TOGETHER_MS
        spreads = workload.kind not in REPLICATED_KINDS or not any(
            was_working(held) and not held.node.silent for held in job
        )
        self._unclaimed[key] = []
        for stopped_ms, free_ms, held in stopped:
            here = held.node.key == node
            if (
                any(-TOGETHER_MS <= stopped_ms - at_ms <= after_ms for at_ms in moments)
                and (spreads or any(h.holding.holder == held.holding.holder for h in on_faults))
                and (here or self._fault_ms(held.node, held.device) is None)
            ) or (here and free_ms and _covering(faults, held.device)):
                yield max(stopped_ms, free_ms, incident.since_ms), held
            else:
                self._unclaimed[key].append((stopped_ms, free_ms, held))

    def _stopped(
        self, job: list[Held], incident: Incident, workload: Workload
    ) -> list[tuple[int, int, Held]]:
        """Return when each stopped, and until when some incident has counted that stop, or 0."""
        counted: dict[_Place, int] = {}
        for each in self._fleet.incidents_of_workload(incident.cluster, workload.key):
            for victim in each.victims:
                for device in victim.devices:
                    place = victim.node, device, *_name(victim.holder)
                    counted[place] = max(counted.get(place, 0), victim.to_ms or OPEN_END_MS)
        found = []
        for held in job:
            if (stopped_ms := self._stopped_ms(held, incident)) is not None:
                device = device_name(held.device.uuid, held.device.instance)
                free_ms = counted.get((held.node.node, device, *_name(held.holding.holder)), 0)
                if free_ms != OPEN_END_MS:
                    found.append((stopped_ms, free_ms if free_ms >= stopped_ms else 0, held))
        return found

    def _stopped_ms(self, held: Held, incident: Incident) -> int | None:
        """A silent node's devices are known to have stopped only if the node is known dead."""
        node, device, holding = held
        if not node.silent:
            never_began = holding.since_ms > incident.since_ms and _never_began(device)
            return holding.since_ms if never_began else device.stopped_since_ms
        own = self._fleet.incident_on(node.key)
        if own is None or all(f.uuid or f.cleared_at_ms for f in own.faults):
            return None
        if node.facts and all(_name(h.holder) != _name(holding.holder) for h in node.facts.holders):
            return None
        return node.sampled_at_ms if was_working(held) else device.stopped_since_ms

    def _fault_ms(self, node: NodeState, device: DeviceState) -> int | None:
        incident = self._fleet.incident_on(node.key)
        faults = _covering(list(incident.faults), device) if incident else []
        return min((f.since_ms for f in faults if f.cleared_at_ms is None), default=None)


def part(victim: Victim, devices: list[str], to_ms: int | None) -> Victim:
    """Return some of a victim's devices, which all have the same share and price."""
    if to_ms is None and len(devices) == len(victim.devices):
        return victim
    share, cost = len(devices) / len(victim.devices), victim.cost_usd_per_hour
    return replace(
        victim,
        devices=tuple(devices),
        gpu_share=victim.gpu_share * share,
        cost_usd_per_hour=None if cost is None else cost * share,
        to_ms=None if to_ms is None else max(to_ms, victim.from_ms),
    )


def _never_began(device: DeviceState) -> bool:
    """Whether its holder has had a whole window to start, and has done no real work."""
    if device.stopped_since_ms is not None:
        return False
    unanswering = device.verdict == "unknown" and device.health == "CRIT"
    return device.verdict == "stalled" or (
        (device.verdict == "idle" or unanswering) and device.last_active_at_ms is None
    )


def _victim(from_ms: int, group: list[Held]) -> Victim:
    first, cost = group[0], group[0].cost_usd_per_hour
    return Victim(
        node=first.node.node,
        devices=tuple(device_name(held.device.uuid, held.device.instance) for held in group),
        holder=first.holding.holder,
        workload=first.holding.workload,
        team=first.holding.team,
        gpu_share=first.gpus * len(group),
        cost_usd_per_hour=None if cost is None else cost * len(group),
        from_ms=from_ms,
    )


def _covering(faults: list[Fault], device: DeviceState) -> list[Fault]:
    return [fault for fault in faults if fault.uuid in ("", device.uuid)]


def _name(holder: Holder) -> tuple[str, str]:
    return holder.namespace, holder.uid if holder.kind == "process" else holder.name
