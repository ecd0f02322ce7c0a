"""Follows whole topics, with no consumer group: each reader tracks its own offsets."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from gpuwarden_common.kafka import KAFKA_ERRORS, open_consumer, partitions_of, why_unreachable
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import KafkaSettings, Topic
from gpuwarden_sinks.server.yielding import give_way

log = logging.getLogger(__name__)

Positions = dict[tuple[str, int], int]
"""The next offset to read, by topic name and partition."""

_RETRY_SECONDS = 1
_PROBE_SECONDS = 10
_BATCH_RECORDS_MAX = 50  # A page waits while a batch is decoded and applied.


@dataclass(frozen=True)
class Batch:
    """Records as (topic, key, message or None for a tombstone), and the offsets after them.

    After a `rewound` batch the topics are read from their start, and may hold other records.
    `problem` says why Kafka cannot be read.
    """

    records: list[tuple[Topic[Any], str, Any]]
    positions: Positions
    caught_up: bool
    undecodable: int = 0
    rewound: bool = False
    problem: str | None = None


class _Rewound(Exception):
    """A topic ends before the offset that was already read."""


async def follow(
    kafka: KafkaSettings,
    topics: Sequence[Topic[Any]],
    start: Mapping[tuple[str, int], int],
    *,
    in_bulk: bool = False,
) -> AsyncGenerator[Batch, None]:
    """Yield a batch at least every two seconds while Kafka is up, and reconnect after an outage.

    Records come at once. With `in_bulk` they are gathered for 3 s, which is far cheaper.
    Close the iterator with `contextlib.aclosing`.
    """
    by_name = {topic.name(kafka.prefix): topic for topic in topics}
    positions = dict(start)
    outage = ProblemLog(log)
    while True:
        opening = open_consumer(
            kafka,
            request_timeout_ms=10_000,
            metadata_max_age_ms=30_000,
            fetch_min_bytes=1 << 20 if in_bulk else 1,
            fetch_max_bytes=4 << 20,
            fetch_max_wait_ms=3000 if in_bulk else 1000,
            # aiokafka's fetcher can miss the end of a fetch, and then waits this long for the next.
            consumer_timeout_ms=1000 if in_bulk else 200,
        )
        # Closing can take seconds, so it comes after the caller has been told of a failure.
        stack = AsyncExitStack()
        try:
            consumer = await stack.enter_async_context(opening)
            async with aclosing(_read(consumer, by_name, positions)) as batches:
                async for batch in batches:
                    outage.clear()
                    yield batch
                    await asyncio.sleep(0)
        except _Rewound as topic:
            log.warning("%s has lost records or was recreated. Reading it from the start.", topic)
            positions.clear()
            yield Batch([], {}, caught_up=False, rewound=True)
        except (*KAFKA_ERRORS, LookupError) as error:
            waiting = f"Waiting for Kafka at {kafka.bootstrap}: {str(error) or 'no answer'}"
            yield Batch([], dict(positions), caught_up=False, problem=outage.reason or waiting)
            outage.report(await why_unreachable(kafka) or waiting)
        finally:
            await stack.aclose()
        await asyncio.sleep(_RETRY_SECONDS)


async def _read(
    consumer: AIOKafkaConsumer, by_name: Mapping[str, Topic[Any]], positions: Positions
) -> AsyncGenerator[Batch, None]:
    partitions = await _assign(consumer, list(by_name))
    for partition in partitions:
        if partition in positions:
            consumer.seek(partition, positions[partition])

    async def probe(after_seconds: float) -> dict[TopicPartition, int]:
        await asyncio.sleep(after_seconds)
        reached = dict(positions)
        ends: dict[TopicPartition, int] = await consumer.end_offsets(partitions)
        _check_topics(consumer, ends, reached)
        return ends

    # A consumer whose brokers are down just returns nothing. Asking for the end offsets proves that
    # they are up, and a reader that has not reached the previous end offsets is lagging. The probe
    # runs in the background, because it waits behind each broker's fetch, and a page must not.
    ends, caught_up = await probe(0), False
    probing = asyncio.create_task(probe(_PROBE_SECONDS))
    try:
        while True:
            if probing.done():
                caught_up, ends = caught_up and not ends, probing.result()
                probing = asyncio.create_task(probe(_PROBE_SECONDS))
            wait_ms = 2000 if caught_up else 100
            # Take whole fetches: the next one would leave out each partition that has records left.
            fetched = await consumer.getmany(timeout_ms=wait_ms)
            messages = [message for each in fetched.values() for message in each]
            while len(messages) > _BATCH_RECORDS_MAX:
                records, undecodable = _decode(messages[:_BATCH_RECORDS_MAX], by_name, positions)
                del messages[:_BATCH_RECORDS_MAX]
                yield Batch(records, dict(positions), caught_up, undecodable)
                await give_way()
            records, undecodable = _decode(messages, by_name, positions)
            if ends:
                async with asyncio.timeout(_PROBE_SECONDS):
                    ends = {p: end for p, end in ends.items() if await consumer.position(p) < end}
            caught_up = caught_up or not ends
            yield Batch(records, dict(positions), caught_up, undecodable)
    finally:
        probing.cancel()
        await asyncio.gather(probing, return_exceptions=True)


def _decode(
    messages: Sequence[ConsumerRecord],
    by_name: Mapping[str, Topic[Any]],
    positions: Positions,
) -> tuple[list[tuple[Topic[Any], str, Any]], int]:
    """Return the records and the number of undecodable ones, and move `positions` past them."""
    records, undecodable = [], 0
    for message in messages:
        topic, partition = by_name[message.topic], (message.topic, message.partition)
        if message.offset < positions.get(partition, 0):
            raise _Rewound(message.topic)
        positions[partition] = message.offset + 1
        try:
            value = None if message.value is None else topic.decode(message.value)
            records.append((topic, (message.key or b"").decode(), value))
        except ValueError as error:
            if not undecodable:
                log.warning("Skipped a record of %s: %s", message.topic, error)
            undecodable += 1
    return records, undecodable


def _check_topics(
    consumer: AIOKafkaConsumer, ends: Mapping[TopicPartition, int], positions: Positions
) -> None:
    for partition, end in ends.items():
        if end < positions.get(partition, 0):
            raise _Rewound(partition.topic)
    for name in {partition.topic for partition in ends}:
        if any((name, number) not in ends for number in consumer.partitions_for_topic(name) or ()):
            raise LookupError(f"{name} has new partitions")


async def _assign(consumer: AIOKafkaConsumer, names: list[str]) -> list[TopicPartition]:
    partitions = await partitions_of(consumer, *names)
    for name in names:
        if not any(partition.topic == name for partition in partitions):
            raise LookupError(f"there is no topic {name} yet; `gpuwarden stream` creates it")
    consumer.assign(partitions)
    return partitions
