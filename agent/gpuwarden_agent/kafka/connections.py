"""Connections that append records to Kafka, one batch at a time.

This uses aiokafka's connections and record format but not its producer, for two reasons. The
producer asks for metadata in a way that makes a broker create a missing topic, with the wrong
partitions and timestamps. And it retries from a queue of its own, where a record can be neither
dropped nor stamped again. Order holds because a batch ends before the next begins. An interrupted
batch may be sent again, and readers ignore the duplicates.
"""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from aiokafka import errors
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from gpuwarden_common import clock
from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import (
    NETWORK_ERRORS,
    TIMEOUT_MS,
    Address,
    addresses,
    connect,
    unreachable,
)
from gpuwarden_schemas import KafkaSettings

log = logging.getLogger(__name__)

_METADATA_AGE_SECONDS_MAX = 300
_ALL_REPLICAS = -1
# zstd would save a tenth more, but several Kafka clients read it only with an extra library.
_GZIP = 1
_TOO_LARGE = (errors.MessageSizeTooLargeError.errno, errors.RecordListTooLargeError.errno)


class KafkaUnavailable(UserError):
    """Kafka cannot take records now."""


class TopicRefused(KafkaUnavailable):
    """The brokers are up, but this topic is missing, forbidden or has no leader."""


@dataclass(slots=True)
class Outgoing:
    """An encoded message. With `stamped`, each attempt adds the time as `sent_at_ms`."""

    topic: str
    key: bytes
    value: bytes
    stamped: bool = False
    delivered: bool = False
    too_large: bool = False

    @property
    def settled(self) -> bool:
        return self.delivered or self.too_large


class KafkaConnections:
    """The brokers' connections, and which of them leads each partition."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._bootstrap = addresses(settings.bootstrap)
        settings.client_options()  # A missing certificate or password is not worth waiting for.
        self._connections: dict[Address, Any] = {}
        self._brokers: dict[int, Address] = {}
        self._leaders: dict[str, list[int]] = {}
        self._leaders_expire = 0.0

    async def leaders(self, topic: str) -> list[int]:
        """Return the broker that leads each partition, or raise KafkaUnavailable."""
        if time.monotonic() > self._leaders_expire:
            self._leaders.clear()
            self._leaders_expire = time.monotonic() + _METADATA_AGE_SECONDS_MAX
        if topic not in self._leaders:
            metadata = await self._metadata(topic)
            self._brokers = {node: (host, port) for node, host, port, *_ in metadata.brokers}
            ((code, _, _, partitions, *_),) = metadata.topics
            if code or not partitions:
                raise _refusal(topic, code or errors.LeaderNotAvailableError.errno)
            self._leaders[topic] = [p[2] for p in sorted(partitions, key=lambda p: p[1])]
        return self._leaders[topic]

    async def send(self, records: Sequence[Outgoing]) -> None:
        """Send every record that can be sent, then raise KafkaUnavailable if any is left."""
        failures: list[BaseException] = []
        for topic in dict.fromkeys(record.topic for record in records):
            try:
                leaders = await self.leaders(topic)
            except KafkaUnavailable as error:
                failures.append(error)
                continue
            by_broker: dict[int, dict[int, list[Outgoing]]] = defaultdict(lambda: defaultdict(list))
            for record in records:
                if record.topic == topic:
                    partition = _partition(record.key, len(leaders))
                    by_broker[leaders[partition]][partition].append(record)
            appends = (
                self._append(broker, topic, by_partition)
                for broker, by_partition in by_broker.items()
            )
            failures += filter(None, await asyncio.gather(*appends, return_exceptions=True))
        if failures:
            self._leaders.clear()
            raise failures[0]

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    async def _append(
        self, broker: int, topic: str, by_partition: dict[int, list[Outgoing]]
    ) -> None:
        if broker not in self._brokers:
            raise _refusal(topic, errors.LeaderNotAvailableError.errno)
        batches = [
            (partition, record_batch(records)) for partition, records in by_partition.items()
        ]
        request = ProduceRequest(None, _ALL_REPLICAS, TIMEOUT_MS // 2, [(topic, batches)])
        response = await self._request(self._brokers[broker], request)
        failed = {}
        for partition, code, *_ in response.topics[0][1]:
            if code:
                failed[partition] = code
            else:
                for record in by_partition[partition]:
                    record.delivered = True
        for partition, code in failed.items():
            records = by_partition[partition]
            if code not in _TOO_LARGE:
                raise _refusal(topic, code)
            if len(records) == 1:
                records[0].too_large = True
            else:
                for half in (records[: len(records) // 2], records[len(records) // 2 :]):
                    await self._append(broker, topic, {partition: half})

    async def _metadata(self, topic: str) -> Any:
        request = MetadataRequest([topic], allow_auto_topic_creation=False)
        bootstrap = random.sample(self._bootstrap, len(self._bootstrap))
        failures = []
        for address in dict.fromkeys([*self._connections, *bootstrap, *self._brokers.values()]):
            try:
                return await self._request(address, request)
            except KafkaUnavailable as error:
                failures.append(error)
        raise min(failures, key=str)  # The same one each time, so that it is logged once.

    async def _connection(self, address: Address) -> Any:
        connection = self._connections.pop(address, None)
        if connection is None or not connection.connected():
            try:
                connection = await connect(self._settings, address)
            except UserError as error:
                raise KafkaUnavailable(str(error)) from None
            except NETWORK_ERRORS as error:
                raise KafkaUnavailable(unreachable(address, error)) from None
        self._connections[address] = connection
        return connection

    async def _request(self, address: Address, request: Any) -> Any:
        earlier = self._connections.get(address)
        connection = await self._connection(address)
        try:
            return await connection.send(request)
        except NETWORK_ERRORS as error:
            connection.close()
            if connection is not earlier or isinstance(error, TimeoutError):
                raise KafkaUnavailable(unreachable(address, error)) from None
        log.info(
            "Kafka at %s:%d closed the connection, as it does when a SASL session expires or the "
            "broker stops. Connecting again.",
            *address,
        )
        return await self._request(address, request)


@lru_cache(maxsize=1 << 17)
def _partition(key: bytes, count: int) -> int:
    partitions = range(count)
    return int(DefaultPartitioner()(key, partitions, partitions))


def record_batch(records: list[Outgoing], codec: int = _GZIP) -> bytes:
    """Return the bytes that Kafka stores for these records."""
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 30)
    now_ms = clock.now_ms()
    stamp = b',"sent_at_ms":%d}' % now_ms
    for offset, record in enumerate(records):
        value = record.value[:-1] + stamp if record.stamped else record.value
        builder.append(offset, now_ms, record.key, value, [])
    return bytes(builder.build())


def _refusal(topic: str, code: int) -> TopicRefused:
    error = errors.for_code(code)
    if error is errors.UnknownTopicOrPartitionError:
        return TopicRefused(
            f"The topic {topic} does not exist. Start `gpuwarden stream`, which creates it."
        )
    if error is errors.TopicAuthorizationFailedError:
        return TopicRefused(f"Kafka denies access to {topic}. Grant this user Describe and Write.")
    return TopicRefused(f"Kafka answers {error.message} for {topic}. Check the brokers' health.")
