"""The Faust app. This is the only module that knows Faust.

Faust spends some 200 µs on each event, several times the engine's cost for a message. So one
event here is one whole fetch, and the broker is asked to gather records before it answers.
"""

import asyncio
import logging
from collections.abc import AsyncIterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import faust
import uvloop
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import KafkaError
from faust.app.base import BootStrategy
from faust.serializers.codecs import Codec
from faust.transport.drivers import aiokafka as driver
from faust.transport.utils import DefaultSchedulingStrategy
from faust.types import TP

from gpuwarden_schemas import TELEMETRY, KafkaSettings
from gpuwarden_stream.settings import StreamSettings

_FAUST_LOG = logging.getLogger("faust")

GATHER_MS = 300
"""How long the broker gathers records. This is the worker's share of the page latency."""
_GATHER_BYTES = 64 << 10
"""A large fleet has this much sooner, so its pages wait for less work."""
_FETCH_BYTES_MAX = 4 << 20
_RECORDS_PER_EVENT_MAX = 500
_COMMIT_SECONDS = 5


@dataclass(frozen=True)
class Fetched:
    partition: int
    records: list[ConsumerRecord]
    end_offset: int


class Handler(Protocol):
    """What the app drives. None of these may raise: Faust would log that and go on."""

    async def assigned(self, partitions: set[int]) -> None: ...
    async def revoked(self) -> None: ...
    async def process(self, fetch: list[Fetched]) -> None: ...


class _AsIs(Codec):
    def _loads(self, s: Any) -> Any:
        return s


class _ConsumerOnly(BootStrategy):
    enable_kafka_producer = False
    enable_sensors = False
    enable_web = False


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    app: "StreamApp"
    logger = _FAUST_LOG

    def _create_worker_consumer(self, transport: driver.Transport) -> AIOKafkaConsumer:
        session_ms = round(self.app.stream_settings.session_seconds * 1000)
        return AIOKafkaConsumer(
            **self.app.kafka.client_options(),
            client_id="gpuwarden-stream",
            group_id=self.app.conf.id,
            partition_assignment_strategy=[RoundRobinPartitionAssignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_min_bytes=_GATHER_BYTES,
            fetch_max_wait_ms=GATHER_MS,
            fetch_max_bytes=_FETCH_BYTES_MAX,
            max_poll_records=_RECORDS_PER_EVENT_MAX,
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(session_ms // 4, 3000),
            rebalance_timeout_ms=30_000,
            metadata_max_age_ms=30_000,
        )


class _Consumer(driver.Consumer):
    logger = _FAUST_LOG

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(
            self, loop=self.loop, thread_loop=uvloop.new_event_loop(), beacon=self.beacon
        )

    def on_buffer_full(self, tp: TP) -> None:
        """Leave partitions unpaused. An event spans them, and the full queue holds fetches back."""

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Leave this to the worker's watchdog."""


class _Transport(driver.Transport):
    Consumer = _Consumer


class StreamApp(faust.App):
    logger = _FAUST_LOG

    def __init__(self, kafka: KafkaSettings, settings: StreamSettings, handler: Handler) -> None:
        self.kafka, self.stream_settings = kafka, settings
        app = self

        class OneEventPerFetch(DefaultSchedulingStrategy):
            def iterate(self, records: Mapping[TP, list[Any]]) -> Iterator[tuple[TP, Any]]:
                found = {tp: batch for tp, batch in records.items() if batch}
                fetch = [
                    Fetched(tp.partition, batch, app.consumer.highwater(tp) or 0)
                    for tp, batch in found.items()
                ]
                if first := next(iter(found), None):
                    yield first, replace(found[first][-1], key=None, value=fetch)

        super().__init__(
            f"{kafka.prefix}.stream",
            ConsumerScheduler=OneEventPerFetch,
            broker_commit_interval=86_400,  # Only `commit_offset` commits.
            loop=asyncio.get_running_loop(),
            stream_buffer_maxsize=1,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )
        self.boot_strategy = _ConsumerOnly(self)
        self.finalize()
        self.transport = _Transport(self.conf.broker, self, loop=self.loop)
        self._telemetry = TELEMETRY.name(kafka.prefix)

        @self.agent(self.topic(self._telemetry, acks=False, value_serializer=_AsIs()))
        async def process(fetches: AsyncIterable[list[Fetched]]) -> None:
            async for fetch in fetches:
                await handler.process(fetch)

        async def assigned(_app: Any, /, *partitions: Any, **_: Any) -> None:
            await handler.assigned({tp.partition for tp in partitions[0]})

        async def revoked(*_arguments: Any, **_: Any) -> None:
            await handler.revoked()

        self.on_partitions_assigned.connect(assigned)
        self.on_partitions_revoked.connect(revoked)

    async def on_first_start(self) -> None:
        """Make no data folder. All state is in Kafka."""

    async def leave(self) -> None:
        """Stop, the consumer first: Faust's fetcher can miss its cancellation and wait on it."""
        await self.consumer.stop()
        await self.stop()

    async def commit_offset(self, partition: int, offset: int) -> None:
        """Tell the group where the checkpoint is. It only saves reading, so it may fail.

        Faust's own commit would stop the app whenever Kafka is down.
        """
        thread = self.consumer._thread  # type: ignore[attr-defined]
        offsets = {TopicPartition(self._telemetry, partition): offset}
        commit = asyncio.wait_for(thread._ensure_consumer().commit(offsets), _COMMIT_SECONDS)
        with suppress(KafkaError, TimeoutError):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(commit, thread.thread_loop))
