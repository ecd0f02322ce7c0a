"""Drives one engine in this process, with no Kafka. Time is always an argument."""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpuwarden_common.damage import Damaged, set_aside
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import NodeSample, Telemetry, Tick
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.agent_tracker import SET_BACK_FROM_MS
from gpuwarden_stream.engine.engine import Engine, Memory, Outputs
from gpuwarden_stream.engine.settings import Rules

TICK_MS = 10_000
CHECKPOINT_FILE_NAME = "engine.checkpoint"
_LONG_GAP_TICKS = 360


class LocalDriver:
    """Numbers the engine's input, and adds the ticks that tell it how much time has passed.

    `play` and `advance` are generators that yield the outputs at each tick. They do their work
    only as they are iterated. `now_ms` is the time of the latest sample or tick.
    """

    def __init__(self, rules: Rules, memory: Memory | None = None) -> None:
        self.now_ms = 0
        self.engine = Engine(rules, memory)
        self.engine.republish()
        self._next_tick_ms: int | None = None
        self._recorded_tick_ms: int | None = None

    def feed(self, message: Telemetry, broker_ms: int | None = None) -> None:
        """Take in one message as it is, with no tick added or dropped."""
        self.engine.feed(message, self.engine.memory.next_offset, broker_ms)
        if isinstance(message, NodeSample | Tick):
            at_ms = broker_ms or _time_of(message)
            set_back = isinstance(message, Tick) and at_ms < self.now_ms - SET_BACK_FROM_MS
            self.now_ms = at_ms if set_back else max(self.now_ms, at_ms)

    def play(self, message: Telemetry, broker_ms: int | None = None) -> Iterator[Outputs]:
        """Take in the next message of an input that is in order of time.

        Samples move time forward, until the input turns out to have ticks of its own.
        """
        if isinstance(message, Tick):
            # Every Kafka partition has its own ticks, and one engine needs them only once.
            at_ms, last_ms = broker_ms or message.at_ms, self._recorded_tick_ms
            if last_ms is None or not -SET_BACK_FROM_MS < at_ms - last_ms < message.interval_ms / 2:
                self._recorded_tick_ms = at_ms
                self.feed(message, broker_ms)
                yield self.drain()
            return
        if isinstance(message, NodeSample) and self._recorded_tick_ms is None:
            # A tick comes after the samples of the same moment, so that it sees them.
            yield from self.advance((broker_ms or _time_of(message)) - 1)
        self.feed(message, broker_ms)

    def advance(self, to_ms: int) -> Iterator[Outputs]:
        """Tick every ten seconds up to `to_ms`. In a gap of hours, the steps grow.

        Pass a source's watermark: the time up to which all of its samples have been fed.
        """
        if self._next_tick_ms is None:
            self._next_tick_ms = to_ms - to_ms % TICK_MS + TICK_MS
        step_ms, count = TICK_MS, 0
        while self._next_tick_ms <= to_ms:
            self.feed(Tick(at_ms=self._next_tick_ms, interval_ms=step_ms))
            count += 1
            left_ms = (to_ms - self._next_tick_ms) // TICK_MS * TICK_MS
            step_ms = max(min(TICK_MS << (count // _LONG_GAP_TICKS), left_ms), TICK_MS)
            self._next_tick_ms += step_ms
            yield self.drain()

    def drain(self) -> Outputs:
        """Return what has changed since the last outputs."""
        return self.engine.drain()

    def finish(self) -> Outputs:
        """Close the usage spans, and return every node's state as of its last sample."""
        self.engine.finish()
        return self.drain()


def _time_of(message: NodeSample | Tick) -> int:
    """A sample cannot be from later than it was sent, whatever its clock said."""
    sent_at_ms = message.sent_at_ms if isinstance(message, NodeSample) else None
    return min(message.at_ms, sent_at_ms or message.at_ms)


class CheckpointFile:
    """The engine's checkpoint in the state folder."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / CHECKPOINT_FILE_NAME
        # One thread, so that the last save cannot overtake one that was cancelled in mid-write.
        self._writer = ThreadPoolExecutor(1, "checkpoint")

    def load(self) -> Memory | None:
        try:
            data = self.path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(
                f"Cannot read {self.path}: {error.strerror}. Check its permissions."
            ) from None
        try:
            return snapshots.restore(data, str(self.path), "")
        except Damaged as error:
            consequence = "Windows fill again, but latched XIDs are forgotten."
            set_aside(self.path, str(error.__cause__), consequence)
            return None

    async def save(self, snapshot: bytes) -> None:
        """Replace the file atomically, or raise OSError."""
        await asyncio.wrap_future(self._writer.submit(self._write, snapshot))

    def _write(self, snapshot: bytes) -> None:
        draft = self.path.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(snapshot)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
