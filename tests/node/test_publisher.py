import asyncio
import time

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from prometheus_client import CollectorRegistry

from gpuwarden_agent.kafka.publisher import LosslessPublisher, Publisher
from gpuwarden_cli.commands.agent import new_batcher
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.errors import UserError
from gpuwarden_common.signs import phase_ms
from gpuwarden_schemas import DEMAND, TELEMETRY, Demand, GpuSample, KafkaSettings, NodeSample
from tests.node.helpers import create_topics, running, stored, until
from tests.support.kafka import Kafka, read_topic_async
from tests.support.processes import free_port


def sample(at_ms, node="n1", gpus=1, **fields):
    return NodeSample(
        cluster="c",
        node=node,
        at_ms=at_ms,
        interval_ms=1000,
        source="nvml",
        gpus=tuple(GpuSample(uuid=f"GPU-{n}") for n in range(gpus)),
        **fields,
    )


async def test_a_node_goes_to_the_partition_that_any_default_producer_picks(settings):
    await create_topics(settings, partitions=7)
    async with LosslessPublisher(settings) as publisher:
        for n in range(30):
            await publisher.publish(sample(1, node=f"n{n}"))
    async with AIOKafkaProducer(bootstrap_servers=settings.bootstrap) as producer:
        for n in range(30):
            await producer.send(TELEMETRY.name(settings.prefix), b"{}", f"c/n{n}".encode())
    records = await read_topic_async(settings.bootstrap, TELEMETRY.name(settings.prefix))
    assert len(records) == 60
    assert len({(record.key, record.partition) for record in records}) == 30


async def test_a_recording_arrives_whole_in_order_and_unstamped(settings):
    # Batches are split until they fit a topic that takes less than Kafka's default.
    await create_topics(settings, configs={"max.message.bytes": "3000"})
    messages = [sample(n, gpus=16) for n in range(3000)]
    async with LosslessPublisher(settings) as publisher:
        for message in messages:
            await publisher.publish(message)
    assert publisher.sent == 3000
    assert await stored(settings) == messages


async def test_stopping_sends_what_is_left_each_to_its_topic(settings):
    await create_topics(settings)
    async with running(Publisher(settings, CollectorRegistry())) as publisher:
        await until(lambda: publisher.not_ready() is None)
        publisher.publish(sample(1))
        publisher.publish(Demand(cluster="c", at_ms=1))  # The next one makes it pointless.
        publisher.publish(Demand(cluster="c", at_ms=2))
    assert [message.at_ms for message in await stored(settings)] == [1]
    (record,) = await read_topic_async(settings.bootstrap, DEMAND.name(settings.prefix))
    assert (record.key, DEMAND.decode(record.value).at_ms) == (b"c", 2)


async def test_held_samples_go_when_their_source_stops_and_when_the_agent_does(
    settings, monkeypatch
):
    monkeypatch.setattr("gpuwarden_agent.kafka.publisher._OVERDUE_CHECK_SECONDS", 0.1)
    await create_topics(settings)
    registry, start_ms = CollectorRegistry(), phase_ms("c/n1")
    async with running(Publisher(settings, registry, batcher=new_batcher(Settings()))) as publisher:
        for n in range(3):
            publisher.publish(sample(start_ms + n))
        await until(lambda: registry.get_sample_value("gpuwarden_published_messages_total") == 3)
        publisher.publish(sample(start_ms + 3))
    assert [message.at_ms - start_ms for message in await stored(settings)] == [0, 1, 2, 3]
    records = await read_topic_async(settings.bootstrap, TELEMETRY.name(settings.prefix))
    assert records[1].timestamp == records[2].timestamp


async def test_a_full_buffer_drops_the_oldest_and_counts_them(settings):
    registry = CollectorRegistry()
    async with running(Publisher(settings, registry, buffer_bytes=2000)) as publisher:
        for n in range(100):
            publisher.publish(sample(n))
        await until(lambda: "Start `gpuwarden stream`" in str(publisher.not_ready()))
        await create_topics(settings)
        await until(lambda: publisher.not_ready() is None)
    times = [message.at_ms for message in await stored(settings)]
    dropped = registry.get_sample_value(
        "gpuwarden_dropped_messages_total", {"reason": "buffer_full"}
    )
    assert 0 < dropped < 100
    assert times == list(range(int(dropped), 100))


async def test_a_message_over_a_limit_is_refused_and_holds_up_no_other(settings, caplog):
    await create_topics(settings, configs={"max.message.bytes": "400"})
    registry = CollectorRegistry()
    async with running(Publisher(settings, registry)) as publisher:
        for message in (sample(1, gpus=129), sample(2, gpus=100), sample(3)):
            publisher.publish(message)
        await until(lambda: publisher.not_ready() is None)
    assert [message.at_ms for message in await stored(settings)] == [3]
    assert registry.get_sample_value("gpuwarden_dropped_messages_total", {"reason": "refused"}) == 2
    assert "length <= 128 - at `$.gpus`" in caplog.text
    assert "Raise max.message.bytes" in caplog.text


@pytest.mark.parametrize(
    ("message", "cause"),
    [(sample(1), "connection refused"), (sample(1, node="n" * 513), "length <= 512")],
)
async def test_a_recording_that_cannot_be_sent_says_why(message, cause):
    nowhere = KafkaSettings(bootstrap=f"127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match=cause):
        async with LosslessPublisher(nowhere, timeout_seconds=0) as publisher:
            await publisher.publish(message)


@pytest.mark.parametrize("bootstrap", ["", "127.0.0.1:port", "127.0.0.1:70000", "http://x:1"])
def test_a_malformed_address_is_refused_at_once(bootstrap):
    with pytest.raises(UserError, match="HOST:PORT"):
        LosslessPublisher(KafkaSettings(bootstrap=bootstrap))


async def test_samples_outlast_an_absent_broker_a_missing_topic_and_a_crash(caplog):
    cluster = Kafka(properties={"auto.create.topics.enable": "true"})
    settings = KafkaSettings(bootstrap=cluster.bootstrap)
    registry = CollectorRegistry()
    try:
        async with running(Publisher(settings, registry)) as publisher:
            publisher.publish(sample(1))
            await until(lambda: "Cannot reach Kafka" in str(publisher.not_ready()))
            await asyncio.to_thread(cluster.start)
            await until(lambda: "does not exist" in str(publisher.not_ready()))
            admin = AIOKafkaAdminClient(bootstrap_servers=cluster.bootstrap)
            await admin.start()
            # Had the broker made the topic unasked, this would fail.
            made = await admin.create_topics([NewTopic(TELEMETRY.name(), 3, 1)])
            await admin.close()
            assert made.topic_errors[0][1] == 0
            await until(lambda: publisher.not_ready() is None)

            cluster.kill()
            for n in range(2, 50):
                publisher.publish(sample(n))
            await until(publisher.not_ready)
            back_ms = time.time() * 1000
            await asyncio.to_thread(cluster.start)
            await until(lambda: publisher.not_ready() is None)
        messages = await stored(settings)
    finally:
        cluster.close()
    assert [message.at_ms for message in messages] == list(range(1, 50))
    assert messages[0].sent_at_ms < back_ms < messages[1].sent_at_ms
    assert caplog.text.count("connection refused") == 1
