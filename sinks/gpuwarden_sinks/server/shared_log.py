"""One cluster's records in the server topic, and the epochs that fence a deposed leader.

A server claims the lead by writing a leader record with no epoch. That record's offset is the new
epoch, and every later record carries the epoch that it was written for. Readers agree on the order,
so they agree that a record counts only if no higher epoch comes before it.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Final, NamedTuple

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import open_consumer, partitions_of, read_range
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_schemas import KafkaSettings
from gpuwarden_sinks.server.store import Place

LEADER: Final = ".leader", ""
"""Its value is the leader's name, or empty once it has resigned."""
TIMEOUT_SECONDS: Final = 5


class LogRecord(NamedTuple):
    place: Place
    value: bytes | None
    fenced: bool


class SharedLog:
    """`epoch` and `leader` are as of `position`, the next offset to read."""

    def __init__(
        self, consumer: AIOKafkaConsumer, producer: AIOKafkaProducer, topic: str, cluster: str
    ) -> None:
        self.epoch: int | None = None
        self.leader = ""
        self.position = 0
        self._consumer = consumer
        self._producer = producer
        self._partition = TopicPartition(topic, 0)
        self._cluster = cluster
        consumer.assign([self._partition])

    async def end(self) -> int:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            end: int = (await self._consumer.end_offsets([self._partition]))[self._partition]
        return end

    async def read_all(self) -> AsyncIterator[LogRecord]:
        end = await self.end()
        await self._consumer.seek_to_beginning()
        async for batch in read_range(self._consumer, self._partition, end, TIMEOUT_SECONDS):
            for record in self._decode(batch):
                yield record
        self._consumer.seek(self._partition, end)
        self.position = end

    async def read(self) -> list[LogRecord]:
        fetched = await self._consumer.getmany(timeout_ms=1000, max_records=5000)
        return list(self._decode(fetched.get(self._partition, ())))

    async def write(self, records: Iterable[tuple[Place, bytes | None]], epoch: int | None) -> int:
        """Return the last record's offset. Kafka stores up to a megabyte whole or not at all."""
        headers = [] if epoch is None else [("epoch", b"%d" % epoch)]
        sends = []
        for place, value in records:
            key = msgspec.json.encode((self._cluster, *place))
            large = value and len(value) > MESSAGE_BYTES_MAX // 2
            stored = zlib.compress(value) if value and large else value
            own = [*headers, ("zlib", b"")] if large else headers
            send = self._producer.send(self._partition.topic, stored, key, 0, headers=own)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                sends.append(await send)
        offset: int = (await asyncio.wait_for(asyncio.gather(*sends), TIMEOUT_SECONDS))[-1].offset
        return offset

    def _decode(self, messages: Iterable[ConsumerRecord]) -> Iterator[LogRecord]:
        for message in messages:
            self.position = message.offset + 1
            headers, value = dict(message.headers), message.value
            try:
                cluster, table, key = msgspec.json.decode(message.key, type=tuple[str, str, str])
                epoch = int(headers.get("epoch", message.offset if (table, key) == LEADER else -1))
                value = zlib.decompress(value) if "zlib" in headers else value
            except (msgspec.DecodeError, TypeError, ValueError, zlib.error):
                continue  # No server wrote it.
            if cluster != self._cluster:
                continue
            if not (fenced := epoch < (self.epoch or 0)):
                self.epoch = epoch
                if (table, key) == LEADER:
                    self.leader = (value or b"").decode(errors="replace")
            yield LogRecord((table, key), value, fenced)


@asynccontextmanager
async def open_log(kafka: KafkaSettings, topic: str, cluster: str) -> AsyncIterator[SharedLog]:
    """Raise UserError if the topic is missing."""
    # With no reset policy, a topic that was created again is an error, and is then read afresh.
    async with open_consumer(kafka, auto_offset_reset="none", request_timeout_ms=10_000) as reader:
        if not await partitions_of(reader, topic):
            raise UserError(
                f"The topic {topic} is missing, or hidden from this user. "
                "Start a worker of this release, which creates it, and check the ACLs."
            )
        options = {"acks": "all", "max_batch_size": MESSAGE_BYTES_MAX}
        producer = AIOKafkaProducer(**kafka.client_options(), **options)
        try:
            await asyncio.wait_for(producer.start(), TIMEOUT_SECONDS)
            yield SharedLog(reader, producer, topic, cluster)
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(producer.stop(), 1)
            await producer.client.close()
