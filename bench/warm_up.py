"""Gives a new broker an hour's worth of requests, so that its JIT compiler is done with them."""

import asyncio
import logging
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

from bench.feed import Feed
from bench.meters import note
from gpuwarden_common.clock import now_ms
from gpuwarden_schemas import STATE, TELEMETRY, KafkaSettings
from gpuwarden_stream.settings import StreamSettings
from gpuwarden_stream.worker.topics import create_topics

_PREFIX = "warm-up"
_FETCHES = 15_000


async def make_topics(kafka):
    admin = AIOKafkaAdminClient(**kafka.client_options())
    await admin.start()
    await create_topics(admin, kafka, StreamSettings())
    await admin.close()


async def warm_up(bootstrap):
    """Make the kinds of request that agents, workers and servers make, on topics of their own."""
    note("Warming the broker up")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # New topics lack leaders at first.
    kafka = KafkaSettings(bootstrap=bootstrap, prefix=_PREFIX)
    await make_topics(kafka)
    options, feed = kafka.client_options(), Feed(kafka, 100, now_ms())
    telemetry, state = TELEMETRY.name(_PREFIX), STATE.name(_PREFIX)
    gathering = {"fetch_min_bytes": 1 << 20, "fetch_max_wait_ms": 1, "heartbeat_interval_ms": 10}
    async with (
        AIOKafkaConsumer(telemetry, **options, group_id=_PREFIX, **gathering) as worker,
        AIOKafkaConsumer(state, **options) as server,
        AIOKafkaProducer(**options, enable_idempotence=True) as producer,
    ):

        async def work():
            while True:
                for records in (await worker.getmany(timeout_ms=100)).values():
                    await producer.send(state, records[-1].value, records[-1].key)

        async def serve():
            for fetches in range(_FETCHES):
                await server.getmany(timeout_ms=100)
                if fetches % 10 == 0:
                    await server.end_offsets(list(server.assignment()))

        others = asyncio.gather(work(), feed.backlog(lambda: 2**62))
        await serve()
        others.cancel()
        with suppress(asyncio.CancelledError):
            await others
    feed.close()
