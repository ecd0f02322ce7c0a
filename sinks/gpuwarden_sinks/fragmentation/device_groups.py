"""A node's devices, grouped by the resource name that pods request them under.

Samples and the scheduler's facts each lag in their own way, so a device is free only when
neither says that it is taken.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpuwarden_common.kubernetes.pods import GPU_RESOURCE, MIG_PREFIX
from gpuwarden_common.kubernetes.selectors import NodeTerms, repels
from gpuwarden_schemas import DeviceState, Holder, HolderFacts, NodeState, Taint, Workload
from gpuwarden_sinks.fragmentation.models import SlotState

WHOLE_NODE = -1
"""The only island of a node whose source does not report NVLink islands."""


class Block(NamedTuple):
    """The part of a group that is one model."""

    devices: int
    free: int
    free_by_island: tuple[int, ...]
    free_prices: tuple[float | None, ...]


class Occupant(NamedTuple):
    """A holder in a group. `freed_by_island` is what its leaving would free on each island.

    It is `settled` when samples and facts agree on it, and its devices are healthy and its own.
    """

    holder: Holder
    workload: Workload
    devices: int
    freed_by_island: dict[int, int]
    settled: bool
    idle: bool
    reapable: bool
    restartable: bool
    node_terms: NodeTerms


@dataclass(eq=False)
class DeviceGroup:
    """A node's devices of one resource. Only readings change, so any thread may read it.

    `room` is the largest request that fits. `placeable` is the same by the scheduler's count alone,
    which learns first of a pod that ended. Both count replicas on a `shared` group.
    """

    state: NodeState
    resource: str
    devices: list[DeviceState]
    slots: list[SlotState]
    claims: list[HolderFacts]
    taints: tuple[Taint, ...]
    labels: dict[str, str]
    offered: bool
    closed: bool
    shared: bool
    room: int
    placeable: int

    @property
    def node(self) -> str:
        return self.state.node

    @cached_property
    def models(self) -> tuple[str, ...]:
        return tuple(self.blocks)

    @cached_property
    def islands(self) -> list[int]:
        """Each device's island."""
        if all(device.nvlink_island is None for device in self.devices):
            return [WHOLE_NODE] * len(self.devices)
        return [
            WHOLE_NODE - 1 - place if device.nvlink_island is None else device.nvlink_island
            for place, device in enumerate(self.devices)
        ]

    @cached_property
    def free_by_island(self) -> dict[int, int]:
        free = dict.fromkeys(self.islands, 0)
        for island, slot in zip(self.islands, self.slots, strict=True):
            free[island] += slot == "free"
        return free

    @cached_property
    def usable_by_island(self) -> Counter[int]:
        """How many devices each island would have free if all holders left."""
        pairs = zip(self.islands, self.slots, strict=True)
        return Counter(island for island, slot in pairs if slot not in ("sick", "closed"))

    @cached_property
    def blocks(self) -> dict[str, Block]:
        places = defaultdict(list)
        for place, device in enumerate(self.devices):
            places[model_of(device)].append(place)
        return {model: self._block(found) for model, found in places.items()}

    @cached_property
    def sizes(self) -> frozenset[int]:
        """The sizes of the requests that were granted here."""
        if self.shared:
            return frozenset((1,))
        if self.claims:
            return frozenset(claim.requests[self.resource] for claim in self.claims)
        held = Counter(h.holder for device in self.devices for h in device.holdings)
        return frozenset(count for holder, count in held.items() if holder.kind != "unknown")

    @cached_property
    def workloads(self) -> frozenset[str]:
        """The keys of the occupants' workloads, which are far quicker to find than they are."""
        held = (holding.workload for device in self.devices for holding in device.holdings)
        return frozenset(w.key for w in {*held, *(claim.workload for claim in self.claims)})

    @cached_property
    def occupants(self) -> list[Occupant]:
        places = defaultdict(list)
        holdings = {}
        for place, device in enumerate(self.devices):
            for holding in device.holdings:
                places[holding.holder].append(place)
                holdings[holding.holder] = holding
        claims = {_identity(claim.holder): claim for claim in self.claims}
        found = []
        for holder, holding in holdings.items():
            claim = claims.pop(_identity(holder), None)
            found.append(self._occupant(holder, holding.workload, places[holder], claim))
        return found + [self._occupant(c.holder, c.workload, [], c) for c in claims.values()]

    def take_readings(self, heartbeat: NodeState) -> None:
        """Move on to a state in which all that this group was made from still stands."""
        first = self.devices[0]
        own = [device for device in heartbeat.devices if _profile(device) == _profile(first)]
        self.state, self.devices = heartbeat, own

    def room_for(self, nvlink: bool) -> int:
        return max(self.free_by_island.values()) if nvlink and not self.shared else self.room

    def size_for(self, nvlink: bool) -> int:
        """Return the largest request that would fit if everyone left."""
        usable = self.usable_by_island
        return max(usable.values(), default=0) if nvlink else usable.total()

    def _block(self, places: list[int]) -> Block:
        free = [place for place in places if self.slots[place] == "free"]
        return Block(
            devices=len(places),
            free=len(free),
            free_by_island=tuple(Counter(self.islands[p] for p in free).values()) if free else (),
            free_prices=tuple(self.devices[place].price_usd_per_hour for place in free),
        )

    def _occupant(
        self, holder: Holder, workload: Workload, places: list[int], claim: HolderFacts | None
    ) -> Occupant:
        devices = [self.devices[place] for place in places]
        claimed = claim.requests[self.resource] if claim else len(places)
        settled = (
            claimed == len(places)
            and holder.kind != "unknown"
            and all(
                len(d.holdings) == 1 and d.health != "CRIT" and not d.holders_stale for d in devices
            )
        )
        return Occupant(
            holder=holder,
            workload=workload,
            devices=max(claimed, len(places)),
            freed_by_island=Counter(self.islands[place] for place in places),
            settled=settled,
            idle=settled and all(d.verdict == "idle" and d.reason != "spinning" for d in devices),
            reapable=settled and devices[0].holdings[0].reapable,
            restartable=claim is not None and claim.restartable,
            node_terms=claim.node_terms if claim else (),
        )


