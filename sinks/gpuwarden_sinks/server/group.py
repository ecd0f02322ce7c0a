"""The consumer group that chooses which server takes over when the leader falls silent."""

import asyncio
import logging
from typing import Final

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import GroupAuthorizationFailedError

from gpuwarden_common.kafka import KAFKA_ERRORS, server_group, stop_consumer
from gpuwarden_schemas import KafkaSettings

log = logging.getLogger(__name__)

_SESSION_MS: Final = 10_000
_IDLE_MS: Final = 5000
_RETRY_SECONDS: Final = 5


class ServerGroup:
    """The member that is given the topic's first partition is `chosen`. It reads nothing."""

    def __init__(self, kafka: KafkaSettings, cluster: str, topic: str) -> None:
        self.name = server_group(kafka.prefix, cluster)
        self.denied = False
        self._member: AIOKafkaConsumer | None = None
        self._kafka = kafka
        self._topic = topic

    @property
    def chosen(self) -> bool:
        return any(p.partition == 0 for p in self._member.assignment()) if self._member else False

    async def run(self) -> None:
        """Call it only once the topic exists, as subscribing could make the broker create it."""
        while True:
            consumer = AIOKafkaConsumer(
                self._topic,
                **self._kafka.client_options(),
                group_id=self.name,
                enable_auto_commit=False,
                session_timeout_ms=_SESSION_MS,
                heartbeat_interval_ms=1000,
                request_timeout_ms=2 * _SESSION_MS,
                consumer_timeout_ms=_IDLE_MS,
            )
            try:
                await consumer.start()
                self._member = consumer
                while True:
                    consumer.pause(*consumer.assignment())
                    await consumer.getmany(timeout_ms=250 if self.denied else _IDLE_MS)
                    self.denied = False
            except GroupAuthorizationFailedError:
                self.denied = True
            except KAFKA_ERRORS as error:
                log.debug("Left the group %s: %r", self.name, error)
            finally:
                self._member = None
                await stop_consumer(consumer)
            await asyncio.sleep(_RETRY_SECONDS)
