"""Where the readers of files put what they read, until all of it can be replayed in order."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator

from gpuwarden_agent.recordings.assemble import Assembler
from gpuwarden_agent.recordings.context import Arrival, ReadContext
from gpuwarden_agent.recordings.spool import RowSpool, Spool
from gpuwarden_common.duplicates import tell_apart
from gpuwarden_schemas import TELEMETRY, NodeSample


class SortBuffer:
    """Rows by source, dated or counted from 0, and whole messages with their broker's time."""

    def __init__(self, context: ReadContext) -> None:
        self.dated: defaultdict[str, RowSpool] = defaultdict(RowSpool)
        self.undated: defaultdict[str, RowSpool] = defaultdict(RowSpool)
        self.messages = Spool()
        self.stretches = itertools.count()
        self._context = context

    def close(self) -> None:
        for spool in (*self.dated.values(), *self.undated.values(), self.messages):
            spool.close()

    def arrivals(self) -> Iterator[Arrival]:
        """Yield everything by time. What has no date ends with the rest, or starts in 1970."""
        dated = _span([*self.dated.values(), self.messages])
        undated = _span(list(self.undated.values())) or (0, 0)
        shift_ms = max(0, dated[1] - undated[1]) if dated else 0
        first_ms = min(dated[0], shift_ms) if dated else 0
        span_ms = max(1, (dated or undated)[1] - first_ms)
        streams = [
            self._messages(),
            *(self._samples(source, spool, 0) for source, spool in self.dated.items()),
            *(self._samples(source, spool, shift_ms) for source, spool in self.undated.items()),
        ]
        for count, (at_ms, arrival) in enumerate(heapq.merge(*streams, key=lambda pair: pair[0])):
            if count % 256 == 0:
                self._context.progress("Replaying", (at_ms - first_ms) / span_ms)
            yield arrival

    def _samples(
        self, source: str, spool: RowSpool, shift_ms: int
    ) -> Iterator[tuple[int, Arrival]]:
        for sample in Assembler(source, self._context).samples(spool.rows(shift_ms)):
            yield sample.at_ms, Arrival(sample)

    def _messages(self) -> Iterator[tuple[int, Arrival]]:
        for at_ms, (value, broker_ms) in self.messages:
            message = TELEMETRY.decode(value)
            if isinstance(message, NodeSample):
                tell_apart(message.gpus)
            yield at_ms, Arrival(message, broker_ms)


def _span(spools: list[Spool]) -> tuple[int, int] | None:
    for spool in spools:
        spool.flush()
    times = [at for spool in spools for at in (spool.first_ms, spool.last_ms) if at is not None]
    return (min(times), max(times)) if times else None