def model_of(device: DeviceState) -> str:
    """Return the model, and for a MIG instance its profile too: those never add up."""
    model = device.model or "unknown"
    return model if device.instance is None else f"{model} MIG {device.profile}".rstrip()


def device_groups(state: NodeState) -> list[DeviceGroup]:
    if state.silent:
        return []
    by_profile = defaultdict(list)
    for device in state.devices:
        by_profile[_profile(device)].append(device)
    allocatable = state.facts.allocatable if state.facts else {}
    return [
        _group(state, _resource(profile, allocatable, alone=len(by_profile) == 1), devices)
        for profile, devices in by_profile.items()
    ]


def _profile(device: DeviceState) -> str | None:
    return None if device.instance is None else device.profile


def _identity(holder: Holder) -> tuple[str, str]:
    """A node may know neither a pod's UID nor a job's account."""
    return holder.namespace if holder.kind == "pod" else "", holder.name


def _resource(profile: str | None, allocatable: dict[str, int], *, alone: bool) -> str:
    own = GPU_RESOURCE if profile is None else MIG_PREFIX + profile.replace("+", ".")
    # Under the `single` MIG strategy, instances are offered as if they were GPUs.
    bases = (own, GPU_RESOURCE) if alone else (own,)
    names = (name for base in bases for name in (base, f"{base}.shared"))
    return next((name for name in names if name in allocatable), own)


def _group(state: NodeState, resource: str, devices: list[DeviceState]) -> DeviceGroup:
    facts = state.facts
    claims = [held for held in facts.holders if held.requests.get(resource)] if facts else []
    claimed = sum(claim.requests[resource] for claim in claims)
    allocatable = facts.allocatable.get(resource) if facts else None
    closed = facts is not None and (facts.cordoned or facts.removed or not facts.ready)
    known = max(len(devices), (facts and facts.physical_gpus) or 0)
    shared = resource.endswith(".shared") or (allocatable or 0) >= 2 * known
    slots = [_slot(device, closed) for device in devices]
    held = sum(len(d.holdings) if shared else bool(d.holdings) for d in devices)
    _withdraw(slots, claimed - held, "taken")
    room = placeable = slots.count("free")
    if allocatable is not None and not closed:
        placeable = max(allocatable - claimed, 0)
        if shared:
            room = placeable = placeable if slots.count("sick") < len(slots) else 0
        else:
            # The device plugin may have withdrawn a GPU for a reason that samples do not show.
            _withdraw(slots, room - placeable, "closed" if allocatable < len(devices) else "taken")
            room = slots.count("free")
            sick_unheld = sum(d.health == "CRIT" and not d.holdings for d in devices)
            placeable = max(min(placeable, known - sick_unheld - claimed), 0)
    return DeviceGroup(
        state=state,
        resource=resource,
        devices=devices,
        slots=slots,
        claims=claims,
        taints=tuple(filter(repels, facts.taints)) if facts else (),
        labels=facts.labels if facts else {},
        offered=allocatable is not None,
        closed=closed,
        shared=shared,
        room=room,
        placeable=placeable,
    )


def _slot(device: DeviceState, closed: bool) -> SlotState:
    if device.health == "CRIT":
        return "sick"
    if device.verdict != "free":
        return "idle" if device.verdict == "idle" else "taken"
    return "closed" if closed else "free"


def _withdraw(slots: list[SlotState], count: int, state: SlotState) -> None:
    """The scheduler gives only a count, so mark the first free devices."""
    for _ in range(min(count, slots.count("free"))):
        slots[slots.index("free")] = state
