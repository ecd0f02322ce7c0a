"""The simulated fleet through the real engine and server, with no way out to the world.

Its parts are listed here, apart from a real server's, and take no settings of the user's. So no
setting can make the demo send an alert or reach a cluster.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Final

from prometheus_client import CollectorRegistry

from gpuwarden_agent.simulator.nodes import CLUSTER
from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.pipeline import TICK_MS, Pipeline
from gpuwarden_cli.report.report import Report
from gpuwarden_cli.report.shape import ReportData
from gpuwarden_schemas import Acknowledgement
from gpuwarden_sinks.api import parts as api
from gpuwarden_sinks.dashboard import parts as dashboard
from gpuwarden_sinks.history import parts as history
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.metrics import parts as metrics
from gpuwarden_sinks.metrics.settings import MetricSettings
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.simulated import SimulatedCluster
from gpuwarden_sinks.server import Context, Part
from gpuwarden_sinks.store import Store
from gpuwarden_stream.engine.settings import Rules

NOTE: Final = "Simulated fleet: every GPU, workload and price is made up."

# The past is sampled seldom, to be quick, yet often enough that no node counts as silent.
_PAST_INTERVAL_MS: Final = 100_000
_PAST_SAMPLES_MAX: Final = 100_000
_PAST_STEPS_MIN, _PAST_STEPS_MAX = 27, 288
_MESSAGES_PER_TURN: Final = 200

Step = tuple[int, int]
"""A time, and the interval since the last."""


def clock_ms() -> int:
    """Return the time of the latest live sample."""
    return int(time.time() * 1000) // TICK_MS * TICK_MS


def past_steps(now_ms: int, gpus: int) -> Iterator[Step]:
    """Yield eight hours up to `now_ms`. A large fleet gets less, but enough for every finding."""
    steps = max(_PAST_STEPS_MIN, min(_PAST_STEPS_MAX, _PAST_SAMPLES_MAX // gpus))
    for before in range(steps, -1, -1):
        yield now_ms - before * _PAST_INTERVAL_MS, _PAST_INTERVAL_MS


async def live_steps(last_ms: int) -> AsyncIterator[Step]:
    """Yield a step every ten seconds, or longer ones while behind the clock."""
    while True:
        await asyncio.sleep(min(TICK_MS / 1000, max(0, (last_ms + TICK_MS) / 1000 - time.time())))
        interval_ms = min(clock_ms() - last_ms, _PAST_INTERVAL_MS)
        if interval_ms > 0:
            last_ms += interval_ms
            yield last_ms, interval_ms


class Demo:
    """Ask for `server_parts` before `live_through_past`, so that they see that too."""

    def __init__(self, gpus: int, seed: int, state_dir: Path, registry: CollectorRegistry) -> None:
        self._gpus = gpus
        self._now_ms = clock_ms()
        self._simulator = Simulator(self._now_ms, gpus=gpus, seed=seed)
        self._rules = Rules()
        self._pipeline = Pipeline(self._rules)
        self._fleet = self._pipeline.fleet
        self._context = Context(
            cluster=CLUSTER,
            fleet=self._fleet,
            store=Store(),
            registry=registry,
            state_dir=state_dir,
            public_url="",
            acknowledge=self._acknowledge,
            simulated=True,
        )
        cluster = SimulatedCluster(self._fleet.now_ms, self._simulator.set_stopped)
        self._reclaimer = Reclaimer(self._context, ReclaimSettings(mode="enforce"), cluster)
        self._history: history.HistoryPart | None = None

    def server_parts(self) -> list[Part]:
        [self._history] = history.build(self._context, HistorySettings(retention_days=2))
        self._pipeline.on_usage.append(self._history.add)
        return [
            self._history,
            self._reclaimer,
            *metrics.build(self._context, MetricSettings()),
            *api.build(self._context, self._rules),
            *dashboard.build(),
        ]

    async def live_through_past(self) -> ReportData:
        listeners = list(self._pipeline.on_usage), list(self._fleet.on_finding)
        report = Report(self._pipeline)
        report.notes.append(NOTE)
        for step in past_steps(self._now_ms, self._gpus):
            await self._feed(step)
            await self._reclaimer.step()
        self._pipeline.finish()
        if self._history is not None:
            await self._history.flush()
        # A report keeps all that it hears, and the demo may run for weeks.
        self._pipeline.on_usage[:], self._fleet.on_finding[:] = listeners
        return report.build()

    async def live(self) -> None:
        async for step in live_steps(self._now_ms):
            await self._feed(step)
            self._fleet.forget_resolved()

    async def _feed(self, step: Step) -> None:
        for count, message in enumerate(self._simulator.step(*step)):
            self._pipeline.feed(message)
            if count % _MESSAGES_PER_TURN == 0:
                await asyncio.sleep(0)
        self._pipeline.advance(step[0])

    async def _acknowledge(self, command: Acknowledgement) -> None:
        self._pipeline.feed(command)
        self._pipeline.flush()
