"""Runs alerting and reclaiming on the messages' time, and sends and stops nothing.

backtest = Backtest(pipeline.fleet, settings.alerts, settings.reclaim)  # Before any message.
pipeline.on_tick.append(backtest.tick)
...
result = backtest.result()
"""

from functools import partial

from msgspec.structs import replace

from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.pages import Pages
from gpuwarden_sinks.backtest.result import (
    LISTED_MAX,
    BacktestResult,
    BacktestTotals,
)
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.plans import unblocking
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.reclaim.dry_run import DryRun, totals_of
from gpuwarden_sinks.reclaim.judge import Judge
from gpuwarden_sinks.reclaim.models import WouldReclaim
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.server.store import Store


class Backtest:
    """It adds incidents to the fleet view, and changes nothing else. It ignores `reclaim.mode`."""

    def __init__(self, fleet: Fleet, alerts: AlertSettings, reclaim: ReclaimSettings) -> None:
        self._fleet = fleet
        self.incidents = Decider(fleet, Store())
        self._pages = Pages(fleet, alerts)
        self._reclaims = DryRun(fleet, reclaim, Judge(fleet, reclaim), partial(unblocking, fleet))

    def tick(self) -> None:
        now_ms = self._fleet.now_ms()
        self.incidents.step()
        self._pages.tick(now_ms)
        self._reclaims.tick(now_ms)

    def result(self) -> BacktestResult:
        self.tick()
        self._reclaims.count_up(self._fleet.now_ms())
        done = [_rounded(reclaim) for reclaim in self._reclaims.done]
        regrets = [reclaim for reclaim in done if reclaim.worked_at_ms is not None]
        sums = totals_of(done)
        totals = BacktestTotals(
            pages=self._pages.count,
            announced=self._reclaims.announcements,
            reclaims=len(done),
            opted_in=sum(reclaim.opted_in for reclaim in done),
            regrets=len(regrets),
            breaker_trips=sum(self._reclaims.trips.values()),
            gpu_hours=sums.gpu_hours,
            unpriced_gpu_hours=sums.unpriced_gpu_hours,
            cost_usd=sums.cost_usd if done else 0.0,
        )
        return BacktestResult(
            totals=totals,
            pages=self._pages.listed,
            reclaims=done[:LISTED_MAX],
            regrets=regrets[:LISTED_MAX],
            spared=list(self._reclaims.spared.values()),
        )


def _rounded(reclaim: WouldReclaim) -> WouldReclaim:
    cost_usd = None if reclaim.cost_usd is None else round(reclaim.cost_usd, 6)
    return replace(
        reclaim,
        gpu_hours=round(reclaim.gpu_hours, 6),
        unpriced_gpu_hours=round(reclaim.unpriced_gpu_hours, 6),
        cost_usd=cost_usd,
    )
