"""Runs alerting and reclaiming on the messages' time, and sends and stops nothing.

backtest = Backtest(pipeline.fleet, settings.alerts, settings.reclaim)  # Before any message.
pipeline.on_tick.append(backtest.tick)
...
result = backtest.result()
"""

from math import fsum

from msgspec.structs import replace

from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.backtest.pages import Pages
from gpuwarden_sinks.backtest.reclaims import BacktestReclaimer
from gpuwarden_sinks.backtest.result import (
    LISTED_MAX,
    BacktestResult,
    BacktestTotals,
    WouldReclaim,
)
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.server.store import Store


class Backtest:
    """It adds incidents to the fleet view, and changes nothing else. It ignores `reclaim.mode`."""

    def __init__(self, fleet: Fleet, alerts: AlertSettings, reclaim: ReclaimSettings) -> None:
        self._fleet = fleet
        self.incidents = Decider(fleet, Store())
        self._pages = Pages(fleet, alerts)
        self._reclaims = BacktestReclaimer(fleet, reclaim)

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
        costs = [reclaim.cost_usd for reclaim in done if reclaim.cost_usd is not None]
        totals = BacktestTotals(
            pages=self._pages.count,
            announced=self._reclaims.announcements,
            reclaims=len(done),
            opted_in=sum(reclaim.opted_in for reclaim in done),
            regrets=len(regrets),
            breaker_trips=sum(self._reclaims.trips.values()),
            gpu_hours=round(fsum(reclaim.gpu_hours for reclaim in done), 6),
            unpriced_gpu_hours=round(fsum(reclaim.unpriced_gpu_hours for reclaim in done), 6),
            cost_usd=round(fsum(costs), 6) if costs or not done else None,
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
