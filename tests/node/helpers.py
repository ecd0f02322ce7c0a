"""What the tests of the node agent share."""

import asyncio
from contextlib import asynccontextmanager, suppress

from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from gpuwarden_agent.sources.base import GpuProcess, NodeReading
from gpuwarden_schemas import DEMAND, TELEMETRY, GpuSample, MigSample
from tests.support.kafka import read_topic_async
from tests.support.processes import eventually_async


async def until(condition):
    return await eventually_async(condition, timeout=120, interval=0.02)


@asynccontextmanager
async def running(part):
    task = asyncio.create_task(part.run())
    try:
        yield part
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def uuid(number):
    return f"GPU-{number:08x}-0000-0000-0000-000000000000"


def reading(count=4, minors=None, pids=None, instances=None, **fields):
    """`pids` gives each process's GPU, and `instances` each MIG GPU's profiles by id."""
    pids, instances = pids or {}, instances or {}
    gpus = [
        GpuSample(
            uuid=uuid(n),
            index=n,
            process_count=list(pids.values()).count(n),
            instances=tuple(
                MigSample(id=id, profile=profile, uuid=f"MIG-{n}-{id}", process_count=0)
                for id, profile in instances.get(n, {}).items()
            ),
            **fields,
        )
        for n in range(count)
    ]
    processes = [GpuProcess(pid, uuid(n)) for pid, n in pids.items()]
    numbers = {uuid(n): minor for n, minor in enumerate(minors or range(count))}
    return NodeReading("nvml", gpus, True, processes, numbers)


def names(gpus):
    """Return each device's holders as `a+b`, empty if it is free, or None if unavailable."""
    loads = [load for gpu in gpus for load in gpu.instances or (gpu,)]
    return [
        None if load.holders is None else "+".join(holder.name for holder in load.holders)
        for load in loads
    ]


async def stored(settings):
    records = await read_topic_async(settings.bootstrap, TELEMETRY.name(settings.prefix))
    return [TELEMETRY.decode(record.value) for record in records]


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
