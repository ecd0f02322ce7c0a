"""The telemetry that Kafka has kept. It joins no group, commits nothing and creates no topic."""

import asyncio
import heapq
import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Final

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from gpuwarden_agent.recordings.context import Arrival, ReadContext
from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS, open_consumer, partitions_of, read_range
from gpuwarden_schemas import TELEMETRY, KafkaSettings

_READ_TIMEOUT_SECONDS: Final = 60


def read_kafka(
    settings: KafkaSettings, from_ms: int, to_ms: int | None, context: ReadContext
) -> Iterator[Arrival]:
    """Yield what the topic held at the start, with its partitions merged by the broker's time."""
    # The library logs each failure that it then raises, which would bury our one line.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    topic, stack = TELEMETRY.name(settings.prefix), AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            consumer = runner.run(_connect(settings, stack))
            ranges = runner.run(_seek(consumer, settings, from_ms))
            total = sum(map(len, ranges.values()))
            partitions = [_records(runner, consumer, p, r.stop) for p, r in ranges.items()]
            for count, record in enumerate(heapq.merge(*partitions, key=lambda r: r.timestamp)):
                if to_ms is not None and record.timestamp > to_ms:
                    return
                if count % 256 == 0:
                    context.progress(f"Reading {topic}", count / total)
                try:
                    message = TELEMETRY.decode(record.value or b"")
                except ValueError as error:
                    context.skip(topic, None, f"it is undecodable ({str(error)[:100]})")
                    continue
                yield Arrival(message, record.timestamp if record.timestamp > 0 else None)
        except KAFKA_ERRORS as error:
            raise UserError(
                f"Cannot read {topic} at {settings.bootstrap}: {str(error) or 'no answer'}. "
                "Check --from-kafka, and the TLS and login settings under [kafka]."
            ) from None
        finally:
            runner.run(stack.aclose())


async def _connect(settings: KafkaSettings, stack: AsyncExitStack) -> AIOKafkaConsumer:
    try:
        return await stack.enter_async_context(open_consumer(settings, fetch_max_wait_ms=50))
    except (ValueError, OverflowError):
        raise UserError("--from-kafka does not name brokers. Write HOST:PORT.") from None


async def _seek(
    consumer: AIOKafkaConsumer, settings: KafkaSettings, from_ms: int
) -> dict[TopicPartition, range]:
    """Move to `from_ms`, and return the offsets to read in each partition that has any."""
    topic = TELEMETRY.name(settings.prefix)
    if not (partitions := await partitions_of(consumer, topic)):
        raise UserError(
            f"Kafka at {settings.bootstrap} shows no topic {topic}. "
            "Check kafka.prefix, and that this user may describe the topic."
        )
    consumer.assign(partitions)
    ends = await consumer.end_offsets(partitions)
    starts = await consumer.offsets_for_times(dict.fromkeys(partitions, from_ms))
    ranges = {}
    for partition in partitions:
        if (start := starts[partition]) and start.offset < ends[partition]:
            ranges[partition] = range(start.offset, ends[partition])
            consumer.seek(partition, start.offset)
        else:
            consumer.pause(partition)
    return ranges


def _records(
    runner: asyncio.Runner, consumer: AIOKafkaConsumer, partition: TopicPartition, stop: int
) -> Iterator[ConsumerRecord]:
    """The event loop runs only during a fetch, so memory holds one batch of each partition."""
    batches = read_range(consumer, partition, stop, _READ_TIMEOUT_SECONDS)

    async def fetch() -> list[ConsumerRecord] | None:
        return await anext(batches, None)

    while (records := runner.run(fetch())) is not None:
        yield from records
