"""One source as the chooser sees it: whether it works, and when to try it again."""

import asyncio
import logging
import time
from typing import Final

from gpuwarden_agent.sources.base import NodeReading, Source
from gpuwarden_agent.sources.table import SOURCES
from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_common.retry import Backoff

log = logging.getLogger(__name__)

_RETRY_ROUNDS_MAX: Final = 6
# Four of the exporter's default 30-second collections.
_FROZEN_AFTER_SECONDS: Final = 120


class SourceCandidate:
    """Each read is a task that may outlast its round, so a slow source delays no sample.

    `works` is None until the source has been tried.
    """

    def __init__(self, source: Source, interval_seconds: float) -> None:
        self.name = source.name
        self.traits = SOURCES[source.name]
        self.works: bool | None = None
        self.reason = "It has not answered yet."
        self.task: asyncio.Task[None] | None = None
        self.reading: NodeReading | None = None
        self.replaced: list[NodeReading] = []
        self.rounds_to_skip = 0
        self.useless_rounds = 0
        self._source = source
        self._interval_seconds = interval_seconds
        self._read_at = 0.0
        self._backoff = Backoff(1, _RETRY_ROUNDS_MAX)
        self._energy: dict[str, tuple[int, int]] = {}

    @property
    def reading_now(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def frozen(self) -> set[tuple[str, str]]:
        """This source's name with each GPU whose energy counter has stopped moving."""
        reads = _FROZEN_AFTER_SECONDS / self._interval_seconds
        return {(self.name, uuid) for uuid, (_, same) in self._energy.items() if same >= reads}

    def begin(self) -> None:
        if not self.reading_now:
            self.task = asyncio.create_task(self._read())

    def take(self) -> NodeReading | None:
        """Return the latest reading, once, unless it is too old to count as current."""
        if time.monotonic() - self._read_at > max(1.5 * self._interval_seconds, 1):
            self._put(None)
        reading, self.reading = self.reading, None
        return reading

    async def close(self) -> None:
        """Stop the source. One that runs programs starts again with the next `begin`."""
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])
        await self._source.close()
        self.task, self.reading = None, None
        self.works = self.works and None

    async def _read(self) -> None:
        try:
            reading = await self._source.read()
        except SourceUnavailable as error:
            self._fail(str(error))
        except Exception as error:
            # Odd output from one tool must not cost the node its other sources.
            reason = f"An unexpected {type(error).__name__}. Please report it, with the log."
            if reason != self.reason:
                log.exception("The source %s failed.", self.name)
            self._fail(reason)
        else:
            self.works, self._read_at = True, time.monotonic()
            self._backoff.succeeded()
            self.reason = "It did not answer within the interval."
            self._put(reading)
            if self.traits.caches:
                self._follow_energy(reading)

    def _put(self, reading: NodeReading | None) -> None:
        if self.reading:
            self.replaced.append(self.reading)
        self.reading = reading

    def _fail(self, reason: str) -> None:
        self.works, self.reason = False, reason
        self.rounds_to_skip = int(self._backoff.next_delay()) - 1

    def _follow_energy(self, reading: NodeReading) -> None:
        earlier, self._energy = self._energy, {}
        for gpu in reading.gpus:
            if (energy := gpu.energy_millijoules) is not None:
                last, same = earlier.get(gpu.uuid, (None, 0))
                self._energy[gpu.uuid] = (energy, same + 1 if energy == last else 0)
