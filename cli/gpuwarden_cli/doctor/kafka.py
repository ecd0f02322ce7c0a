"""Whether Kafka answers, has our topics, and agrees on the time."""

import asyncio
import time
from contextlib import closing

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import GroupAuthorizationFailedError

from gpuwarden_agent.kafka.connections import KafkaConnections, KafkaUnavailable, TopicRefused
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check, clock_check
from gpuwarden_common.kafka import KAFKA_ERRORS, server_group, server_topic, stop_consumer
from gpuwarden_common.text import counted
from gpuwarden_schemas import (
    DEMAND,
    FINDINGS,
    INCIDENTS,
    REJECTED,
    STATE,
    TELEMETRY,
    USAGE,
    KafkaSettings,
)

_LOG_APPEND_TIME = 1
_MARGIN_SECONDS = 3


async def check_kafka(settings: Settings) -> list[Check]:
    kafka = settings.kafka
    partitions: dict[str, int] = {}
    checks = []
    with closing(KafkaConnections(kafka)) as connections:
        for topic in (TELEMETRY, DEMAND, STATE, FINDINGS, INCIDENTS, USAGE, REJECTED):
            name = topic.name(kafka.prefix)
            try:
                leaders = await connections.leaders(name)
            except TopicRefused as refusal:
                checks.append(Check("kafka", topic.role, "warning", str(refusal)))
                continue
            except KafkaUnavailable as error:
                if kafka == KafkaSettings():
                    detail = "None is set or running here. Only `gpuwarden run` needs no Kafka."
                    return [Check("kafka", "brokers", "note", detail)]
                return [Check("kafka", "brokers", "problem", str(error))]
            if leaderless := sum(leader < 0 for leader in leaders):
                detail = f"{name} has {counted(leaderless, 'partition')} with no leader."
                checks.append(Check("kafka", topic.role, "problem", f"{detail} Start its brokers."))
            else:
                partitions[topic.role] = len(leaders)
                detail = f"{name} has {counted(len(leaders), 'partition')}."
                checks.append(Check("kafka", topic.role, "ok", detail))
    checks.insert(0, Check("kafka", "brokers", "ok", f"{kafka.bootstrap} answers."))
    checks.append(await _standby(settings))
    if TELEMETRY.role in partitions:
        checks.append(await _clock(settings, partitions[TELEMETRY.role]))
    return checks


async def _standby(settings: Settings) -> Check:
    kafka = settings.kafka
    topic, group = server_topic(kafka.prefix), server_group(kafka.prefix, settings.cluster)
    admin = AIOKafkaAdminClient(**kafka.client_options(), request_timeout_ms=10_000)
    try:
        await admin.start()
        if topic in await admin.list_topics():
            await admin.find_coordinator(group)
            return Check("kafka", "standby", "ok", f"Servers can share their state in {topic}.")
        cause = f"{topic} is missing or hidden. Start a worker of this release, and check the ACLs."
    except GroupAuthorizationFailedError:
        cause = f"Kafka denies the group {group}. Allow Read on it."
    except KAFKA_ERRORS as error:
        return Check("kafka", "standby", "note", f"Not checked: {str(error) or 'no answer'}")
    finally:
        await admin.close()
    detail = f"{cause} Until then, each server pages from its own file, so run only one."
    return Check("kafka", "standby", "warning", detail)


async def _clock(settings: Settings, partitions: int) -> Check:
    """A broker's time shows only in a record's timestamp, so wait for the next tick or sample."""
    topic = TELEMETRY.name(settings.kafka.prefix)
    consumer = AIOKafkaConsumer(**settings.kafka.client_options())
    try:
        async with asyncio.timeout(settings.stream.tick_seconds + _MARGIN_SECONDS):
            await consumer.start()
            consumer.assign([TopicPartition(topic, number) for number in range(partitions)])
            record = await consumer.getone()
        ahead_seconds = time.time() - record.timestamp / 1000
    except TimeoutError:
        detail = "Not compared, because no message arrived. Is `gpuwarden stream` running?"
        return Check("clock", "Kafka", "warning", detail)
    except KAFKA_ERRORS:
        return Check("clock", "Kafka", "note", f"Not compared: this user cannot read {topic}.")
    finally:
        await stop_consumer(consumer)
    if record.timestamp_type != _LOG_APPEND_TIME:
        detail = (
            "Brokers do not timestamp samples, so a node's wrong clock cannot be corrected. "
            f"Set message.timestamp.type=LogAppendTime on {topic}."
        )
        return Check("clock", "Kafka", "warning", detail)
    return clock_check("Kafka", ahead_seconds)
