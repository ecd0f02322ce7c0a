"""Publishes what a Prometheus has to Kafka, for `agent --prometheus`."""

import asyncio
import logging
from contextlib import aclosing

from gpuwarden_agent.prometheus.follower import Follower
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.runtime import new_registry, serving
from gpuwarden_cli.replay.backfill import backfilling, latest_published
from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import addresses, why_unreachable
from gpuwarden_common.limits import PROMETHEUS_SOURCE
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.times import MINUTE_MS

log = logging.getLogger(__name__)

_UNCONFIRMED_MS_MAX = 5 * MINUTE_MS
"""No sample is sent until Kafka has stored those that are this much older."""
_RETRY_SECONDS = 5


async def follow_to_kafka(settings: Settings, listen: str) -> None:
    """It needs no buffer and no disk: Prometheus keeps the samples, and Kafka the position."""
    addresses(settings.kafka.bootstrap)
    registry, kafka = new_registry(), ProblemLog(log, "Kafka accepts messages again")
    follower = Follower(
        settings.cluster,
        settings.prometheus,
        settings.prices,
        settings.rules.silent_seconds,
        registry,
    )
    async with serving(listen, registry, lambda: kafka.reason or follower.not_ready()):
        while True:
            try:
                await _publish(settings, follower, kafka)
            except UserError as error:
                kafka.report(str(error), key="kafka")
                await asyncio.sleep(_RETRY_SECONDS)


async def _publish(settings: Settings, follower: Follower, kafka: ProblemLog) -> None:
    if reason := await why_unreachable(settings.kafka):
        raise UserError(reason)
    async with backfilling(settings) as publisher:
        last_ms = await latest_published(settings.kafka, PROMETHEUS_SOURCE)
        after_ms = follower.first_start_ms()
        if last_ms:
            after_ms = max(last_ms.values()) - _UNCONFIRMED_MS_MAX
        async with aclosing(follower.pages(after_ms, last_ms)) as pages:
            async for page in pages:
                for sample in page.samples:
                    if sample.at_ms >= after_ms + _UNCONFIRMED_MS_MAX:
                        after_ms = sample.at_ms
                        await publisher.flush()
                    await publisher.publish(sample)
                await publisher.flush()
                kafka.clear()
