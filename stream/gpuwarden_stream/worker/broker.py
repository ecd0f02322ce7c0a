"""The worker's own connections to Kafka, beside the consumer that Faust keeps."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from gpuwarden_common.kafka import stop_consumer
from gpuwarden_schemas import KafkaSettings

AWAY = (KafkaError, OSError)
"""What Kafka's absence raises. A timeout is an OSError."""

ANSWER_SECONDS = 20


class Broker:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        options = settings.client_options() | {"request_timeout_ms": ANSWER_SECONDS * 1000}
        self.producer = AIOKafkaProducer(**options, enable_idempotence=True, max_batch_size=1 << 17)
        self.admin = AIOKafkaAdminClient(**options)
        self._options = options
        self._prober = AIOKafkaConsumer(**options)

    async def start(self) -> None:
        for client in (self.admin, self._prober, self.producer):
            await client.start()

    async def close(self) -> None:
        # It would wait for ever to flush to a Kafka that is away. What is unsent will be redone.
        with suppress(*AWAY):
            await asyncio.wait_for(self.producer.stop(), 3)
        await stop_consumer(self._prober)
        await self.admin.close()

    async def ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        places = [TopicPartition(topic, partition) for partition in partitions]
        async with asyncio.timeout(ANSWER_SECONDS):
            ends = await self._prober.end_offsets(places)
        return {place.partition: end for place, end in ends.items()}

    async def read(
        self, topic: str, partition: int, start: int, stop: int
    ) -> AsyncGenerator[list[ConsumerRecord], None]:
        """Yield what is still kept of the offsets from `start` up to, but without, `stop`."""
        place = TopicPartition(topic, partition)
        async with self._reader() as reader:
            reader.assign([place])
            reader.seek(place, start)
            while start < stop:
                async with asyncio.timeout(ANSWER_SECONDS):
                    fetched, before = {}, start
                    while start == before:
                        fetched = await reader.getmany(timeout_ms=200, max_records=1000)
                        start = await reader.position(place)
                yield [record for record in fetched.get(place, ()) if record.offset < stop]

    @asynccontextmanager
    async def _reader(self) -> AsyncIterator[AIOKafkaConsumer]:
        reader = AIOKafkaConsumer(
            **self._options, auto_offset_reset="earliest", fetch_max_wait_ms=50
        )
        try:
            await reader.start()
            yield reader
        finally:
            await stop_consumer(reader)
