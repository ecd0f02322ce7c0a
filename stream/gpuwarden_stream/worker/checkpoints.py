"""Checkpoints in Kafka: whole snapshots of one partition's engine, in chunks.

Kafka cannot fence these writes, so a worker that was paused may wake up and write an old snapshot.
That is harmless. Each snapshot holds its own input offset, so any complete one is a valid start. A
writer deletes records only before its own complete snapshot, so one always remains. A compacted
Faust table guarantees neither, because its keys could come from different writers.
"""

import asyncio
import logging
import uuid
from contextlib import aclosing

import msgspec
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.errors import KafkaConnectionError

from gpuwarden_common.kafka import KAFKA_ERRORS
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import TELEMETRY
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Memory
from gpuwarden_stream.worker.broker import REQUEST_TIMEOUT_SECONDS, Broker
from gpuwarden_stream.worker.topics import NEW_PREFIX_REMEDY, checkpoint_topic, partitions_changed

log = logging.getLogger(__name__)

CHUNK_BYTES = 512 << 10

_trim_problem = ProblemLog(log, repeat_seconds=60)  # One for all partitions.


class Chunk(msgspec.Struct):
    """The key of a record."""

    snapshot: str
    next_offset: int
    partitions: int
    part: int
    parts: int


class Checkpoints:
    def __init__(self, broker: Broker, partition: int, partitions: int) -> None:
        self._broker = broker
        self._topic = checkpoint_topic(broker.settings.prefix)
        self._partition = partition
        self._partitions = partitions

    async def load(self) -> Memory | None:
        """Return the complete snapshot with the highest input offset, if there is one."""
        while True:
            end = await self._end()
            found = await self._latest_complete(end)
            # Another worker may have written a snapshot past `end` and deleted all before it.
            if found is not None or end == await self._end():
                break
        if found is None:
            return None
        chunk, data = found
        if chunk.partitions != self._partitions:
            telemetry = TELEMETRY.name(self._broker.settings.prefix)
            raise partitions_changed(telemetry, chunk.partitions, self._partitions)
        return snapshots.restore(data, self._topic, NEW_PREFIX_REMEDY)

    async def save(self, data: bytes, next_offset: int) -> None:
        """Return once the snapshot is stored."""
        name, starts = uuid.uuid4().hex, range(0, len(data), CHUNK_BYTES)
        sends = [
            await self._broker.producer.send(
                self._topic,
                data[start : start + CHUNK_BYTES],
                msgspec.json.encode(Chunk(name, next_offset, self._partitions, part, len(starts))),
                self._partition,
            )
            for part, start in enumerate(starts)
        ]
        first = min(stored.offset for stored in await asyncio.gather(*sends))
        trim = {TopicPartition(self._topic, self._partition): RecordsToDelete(first)}
        try:
            await asyncio.wait_for(self._broker.admin.delete_records(trim), REQUEST_TIMEOUT_SECONDS)
        except KafkaConnectionError:
            log.info(
                "Kafka closed the connection, as it does when a SASL session expires or the broker "
                "stops. Old checkpoints will be deleted after the next one."
            )
        except KAFKA_ERRORS as error:
            _trim_problem.report(
                f"Cannot delete old checkpoints from {self._topic}, so it keeps growing: "
                f"{error!r}. If this lasts, grant the worker Delete on the topic.",
                key="trim",
            )

    async def _end(self) -> int:
        return (await self._broker.end_offsets(self._topic, [self._partition]))[self._partition]

    async def _latest_complete(self, end: int) -> tuple[Chunk, bytes] | None:
        partial: dict[str, dict[int, bytes]] = {}
        best = None
        if not end:
            return None
        async with aclosing(self._broker.read(self._topic, self._partition, 0, end)) as batches:
            async for records in batches:
                for record in records:
                    try:
                        chunk = msgspec.json.decode(record.key or b"", type=Chunk)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        log.warning("Skipped a record in %s that is not a checkpoint", self._topic)
                        continue
                    parts = partial.setdefault(chunk.snapshot, {})
                    parts[chunk.part] = record.value
                    if len(parts) == chunk.parts:
                        del partial[chunk.snapshot]
                        if best is None or chunk.next_offset >= best[0].next_offset:
                            best = chunk, b"".join(parts[part] for part in sorted(parts))
        return best
