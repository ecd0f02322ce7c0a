"""The worker's own connections to Kafka, besides Faust's consumer."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from gpuwarden_common.kafka import KAFKA_ERRORS, open_consumer, read_range, stop_consumer
from gpuwarden_schemas import KafkaSettings
from gpuwarden_stream.worker.large_records import UNCOMPRESSED_BYTES_MAX

REQUEST_TIMEOUT_SECONDS = 20


class Broker:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        options = settings.client_options() | {"request_timeout_ms": REQUEST_TIMEOUT_SECONDS * 1000}
        self.producer = AIOKafkaProducer(**options, enable_idempotence=True, max_batch_size=1 << 17)
        # Compressing every record would cost more CPU than the bytes are worth.
        self.compressing_producer = AIOKafkaProducer(
            **options,
            enable_idempotence=True,
            compression_type="gzip",
            max_request_size=2 * UNCOMPRESSED_BYTES_MAX,
        )
        self.admin = AIOKafkaAdminClient(**options)
        self._offset_reader = AIOKafkaConsumer(**options)

    async def start(self) -> None:
        for client in (self.admin, self._offset_reader, self.producer, self.compressing_producer):
            await client.start()

    async def close(self) -> None:
        # A flush would wait for ever while Kafka is down. Unsent output is produced again later.
        with suppress(*KAFKA_ERRORS):
            stops = asyncio.gather(self.producer.stop(), self.compressing_producer.stop())
            await asyncio.wait_for(stops, 3)
        await stop_consumer(self._offset_reader)
        await self.admin.close()

    async def end_offsets(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        wanted = [TopicPartition(topic, partition) for partition in partitions]
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            ends = await self._offset_reader.end_offsets(wanted)
        return {each.partition: end for each, end in ends.items()}

    async def read(
        self, topic: str, partition: int, start: int, stop: int
    ) -> AsyncGenerator[list[ConsumerRecord], None]:
        """Yield the records that Kafka still has from `start` up to, but not including, `stop`."""
        assigned = TopicPartition(topic, partition)
        async with open_consumer(
            self.settings, request_timeout_ms=REQUEST_TIMEOUT_SECONDS * 1000, fetch_max_wait_ms=50
        ) as consumer:
            consumer.assign([assigned])
            consumer.seek(assigned, start)
            async with aclosing(
                read_range(consumer, assigned, stop, REQUEST_TIMEOUT_SECONDS)
            ) as batches:
                async for records in batches:
                    yield records
