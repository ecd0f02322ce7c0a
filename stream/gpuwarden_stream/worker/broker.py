"""The worker's own connections to Kafka, beside the consumer that Faust keeps."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from gpuwarden_schemas import KafkaSettings

AWAY = (KafkaError, OSError)
"""What Kafka's absence raises. A timeout is an OSError."""

ANSWER_SECONDS = 20


class Broker:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        options = settings.client_options() | {"request_timeout_ms": ANSWER_SECONDS * 1000}
        self.producer = AIOKafkaProducer(
            **options, enable_idempotence=True, max_batch_size=1 << 17, compression_type="lz4"
        )
        self.admin = AIOKafkaAdminClient(**options)
        self._options = options
        self._prober = AIOKafkaConsumer(**options)
        self._exits = AsyncExitStack()

    async def start(self) -> None:
        for stop in (self.admin.close, self._prober.stop, self._stop_producer):
            self._exits.push_async_callback(stop)
        # The producer is last: a consumer that is stopped before it has run raises CancelledError.
        for client in (self.admin, self._prober, self.producer):
            await client.start()

    async def close(self) -> None:
        await self._exits.aclose()

    async def _stop_producer(self) -> None:
        # It would wait for ever to flush to a Kafka that is away. What is unsent will be redone.
        with suppress(*AWAY):
            await asyncio.wait_for(self.producer.stop(), 3)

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
            await reader.stop()
