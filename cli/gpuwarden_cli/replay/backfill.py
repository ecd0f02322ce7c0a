"""Publishes past telemetry, for `replay --kafka` and `demo --kafka`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiokafka.admin import AIOKafkaAdminClient

from gpuwarden_agent.kafka.publisher import LosslessPublisher
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.kafka import KAFKA_ERRORS
from gpuwarden_stream.worker.topics import create_topics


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
