"""A week of pods that last minutes and nodes that last hours leaves nothing behind."""

import gc
import sys
from statistics import mean

import pytest
from prometheus_client import generate_latest

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.server import Server
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_schemas import JobOutcome, Tick
from gpuwarden_stream import snapshots
from tests.support.messages import MINUTE_MS, START_MS

STEP_MS = 3 * MINUTE_MS
SHOWCASE_GPUS = 92
DAY_MS = 1440 * MINUTE_MS


@pytest.mark.parametrize("nodes", [2, pytest.param(16, marks=pytest.mark.long)])
async def test_memory_state_and_series_stay_flat(tmp_path, nodes):
    simulator = Simulator(START_MS, gpus=SHOWCASE_GPUS + 8 * nodes, seed=1, churn=True)
    del simulator.nodes[:-nodes]
    settings = Settings(state_dir=str(tmp_path))
    pipeline = Pipeline(settings.rules)
    fleet = pipeline.fleet
    server = Server(settings, fleet, acknowledge=None)
    pipeline.on_usage.append(server.history.add)
    ended, measures = 0, []

    for at_ms in range(START_MS + STEP_MS, START_MS + 7 * DAY_MS + 1, STEP_MS):
        for message in simulator.step(at_ms, STEP_MS):
            ended += isinstance(message, JobOutcome)
            pipeline.feed(message)
        pipeline.feed(Tick(at_ms=at_ms, interval_ms=STEP_MS))
        fleet.forget_resolved()
        if at_ms % (DAY_MS // 4) == 0:
            await server.history.flush()
            series = generate_latest(server.context.registry).count(b"\ngpuwarden_")
            state = len(snapshots.dump(pipeline.driver.engine.memory))
            view = len(fleet.nodes) + len(fleet.open) + len(fleet.resolved)
            gc.collect()
            measures.append((series, state, view, sys.getallocatedblocks()))

    assert ended > 500 * nodes
    early, late = (
        [mean(c) for c in zip(*days, strict=True)] for days in (measures[4:12], measures[-8:])
    )
    for before, after in zip(early[:3], late[:3], strict=True):
        assert after < 1.3 * before, (early, late)
    # Over half of the pods ended in between, so one object kept for each would show.
    assert late[3] - early[3] < ended / 2, (early, late)
