"""The findings topic: what needs a person's attention."""

from typing import Literal

from gpuwarden_schemas._base import Record
from gpuwarden_schemas.holders import Holder, Workload

Severity = Literal["info", "notice", "warning", "critical"]
FindingKind = Literal[
    "idle",
    "memory_held",
    "stalled",
    "health",
    "telemetry_fault",
    "node_silent",
    "node_unclaimed",
    "stranded",
    "reclaim",
]


class Finding(Record, kw_only=True):
    """The current state of one finding. It is open until it has `resolved_at_ms`.

    `id` comes from the subject, kind and onset, so a replay repeats it. `since_ms` is when the
    condition began, which may be before the finding opened. `cost_usd_per_hour` is this holder's
    own share of the device, and `gpu_share` that share of a physical GPU. A `spinning` finding is
    never reclaimed. `offset` is the telemetry offset that caused this record: drop a record whose
    offset is below the one you have for its id. The server's own findings have none.
    A `health` finding lists its causes in `health_codes` and has a `remedy`, as the device's state
    does. `caveats` are those of the device's that make this finding less sure. A `health` finding
    that an acknowledgement resolved names the person in `acknowledged_by`.
    A `reclaim` finding about a workload has `reclaim_phase`: announced, reclaimed, undone or
    reverted.
    """

    id: str
    kind: FindingKind
    severity: Severity
    peak_severity: Severity
    summary: str
    cluster: str
    since_ms: int
    opened_at_ms: int
    updated_at_ms: int
    resolved_at_ms: int | None = None
    node: str | None = None
    uuid: str | None = None
    index: int | None = None
    instance: int | None = None
    model: str = ""
    holder: Holder | None = None
    workload: Workload | None = None
    team: str = ""
    activity_ratio: float | None = None
    cost_usd_per_hour: float | None = None
    gpu_share: float | None = None
    spinning: bool = False
    offset: int | None = None
    health_codes: tuple[str, ...] = ()
    reclaim_phase: str = ""
    remedy: str = ""
    caveats: tuple[str, ...] = ()
    acknowledged_by: str = ""

    @property
    def key(self) -> str:
        """The Kafka key."""
        return self.id
