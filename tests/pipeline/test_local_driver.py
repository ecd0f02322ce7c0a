"""The local driver takes all time from its input."""

from gpuwarden_schemas import Tick
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.local import CheckpointFile, LocalDriver
from tests.support.messages import MINUTE_MS, START_MS, gpu, sample


def tick_times(driver, ticks):
    return [driver.now_ms - START_MS for _ in ticks]


def test_a_node_is_silent_only_once_the_watermark_has_passed_it():
    driver = LocalDriver(Rules())
    list(driver.play(sample(START_MS, [gpu(0.9)])))

    def kinds(to_ms):
        return [finding.kind for outputs in driver.advance(to_ms) for finding in outputs.findings]

    for _ in range(100):
        assert kinds(START_MS + 10_000) == []
    assert "node_silent" in kinds(START_MS + 30 * MINUTE_MS)


def test_samples_bring_ticks_until_the_input_has_its_own():
    driver = LocalDriver(Rules())

    def play(message):
        return tick_times(driver, driver.play(message))

    assert play(sample(START_MS, [gpu(0.9)])) == []
    assert play(sample(START_MS + 20_000, [gpu(0.9)])) == [0, 10_000]
    assert play(Tick(at_ms=START_MS + 21_000, interval_ms=10_000)) == [21_000]
    assert play(Tick(at_ms=START_MS + 22_000, interval_ms=10_000)) == []  # Another partition's.
    assert play(sample(START_MS + 60_000, [gpu(0.9)])) == []


async def test_a_restored_driver_starts_by_repeating_its_states(tmp_path):
    driver, checkpoint = LocalDriver(Rules()), CheckpointFile(tmp_path)
    assert checkpoint.load() is None
    driver.feed(sample(START_MS, [gpu(0.9)]))
    states = driver.drain().states
    await checkpoint.save(snapshots.dump(driver.engine.memory))
    assert states
    assert LocalDriver(Rules(), checkpoint.load()).drain().states == states
