"""One partition: its engine, its output and its checkpoints."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from aiokafka import ConsumerRecord

from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import (
    FINDINGS,
    REJECTED,
    STATE,
    TELEMETRY,
    USAGE,
    NodeSample,
    Rejection,
    Telemetry,
    Tick,
    Topic,
    Usage,
    encode,
)
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine, Outputs
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.worker.broker import REQUEST_TIMEOUT_SECONDS, Broker
from gpuwarden_stream.worker.checkpoints import Checkpoints
from gpuwarden_stream.worker.large_records import fits, state_value, usage_values
from gpuwarden_stream.worker.metrics import WorkerMetrics
from gpuwarden_stream.worker.topics import NEW_PREFIX_REMEDY, topic_truncated

log = logging.getLogger(__name__)

BEHIND_FROM_SECONDS = 30
HOLD_SECONDS_MAX = 120
"""While catching up, findings are held back this long, so that old faults page nobody."""

_ROUTINE_NODES_MAX = 10
"""Routine output is gathered, but not so much that building it could hold up a page."""
_STATES_AT_ONCE = 50
"""A whole partition's states would take half as much memory again as its engine does."""
_LOG_APPEND_TIME = 1
_PAYLOAD_BYTES_KEPT = 16 << 10

_rejections = ProblemLog(log, repeat_seconds=60)  # One for all partitions.


