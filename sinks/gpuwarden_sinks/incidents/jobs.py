"""Which GPUs of a workload work together."""

from typing import Final

from gpuwarden_schemas import Workload
from gpuwarden_sinks.fleet.totals import priced_sum
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import Held, held_on

REPLICATED_KINDS: Final = ("Deployment", "ReplicaSet", "DaemonSet", "Rollout", "InferenceService")
"""The pods of these do not wait for each other."""


class Job:
    """The holdings that work together, on all their nodes."""

    def __init__(self, workload: Workload, held: list[Held]) -> None:
        self.held = held
        self.gpus = round(sum(each.gpus for each in held), 6)
        self.cost_usd_per_hour = priced_sum(each.cost_usd_per_hour for each in held)
        times = {each.device.stopped_since_ms for each in held if not each.node.silent}
        whole = None not in times or workload.kind not in REPLICATED_KINDS
        self.stops_ms = set(filter(None, times)) if whole else set()
        """When its GPUs stopped, on nodes that report. One replica proves nothing."""


class Jobs:
    """Looks up each workload once until `refresh`, however many faults are under it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._known: dict[tuple[str, str, str], Job] = {}

    def refresh(self) -> None:
        self._known.clear()

    def on(self, node_key: str, cluster: str, workload: Workload) -> Job:
        """Return the workload's job that runs on this node."""
        key = job_key(node_key, cluster, workload)
        if key not in self._known:
            if key[2]:
                here = held_on(self._fleet.nodes.get(node_key))
                held = [each for each in here if each.holding.workload.key == workload.key]
            else:
                held = self._fleet.workloads.held((cluster, workload.key))
            self._known[key] = Job(workload, held)
        return self._known[key]


def job_key(node_key: str, cluster: str, workload: Workload) -> tuple[str, str, str]:
    """Two hosts that both run `python` do not run one job."""
    return cluster, workload.key, node_key if workload.kind in ("Process", "Unknown") else ""
