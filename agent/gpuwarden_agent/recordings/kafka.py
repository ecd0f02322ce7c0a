"""The telemetry that Kafka has kept. It joins no group, commits nothing and creates no topic."""

import asyncio
import heapq
import logging
import time
from collections.abc import Iterator
from typing import Any, Final

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from gpuwarden_agent.recordings.context import Delivery, ReadContext
from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import stop_consumer
from gpuwarden_schemas import TELEMETRY, KafkaSettings

_PATIENCE_SECONDS: Final = 60


def read_kafka(
    settings: KafkaSettings, from_ms: int, to_ms: int | None, context: ReadContext
) -> Iterator[Delivery]:
    """Yield what the topic held at the start, with its partitions merged by the broker's time."""
    # The library logs each failure that it then raises, which would bury our one line.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    with asyncio.Runner() as runner:
        reader = _Reader(runner, settings, context)
        try:
            yield from reader.deliveries(from_ms, to_ms)
        except (KafkaError, OSError) as error:
            raise UserError(
                f"Cannot read {reader.topic} at {settings.bootstrap}: {error}. "
                "Check --from-kafka, and the TLS and login settings under [kafka]."
            ) from None
        finally:
            runner.run(reader.close())


class _Reader:
    """The loop runs only while a partition is fetched, so memory holds one batch of each."""

    def __init__(
        self, runner: asyncio.Runner, settings: KafkaSettings, context: ReadContext
    ) -> None:
        self.topic = TELEMETRY.name(settings.prefix)
        self._run = runner.run
        self._settings = settings
        self._context = context
        self._consumer: Any = None

    def deliveries(self, from_ms: int, to_ms: int | None) -> Iterator[Delivery]:
        spans = self._run(self._open(from_ms))
        total = sum(end - start for start, end in spans.values())
        partitions = [self._records(partition, *span) for partition, span in spans.items()]
        for count, record in enumerate(heapq.merge(*partitions, key=lambda r: r.timestamp)):
            if to_ms is not None and record.timestamp > to_ms:
                return
            if count % 256 == 0:
                self._context.progress(f"Reading {self.topic}", count / total)
            try:
                message = TELEMETRY.decode(record.value or b"")
            except ValueError as error:
                self._context.skip(self.topic, None, f"it is undecodable ({str(error)[:100]})")
                continue
            yield Delivery(message, record.timestamp if record.timestamp > 0 else None)

    async def close(self) -> None:
        if self._consumer is not None:
            await stop_consumer(self._consumer)

    async def _open(self, from_ms: int) -> dict[TopicPartition, tuple[int, int]]:
        try:
            consumer = self._consumer = AIOKafkaConsumer(
                **self._settings.client_options(),
                auto_offset_reset="earliest",
                enable_auto_commit=False,
                fetch_max_wait_ms=50,
            )
            await consumer.start()
        except (ValueError, OverflowError):
            raise UserError("--from-kafka does not name brokers. Write HOST:PORT.") from None
        # Asking for the topic by name would create it on a broker that allows that.
        cluster = await consumer._client.fetch_all_metadata()
        if not (numbers := cluster.partitions_for_topic(self.topic)):
            raise UserError(
                f"Kafka at {self._settings.bootstrap} shows no topic {self.topic}. "
                "Check kafka.prefix, and that this user may describe the topic."
            )
        partitions = [TopicPartition(self.topic, number) for number in sorted(numbers)]
        consumer.assign(partitions)
        ends = await consumer.end_offsets(partitions)
        starts = await consumer.offsets_for_times(dict.fromkeys(partitions, from_ms))
        spans = {p: (starts[p].offset, ends[p]) for p in partitions if starts[p]}
        spans = {p: (start, end) for p, (start, end) in spans.items() if start < end}
        consumer.pause(*(partition for partition in partitions if partition not in spans))
        for partition, (start, _) in spans.items():
            consumer.seek(partition, start)
        return spans

    def _records(self, partition: TopicPartition, position: int, end: int) -> Iterator[Any]:
        while position < end:
            records, position = self._run(self._fetch(partition, position))
            yield from (record for record in records if record.offset < end)

    async def _fetch(self, partition: TopicPartition, position: int) -> tuple[list[Any], int]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            fetched = await self._consumer.getmany(partition, timeout_ms=200)
            reached = await asyncio.wait_for(self._consumer.position(partition), _PATIENCE_SECONDS)
            if reached > position:
                return fetched.get(partition, []), reached
        raise TimeoutError(f"partition {partition.partition} has stopped answering")
