"""The API's models. Every list has a length limit, and says how many items it left out."""

from typing import Literal

from msgspec import Struct

from gpuwarden_schemas import (
    DeviceState,
    Finding,
    FindingKind,
    Health,
    NodeFacts,
    Severity,
    Verdict,
    Workload,
)
from gpuwarden_sinks.fleet.totals import Totals, WasteRate

LIST_LENGTH_MAX = 1000

HitKind = Literal["team", "node", "workload", "holder", "gpu"]


class ServerState(Struct):
    """If most nodes' readings are old, it is not `caught_up`, and `old_readings_ms` dates them."""

    at_ms: int
    caught_up: bool
    simulated: bool
    old_readings_ms: int | None = None


class Offender(Struct):
    """A workload with wasted devices. The costs are its own share of them.

    `waste_by_cause` has only the causes that apply. With no idle device, `idle_since_ms` repeats
    `wasted_since_ms`.
    """

    cluster: str
    workload: Workload
    team: str
    model: str
    page: str
    idle_since_ms: int
    devices: int = 0
    idle: int = 0
    idle_cost_usd_per_hour: float | None = None
    wasted_since_ms: int = 0
    wasted: int = 0
    waste_cost_usd_per_hour: float | None = None
    waste_by_cause: dict[str, WasteRate] = {}


class UnhealthyGpu(Struct):
    cluster: str
    node: str
    uuid: str
    index: int | None
    model: str
    health: Health
    reasons: tuple[str, ...]


class FindingGroup(Struct):
    """The findings that would be one alert, and the most important of them.

    They concern `devices` devices, and the cost counts each holder's share of one only once.
    """

    finding: Finding
    kinds: list[FindingKind]
    devices: int
    cost_usd_per_hour: float | None
    page: str


class Findings(Struct):
    groups: list[FindingGroup]
    omitted: int


class Status(Struct):
    """The fleet now. `health` counts physical GPUs, and device counts leave out silent nodes.

    `stale_nodes` are not silent yet, but their readings are old. `severities` counts findings, and
    `group_severities` counts their groups.
    """

    server: ServerState
    clusters: list[str]
    nodes: int
    silent_nodes: int
    totals: Totals
    verdicts: dict[Verdict, int]
    health: dict[Health, int]
    severities: dict[Severity, int]
    offenders: list[Offender]
    offenders_omitted: int
    sick: list[UnhealthyGpu]
    sick_omitted: int
    findings: Findings
    stale_nodes: int = 0
    group_severities: dict[Severity, int] = {}


class Tile(Struct):
    """One node on the map. `verdicts` and `health` have an entry for each device."""

    cluster: str
    node: str
    model: str
    silent: bool
    verdicts: list[Verdict]
    health: list[Health]


class FleetMap(Struct):
    nodes: list[Tile]
    omitted: int


class VerdictCheck(Struct):
    """One test that the verdict `towards` needs. Both numbers are ratios."""

    towards: str
    name: str
    value: float | None
    comparison: Literal["<", ">="]
    threshold: float
    met: bool | None


class Explanation(Struct):
    """A device, and why it has its verdict."""

    cluster: str
    node: str
    source: str
    sampled_at_ms: int | None
    silent: bool
    device: DeviceState
    why: str
    checks: list[VerdictCheck]


class Selection(Struct):
    """Some devices with their open findings. For a workload, costs are its own share."""

    at_ms: int
    totals: Totals
    devices: list[Explanation]
    omitted: int
    findings: Findings


class NodeDetail(Selection):
    source: str
    sampled_at_ms: int | None
    silent: bool
    facts: NodeFacts | None


class WorkloadDetail(Selection):
    """It is not `known` if it holds no GPU, waits for none, and history does not have it."""

    known: bool


class Hit(Struct):
    """An `ended` workload comes from history."""

    kind: HitKind
    name: str
    detail: str
    page: str
    ended: bool = False


class Hits(Struct):
    """With `history_missing`, history did not answer in time, so nothing that ended is listed."""

    hits: list[Hit]
    more: bool
    omitted: int = 0
    history_missing: bool = False


class AckRequest(Struct, forbid_unknown_fields=True):
    """`subject` is `NODE`, `NODE:INDEX` or a GPU's UUID. `CLUSTER/` may precede the node."""

    subject: str
    by: str = ""


class AckResult(Struct):
    """`sent` went to the engine. `refused` have a fault that no acknowledgement clears."""

    sent: list[UnhealthyGpu]
    refused: list[UnhealthyGpu]
