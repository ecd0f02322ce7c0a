"""Kafka connections, reading and error messages. Only this file uses aiokafka's private names."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaError, SaslAuthenticationFailed
from aiokafka.protocol.metadata import MetadataRequest

from gpuwarden_common.errors import UserError
from gpuwarden_schemas.kafka import KafkaSettings

TIMEOUT_MS = 10_000
KAFKA_ERRORS = (KafkaError, OSError)
"""What aiokafka's clients raise while Kafka is unavailable. A timeout is an OSError."""
NETWORK_ERRORS = (*KAFKA_ERRORS, EOFError, ValueError)
"""What a bare connection raises."""

Address = tuple[str, int]


def server_topic(prefix: str) -> str:
    """Return the topic in which the servers share their store."""
    return f"{prefix}.server.v1"


def server_group(prefix: str, cluster: str) -> str:
    return f"{prefix}.server.{cluster}"


def addresses(bootstrap: str) -> list[Address]:
    try:
        found = [(host, port) for host, port, _ in collect_hosts(bootstrap)]
    except (ValueError, AssertionError):
        found = []
    usable = all(host and 0 < port < 65536 for host, port in found)
    if not found or not usable or "/" in bootstrap:
        raise UserError(f"{bootstrap!r} does not name Kafka brokers. Write HOST:PORT,HOST:PORT.")
    return found


async def connect(settings: KafkaSettings, address: Address) -> Any:
    """Return a connection. Secrets are read again for each, so that a rotated one takes effect."""
    options = settings.client_options()
    del options["bootstrap_servers"]
    connection = await create_conn(
        *address, client_id="gpuwarden", request_timeout_ms=TIMEOUT_MS, **options
    )
    if settings.token:
        # aiokafka takes the refusal of a token for success. The broker's next answer is then empty.
        try:
            if not (await connection.send(MetadataRequest([]))).brokers:
                raise SaslAuthenticationFailed
        except BaseException:
            connection.close()
            raise
    return connection


@asynccontextmanager
async def open_consumer(settings: KafkaSettings, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """Yield a consumer that joins no group and commits nothing."""
    consumer = AIOKafkaConsumer(
        **settings.client_options(), **{"auto_offset_reset": "earliest"} | options
    )
    try:
        await consumer.start()
        yield consumer
    finally:
        await stop_consumer(consumer)


async def partitions_of(consumer: AIOKafkaConsumer, *topics: str) -> list[TopicPartition]:
    """Return the partitions of these topics, in order. A topic that does not exist has none."""
    # Asking for a topic by name would create it, with the wrong settings, if the broker allows it.
    cluster = await consumer._client.fetch_all_metadata()
    return [
        TopicPartition(topic, number)
        for topic in topics
        for number in sorted(cluster.partitions_for_topic(topic) or ())
    ]


async def read_range(
    consumer: AIOKafkaConsumer, partition: TopicPartition, stop: int, timeout_seconds: float
) -> AsyncGenerator[list[ConsumerRecord], None]:
    """Yield batches from the consumer's position up to, but not including, the offset `stop`.

    Offsets that Kafka no longer keeps are skipped. Raises TimeoutError if reading stalls.
    """
    position = await asyncio.wait_for(consumer.position(partition), timeout_seconds)
    while position < stop:
        fetched, before = {}, position
        async with asyncio.timeout(timeout_seconds):
            while position == before:
                fetched = await consumer.getmany(partition, timeout_ms=200, max_records=1000)
                position = await consumer.position(partition)
        yield [record for record in fetched.get(partition, ()) if record.offset < stop]


async def stop_consumer(consumer: AIOKafkaConsumer) -> None:
    """Stop a consumer in a separate task, to keep its cancellations apart from ours.

    While a broker is down, aiokafka's `stop` raises the CancelledError of one of its tasks, which
    would end the caller silently. At other times it swallows the caller's own cancellation.
    """

    async def stop() -> None:
        with suppress(asyncio.CancelledError, *NETWORK_ERRORS):
            await consumer.stop()
        await consumer._client.close()

    await asyncio.wait([asyncio.create_task(stop())], timeout=TIMEOUT_MS / 1000)


async def why_unreachable(settings: KafkaSettings) -> str | None:
    """Try a new connection, and return None if a broker answers.

    aiokafka's clients raise the same error for a wrong password as for a broker that is down.
    """
    reasons = []
    for address in addresses(settings.bootstrap):
        try:
            connection = await connect(settings, address)
            try:
                await connection.send(MetadataRequest([]))
            finally:
                connection.close()
        except UserError as error:
            return str(error)
        except NETWORK_ERRORS as error:
            reasons.append(unreachable(address, error))
        else:
            return None
    return min(reasons)  # The same one each time, so that it is logged once.


def unreachable(address: Address, error: Exception) -> str:
    remedy = "Check that it runs, and --kafka or kafka.bootstrap."
    if isinstance(error, ssl.SSLError):
        cause = f"TLS failed ({getattr(error, 'verify_message', '') or error.reason})"
        remedy = "Check kafka.tls, kafka.ca_file and the client certificate."
    elif any(word in type(error).__name__ for word in ("Authentication", "Sasl")):
        cause = "it refused the login"
        remedy = (
            "Check kafka.username, kafka.password and kafka.sasl_mechanism, or that kafka.token "
            "has not expired."
        )
    elif isinstance(error, TimeoutError):
        cause = f"no answer in {TIMEOUT_MS // 1000} s"
    elif isinstance(error, ConnectionRefusedError):
        cause = "connection refused"
    elif isinstance(error, OSError) and error.strerror:
        cause = error.strerror
    else:
        cause = "it closed the connection"
        remedy = (
            "Check that it runs, and whether it expects kafka.tls, kafka.cert_file, "
            "kafka.username or kafka.token."
        )
    return f"Cannot reach Kafka at {address[0]}:{address[1]}: {cause}. {remedy}"
