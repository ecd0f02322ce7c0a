"""Builds the report of `replay` and `demo` from what a pipeline finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from gpuwarden_cli.output.backtest import with_readable_times
from gpuwarden_cli.output.report import print_report
from gpuwarden_cli.output.terminal import print_json
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_common.text import rfc3339
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import DeviceState, Finding, Incident, NodeState, NodeUsage, Usage, Verdict
from gpuwarden_sinks.backtest.backtest import Backtest
from gpuwarden_sinks.backtest.report_models import (
    DeviceRow,
    FindingRow,
    HolderRow,
    ReportData,
    ReportTotals,
    SkippedRows,
)
from gpuwarden_sinks.backtest.waste import WasteAccumulator
from gpuwarden_sinks.fleet.totals import WasteSum, totals_of
from gpuwarden_sinks.incidents.models import IncidentRow


class Report:
    """Whoever feeds the pipeline may add `notes`, `skipped` and `dropped_values`."""

    def __init__(self, pipeline: Pipeline, backtest: Backtest | None = None) -> None:
        self.notes: list[str] = []
        self.skipped: list[SkippedRows] = []
        self.dropped_values: dict[str, int] = {}
        self.has_owners = True
        self._pipeline = pipeline
        self._fleet = pipeline.fleet
        self._waste = WasteAccumulator()
        self._findings: dict[str, FindingRow] = {}
        self._incidents: dict[str, IncidentRow] = {}
        self._opened_ms: dict[str, int] = {}
        self._span: tuple[int, int] | None = None
        self._backtest = backtest
        if backtest:
            pipeline.on_tick.append(backtest.tick)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Collect usage, findings and incidents. Feed and finish the pipeline inside this block."""
        self._pipeline.on_usage.append(self._on_usage)
        self._fleet.on_finding.append(self._on_finding)
        self._fleet.on_incident.append(self._on_incident)
        try:
            yield
            if self._backtest:
                self._backtest.incidents.step(refresh=True)
        finally:
            self._pipeline.on_usage.remove(self._on_usage)
            self._fleet.on_finding.remove(self._on_finding)
            self._fleet.on_incident.remove(self._on_incident)

    def print(self, as_json: bool) -> None:
        if as_json:
            print_json(self.build())
        else:
            print_report(self.build(), self._backtest.result() if self._backtest else None)

    def build(self) -> ReportData:
        """Return the report. The pipeline must have finished."""
        devices = sorted(self._fleet.devices(), key=_device_order)
        for node, _ in devices:
            if node.sampled_at_ms is not None:
                self._cover(node.sampled_at_ms, node.sampled_at_ms)
        waste = self._waste.close(devices)
        span = self._span
        return ReportData(
            started_at=rfc3339(span[0]) if span else None,
            ended_at=rfc3339(span[1]) if span else None,
            span_seconds=(span[1] - span[0]) / 1000 if span else 0,
            totals=self._totals(devices),
            waste=waste,
            findings=sorted(self._findings.values(), key=lambda f: (self._opened_ms[f.id], f.id)),
            incidents=list(self._incidents.values()),
            devices=[_device_row(node, device) for node, device in devices],
            backtest=with_readable_times(self._backtest.result()) if self._backtest else None,
            skipped=self.skipped,
            dropped_values=self.dropped_values,
            notes=self.notes,
        )

    def _on_usage(self, usage: Usage) -> None:
        if isinstance(usage, NodeUsage):
            node = self._fleet.nodes.get(usage.key)
            known = self.has_owners and node is not None and node.facts is not None
            self._waste.add(usage, owners_known=known)
            self._cover(usage.from_ms, usage.to_ms)

    def _on_incident(self, incident: Incident) -> None:
        self._waste.add_incident(incident)
        self._incidents[incident.id] = IncidentRow.of(incident)

    def _on_finding(self, finding: Finding) -> None:
        row, before = _finding_row(finding), self._findings.get(finding.id)
        if before is not None and finding.severity != finding.peak_severity:
            row.summary = before.summary  # The row shows the peak, so it keeps the peak's words.
        self._findings[finding.id] = row
        self._opened_ms[finding.id] = finding.opened_at_ms

    def _cover(self, from_ms: int, to_ms: int) -> None:
        first, last = self._span or (from_ms, to_ms)
        self._span = min(first, from_ms), max(last, to_ms)

    def _totals(self, devices: list[tuple[NodeState, DeviceState]]) -> ReportTotals:
        now, whole = totals_of(self._fleet, devices), self._waste.total
        # One scrape has a price but no time, and so has cost nothing.
        no_time = 0.0 if now.cost_usd_per_hour and not any(whole.gpu_ms.values()) else None

        def waste(*causes: str) -> WasteSum:
            return whole.waste(*causes) if no_time is None else WasteSum(0.0, no_time)

        return ReportTotals(
            devices=now.devices,
            allocated=now.allocated,
            idle=now.idle,
            idle_ratio=now.idle_ratio,
            unpriced=now.unpriced,
            waste_gpu_hours=waste(*WASTE_CAUSES).gpu_hours,
            waste_cost_usd=waste(*WASTE_CAUSES).cost_usd,
            waste_by_cause={cause: waste(cause) for cause in WASTE_CAUSES},
            waste_cost_usd_per_hour=now.waste_cost_usd_per_hour,
            idle_gpu_hours=whole.hours("idle"),
            idle_cost_usd=whole.idle_cost_usd if whole.nano_usd else no_time,
            idle_cost_usd_per_hour=now.idle_cost_usd_per_hour,
            cost_usd_per_hour=now.cost_usd_per_hour,
            cost_usd=whole.cost_usd if whole.nano_usd else no_time,
            held_gpu_hours=whole.held_hours,
            unpriced_gpu_hours=whole.unpriced_hours,
            gpu_hours_by_verdict={verdict: whole.hours(verdict) for verdict in get_args(Verdict)},
            nodes_seen=len(self._waste.nodes),
            gpus_seen=len(self._waste.gpus),
        )


