"""What the tests of the node agent share."""

import asyncio

from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from gpuwarden_schemas import DEMAND, TELEMETRY


async def until(condition, timeout=120):
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


async def create_topics(settings, partitions=2, configs=None):
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.bootstrap)
    await admin.start()
    try:
        names = [topic.name(settings.prefix) for topic in (TELEMETRY, DEMAND)]
        await admin.create_topics(
            [NewTopic(name, partitions, 1, topic_configs=configs) for name in names]
        )
    finally:
        await admin.close()
