"""Which GPUs of a workload work together."""

from collections.abc import Iterable
from typing import Final

from gpuwarden_schemas import NodeState, Workload
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import Held, WorkloadIndex

REPLICATED_KINDS: Final = ("Deployment", "ReplicaSet", "DaemonSet", "Rollout", "InferenceService")
"""The pods of these do not wait for each other."""


class Jobs:
    """Looks up each workload once until `refresh`, however many faults are under it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._index = WorkloadIndex(fleet)
        self._stops: dict[tuple[str, str, str], set[int]] = {}
        self._held: dict[tuple[str, str, str], list[Held]] = {}
        self._sizes: dict[tuple[str, str, str], tuple[float, float | None]] = {}

    def refresh(self) -> None:
        self._held.clear()
        self._sizes.clear()
        self._stops.clear()

    def held(self, node_key: str, cluster: str, workload: Workload) -> list[Held]:
        """Return the holdings of the job that runs on this node, on all its nodes."""
        key = job_key(node_key, cluster, workload)
        if key not in self._held:
            if key[2]:
                here = held_on(self._fleet.nodes.get(node_key))
                self._held[key] = [h for h in here if h.holding.workload.key == workload.key]
            else:
                self._held[key] = self._index.held((cluster, workload.key))
        return self._held[key]

    def size(self, node_key: str, cluster: str, workload: Workload) -> tuple[float, float | None]:
        """Return the job's GPUs and their hourly cost."""
        key = job_key(node_key, cluster, workload)
        if key not in self._sizes:
            held = self.held(node_key, cluster, workload)
            gpus = round(sum(each.gpus for each in held), 6)
            self._sizes[key] = gpus, priced_sum(each.cost_usd_per_hour for each in held)
        return self._sizes[key]

    def stops(self, node_key: str, cluster: str, workload: Workload) -> set[int]:
        """Return when its GPUs stopped, on nodes that report. One replica proves nothing."""
        key = job_key(node_key, cluster, workload)
        if key not in self._stops:
            held = [h for h in self.held(node_key, cluster, workload) if not h.node.silent]
            times = {each.device.stopped_since_ms for each in held}
            whole = None not in times or workload.kind not in REPLICATED_KINDS
            self._stops[key] = set(filter(None, times)) if whole else set()
        return self._stops[key]


def job_key(node_key: str, cluster: str, workload: Workload) -> tuple[str, str, str]:
    """Two hosts that both run `python` do not run one job."""
    return cluster, workload.key, node_key if workload.kind in ("Process", "Unknown") else ""


def held_on(node: NodeState | None) -> list[Held]:
    return [Held(node, d, holding) for d in node.devices for holding in d.holdings] if node else []


def priced_sum(costs: Iterable[float | None]) -> float | None:
    """Return the sum of the costs that are known, or None if none is."""
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 6) if known else None