class Shard:
    """Accepts records in any order: it drops duplicates, and reads any gap from Kafka.

    After any exception it must be discarded. Its replacement starts from the checkpoint.
    """

    def __init__(
        self,
        partition: int,
        engine: Engine,
        broker: Broker,
        store: Checkpoints,
        metrics: WorkerMetrics,
    ) -> None:
        self.behind = self.holding_back = True
        self._partition = partition
        self._engine = engine
        self._broker = broker
        self._store = store
        self._metrics = metrics
        self._topic = TELEMETRY.name(broker.settings.prefix)
        self._held_since = time.monotonic()
        self._unconfirmed: list[asyncio.Future[Any]] = []
        self._saved_offset = self.next_offset

    @classmethod
    async def recover(
        cls, partition: int, partitions: int, rules: Rules, broker: Broker, metrics: WorkerMetrics
    ) -> "Shard":
        store = Checkpoints(broker, partition, partitions)
        shard = cls(partition, Engine(rules, await store.load()), broker, store, metrics)
        if shard.next_offset > (await broker.end_offsets(shard._topic, [partition]))[partition]:
            raise topic_truncated(shard._topic, NEW_PREFIX_REMEDY)
        shard._engine.republish()
        return shard

    @property
    def next_offset(self) -> int:
        return self._engine.memory.next_offset

    async def process(self, records: Sequence[ConsumerRecord], end_offset: int) -> None:
        """Process consecutive records of a partition that ended at `end_offset` when fetched."""
        if records[0].offset > self.next_offset:
            await self._read_gap(records[0].offset)
        await self._feed(records)
        old = time.time() - records[-1].timestamp / 1000 > BEHIND_FROM_SECONDS
        was_behind, self.behind = (
            self.behind,
            self.next_offset < end_offset and (old or self.behind),
        )
        if self.behind and not was_behind:
            self._held_since = time.monotonic()
        self.holding_back = self.behind and time.monotonic() - self._held_since < HOLD_SECONDS_MAX
        engine = self._engine
        if self.holding_back:
            await self._send_usage(engine.drain_usage())
        elif was_behind or engine.has_news or engine.changed_nodes >= _ROUTINE_NODES_MAX:
            await self.publish()

    async def snapshot(self) -> "asyncio.Task[int] | None":
        """Start a checkpoint if there is new input. The task returns the offset to commit."""
        if self.next_offset == self._saved_offset:
            return None
        await self.publish()
        self._saved_offset = offset = self.next_offset
        data, output = snapshots.dump(self._engine.memory), list(self._unconfirmed)

        async def store() -> int:
            # Wait for the output first, because what a checkpoint covers is never produced again.
            await asyncio.gather(*map(asyncio.shield, output))
            await self._store.save(data, offset)
            self._metrics.checkpoints.inc()
            return offset

        return asyncio.create_task(store())

    async def _read_gap(self, stop: int) -> None:
        recovered = self.next_offset > 0
        expired = stop - self.next_offset
        gap = self._broker.read(self._topic, self._partition, self.next_offset, stop)
        async with aclosing(gap) as batches:
            async for records in batches:
                expired -= len(records)
                await self._feed(records)
                await self._send_usage(self._engine.drain_usage())
        if expired and recovered:
            self._metrics.expired.inc(expired)
            log.warning(
                "Retention removed %d messages of partition %d before they were read. That time "
                "counts as unobserved. Keep %s for longer than a worker may be down.",
                expired,
                self._partition,
                self._topic,
            )

    async def _feed(self, records: Sequence[ConsumerRecord]) -> None:
        engine, gpu_samples = self._engine, 0
        dropped = engine.dropped_samples
        for record in records:
            if record.offset < engine.memory.next_offset:
                continue
            try:
                message = _decode(record)
            except ValueError as error:
                await self._reject(record, str(error))
                continue
            appended = record.timestamp_type == _LOG_APPEND_TIME
            engine.feed(message, record.offset, record.timestamp if appended else None)
            if isinstance(message, NodeSample):
                gpu_samples += len(message.gpus)
        self._metrics.messages.inc(len(records))
        self._metrics.gpu_samples.inc(gpu_samples)
        self._metrics.dropped.inc(engine.dropped_samples - dropped)

    async def _reject(self, record: ConsumerRecord, reason: str) -> None:
        payload = record.value or b""
        rejection = Rejection(
            reason=reason[:1000],
            partition=self._partition,
            offset=record.offset,
            size_bytes=len(payload),
            payload=payload[:_PAYLOAD_BYTES_KEPT],
        )
        await self._send(REJECTED, record.key and record.key[:2048], encode(rejection))
        self._engine.memory.next_offset = record.offset + 1
        self._metrics.rejected.inc()
        _rejections.report(
            f"Rejected offset {record.offset} of partition {self._partition}: {rejection.reason}",
            key="rejected",
        )

    async def publish(self) -> None:
        self._held_since = time.monotonic()
        await self._send_outputs(self._engine.drain(_STATES_AT_ONCE))
        while self._engine.changed_nodes:
            await self._send_outputs(self._engine.drain(_STATES_AT_ONCE))
        waiting = []
        for sent in self._unconfirmed:
            if sent.done():
                sent.result()
            else:
                waiting.append(sent)
        self._unconfirmed = waiting

    async def _send_outputs(self, outputs: Outputs) -> None:
        for finding in outputs.findings:
            await self._send(FINDINGS, finding.key.encode(), encode(finding))
        for state in outputs.states:
            await self._send(STATE, state.key.encode(), state_value(state))
        for key in outputs.forgotten:
            await self._send(STATE, key.encode(), None)
        await self._send_usage(outputs.usage)

    async def _send_usage(self, records: Sequence[Usage]) -> None:
        for usage in records:
            for value in usage_values(usage):
                await self._send(USAGE, usage.key.encode(), value)

    async def _send(self, topic: Topic[Any], key: bytes | None, value: bytes | None) -> None:
        name = topic.name(self._broker.settings.prefix)
        if value is None or len(value) <= MESSAGE_BYTES_MAX:
            self._unconfirmed.append(await self._broker.producer.send(name, value, key))
        elif fits(value):
            # Two producers keep a key's records in order only if each waits for the other.
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                await asyncio.gather(*map(asyncio.shield, self._unconfirmed))
                await self._broker.compressing_producer.send_and_wait(name, value, key)
        else:
            # Kafka would refuse it on every retry, and so stop the whole partition.
            log.error("Dropped an oversized record of %d bytes for %r in %s", len(value), key, name)


def _decode(record: ConsumerRecord) -> Telemetry:
    if not (value := record.value):
        raise ValueError("it has no value")
    if len(value) > MESSAGE_BYTES_MAX:
        raise ValueError(f"it has {len(value):,} bytes, and the limit is {MESSAGE_BYTES_MAX:,}")
    try:
        message = TELEMETRY.decode(value)
    except ValueError as error:
        if str(error).endswith("`$.type`"):
            raise ValueError(f"{error}. If a newer agent sent it, upgrade the workers") from None
        raise
    if not isinstance(message, Tick) and record.key != message.key.encode():
        raise ValueError(f"its key must be {message.key!r}, which keeps the node in one partition")
    return message
