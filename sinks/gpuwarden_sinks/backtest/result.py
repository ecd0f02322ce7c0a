"""The result of a backtest. Lists are oldest first, and totals include what a list omits."""

from msgspec import Struct

from gpuwarden_schemas import FindingKind, Severity, Workload
from gpuwarden_sinks.reclaim.models import VetoCode

LISTED_MAX = 10_000


class Page(Struct, kw_only=True):
    """An alert that would have been sent, or sent again at a higher severity."""

    at_ms: int
    key: str
    severity: Severity
    kinds: tuple[FindingKind, ...]
    summary: str
    receivers: list[str]
    resolved_at_ms: int | None = None


class WouldReclaim(Struct, kw_only=True):
    """A workload that would have been stopped, had it opted in and the mode been `enforce`.

    It is a regret if it has `worked_at_ms`. `gpu_hours` and `cost_usd` are what it went on to hold
    unused until then: the most that could have been saved, as a free GPU is still billed. With
    `after_reset`, the breaker had tripped earlier, and a person is assumed to have reset it.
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


class Spared(Struct, kw_only=True):
    """A workload with an idle warning that would have been left alone, and the latest reason."""

    cluster: str
    workload: Workload
    at_ms: int
    code: VetoCode
    reason: str


class BacktestTotals(Struct, kw_only=True):
    """`announced` counts warnings, of which some were withdrawn or still running at the end.

    `cost_usd` leaves out the `unpriced_gpu_hours`.
    """

    pages: int
    announced: int
    reclaims: int
    opted_in: int
    regrets: int
    breaker_trips: int
    gpu_hours: float
    unpriced_gpu_hours: float
    cost_usd: float | None


class BacktestResult(Struct, kw_only=True):
    """`regrets` repeats those of `reclaims` that went on to work."""

    totals: BacktestTotals
    pages: list[Page]
    reclaims: list[WouldReclaim]
    regrets: list[WouldReclaim]
    spared: list[Spared]
