"""Finds the GPUs that slow a multi-GPU job. Only hardware readings count, never activity."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_high
from typing import Final

from gpuwarden_schemas import DeviceState, Fault, NodeState, Workload
from gpuwarden_sinks.fleet.workloads import Held, held_on
from gpuwarden_sinks.incidents.faults import gpu_fault
from gpuwarden_sinks.incidents.jobs import REPLICATED_KINDS, Jobs, job_key
from gpuwarden_sinks.incidents.victims import was_working

SLOW_CLOCK: Final = "slow_clock"
LASTING_MS: Final = 180_000
"""How long a GPU must be slow to become a straggler, and fast to stop being one."""
_SLOW_RATIO: Final = 0.8
_MORE_POWER_RATIO: Final = 1.1
_CLOCK_STEP_MHZ: Final = 100


class StragglerFinder:
    """Looks only at jobs whose clocks or slowdowns changed, and at those that have a suspect."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._due: dict[tuple[str, str, str], tuple[str, str, Workload]] = {}
        self._slow_since_ms: dict[tuple[str, str], int] = {}

    def note(self, old: NodeState | None, node: NodeState) -> None:
        if _speeds(node) != (_speeds(old) if old else []):
            for held in held_on(node):
                place = node.key, node.cluster, held.holding.workload
                self._due[job_key(*place)] = place

    def find(self) -> dict[str, list[Fault]]:
        """Return the GPUs that are slow now by node, each with the time since when it is."""
        due, self._due = self._due, {}
        before, self._slow_since_ms = self._slow_since_ms, {}
        found: defaultdict[str, dict[str, Fault]] = defaultdict(dict)
        for key, place in due.items():
            for node, device, codes, evidence in _slow(self._jobs.on(*place).held):
                self._due[key] = place
                since_ms = before.get((node.key, device.uuid), node.sampled_at_ms or 0)
                self._slow_since_ms[node.key, device.uuid] = since_ms
                fault = Fault(codes=codes, since_ms=since_ms, evidence=evidence, gpus=0)
                fault.uuid, fault.index, fault.model = device.uuid, device.index, device.model
                fault.remedy = device.remedy
                found[node.key][device.uuid] = gpu_fault(device, fault)
        return {key: list(faults.values()) for key, faults in found.items()}


def _speeds(node: NodeState) -> list[object]:
    return [
        (d.slowed_by, (d.sm_clock_mhz or 0) // _CLOCK_STEP_MHZ, d.holdings, d.stopped_since_ms)
        for d in node.devices
        if d.slowed_by or d.sm_clock_mhz
    ]


def _slow(
    job: list[Held],
) -> Iterator[tuple[NodeState, DeviceState, tuple[str, ...], tuple[str, ...]]]:
    groups: defaultdict[object, dict[str, Held]] = defaultdict(dict)
    for held in job:
        if was_working(held) and not held.node.silent and held.device.health != "CRIT":
            replicated = held.holding.workload.kind in REPLICATED_KINDS
            groups[held.holding.holder if replicated else None][held.device.uuid] = held
    for group in [list(group.values()) for group in groups.values() if len(group) > 1]:
        usual = {model: _usual(group, model) for model in {held.device.model for held in group}}
        for node, device, _ in group:
            clock_mhz, (usual_mhz, usual_watts) = device.sm_clock_mhz, usual[device.model]
            reasons = zip(device.health_codes, device.health_reasons, strict=False)
            evidence = tuple(reason for code, reason in reasons if code in device.slowed_by)
            # A rank that is given more work reaches its power cap, and slows down by design.
            works_harder = (device.power_watts or 0) > _MORE_POWER_RATIO * usual_watts
            if clock_mhz and clock_mhz < _SLOW_RATIO * usual_mhz and (evidence or not works_harder):
                clocks = f"it runs at {clock_mhz:,.0f} MHz, and its siblings at {usual_mhz:,.0f}"
                yield node, device, device.slowed_by or (SLOW_CLOCK,), (*evidence, clocks)
            elif device.slowed_by:
                yield node, device, device.slowed_by, evidence


def _usual(group: list[Held], model: str) -> tuple[float, float]:
    """Return a model's median clock in the job, and the median power of the GPUs that reach it."""
    devices = [held.device for held in group if held.device.model == model]
    mhz = median_high([device.sm_clock_mhz for device in devices if device.sm_clock_mhz] or [0.0])
    watts = [d.power_watts for d in devices if d.power_watts and (d.sm_clock_mhz or 0) >= mhz]
    return mhz, median_high(watts or [0.0])
