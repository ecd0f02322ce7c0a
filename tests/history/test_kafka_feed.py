"""History follows its topics on real Kafka, from its own stored place."""

import logging

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from gpuwarden_schemas import FINDINGS, USAGE, KafkaSettings, encode
from tests.history.helpers import Server, finding, holding, outcome, span
from tests.support.messages import START_MS
from tests.support.processes import eventually_async


async def test_it_catches_up_from_its_place_and_counts_a_replay_once(
    kafka, topic_prefix, tmp_path, caplog
):
    settings = KafkaSettings(bootstrap=kafka.bootstrap, prefix=topic_prefix)
    usage, findings = USAGE.name(topic_prefix), FINDINGS.name(topic_prefix)
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
    await admin.start()
    await admin.create_topics([NewTopic(usage, 2, 1), NewTopic(findings, 1, 1)])
    await admin.close()
    spans = [span(step, holding(), node=node) for step in range(12) for node in "ab"]

    async with AIOKafkaProducer(bootstrap_servers=kafka.bootstrap) as producer:

        async def publish(topic, *records):
            for record in records:
                await producer.send_and_wait(topic, encode(record), record.key.encode())

        async def stored(server, cost_usd, resolved_at_ms):
            await server.service.flush()
            found = (await server.get("history/findings"))["findings"]
            ends = [f.get("resolved_at_ms") for f in found]
            return (await server.total())["cost_usd"] == cost_usd and ends == [resolved_at_ms]

        await producer.send_and_wait(usage, b"garbage", b"default/a")
        await publish(usage, *spans[:12], outcome("train", "failed"))
        await publish(findings, finding())
        async with Server(tmp_path, settings) as server:
            await eventually_async(lambda: stored(server, 1.2, None), timeout=90)
        assert "Skipped a record" in caplog.text
        caplog.clear()

        await publish(usage, *spans[6:], outcome("train", "failed"), *spans[:4])
        await publish(findings, finding(offset=20, resolved_at_ms=START_MS + 1), finding())
        await producer.send_and_wait(findings, None, b"idle-1")
        with caplog.at_level(logging.WARNING):
            async with Server(tmp_path, settings) as server:
                await eventually_async(lambda: stored(server, 2.4, START_MS + 1), timeout=90)
                assert server.metric("gpuwarden_spend_usd_total") == 2.4
                [failures] = await server.insights("job_failures")
        assert failures["numbers"]["failed"] == 1
        assert "Skipped a record" not in caplog.text
