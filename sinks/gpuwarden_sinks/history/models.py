"""History's response models. Unknown is None, and a cost is None where nothing was priced."""

from typing import Literal

from msgspec import Struct

from gpuwarden_schemas import Finding, Health, Incident, Severity, Workload, WorkloadClass
from gpuwarden_sinks.fleet.totals import WasteSum

Signal = Literal[
    "hardware",
    "job_failures",
    "out_of_memory",
    "utilization_gap",
    "workload_pattern",
    "right_sizing",
    "productive",
]


class Period(Struct):
    """The time asked about, and how much of it history covers.

    `oldest_ms` and `newest_ms` bound all that is stored, inside the period or not. `first_ms` and
    `last_ms` bound the usage that was counted. With `whole_days`, an edge is older than the
    five-minute rows, and is therefore at midnight UTC.
    """

    from_ms: int
    to_ms: int
    covered_ms: int
    partial: bool
    oldest_ms: int | None
    newest_ms: int | None
    first_ms: int | None = None
    last_ms: int | None = None
    whole_days: bool = False


class Spend(Struct):
    """A sum over usage. `idle_*` is the time under that verdict, even if hardware caused it."""

    gpu_hours: float
    idle_gpu_hours: float
    unpriced_gpu_hours: float
    cost_usd: float | None
    idle_cost_usd: float | None
    waste_gpu_hours: float
    waste_cost_usd: float | None
    waste_by_cause: dict[str, WasteSum]


class FleetSeries(Struct):
    """Each list has one value for each of `at_ms`, the starts of the steps."""

    period: Period
    total: Spend
    step_ms: int
    at_ms: list[int]
    cost_usd_per_hour: list[float | None]
    idle_cost_usd_per_hour: list[float | None]
    idle_ratio: list[float | None]
    allocated_gpus: list[float | None]
    idle_gpus: list[float | None]
    waste_cost_usd_per_hour: list[float | None]
    wasted_gpus: list[float | None]


class Readings(Struct):
    """Means over the same steps as the `at_ms` of the response."""

    gpu_util_percent: list[float | None]
    real_util_percent: list[float | None]
    activity_ratio: list[float | None]
    memory_used_mib: list[float | None]


class PastDevice(Struct):
    cluster: str
    node: str
    uuid: str
    instance: int | None
    index: int | None
    model: str
    profile: str


class DeviceSeries(PastDevice):
    memory_total_mib: float | None
    readings: Readings


class Series(Struct):
    """A node or a workload over time. `mean` covers the omitted devices too."""

    period: Period
    total: Spend
    step_ms: int
    at_ms: list[int]
    mean: Readings
    devices: list[DeviceSeries]
    devices_omitted: int


class PastFindings(Struct):
    """Findings that were open at some time in the period, latest first."""

    findings: list[Finding]
    omitted: int


class PastIncidents(Struct):
    """The same for incidents. Their victims are counted, and not listed."""

    incidents: list[Incident]
    omitted: int


class Costs(Spend):
    """Spend with the verified savings of reclaims, which are None where there was no reclaim.

    `spread_usd` is the part of `cost_usd` that is a share of free GPUs.
    """

    released_gpu_hours: float | None = None
    saved_usd: float | None = None
    spread_usd: float | None = None


class CostRow(Struct):
    """One name, such as a team's. A period in which it held nothing is None.

    The `free` row is the time that nobody held. A row that sums over clusters has no `cluster`,
    and `clusters` has its parts.
    """

    name: str
    free: bool
    cluster: str | None
    workload: Workload | None
    current: Costs | None
    previous: Costs | None
    clusters: list["CostRow"] = []


class CostReport(Struct):
    """A period beside the one before it, most waste first. The total is `rows` plus `rest`."""

    by: str
    period: Period
    previous_period: Period
    total: Costs | None
    previous_total: Costs | None
    rows: list[CostRow]
    omitted: int
    rest: CostRow | None = None
    clusters: list[str] = []
    """All that reported in either period, whichever one was asked for."""


class Utilization(Struct):
    """`gap_points` is GPU util less Real Util, over the time in which both were known."""

    gpu_util_percent: float | None
    real_util_percent: float | None
    gap_points: float | None
    activity_ratio: float | None
    memory_peak_mib: float | None
    held_ratio: float | None
    idle_ratio: float | None
    class_ratios: dict[WorkloadClass, float]


class DeviceDiag(PastDevice):
    utilization: Utilization


class GpuDiag(Struct):
    """A physical GPU at its worst. Counters are the highest seen; replays are those added."""

    cluster: str
    node: str
    uuid: str
    index: int | None
    model: str
    health: Health
    power_watts: float | None
    temperature_celsius: float | None
    temperature_peak_celsius: float | None
    temperature_limit_celsius: float | None
    new_pcie_replays: int | None
    pcie_replays_peak_per_second: float | None
    ecc_corrected_volatile: int | None
    ecc_uncorrected_volatile: int | None
    ecc_corrected_lifetime: int | None
    ecc_uncorrected_lifetime: int | None
    rows_remapped_corrected: int | None
    rows_remapped_uncorrected: int | None
    row_remap_pending: bool | None
    row_remap_failed: bool | None
    xids: list[int]
    pages_retired_corrected: int | None = None
    pages_retired_uncorrected: int | None = None
    page_retirement_pending: bool | None = None


class Diag(Struct):
    """`devices` has the widest gaps, and `gpus` the worst health and then the hottest."""

    period: Period
    utilization: Utilization
    gpus_by_health: dict[Health, int]
    devices: list[DeviceDiag]
    devices_omitted: int
    gpus: list[GpuDiag]
    gpus_omitted: int


class Insight(Struct):
    """What was seen and what to do. `numbers` has the figures of the sentence, with units."""

    signal: Signal
    severity: Severity
    summary: str
    advice: str
    numbers: dict[str, float | None]
    cluster: str | None = None
    node: str | None = None
    workload: Workload | None = None


class Insights(Struct):
    """Most severe first. `omitted` counts, by signal, those beyond the limit."""

    period: Period
    insights: list[Insight]
    omitted: dict[Signal, int]
