"""Finds a workload's GPUs without scanning the fleet."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuwarden_schemas import Demand, DeviceState, HolderFacts, Holding, NodeState

WorkloadId = tuple[str, str]
"""A cluster, and a workload's key."""

_SCHEDULED = ("pod", "job")


class Held(NamedTuple):
    """One holding, with the device and node that it is on."""

    node: NodeState
    device: DeviceState
    holding: Holding

    @property
    def gpus(self) -> float:
        return self.device.gpu_share / len(self.device.holdings)

    @property
    def cost_usd_per_hour(self) -> float | None:
        price = self.device.price_usd_per_hour
        return None if price is None else price / len(self.device.holdings)


def held_on(node: NodeState | None) -> list[Held]:
    return [Held(node, d, holding) for d in node.devices for holding in d.holdings] if node else []


def scheduled_on(node: NodeState | None) -> tuple[HolderFacts, ...]:
    """Return the holders that the scheduler has put on a node, whether or not samples show them."""
    return node.facts.holders if node and node.facts else ()


class WorkloadIndex:
    """Knows which nodes each workload is on. The fleet view keeps it up to date."""

    def __init__(self, states: Mapping[str, NodeState], demand: Mapping[str, Demand]) -> None:
        self._states = states
        self._demand = demand
        self._nodes: defaultdict[WorkloadId, set[str]] = defaultdict(set)
        self._on_node: dict[str, dict[str, bool]] = {}
        self._scheduled: defaultdict[str, set[str]] = defaultdict(set)
        self._pending: dict[str, tuple[Demand, dict[str, str]]] = {}

    def count(self, cluster: str) -> int:
        """Return how many workloads of pods or Slurm jobs hold GPUs."""
        return len(self._scheduled.get(cluster, ()))

    def nodes(self, id_: WorkloadId) -> list[NodeState]:
        return [self._states[key] for key in sorted(self._nodes.get(id_, ()))]

    def keys_on(self, node_key: str) -> Collection[str]:
        return self._on_node.get(node_key, {}).keys()

    def held(self, id_: WorkloadId) -> list[Held]:
        """Return a workload's holdings, with those on silent nodes that may still exist."""
        return [
            Held(node, device, holding)
            for node in self.nodes(id_)
            for device in node.devices
            for holding in device.holdings
            if holding.workload.key == id_[1]
        ]

    def pending_pod(self, id_: WorkloadId) -> str | None:
        """Return the name of one of the workload's pods that waits for GPUs."""
        cluster, key = id_
        if (demand := self._demand.get(cluster)) is None:
            return None
        if cluster not in self._pending or self._pending[cluster][0] is not demand:
            claims = (request for request in demand.other_requests if request.waits_for == "claim")
            names = {each.workload.key: each.holder.name for each in (*demand.requests, *claims)}
            self._pending[cluster] = demand, names
        return self._pending[cluster][1].get(key)

    def follow_node(self, old: NodeState | None, new: NodeState | None) -> None:
        node = new or old
        assert node is not None
        before = self._on_node.pop(node.key, {})
        after = workloads_on(new) if new else {}
        if after:
            self._on_node[node.key] = after
        if after == before:
            return
        for key in before.keys() - after.keys():
            self._nodes[node.cluster, key].discard(node.key)
            if not self._nodes[node.cluster, key]:
                del self._nodes[node.cluster, key]
                self._scheduled[node.cluster].discard(key)
        for key, scheduled in after.items():
            self._nodes[node.cluster, key].add(node.key)
            if scheduled:
                self._scheduled[node.cluster].add(key)


def workloads_on(node: NodeState) -> dict[str, bool]:
    """Return each workload's key, and whether its holders are pods or jobs."""
    if node.facts and node.facts.removed:
        return {}
    found = {h.workload.key: h.holder.kind in _SCHEDULED for d in node.devices for h in d.holdings}
    found.update((h.workload.key, h.holder.kind in _SCHEDULED) for h in scheduled_on(node))
    return found
