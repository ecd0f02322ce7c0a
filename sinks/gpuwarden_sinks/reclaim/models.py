"""What the routes under /api/v1/reclaims take and give.

GET  /api/v1/reclaims?limit=N&offset=N                        Reclaims
GET  /api/v1/reclaims/dry-run?limit=N&offset=N                WouldReclaims
GET  /api/v1/reclaims/workload?workload=KEY&cluster=NAME      Reclaimability
POST /api/v1/reclaims/undo           UndoRequest              Outcome
POST /api/v1/reclaims/snooze         SnoozeRequest            Outcome
POST /api/v1/reclaims/reset-breaker  ResetRequest, or none    Outcome
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.settings import Mode

ROUTE = "/api/v1/reclaims"
SNOOZE_HOURS_MAX = 366 * 24

VetoCode = Literal[
    "mode",
    "other_cluster",
    "no_gpus",
    "not_kubernetes",
    "unknown_kind",
    "not_opted_in",
    "replaced",
    "unconfirmed",
    "pending",
    "no_sample",
    "stale",
    "faulty",
    "shared",
    "not_idle",
    "spinning",
    "too_soon",
    "active",
    "snoozed",
    "disruption_budget",
    "deletes_volumes",
    "changing",
    "reverted",
    "no_demand",
    "breaker",
    "standby",
    "kubernetes",
    "slurm",
    "heterogeneous",
    "unwarned",
    "replayed",
]
Phase = Literal["warning", "announced", "stopping", "reclaimed", "undone", "reverted", "resumed"]
"""`warning` and `stopping` are intents: recorded, and perhaps not yet carried out."""
Action = Literal[
    "announced",
    "cancelled",
    "reclaimed",
    "refused",
    "undone",
    "reverted",
    "resumed",
    "not_released",
    "snoozed",
    "breaker_tripped",
    "breaker_reset",
]


class Veto(Struct, frozen=True):
    """One reason to leave a workload alone. `reason` is a whole sentence."""

    code: VetoCode
    reason: str


class LogEntry(Struct, kw_only=True):
    """One line of the log. The breaker's lines have no workload. `by` is who gave a command."""

    at_ms: int
    action: Action
    reason: str
    workload: Workload | None = None
    code: VetoCode | None = None
    by: str = ""


class Reclaim(Struct, kw_only=True):
    """One workload, from its warning on.

    `gpus` counts physical GPUs, so a MIG instance is a fraction. `cost_usd_per_hour` is what they
    cost when it was warned, without the `unpriced_gpus`. `saved_usd` is null if all are unpriced.
    `brought_back_by` is the person who undid it, or the field manager that reverted or resumed it.
    """

    id: str
    cluster: str
    workload: Workload
    team: str
    phase: Phase
    gpus: float
    cost_usd_per_hour: float | None
    announced_at_ms: int
    due_at_ms: int
    unpriced_gpus: float = 0.0
    reclaimed_at_ms: int | None = None
    ended_at_ms: int | None = None
    brought_back_by: str | None = None
    released_gpu_hours: float = 0.0
    saved_usd: float | None = None


class WouldReclaim(Struct, kw_only=True):
    """A workload that would have been stopped, had it opted in and the mode been `enforce`.

    It is a regret if it has `worked_at_ms`. `gpu_hours` and `cost_usd` are what it went on to hold
    unused until then: the most that could have been saved, as a free GPU is still billed. With
    `after_reset`, the breaker had tripped earlier, and a person is assumed to have reset it.
    `jobs` has the ids of the Slurm jobs, which may be only some tasks of an array.
    """

    cluster: str
    workload: Workload
    team: str
    opted_in: bool
    gpus: float
    cost_usd_per_hour: float | None
    announced_at_ms: int
    reclaimed_at_ms: int
    after_reset: bool
    gpu_hours: float = 0.0
    unpriced_gpu_hours: float = 0.0
    cost_usd: float | None = None
    worked_at_ms: int | None = None
    jobs: tuple[str, ...] = ()


class Spared(Struct, kw_only=True):
    """A workload with an idle warning that would have been left alone, and the latest reason."""

    cluster: str
    workload: Workload
    at_ms: int
    code: VetoCode
    reason: str


class DryRunTotals(Struct, kw_only=True):
    """Sums of `WouldReclaim`. `cost_usd` leaves out the `unpriced_gpu_hours`."""

    reclaims: int
    regrets: int
    gpu_hours: float
    unpriced_gpu_hours: float
    cost_usd: float | None


class WouldReclaims(Struct, kw_only=True):
    """What `inform` mode would have stopped, newest first. The totals cover every page."""

    opted_in: DryRunTotals
    not_opted_in: DryRunTotals
    reclaims: list[WouldReclaim]


class Snooze(Struct, kw_only=True):
    """`until_ms` is null for one that was found in an annotation, and `reason` then has its end."""

    workload: Workload
    until_ms: int | None
    reason: str


class BreakerStatus(Struct, kw_only=True):
    """`reclaimed` of `limit` workloads were stopped within the window."""

    tripped_at_ms: int | None
    reclaimed: int
    limit: int
    window_seconds: float


class Reclaims(Struct, kw_only=True):
    """Lists are newest first. `paused` says why an enforcing server does not act just now.

    `done` has every past reclaim, and `stopped` those whose workload has not been started again.
    """

    cluster: str
    mode: Mode
    paused: str | None
    breaker: BreakerStatus
    announced: list[Reclaim]
    done: list[Reclaim]
    log: list[LogEntry]
    stopped: list[Reclaim] = []
    snoozed: list[Snooze] = []


class Reclaimability(Struct, kw_only=True):
    """Why one workload is or is not reclaimable. `reclaim` is its latest one.

    It is `stopped` until it is started again. `can_snooze` says that this server could snooze it.
    """

    reclaimable: bool
    summary: str
    vetoes: list[Veto]
    reclaim: Reclaim | None
    stopped: bool = False
    can_snooze: bool = False


class ResetRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    by: str = ""


class UndoRequest(ResetRequest, forbid_unknown_fields=True):
    """`workload` is `namespace/kind/name`, or `namespace/name` where that is clear."""

    workload: Annotated[str, Meta(max_length=1024)]


class SnoozeRequest(UndoRequest, forbid_unknown_fields=True):
    """0 hours ends a snooze, and lets a workload be tried again after a revert."""

    hours: Annotated[float, Meta(ge=0, le=SNOOZE_HOURS_MAX)]
