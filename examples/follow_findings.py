"""Print findings as they open, change and resolve: follow_findings.py HOST:PORT"""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer

from gpuwarden_schemas import FINDINGS, KafkaSettings


async def follow(kafka: KafkaSettings) -> None:
    topic = FINDINGS.name(kafka.prefix)
    consumer = AIOKafkaConsumer(topic, auto_offset_reset="earliest", **kafka.client_options())
    seen: dict[bytes, int] = {}
    async with consumer:
        async for record in consumer:
            if record.value is None:  # A tombstone: the finding is over, and can be forgotten.
                seen.pop(record.key, None)
                continue
            finding = FINDINGS.decode(record.value)
            order = finding.updated_at_ms if finding.offset is None else finding.offset
            if order >= seen.get(record.key, 0):  # Otherwise a paused worker has sent the past.
                seen[record.key] = order
                state = finding.severity if finding.resolved_at_ms is None else "resolved"
                print(state, finding.id, finding.summary, flush=True)


asyncio.run(follow(KafkaSettings(bootstrap=sys.argv[1])))
