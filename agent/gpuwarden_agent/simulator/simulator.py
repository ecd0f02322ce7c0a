"""The simulated fleet.

simulator = Simulator(now_ms, gpus=10_000, seed=1)
for at_ms in range(now_ms - 3_600_000, now_ms, 10_000):
    for message in simulator.step(at_ms, 10_000):
        ...
"""

from collections.abc import Iterator
from itertools import chain
from random import Random

from gpuwarden_agent.simulator import crowd, faults, showcase
from gpuwarden_agent.simulator.nodes import CLUSTER, NodeMessage, SimulatedNode
from gpuwarden_schemas import Demand, Workload


class Simulator:
    """The same arguments and steps give the same messages.

    Its troubles begin in the eight hours before `now_ms`, and last. The first 92 GPUs show all of
    them. With `churn`, the pods of the other GPUs last minutes, and their nodes a few hours.
    """

    def __init__(self, now_ms: int, *, gpus: int = 100, seed: int = 0, churn: bool = False) -> None:
        self._now_ms = now_ms
        self._random = Random(seed)
        self._request = showcase.waiting_request(now_ms)
        self.nodes: list[SimulatedNode] = []
        for node in chain(showcase.nodes(), crowd.nodes(self._random, churn=churn)):
            if gpus <= 0:
                break
            self.nodes.append(node if node.gpus <= gpus else _cut(node, gpus))
            gpus -= node.gpus

    def step(self, at_ms: int, interval_ms: int) -> Iterator[NodeMessage | Demand]:
        """Yield each node's sample, any facts and outcomes that are due, and the demand.

        Call it with rising times, `interval_ms` after the last. It yields no ticks.
        """
        minute = (at_ms - self._now_ms) / 60_000
        for node in self.nodes:
            yield from node.step(at_ms, interval_ms, minute, self._random)
        waiting = (self._request,) if at_ms >= self._request.since_ms else ()
        yield Demand(cluster=CLUSTER, at_ms=at_ms, requests=waiting)

    def add_passing_fault(self, at_ms: int) -> None:
        """Let a GPU of the showcase's unused node fail at this time, and be reset soon after."""
        minute = (at_ms - self._now_ms) / 60_000
        for node in self.nodes:
            if node.name == showcase.UNUSED_NODE:
                node.faults.append(faults.SimulatedFault(0, minute, faults.fail_memory_until_reset))

    def set_stopped(self, workload: Workload, stopped: bool) -> None:
        """Take a workload's pods away from the next step on, or bring them back."""
        for node in self.nodes:
            for pod in node.pods:
                if pod.job.name == workload.name and pod.job.workload() == workload:
                    pod.job.stopped = stopped


def _cut(node: SimulatedNode, gpus: int) -> SimulatedNode:
    devices = gpus * max(1, len(node.mig))
    node.gpus = gpus
    for pod in node.pods:
        pod.devices = [device for device in pod.devices if device < devices]
    node.pods = [pod for pod in node.pods if pod.devices]
    node.faults = [fault for fault in node.faults if fault.gpu < gpus]
    return node
