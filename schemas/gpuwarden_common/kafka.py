"""What every process needs around aiokafka: addresses, why one is mute, and a safe stop."""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaError
from aiokafka.protocol.metadata import MetadataRequest

from gpuwarden_common.errors import UserError
from gpuwarden_schemas.kafka import KafkaSettings

TIMEOUT_MS = 10_000
NETWORK_ERRORS = (KafkaError, OSError, EOFError, ValueError)

Address = tuple[str, int]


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
    return await create_conn(
        *address, client_id="gpuwarden", request_timeout_ms=TIMEOUT_MS, **options
    )


async def stop_consumer(consumer: Any) -> None:
    """Stop a consumer in a task of its own, which keeps its cancellations apart from ours.

    While a broker is away, aiokafka's `stop` raises the CancelledError of one of its tasks, which
    would end the caller without a word. At other moments it swallows the caller's own.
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
        remedy = "Check kafka.username, kafka.password and kafka.sasl_mechanism."
    elif isinstance(error, TimeoutError):
        cause = f"no answer in {TIMEOUT_MS // 1000} s"
    elif isinstance(error, ConnectionRefusedError):
        cause = "connection refused"
    elif isinstance(error, OSError) and error.strerror:
        cause = error.strerror
    else:
        cause = "it closed the connection"
        remedy = (
            "Check that it runs, and whether it expects kafka.tls, kafka.cert_file or "
            "kafka.username."
        )
    return f"Cannot reach Kafka at {address[0]}:{address[1]}: {cause}. {remedy}"
