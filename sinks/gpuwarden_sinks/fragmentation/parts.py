"""The server's part for fragmentation, and the same findings for a replay."""

import asyncio
import time
from collections.abc import Callable, Sequence

from aiohttp import web

from gpuwarden_sinks.fleet import Fleet
from gpuwarden_sinks.fragmentation.analysis import Analysis, Analyst
from gpuwarden_sinks.fragmentation.answers import Fragmentation, Hold
from gpuwarden_sinks.fragmentation.extender import Extender
from gpuwarden_sinks.fragmentation.gauges import Gauges
from gpuwarden_sinks.fragmentation.holds import choose_holds
from gpuwarden_sinks.fragmentation.placement import Placer
from gpuwarden_sinks.fragmentation.plans import unblocking_in
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings
from gpuwarden_sinks.fragmentation.stranded import StrandedFindings
from gpuwarden_sinks.fragmentation.supply import Snapshot
from gpuwarden_sinks.server import Context, Part
from gpuwarden_sinks.web import json_response

# A fleet so large that an analysis is slow gets fewer of them.
_REST_PER_WORK = 30
_REST_SECONDS_MAX = 60
_CATCH_UP_POLL_SECONDS = 0.1
_NODES_PER_TURN = 200


def build(context: Context, settings: FragmentationSettings) -> list["FragmentationPart"]:
    return [FragmentationPart(context, settings)]


def stranded_on_tick(fleet: Fleet, settings: FragmentationSettings) -> Callable[[], None]:
    """Return a function that brings `stranded` findings up to date, where no server runs."""
    analyst, findings = Analyst(settings), StrandedFindings(fleet, settings)

    def update() -> None:
        waits = any(demand.requests for demand in fleet.demand.values())
        findings.update(analyst.analyse(Snapshot(fleet)).queue if waits else [])

    return update


class FragmentationPart(Part):
    name = "fragmentation"

    def __init__(self, context: Context, settings: FragmentationSettings) -> None:
        self._fleet = fleet = context.fleet
        self._cluster = context.cluster
        self._settings = settings
        self._analyst = Analyst(settings)
        self._findings = StrandedFindings(fleet, settings)
        self._latest: Fragmentation | None = None
        self._unblocking: set[tuple[str, str]] = set()
        self._due_at = 0.0
        self._turn = asyncio.Lock()
        self._placer: Placer | None = None
        self._routes: list[web.AbstractRouteDef] = [web.get("/api/v1/fragmentation", self._answer)]
        if settings.extender.enabled:
            self._placer = Placer(fleet, context.cluster, settings.extender)
            self._routes += Extender(self._placer, context.registry).routes()
        context.registry.register(Gauges(lambda: self._latest if fleet.caught_up else None))

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return self._routes

    def unblocking_workloads(self, _: Fleet) -> set[tuple[str, str]]:
        """Return what `plans.unblocking_workloads` did at the latest analysis, without the wait."""
        return self._unblocking

    async def run(self) -> None:
        while True:
            if self._fleet.caught_up:
                await self._current()
            await asyncio.sleep(max(self._due_at - time.monotonic(), _CATCH_UP_POLL_SECONDS))

    async def _answer(self, _: web.Request) -> web.Response:
        if not self._fleet.caught_up:
            error = "The server is still catching up with the fleet. Ask again in a moment."
            return json_response({"error": error}, status=503)
        return json_response(await asyncio.shield(self._current()))

    async def _current(self) -> Fragmentation:
        async with self._turn:
            if self._latest is None or time.monotonic() >= self._due_at:
                self._latest = await self._refresh()
            return self._latest

    async def _refresh(self) -> Fragmentation:
        holds = self._placer.holds if self._placer else []
        # In a thread, so that pages and the scheduler are served meanwhile.
        analysis, seconds = await asyncio.to_thread(self._analyse, Snapshot(self._fleet), holds)
        if self._fleet.caught_up:
            self._findings.update(analysis.queue)
        if self._placer:
            self._placer.holds = analysis.answer.holds
            while not self._placer.catch_up(_NODES_PER_TURN):
                await asyncio.sleep(0)
        rest = max(self._settings.refresh_seconds, min(seconds * _REST_PER_WORK, _REST_SECONDS_MAX))
        # The first nodes of a new server must not wait a whole round to show.
        self._due_at = time.monotonic() + (rest if analysis.answer.models else min(rest, 1))
        return analysis.answer

    def _analyse(self, snapshot: Snapshot, holds: list[Hold]) -> tuple[Analysis, float]:
        began = time.thread_time()
        analysis = self._analyst.analyse(snapshot)
        self._unblocking = unblocking_in(analysis.supplies)
        extender = self._settings.extender
        for supply in analysis.supplies:
            if extender.enabled and supply.cluster == self._cluster:
                analysis.answer.holds = choose_holds(supply, holds, extender, snapshot.at_ms)
        return analysis, time.thread_time() - began
