"""Creates the topics, and checks that they still match the stored state."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    InvalidConfigurationError,
    InvalidRequestError,
    NoError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS, server_topic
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
_WEEK_MS = 7 * 24 * HOUR_MS
# What to try when a managed Kafka refuses a setting that is not required. None leaves it out.
_FALLBACKS: dict[str, tuple[object, ...]] = {
    "segment.ms": (4 * HOUR_MS, None),
    "min.cleanable.dirty.ratio": (None,),
    "retention.bytes": (None,),
}
_SETTING_REFUSED = (PolicyViolationError, InvalidConfigurationError, InvalidRequestError)


def checkpoint_topic(prefix: str) -> str:
    return f"{prefix}.checkpoints.v1"


def _configs(prefix: str, stream: StreamSettings) -> dict[str, dict[str, object]]:
    kept = {"cleanup.policy": "delete", "segment.ms": HOUR_MS}
    return {
        # It comes first, so that a server which finds the others never has to start without it.
        server_topic(prefix): {**_COMPACTED},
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
        USAGE.name(prefix): {**kept, "retention.ms": _WEEK_MS},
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
    single.append(server_topic(kafka.prefix))
    # The worker does not use these, and older ACLs that lack them must not stop an upgrade.
    optional = {
        INCIDENTS.name(kafka.prefix): "incidents are not published",
        server_topic(kafka.prefix): "only one server may run",
    }
    replicas = kafka.replicas or min(brokers, 3)
    for name, config in _configs(kafka.prefix, stream).items():
        if name in existing:
            continue
        reason = await _create(admin, name, 1 if name in single else partitions, replicas, config)
        if reason is None:
            continue
        refusal = (
            f"Kafka refused to create {name}: {reason.rstrip('.')}. Check kafka.replicas and the "
            "user's ACLs, or create the topics yourself, as docs/topics.md describes."
        )
        if name not in optional:
            raise UserError(refusal)
        log.warning("%s Until then, %s.", refusal, optional[name])


async def _create(
    admin: AIOKafkaAdminClient, name: str, partitions: int, replicas: int, wanted: dict[str, object]
) -> str | None:
    """Create a topic with the best settings that Kafka accepts, or return why it refuses."""
    reason = None
    for config in _choices(wanted):
        texts = {key: str(value) for key, value in config.items() if value is not None}
        topic = NewTopic(name, partitions, replicas, topic_configs=texts)
        [(_, code, *message)] = (await admin.create_topics([topic])).topic_errors
        error = for_code(code)
        if error.retriable:
            raise error(name)
        if error is NoError and config != wanted:
            changed = (key for key in wanted if config[key] != wanted[key])
            used = ", ".join(f"{key}={config[key] or 'the default'}" for key in changed)
            log.warning("Kafka refused a setting of %s, so it was created with %s.", name, used)
        if error in (NoError, TopicAlreadyExistsError):
            return None
        reason = next(iter(message), None) or error.message
        if error not in _SETTING_REFUSED:
            break
    return reason


def _choices(wanted: dict[str, object]) -> Iterator[dict[str, object]]:
    """Yield the settings to try, best first. Refusals do not name a setting in any common form."""
    fallbacks = dict(_FALLBACKS)
    if wanted.get("retention.ms") == -1:
        fallbacks["retention.ms"] = (_WEEK_MS,)  # Never the default, which may be an hour.
    for values in product(*((value, *fallbacks.get(key, ())) for key, value in wanted.items())):
        yield dict(zip(wanted, values, strict=True))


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
