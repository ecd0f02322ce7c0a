"""Holds each node's quiet samples, so that they go to Kafka together and compress well."""

import time
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from gpuwarden_agent.kafka.news import Bounds, News
from gpuwarden_common import clock
from gpuwarden_common.limits import HEARTBEAT_MS
from gpuwarden_common.signs import ends_minute
from gpuwarden_schemas import NodeSample

_OVERDUE_INTERVALS: Final = 2
_CLOCK_STEP_FROM_MS: Final = 1000


@dataclass
class _Batch:
    news: News
    samples: list[NodeSample] = field(default_factory=list)
    at_ms: int = 0
    overdue_at: float = 0
    clock_offset_ms: int = 0

    def follow_clock(self) -> None:
        """Date the samples by the clock that will date their sending, if it has been set since."""
        offset_ms = clock.now_ms() - round(time.monotonic() * 1000)
        step_ms, self.clock_offset_ms = offset_ms - self.clock_offset_ms, offset_ms
        if abs(step_ms) >= _CLOCK_STEP_FROM_MS:
            self.samples = [replace(each, at_ms=each.at_ms + step_ms) for each in self.samples]

    def take(self) -> list[NodeSample]:
        self.follow_clock()
        samples, self.samples = self.samples, []
        return samples


class Batcher:
    """A batch ends when it is full, when it has news, and when the node's own minute ends.

    The engine judges a node as that minute ends, so it does not wait for the samples that it needs.
    """

    def __init__(self, samples_max: int, bounds: Bounds) -> None:
        self._samples_max = samples_max
        self._bounds = bounds
        self._batches: dict[str, _Batch] = {}

    def add(self, sample: NodeSample) -> list[NodeSample]:
        """Return the node's samples that are to be sent now, in order."""
        if self._samples_max == 1:
            return [sample]
        if (batch := self._batches.get(key := sample.key)) is None:
            batch = self._batches[key] = _Batch(News(self._bounds))
        batch.follow_clock()
        hold_ms = min((self._samples_max - 1) * sample.interval_ms, HEARTBEAT_MS)
        batch.samples.append(replace(sample, hold_ms=hold_ms))
        before_ms, batch.at_ms = batch.at_ms, sample.at_ms
        batch.overdue_at = time.monotonic() + _OVERDUE_INTERVALS * sample.interval_ms / 1000
        is_due = (
            batch.news.is_in(sample)
            or len(batch.samples) >= self._samples_max
            or ends_minute(key, before_ms, sample.at_ms)
        )
        return batch.take() if is_due else []

    def take_overdue(self) -> list[NodeSample]:
        """Return the samples of the nodes that have stopped giving any."""
        now = time.monotonic()
        overdue = (batch for batch in self._batches.values() if batch.overdue_at <= now)
        return [sample for batch in overdue for sample in batch.take()]

    def take_all(self) -> list[NodeSample]:
        return [sample for batch in self._batches.values() for sample in batch.take()]
