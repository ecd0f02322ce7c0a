"""Creates the topics, and checks that they still match the stored state."""

import logging
from contextlib import suppress

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import NoError, TopicAlreadyExistsError, for_code

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS
from gpuwarden_common.times import HOUR_MS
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
from gpuwarden_stream.settings import StreamSettings

log = logging.getLogger(__name__)

NEW_PREFIX_REMEDY = (
    "Set a new kafka.prefix for every gpuwarden process. History and the reclaim log are kept, "
    "and windows fill again."
)

# A server reads these from their start, so the part that is not yet compacted must stay short.
_COMPACTED = {"cleanup.policy": "compact", "segment.ms": 300_000, "min.cleanable.dirty.ratio": 0.1}


def checkpoint_topic(prefix: str) -> str:
    return f"{prefix}.checkpoints.v1"


def _configs(prefix: str, stream: StreamSettings) -> dict[str, dict[str, object]]:
    kept = {"cleanup.policy": "delete", "segment.ms": HOUR_MS}
    return {
        TELEMETRY.name(prefix): {
            **kept,
            "retention.ms": round(stream.retention_hours * HOUR_MS),
            # Every node's clock is checked against the broker's.
            "message.timestamp.type": "LogAppendTime",
        },
        checkpoint_topic(prefix): {**kept, "retention.ms": -1, "retention.bytes": -1},
        DEMAND.name(prefix): {**_COMPACTED},
        STATE.name(prefix): {**_COMPACTED},
        FINDINGS.name(prefix): {**_COMPACTED},
        INCIDENTS.name(prefix): {**_COMPACTED},
        USAGE.name(prefix): {**kept, "retention.ms": 7 * 24 * HOUR_MS},
        REJECTED.name(prefix): {**kept, "retention.ms": 72 * HOUR_MS, "retention.bytes": 1 << 26},
    }


async def create_topics(
    admin: AIOKafkaAdminClient, kafka: KafkaSettings, stream: StreamSettings
) -> None:
    """Create the topics that are missing. Those that exist are left as they are."""
    existing = set(await admin.list_topics())
    telemetry = TELEMETRY.name(kafka.prefix)
    partitions = kafka.partitions
    if telemetry in existing:
        partitions = await _partitions(admin, telemetry) or partitions
    brokers = len((await admin.describe_cluster())["brokers"])
    single = [topic.name(kafka.prefix) for topic in (DEMAND, INCIDENTS, REJECTED)]
    wanted = [
        NewTopic(
            name,
            1 if name in single else partitions,
            kafka.replicas or min(brokers, 3),
            topic_configs={key: str(value) for key, value in config.items()},
        )
        for name, config in _configs(kafka.prefix, stream).items()
        if name not in existing
    ]
    if not wanted:
        return
    for name, code, *message in (await admin.create_topics(wanted)).topic_errors:
        error = for_code(code)
        if error.retriable:
            raise error(name)
        if error in (NoError, TopicAlreadyExistsError):
            continue
        refusal = (
            f"Kafka refused to create {name}: {next(iter(message), None) or error.message}. "
            "Check kafka.replicas and the user's ACLs, or create the topics yourself."
        )
        # The worker does not use this topic, and older ACLs that lack it must not stop an upgrade.
        if name != INCIDENTS.name(kafka.prefix):
            raise UserError(refusal)
        log.warning("%s Until then, incidents are not published.", refusal)


async def check_partitions(admin: AIOKafkaAdminClient, prefix: str) -> int:
    """Return the number of partitions, or refuse if it has changed."""
    telemetry, checkpoints = TELEMETRY.name(prefix), checkpoint_topic(prefix)
    now, before = await _partitions(admin, telemetry), await _partitions(admin, checkpoints)
    if not now or not before:
        raise TimeoutError(f"{checkpoints if now else telemetry} is not there yet")
    if now != before:
        raise partitions_changed(telemetry, before, now)
    return now


async def check_present(admin: AIOKafkaAdminClient, prefix: str) -> None:
    """Refuse to wait for a topic that is gone, as after Kafka came back without its disk."""
    with suppress(*KAFKA_ERRORS):
        if (telemetry := TELEMETRY.name(prefix)) not in await admin.list_topics():
            raise UserError(f"{telemetry} is gone. Start the worker again, which creates it.")


def topic_truncated(topic: str, remedy: str) -> UserError:
    return UserError(
        f"{topic} ends before the offset that was already read, so it was probably deleted and "
        f"created again. {remedy}"
    )


def partitions_changed(topic: str, before: int, now: int) -> UserError:
    return UserError(
        f"{topic} has {now} partitions, but its state was kept for {before}, so nodes are no "
        f"longer in the partitions that hold their state. {NEW_PREFIX_REMEDY}"
    )


async def _partitions(admin: AIOKafkaAdminClient, topic: str) -> int:
    # Asking for a topic by name would create it, with the wrong settings, if the broker allows it.
    described = await admin.describe_topics()
    return next((len(t["partitions"]) for t in described if t["topic"] == topic), 0)
