"""Publishes past telemetry, for `replay --kafka` and `demo --kafka`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiokafka.admin import AIOKafkaAdminClient

from gpuwarden_agent.kafka.publisher import LosslessPublisher
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.kafka import KAFKA_ERRORS, open_consumer, partitions_of, read_range
from gpuwarden_schemas import STATE, TELEMETRY, KafkaSettings, NodeSample, NodeState
from gpuwarden_stream.worker.topics import create_topics

_TAIL_RECORDS = 5000
_READ_TIMEOUT_SECONDS = 10


@asynccontextmanager
async def backfilling(settings: Settings) -> AsyncIterator[LosslessPublisher]:
    """Yield a lossless publisher. It creates the topics first, in case no worker has run."""
    publisher = LosslessPublisher(settings.kafka)
    admin = AIOKafkaAdminClient(**settings.kafka.client_options(), request_timeout_ms=5000)
    # The publisher retries, and explains why a broker is unreachable.
    with suppress(*KAFKA_ERRORS):
        try:
            await admin.start()
            await create_topics(admin, settings.kafka, settings.stream)
        finally:
            await admin.close()
    async with publisher:
        yield publisher


async def latest_published(settings: KafkaSettings, source: str = "") -> dict[str, int]:
    """Return the time of each node's latest sample, as far as this user may read the topics.

    The state topic has what a worker has taken in, and the end of the telemetry what it has not.
    With a `source`, only its samples count.
    """
    latest_ms: dict[str, int] = {}
    with suppress(*KAFKA_ERRORS):
        async with open_consumer(settings, fetch_max_wait_ms=50) as consumer:
            state, telemetry = STATE.name(settings.prefix), TELEMETRY.name(settings.prefix)
            for partition in await partitions_of(consumer, state, telemetry):
                consumer.assign([partition])
                start = (await consumer.beginning_offsets([partition]))[partition]
                end = (await consumer.end_offsets([partition]))[partition]
                is_state = partition.topic == state
                consumer.seek(partition, start if is_state else max(start, end - _TAIL_RECORDS))
                async for batch in read_range(consumer, partition, end, _READ_TIMEOUT_SECONDS):
                    for record in batch:
                        key = (record.key or b"").decode(errors="replace")
                        if is_state and record.value is None:
                            latest_ms.pop(key, None)
                        elif at_ms := _sampled_at_ms(record.value or b"", is_state, source):
                            latest_ms[key] = max(at_ms, latest_ms.get(key, 0))
    return latest_ms


def _sampled_at_ms(value: bytes, is_state: bool, source: str) -> int | None:
    try:
        message = STATE.decode(value) if is_state else TELEMETRY.decode(value)
    except ValueError:
        return None
    if not isinstance(message, NodeState | NodeSample) or source not in ("", message.source):
        return None
    return message.at_ms if isinstance(message, NodeSample) else message.sampled_at_ms
