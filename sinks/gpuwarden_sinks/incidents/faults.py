"""Finds the faults that a node has now: its CRIT GPUs, or its death under work."""

from collections import defaultdict

from gpuwarden_common.health_causes import CAUSES
from gpuwarden_common.text import moment
from gpuwarden_schemas import DeviceState, Fault, Finding, NodeState
from gpuwarden_sinks.fleet.incident_index import NODE_DIED
from gpuwarden_sinks.fleet.totals import priced_sum
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import held_on
from gpuwarden_sinks.incidents.jobs import Jobs
from gpuwarden_sinks.incidents.victims import TOGETHER_MS, was_working


class FaultFinder:
    """Give `note` every health finding, even while the view is behind."""

    def __init__(self, fleet: Fleet, jobs: Jobs) -> None:
        self._fleet = fleet
        self._jobs = jobs
        self._critical_since_ms: dict[str, int | None] = {}
        self._ended: defaultdict[str, dict[str, Fault]] = defaultdict(dict)

    def note(self, finding: Finding) -> None:
        """A GPU keeps one finding from WARN to CRIT, so its fault may be younger than that."""
        seen = finding.id in self._critical_since_ms
        since_ms = self._critical_since_ms.pop(finding.id, None)
        if finding.severity == "critical" and since_ms is None:
            # Compaction may have removed the earlier records. A milder cause then hints at them.
            causes = [CAUSES[code] for code in finding.health_codes if code in CAUSES]
            rose = seen or any(cause.state != "CRIT" for cause in causes)
            since_ms = finding.updated_at_ms if rose else finding.since_ms
        if finding.resolved_at_ms is None:
            critical = finding.severity == "critical"
            self._critical_since_ms[finding.id] = since_ms if critical else None
        elif finding.severity == "critical" and since_ms is not None:
            ended = self._ended[f"{finding.cluster}/{finding.node}"]
            ended[finding.id] = self._of_finding(finding, since_ms)

    def take_ended(self, node_key: str) -> list[Fault]:
        """Return the faults that have cleared since the last call, perhaps before it saw them."""
        return list(self._ended.pop(node_key, {}).values())

    def current(self, node_key: str, known: tuple[Fault, ...]) -> list[Fault]:
        faults = []
        for finding in self._fleet.open_on(node_key):
            if (since_ms := self._critical_since_ms.get(finding.id)) is not None:
                faults.append(self._of_finding(finding, since_ms))
            elif finding.kind == "node_silent":
                deaths = [fault for fault in known if fault.finding == finding.id]
                faults += deaths or self._death(self._fleet.nodes.get(node_key), finding)
        return sorted(faults, key=lambda fault: (fault.since_ms, fault.index or 0, fault.uuid))

    def _of_finding(self, finding: Finding, since_ms: int) -> Fault:
        node = self._fleet.nodes.get(f"{finding.cluster}/{finding.node}")
        devices = [d for d in node.devices if d.uuid == finding.uuid] if node else []
        # The node's state travels on another topic, and may be older or newer than the finding.
        current = devices and devices[0].health_codes == finding.health_codes
        return gpu_fault(
            devices[0] if devices else None,
            Fault(
                codes=finding.health_codes or ("unknown",),
                since_ms=since_ms,
                cleared_at_ms=finding.resolved_at_ms,
                finding=finding.id,
                evidence=devices[0].health_reasons if current else (),
                remedy=finding.remedy or "reset_gpu",
                cost_usd_per_hour=finding.cost_usd_per_hour,
                uuid=finding.uuid or "",
                index=finding.index,
                model=finding.model,
            ),
        )

    def _death(self, node: NodeState | None, finding: Finding) -> list[Fault]:
        """Silence alone may be a dead agent. The scheduler or the rest of a job must agree."""
        if node is None or not node.silent or (last_ms := node.sampled_at_ms) is None:
            return []
        working = {held.holding.workload for held in held_on(node) if was_working(held)}
        if working and node.facts and not node.facts.ready:
            proof = "the scheduler finds it not ready"
        elif any(
            abs(stopped_ms - last_ms) <= TOGETHER_MS
            for workload in working
            for stopped_ms in self._jobs.on(node.key, node.cluster, workload).stops_ms
        ):
            proof = "the rest of its job stopped with it"
        else:
            return []
        death = Fault(
            codes=(NODE_DIED,),
            since_ms=last_ms,
            finding=finding.id,
            evidence=(f"its last sample was at {moment(last_ms)}, and {proof}",),
            remedy="reboot",
            gpus=len({device.uuid for device in node.devices}),
            cost_usd_per_hour=priced_sum(device.price_usd_per_hour for device in node.devices),
        )
        return [death]


def gpu_fault(device: DeviceState | None, fault: Fault) -> Fault:
    """Add what a vendor asks about a GPU's state at its fault."""
    if device is not None:
        fault.serial, fault.temperature_celsius = device.serial, device.temperature_celsius
        fault.power_watts = device.power_watts
    return fault
