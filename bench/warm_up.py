"""Gives a new broker thousands of each kind of request, so that its JIT compiler is done."""

import asyncio
import logging
from itertools import cycle, islice

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from bench.feed import Feed, deliver
from bench.meters import note
from bench.readings import INTERVAL_MS
from gpuwarden_agent.kafka.connections import KafkaConnections
from gpuwarden_common.clock import now_ms
from gpuwarden_schemas import STATE, TELEMETRY, KafkaSettings
from gpuwarden_stream.settings import StreamSettings
from gpuwarden_stream.worker.topics import create_topics

_PREFIX = "warm-up"
_ROUNDS = 8000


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
    options, connections = kafka.client_options(), KafkaConnections(kafka)
    requests = [records for _, records in Feed(kafka, 100, now_ms()).step(INTERVAL_MS)]
    telemetry, state = TELEMETRY.name(_PREFIX), STATE.name(_PREFIX)
    gathering = {"fetch_min_bytes": 1 << 20, "fetch_max_wait_ms": 2, "heartbeat_interval_ms": 10}
    async with (
        AIOKafkaConsumer(telemetry, **options, group_id=_PREFIX, **gathering) as worker,
        AIOKafkaConsumer(state, **options) as server,
        AIOKafkaConsumer(**options) as offsets,
        AIOKafkaProducer(**options, enable_idempotence=True) as producer,
    ):
        for turn, records in enumerate(islice(cycle(requests), _ROUNDS)):
            await asyncio.gather(
                deliver(connections, records),
                producer.send_and_wait(state, b"{}", records[0].key),
                worker.getmany(),
                server.getmany(),
            )
            if turn % 10 == 0:
                await offsets.end_offsets([TopicPartition(telemetry, 0)])
    connections.close()
