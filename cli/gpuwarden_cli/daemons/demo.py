"""The simulated fleet through the real engine and server, isolated from every outside system."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Final

from gpuwarden_agent.simulator.nodes import CLUSTER
from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.config.settings import HttpSettings, Settings
from gpuwarden_cli.daemons.server import Server
from gpuwarden_cli.output.fleet import SIMULATED
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_cli.replay.report import Report
from gpuwarden_common import clock
from gpuwarden_schemas import Acknowledgement, Secret
from gpuwarden_sinks.fragmentation.service import stranded_on_tick
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.simulated import SimulatedCluster
from gpuwarden_stream.local import TICK_MS

# The past is sampled sparsely for speed, but often enough that no node counts as silent.
_PAST_INTERVAL_MS: Final = 100_000
_PAST_SAMPLES_MAX: Final = 100_000
_PAST_STEPS_MIN, _PAST_STEPS_MAX = 27, 288
_MESSAGES_PER_TURN: Final = 200

Step = tuple[int, int]
"""A time, and the interval since the last."""


def clock_ms() -> int:
    """Return the time of the latest live sample."""
    return clock.now_ms() // TICK_MS * TICK_MS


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
    """Uses its own settings, so that the user's cannot make it alert or reach a cluster."""

    def __init__(self, gpus: int, seed: int, state_dir: Path, token: Secret | None = None) -> None:
        self._gpus = gpus
        self._now_ms = clock_ms()
        self._simulator = Simulator(self._now_ms, gpus=gpus, seed=seed)
        # A visitor finds both breakers tripped, and a repaired node that waits in quarantine.
        first_ms, _ = next(past_steps(self._now_ms, gpus))
        self._simulator.add_passing_fault(first_ms + _PAST_INTERVAL_MS)
        two_nodes = min(1, 2.5 / len(self._simulator.nodes))
        self._settings = Settings(
            cluster=CLUSTER,
            state_dir=str(state_dir),
            http=HttpSettings(token=token),
            history=HistorySettings(retention_days=2),
            reclaim=ReclaimSettings(mode="enforce", breaker_workloads=1),
            quarantine=QuarantineSettings(
                cordon=True, healthy_seconds=86_400, breaker_ratio=two_nodes
            ),
        )
        self._pipeline = Pipeline(self._settings.rules)
        self._fleet = self._pipeline.fleet
        cluster = SimulatedCluster(self._fleet.now_ms, self._simulator.set_stopped)
        self.server = Server(self._settings, self._fleet, self._acknowledge, simulated=cluster)

    async def report_past(self, *, as_json: bool) -> None:
        """Simulate the past hours, and print what was found. `as_json` keeps no history."""
        if not as_json:
            self._pipeline.on_usage.append(self.server.history.add)
        report = Report(self._pipeline)
        report.notes.append(SIMULATED)
        with report.collecting():
            await self._simulate_past()
        report.print(as_json)

    async def live(self) -> None:
        async for step in live_steps(self._now_ms):
            await self._feed(step)
            self._fleet.forget_resolved()

    async def _simulate_past(self) -> None:
        """The server's services sleep by the wall clock, so call their steps directly here."""
        find_stranded = stranded_on_tick(self._fleet, self._settings.fragmentation)
        for step in past_steps(self._now_ms, self._gpus):
            await self._feed(step)
            find_stranded()
            self.server.incidents.decider.step()
            await self.server.reclaimer.step()
            await self.server.quarantine.step()
        self._pipeline.finish()

    async def _feed(self, step: Step) -> None:
        for count, message in enumerate(self._simulator.step(*step)):
            self._pipeline.feed(message)
            if count % _MESSAGES_PER_TURN == 0:
                await asyncio.sleep(0)
        self._pipeline.advance(step[0])

    async def _acknowledge(self, command: Acknowledgement) -> None:
        self._pipeline.feed(command)
        self._pipeline.flush()
