"""The report as JSON. Times are RFC 3339 in UTC, and unknown is null."""

from typing import Any

from msgspec import Struct

from gpuwarden_schemas import FindingKind, Health, Holder, Severity, Verdict, WorkloadClass
from gpuwarden_sinks.fleet.totals import WasteSum
from gpuwarden_sinks.incidents.models import IncidentRow


class HolderRow(Struct):
    """A holder, with every key present."""

    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, holder: Holder) -> "HolderRow":
        return cls(holder.kind, holder.namespace, holder.name)


class DeviceRow(Struct, kw_only=True):
    """A device at the end."""

    cluster: str
    node: str
    uuid: str
    index: int | None
    instance: int | None
    profile: str | None
    model: str | None
    samples: int
    holders: list[HolderRow]
    verdict: Verdict
    reason: str
    health: Health
    health_reasons: tuple[str, ...]
    activity_ratio: float | None
    activity_from: str | None
    gpu_util_percent: float | None
    real_util_percent: float | None
    real_util_estimated: bool
    workload_class: WorkloadClass | None
    memory_used_mib: float | None
    memory_total_mib: float | None
    power_watts: float | None
    temperature_celsius: float | None
    price_usd_per_hour: float | None


class FindingRow(Struct, kw_only=True):
    """A finding, at the highest severity that it reached."""

    id: str
    kind: FindingKind
    severity: Severity
    cluster: str
    node: str | None
    uuid: str | None
    instance: int | None
    holder: HolderRow | None
    summary: str
    opened_at: str
    resolved_at: str | None


class WasteRow(Struct, kw_only=True):
    """What one workload, namespace, team or model held over the whole span.

    A cost covers the priced hours only, and is null where there are none.
    """

    name: str
    holders: int
    models: list[str]
    held_gpu_hours: float
    waste_gpu_hours: float
    waste_cost_usd: float | None
    waste_by_cause: dict[str, WasteSum]
    idle_gpu_hours: float
    stalled_gpu_hours: float
    unpriced_gpu_hours: float
    cost_usd: float | None
    idle_cost_usd: float | None
    activity_ratio: float | None
    idle_devices_at_end: int


class WastePeriod(Struct, kw_only=True):
    """The waste in one of the equal periods that cover the span."""

    started_at: str
    ended_at: str
    seconds: int
    waste: WasteSum
    waste_by_cause: dict[str, WasteSum]


class Waste(Struct, kw_only=True):
    """Each `by_` list has the worst first. `owners_guessed` says pods were grouped by name."""

    owners_guessed: bool
    by_workload: list[WasteRow]
    by_namespace: list[WasteRow]
    by_team: list[WasteRow]
    by_model: list[WasteRow]
    over_time: list[WastePeriod] = []


class ReportTotals(Struct, kw_only=True):
    """Counts and hourly costs are those at the end. Hours and dollars cover the whole span."""

    devices: int
    allocated: int
    idle: int
    idle_ratio: float
    unpriced: int
    waste_gpu_hours: float
    waste_cost_usd: float | None
    waste_by_cause: dict[str, WasteSum]
    waste_cost_usd_per_hour: float | None
    idle_gpu_hours: float
    idle_cost_usd: float | None
    idle_cost_usd_per_hour: float | None
    cost_usd_per_hour: float | None
    cost_usd: float | None
    held_gpu_hours: float
    unpriced_gpu_hours: float
    gpu_hours_by_verdict: dict[Verdict, float]
    nodes_seen: int
    gpus_seen: int


class SkippedRows(Struct):
    """The rows of one input that were skipped for one reason, and the first of their lines."""

    file: str
    reason: str
    count: int
    lines: list[int]


class ReportData(Struct, kw_only=True):
    """The whole report. `dropped_values` counts impossible readings by field."""

    started_at: str | None
    ended_at: str | None
    span_seconds: float
    totals: ReportTotals
    waste: Waste
    findings: list[FindingRow]
    devices: list[DeviceRow]
    incidents: list[IncidentRow] = []
    backtest: Any = None
    skipped: list[SkippedRows] = []
    dropped_values: dict[str, int] = {}
    notes: list[str] = []
