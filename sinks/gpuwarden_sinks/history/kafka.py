"""Reads the usage and findings topics into history."""

from contextlib import aclosing

from gpuwarden_schemas import FINDINGS, USAGE, KafkaSettings
from gpuwarden_sinks.history.history import BATCH_ROWS, History
from gpuwarden_sinks.server import topic_reader


class HistoryConsumer:
    def __init__(self, kafka: KafkaSettings, history: History) -> None:
        self.caught_up = False
        self._kafka = kafka
        self._history = history

    async def run(self, positions: topic_reader.Positions) -> None:
        reader = topic_reader.follow(self._kafka, (USAGE, FINDINGS), positions, in_bulk=True)
        async with aclosing(reader) as batches:
            async for batch in batches:
                self._history.catching_up = not self.caught_up
                for _, _, record in batch.records:
                    if record is not None:
                        self._history.add(record)
                if batch.positions != positions:
                    self._history.set_positions(positions := batch.positions)
                just_caught_up = batch.caught_up and not self.caught_up
                self.caught_up = batch.caught_up
                # Waiting here leaves a backlog in Kafka rather than in memory.
                if just_caught_up or self._history.waiting_rows >= BATCH_ROWS:
                    await self._history.flush()
