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

_ROUND_BYTES = 512 << 10
_STAMP_BYTES = 32
_RETRY_SECONDS_MIN = 0.1
_RETRY_SECONDS_MAX = 5
_FAREWELL_SECONDS = 5


class Publisher:
    """Takes messages without waiting, and delivers them in order whenever Kafka is there.

    Keep `run()` going as a task. When it is cancelled, it takes a few seconds to send what is left.
    """

    def __init__(
        self, settings: KafkaSettings, registry: CollectorRegistry, buffer_bytes: int = 64 << 20
    ) -> None:
        self._prefix = settings.prefix
        self._link = KafkaConnections(settings)
        self._bytes_max = buffer_bytes
        self._waiting: deque[Outgoing] = deque()
        self._waiting_bytes = 0
        # Each Demand replaces the last, so it needs no queue, and must not push samples out of one.
        self._demands: dict[bytes, Outgoing] = {}
        self._arrived = asyncio.Event()
        self._connected = False
        self._kafka = ProblemLog(log, over="Kafka takes messages again")
        self._overflow = ProblemLog(log, over="The buffer has drained")
        self._refusal = ProblemLog(log)
        self._sent = Counter(
            "gpuwarden_published_messages", "Messages that Kafka has stored.", registry=registry
        )
        dropped = Counter(
            "gpuwarden_dropped_messages",
            "Messages given up: `buffer_full`, or `refused` for breaking a limit.",
            ["reason"],
            registry=registry,
        )
        self._overflowed, self._refused = dropped.labels("buffer_full"), dropped.labels("refused")
        Gauge(
            "gpuwarden_buffered_messages", "Messages that wait for Kafka.", registry=registry
        ).set_function(self._unsent)

    def publish(self, message: Message) -> None:
        """Queue a message. One that breaks a limit is logged and counted instead."""
        stamped = isinstance(message, NodeSample)
        if isinstance(message, NodeSample) and message.sent_at_ms is not None:
            message = msgspec.structs.replace(message, sent_at_ms=None)
        try:
            record = _outgoing(message, self._prefix, stamped)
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

    async def run(self) -> None:
        try:
            await self._deliver_for_ever()
        except asyncio.CancelledError:
            await self._send_the_rest()
            raise
        finally:
            self._link.close()

    def _unsent(self) -> int:
        return len(self._waiting) + len(self._demands)

    async def _send_the_rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                while self._unsent():
                    try:
                        await self._drain()
                    except KafkaUnavailable:
                        if self._kafka.reason:
                            break  # It was away already, and is not worth waiting for.
                        await asyncio.sleep(_RETRY_SECONDS_MIN)
        if unsent := self._unsent():
            log.warning("Stopping with %s unsent", counted(unsent, "message"))

    async def _deliver_for_ever(self) -> None:
        backoff = Backoff(_RETRY_SECONDS_MIN, _RETRY_SECONDS_MAX)
        while True:
            self._arrived.clear()
            try:
                if not self._unsent():
                    await self._link.leaders(TELEMETRY.name(self._prefix))
                await self._drain()
            except KafkaUnavailable as trouble:
                self._kafka.report(f"{trouble} Messages wait in memory meanwhile.")
                await asyncio.sleep(backoff.next_delay(jitter=True))
                continue
            self._connected = True
            backoff.succeeded()
            self._kafka.clear()
            self._overflow.clear()
            await self._arrived.wait()

    async def _drain(self) -> None:
        while self._unsent():
            records, demands = self._take_round(), list(self._demands.values())
            try:
                await self._link.send([*records, *demands])
            finally:
                self._settle(records, demands)

    def _take_round(self) -> list[Outgoing]:
        records, size = [], 0
        while self._waiting and size < _ROUND_BYTES:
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

    def __init__(self, settings: KafkaSettings, patience_seconds: float = 20) -> None:
        self.sent = 0
        self._prefix = settings.prefix
        self._link = KafkaConnections(settings)
        self._patience_seconds = patience_seconds
        self._round: list[Outgoing] = []
        self._round_bytes = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                await self.flush()
        finally:
            self._link.close()

    async def publish(self, message: Message) -> None:
        record = _outgoing(message, self._prefix, stamped=False)
        self._round.append(record)
        self._round_bytes += len(record.value)
        if self._round_bytes >= _ROUND_BYTES:
            await self.flush()

    async def flush(self) -> None:
        """Return once Kafka has stored all that was published."""
        deadline = time.monotonic() + self._patience_seconds
        while records := self._round:
            try:
                await self._link.send(records)
            except KafkaUnavailable as trouble:
                if time.monotonic() >= deadline:
                    raise UserError(f"{trouble} Sent: {counted(self.sent, 'message')}.") from None
                await asyncio.sleep(0.25)
            finally:
                self.sent += sum(record.delivered for record in records)
                self._round = [record for record in records if not record.settled]
            if refused := next((record for record in records if record.too_large), None):
                raise UserError(_too_large(refused))
        self._round_bytes = 0


def _outgoing(message: Message, prefix: str, stamped: bool) -> Outgoing:
    topic: Topic[Any] = DEMAND if isinstance(message, Demand) else TELEMETRY
    try:
        value = encode(message)
        if len(value) > MESSAGE_BYTES_MAX - _STAMP_BYTES:
            raise ValueError(f"it is over {MESSAGE_BYTES_MAX:,} bytes")
        topic.decode(value)  # Limits are checked only by decoding.
    except ValueError as error:
        raise UserError(
            f"A {type(message).__name__} of {message.key[:100]} breaks a limit and cannot be sent: "
            f"{error}. Mend it at its source."
        ) from None
    return Outgoing(topic.name(prefix), message.key.encode(), value, stamped)


def _too_large(record: Outgoing) -> str:
    return (
        f"Kafka refuses a message of {record.key.decode()} as too large. Raise max.message.bytes "
        f"of {record.topic} to 1048588, Kafka's default."
    )