def _device_order(pair: tuple[NodeState, DeviceState]) -> tuple[str, int, str, int]:
    node, device = pair
    return node.key, device.index or 0, device.uuid, device.instance or 0


def _device_row(node: NodeState, device: DeviceState) -> DeviceRow:
    return DeviceRow(
        cluster=node.cluster,
        node=node.node,
        uuid=device.uuid,
        index=device.index,
        instance=device.instance,
        profile=device.profile or None,
        model=device.model or None,
        samples=device.samples,
        holders=[HolderRow.of(holding.holder) for holding in device.holdings],
        verdict=device.verdict,
        reason=device.reason,
        health=device.health,
        health_reasons=device.health_reasons,
        activity_ratio=device.activity_ratio,
        activity_from=device.activity_from,
        gpu_util_percent=device.gpu_util_percent,
        real_util_percent=device.real_util_percent,
        real_util_estimated=device.real_util_estimated,
        workload_class=device.workload_class,
        memory_used_mib=device.memory_used_mib,
        memory_total_mib=device.memory_total_mib,
        power_watts=device.power_watts,
        temperature_celsius=device.temperature_celsius,
        price_usd_per_hour=device.price_usd_per_hour,
    )


def _finding_row(finding: Finding) -> FindingRow:
    return FindingRow(
        id=finding.id,
        kind=finding.kind,
        severity=finding.peak_severity,
        cluster=finding.cluster,
        node=finding.node,
        uuid=finding.uuid,
        instance=finding.instance,
        holder=HolderRow.of(finding.holder) if finding.holder else None,
        summary=finding.summary,
        opened_at=rfc3339(finding.opened_at_ms),
        resolved_at=None if finding.resolved_at_ms is None else rfc3339(finding.resolved_at_ms),
    )
