"""No message that the schemas accept can stop the engine, a checkpoint, the view or history.

Messages are drawn from the schemas' own types, so a new field is covered without a change here.
"""

from contextlib import closing

import pytest

from gpuwarden_cli.replay.pipeline import apply_outputs
from gpuwarden_schemas import FINDINGS, INCIDENTS, STATE, USAGE, Counters, Demand, encode
from gpuwarden_sinks.fleet.totals import totals
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.history.database import FILE_NAME, open_to_write
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.history.writer import WriteBatch, Writer
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.server.store import Store
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from tests.support.any_message import messages
from tests.support.messages import START_MS, Timeline, gpu

RULES = Rules(window_seconds=30, grace_seconds=20, silent_seconds=40, forget_seconds=300)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 60))]
)
def test_any_messages(seed, tmp_path):
    now_ms, engine, batch = START_MS, Engine(RULES), WriteBatch()
    fleet = Fleet(lambda: now_ms)
    fleet.set_caught_up(True)
    decider = Decider(fleet, Store())
    fleet.on_finding.append(lambda finding: batch.add(FINDINGS.decode(encode(finding))))
    fleet.on_incident.append(lambda incident: batch.add(INCIDENTS.decode(encode(incident))))
    settings = HistorySettings()
    with closing(open_to_write(tmp_path / FILE_NAME, settings)) as db:
        writer = Writer(db, settings)
        for offset, (now_ms, message) in enumerate(messages(seed, 600)):
            if isinstance(message, Demand):
                fleet.apply(message)
                continue
            engine.feed(message, offset, now_ms if seed % 2 else None)
            outputs = engine.drain()
            for state in outputs.states:
                assert STATE.decode(encode(state)) == state
            apply_outputs(outputs, fleet)
            for usage in outputs.usage:
                batch.add(USAGE.decode(encode(usage)))
            decider.step()
            counted = totals(device for _, device in fleet.devices())
            assert counted.idle <= counted.allocated <= counted.devices
            if offset % 5 == 0:
                engine = Engine(RULES, snapshots.restore(snapshots.dump(engine.memory), "", ""))
            if offset % 150 == 0:
                writer.write(batch)
                batch = WriteBatch()
        writer.write(batch)
        for day_ms in writer.unsummed_days(2**50):
            writer.sum_day(day_ms)
        assert db.execute("SELECT count(*) FROM usage").fetchone()[0] > 0
        assert db.execute("SELECT count(*) FROM findings").fetchone()[0] > 0
        writer.prune(now_ms)
        Writer(db, settings)


def test_a_counter_that_swings_between_its_limits_still_fits_a_checkpoint():
    timeline = Timeline()
    for step in range(20):
        timeline.step([gpu(0.0, counters=Counters(pcie_replays=step % 2 * 2**62))])
    memory = timeline.pipeline.driver.engine.memory
    assert snapshots.restore(snapshots.dump(memory), "", "") == memory
