"""Sends messages to Kafka: `Publisher` for daemons, `LosslessPublisher` for recordings."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuwarden_agent.kafka.batching import Batcher
from gpuwarden_agent.kafka.connections import KafkaConnections, KafkaUnavailable, Outgoing
from gpuwarden_common.errors import UserError
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.retry import Backoff
from gpuwarden_common.text import counted
from gpuwarden_schemas import (
    DEMAND,
    TELEMETRY,
    Acknowledgement,
    Demand,
    JobOutcome,
    KafkaSettings,
    NodeFacts,
    NodeSample,
    Topic,
    encode,
)

log = logging.getLogger(__name__)

Message = NodeSample | NodeFacts | JobOutcome | Acknowledgement | Demand
Publish = Callable[[Message], None]

_BATCH_BYTES = 512 << 10
_STAMP_BYTES = 32
_RETRY_SECONDS_MIN = 0.1
_RETRY_SECONDS_MAX = 5
_SHUTDOWN_SECONDS = 5
_OVERDUE_CHECK_SECONDS = 10


class Publisher:
    """Takes messages without waiting, and delivers them in order whenever Kafka is up.

    Keep `run()` going as a task. When it is cancelled, it takes a few seconds to send what is left.
    With a `batcher`, quiet samples wait for later ones.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        registry: CollectorRegistry,
        buffer_bytes: int = 64 << 20,
        batcher: Batcher | None = None,
    ) -> None:
        self._batcher = batcher
        self._prefix = settings.prefix
        self._connections = KafkaConnections(settings)
        self._bytes_max = buffer_bytes
        self._waiting: deque[Outgoing] = deque()
        self._waiting_bytes = 0
        # Each Demand replaces the last, so it needs no queue, and must not push samples out of one.
        self._demands: dict[bytes, Outgoing] = {}
        self._arrived = asyncio.Event()
        self._connected = False
        self._kafka = ProblemLog(log, over="Kafka accepts messages again")
        self._overflow = ProblemLog(log, over="The buffer has drained")
        self._refusal = ProblemLog(log)
        self._sent = Counter(
            "gpuwarden_published_messages", "Messages that Kafka has stored.", registry=registry
        )
        dropped = Counter(
            "gpuwarden_dropped_messages",
            "Messages dropped: `buffer_full`, or `refused` for exceeding a limit.",
            ["reason"],
            registry=registry,
        )
        self._overflowed, self._refused = dropped.labels("buffer_full"), dropped.labels("refused")
        Gauge(
            "gpuwarden_buffered_messages",
            "Messages that are due to be sent to Kafka, but have not been yet.",
            registry=registry,
        ).set_function(self._unsent)

    def publish(self, message: Message) -> None:
        """Queue a message. One that is over a limit is logged and counted instead."""
        if self._batcher and isinstance(message, NodeSample):
            self._queue_all(self._batcher.add(message))
        else:
            self._queue(message)

    def _queue_all(self, samples: list[NodeSample]) -> None:
        for sample in samples:
            self._queue(sample)

    def _queue(self, message: Message) -> None:
        stamped = isinstance(message, NodeSample)
        if isinstance(message, NodeSample) and message.sent_at_ms is not None:
            message = msgspec.structs.replace(message, sent_at_ms=None)
        try:
            record = outgoing(message, self._prefix, stamped)
        except UserError as error:
            self._refuse(str(error))
            return
        if isinstance(message, Demand):
            self._demands[record.key] = record
        else:
            self._waiting.append(record)
            self._waiting_bytes += len(record.value)
            self._drop_oldest()
        self._arrived.set()

    def not_ready(self) -> str | None:
        return self._kafka.reason or (None if self._connected else "Connecting to Kafka.")

    def unsent_in_outage(self) -> bool:
        """Tell whether a restart now would lose messages."""
        return bool(self._kafka.reason and self._unsent())

    async def run(self) -> None:
        try:
            await self._deliver_for_ever()
        except asyncio.CancelledError:
            self._queue_all(self._batcher.take_all() if self._batcher else [])
            await self._flush_on_shutdown()
            raise
        finally:
            self._connections.close()

    def _unsent(self) -> int:
        return len(self._waiting) + len(self._demands)

    async def _flush_on_shutdown(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                while self._unsent():
                    try:
                        await self._drain()
                    except KafkaUnavailable:
                        if self._kafka.reason:
                            break  # Kafka was already down, so do not wait for it.
                        await asyncio.sleep(_RETRY_SECONDS_MIN)
        if unsent := self._unsent():
            log.warning("Stopping with %s unsent", counted(unsent, "message"))

    async def _deliver_for_ever(self) -> None:
        backoff = Backoff(_RETRY_SECONDS_MIN, _RETRY_SECONDS_MAX)
        while True:
            self._arrived.clear()
            try:
                if not self._unsent():
                    await self._connections.leaders(TELEMETRY.name(self._prefix))
                await self._drain()
            except KafkaUnavailable as error:
                self._kafka.report(f"{error} Messages wait in memory meanwhile.")
                await asyncio.sleep(backoff.next_delay(jitter=True))
                continue
            self._connected = True
            backoff.succeeded()
            self._kafka.clear()
            self._overflow.clear()
            await self._wait_for_messages()

    async def _wait_for_messages(self) -> None:
        while self._batcher:
            self._queue_all(self._batcher.take_overdue())
            with suppress(TimeoutError):
                async with asyncio.timeout(_OVERDUE_CHECK_SECONDS):
                    await self._arrived.wait()
                return
        await self._arrived.wait()

    async def _drain(self) -> None:
        while self._unsent():
            records, demands = self._take_batch(), list(self._demands.values())
            try:
                await self._connections.send([*records, *demands])
            finally:
                self._settle(records, demands)

    def _take_batch(self) -> list[Outgoing]:
        records, size = [], 0
        while self._waiting and size < _BATCH_BYTES:
            records.append(self._waiting.popleft())
            size += len(records[-1].value)
        self._waiting_bytes -= size
        return records

    def _settle(self, records: list[Outgoing], demands: list[Outgoing]) -> None:
        for record in (*records, *demands):
            if record.delivered:
                self._sent.inc()
            elif record.too_large:
                self._refuse(_too_large(record))
        self._demands = {key: each for key, each in self._demands.items() if not each.settled}
        for record in reversed(records):
            if not record.settled:
                self._waiting.appendleft(record)
                self._waiting_bytes += len(record.value)
        self._drop_oldest()

    def _drop_oldest(self) -> None:
        while self._waiting_bytes > self._bytes_max and len(self._waiting) > 1:
            self._waiting_bytes -= len(self._waiting.popleft().value)
            self._overflowed.inc()
            self._overflow.report("The buffer is full, so the oldest messages are being dropped.")

    def _refuse(self, reason: str) -> None:
        self._refused.inc()
        self._refusal.report(reason)


class LosslessPublisher:
    """Delivers every message as it is, in batches, or raises UserError.

    async with LosslessPublisher(settings.kafka) as publisher:
        for message in messages:
            await publisher.publish(message)
    """

    def __init__(self, settings: KafkaSettings, timeout_seconds: float = 20) -> None:
        self.sent = 0
        self._prefix = settings.prefix
        self._connections = KafkaConnections(settings)
        self._timeout_seconds = timeout_seconds
        self._batch: list[Outgoing] = []
        self._batch_bytes = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                await self.flush()
        finally:
            self._connections.close()

    async def publish(self, message: Message) -> None:
        record = outgoing(message, self._prefix, stamped=False)
        self._batch.append(record)
        self._batch_bytes += len(record.value)
        if self._batch_bytes >= _BATCH_BYTES:
            await self.flush()

    async def flush(self) -> None:
        """Return once Kafka has stored all that was published."""
        deadline = time.monotonic() + self._timeout_seconds
        while records := self._batch:
            try:
                await self._connections.send(records)
            except KafkaUnavailable as error:
                if time.monotonic() >= deadline:
                    raise UserError(f"{error} Sent: {counted(self.sent, 'message')}.") from None
                await asyncio.sleep(0.25)
            finally:
                self.sent += sum(record.delivered for record in records)
                self._batch = [record for record in records if not record.settled]
            if refused := next((record for record in records if record.too_large), None):
                raise UserError(_too_large(refused))
        self._batch_bytes = 0


def outgoing(message: Message, prefix: str, stamped: bool) -> Outgoing:
    topic: Topic[Any] = DEMAND if isinstance(message, Demand) else TELEMETRY
    try:
        value = encode(message)
        if len(value) > MESSAGE_BYTES_MAX - _STAMP_BYTES:
            raise ValueError(f"it is over {MESSAGE_BYTES_MAX:,} bytes")
        topic.decode(value)  # Limits are checked only by decoding.
    except ValueError as error:
        raise UserError(
            f"A {type(message).__name__} of {message.key[:100]} is over a limit and cannot be "
            f"sent: {error}. Fix it at its source."
        ) from None
    return Outgoing(topic.name(prefix), message.key.encode(), value, stamped)


def _too_large(record: Outgoing) -> str:
    return (
        f"Kafka refuses a message of {record.key.decode()} as too large. Raise max.message.bytes "
        f"of {record.topic} to 1048588, Kafka's default."
    )
