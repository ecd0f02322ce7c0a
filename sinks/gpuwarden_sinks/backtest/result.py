"""The result of a backtest. Lists are oldest first, and totals include what a list omits."""

from msgspec import Struct

from gpuwarden_schemas import FindingKind, Severity
from gpuwarden_sinks.reclaim.models import Spared, WouldReclaim

LISTED_MAX = 10_000


class WouldPage(Struct, kw_only=True):
    """An alert that would have been sent, or sent again at a higher severity."""

    at_ms: int
    key: str
    severity: Severity
    kinds: tuple[FindingKind, ...]
    summary: str
    receivers: list[str]
    resolved_at_ms: int | None = None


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
    pages: list[WouldPage]
    reclaims: list[WouldReclaim]
    regrets: list[WouldReclaim]
    spared: list[Spared]
