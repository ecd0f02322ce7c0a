"""The fragmentation service, and `stranded` findings for the demo, which drives its own clock."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from aiohttp import web

from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.analysis import Analyser, Analysis
from gpuwarden_sinks.fragmentation.extender import Extender
from gpuwarden_sinks.fragmentation.gauges import Gauges
from gpuwarden_sinks.fragmentation.holds import choose_holds
from gpuwarden_sinks.fragmentation.models import Fragmentation, HeldNode, ModelMeasure
from gpuwarden_sinks.fragmentation.placement import Placer
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings
from gpuwarden_sinks.fragmentation.stranded import StrandedFindings
from gpuwarden_sinks.fragmentation.supply import Snapshot, cache_of, requests_of
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.web import json_response

T = TypeVar("T")

# The pause after an analysis, as a multiple of its CPU time. It is longer while nobody asks.
_REST_PER_WORK = 30
_REST_PER_WORK_UNASKED = 1000
_REST_SECONDS_MAX = 60
_CATCH_UP_POLL_SECONDS = 0.1
_NODES_PER_TURN = 25


def stranded_on_tick(fleet: Fleet, settings: FragmentationSettings) -> Callable[[], None]:
    """Return a function that brings `stranded` findings up to date each time it is called."""
    analyser, findings = Analyser(settings), StrandedFindings(fleet, settings)

    def update() -> None:
        if not any(map(requests_of, fleet.demand.values())):
            findings.update([], fleet.now_ms())
            return
        analysis = analyser.analyse(Snapshot(fleet))
        if findings.needs_plans(analysis.queue, analysis.at_ms):
            analysis.add_plans()
        findings.update(analysis.queue, analysis.at_ms)

    return update


class FragmentationService(Service):
    name = "fragmentation"

    def __init__(self, context: ServerContext, settings: FragmentationSettings) -> None:
        self._fleet = fleet = context.fleet
        self._cluster = context.cluster
        self._settings = settings
        self._analyser = Analyser(settings)
        self._findings = StrandedFindings(fleet, settings)
        self._latest: Analysis | None = None
        self._analysed_at = self._work_seconds = 0.0
        self._lock = asyncio.Lock()
        self._placer: Placer | None = None
        self._routes: list[web.AbstractRouteDef] = [web.get("/api/v1/fragmentation", self._get)]
        if settings.extender.enabled:
            self._placer = Placer(fleet, context.cluster, settings.extender)
            self._routes += Extender(self._placer, context.registry).routes()
        cache_of(fleet).follow(fleet)
        context.registry.register(Gauges(self._models))

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return self._routes

    async def run(self) -> None:
        # Holds follow the queue, so the extender counts as someone who is always asking.
        rest_per_work = _REST_PER_WORK if self._placer else _REST_PER_WORK_UNASKED
        while True:
            if self._fleet.caught_up:
                async with self._lock:
                    await self._current(rest_per_work)
            await asyncio.sleep(max(self._due_in(rest_per_work), _CATCH_UP_POLL_SECONDS))

    async def _get(self, _: web.Request) -> web.Response:
        if not self._fleet.caught_up:
            error = "The server is still catching up with the fleet. Try again in a moment."
            return json_response({"error": error}, status=503)
        return json_response(await asyncio.shield(self._report()))

    async def _report(self) -> Fragmentation:
        async with self._lock:
            analysis = await self._current(_REST_PER_WORK)
            return await self._work(lambda: analysis.report)

    def _models(self) -> list[ModelMeasure]:
        return self._latest.models if self._latest and self._fleet.caught_up else []

    def _due_in(self, rest_per_work: float) -> float:
        rest = min(self._work_seconds * rest_per_work, _REST_SECONDS_MAX)
        rest = max(rest, self._settings.refresh_seconds)
        # The first nodes of a new server must not wait a whole round to show.
        return self._analysed_at + (rest if self._models() else min(rest, 1)) - time.monotonic()

    async def _current(self, rest_per_work: float) -> Analysis:
        if self._latest is None or self._due_in(rest_per_work) <= 0:
            self._latest = await self._refresh()
            self._analysed_at = time.monotonic()
        return self._latest

    async def _refresh(self) -> Analysis:
        holds = self._placer.holds if self._placer else []
        self._work_seconds = 0
        analysis = await self._work(partial(self._analyse, Snapshot(self._fleet), holds))
        if self._findings.needs_plans(analysis.queue, analysis.at_ms):
            await asyncio.to_thread(analysis.add_plans)
        if self._fleet.caught_up:
            self._findings.update(analysis.queue, analysis.at_ms)
        if self._placer:
            self._placer.holds = analysis.holds
            while not self._placer.catch_up(_NODES_PER_TURN):
                await asyncio.sleep(0)
        return analysis

    async def _work(self, function: Callable[[], T]) -> T:
        """Run it in a thread, so that pages and the scheduler are served meanwhile."""

        def timed() -> T:
            began = time.thread_time()
            result = function()
            self._work_seconds += time.thread_time() - began
            return result

        return await asyncio.to_thread(timed)

    def _analyse(self, snapshot: Snapshot, holds: list[HeldNode]) -> Analysis:
        analysis = self._analyser.analyse(snapshot)
        extender = self._settings.extender
        for supply in analysis.supplies:
            if extender.enabled and supply.cluster == self._cluster:
                analysis.holds = choose_holds(supply, holds, extender, snapshot.at_ms)
        return analysis
