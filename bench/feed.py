"""Publishes a simulated fleet as its agents would: one record a batch, and one batch a request."""

import asyncio
import time
from contextlib import suppress
from itertools import cycle

from gpuwarden_agent.kafka.connections import KafkaConnections, KafkaUnavailable, Outgoing
from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_common.clock import now_ms
from gpuwarden_schemas import DEMAND, TELEMETRY, Demand, GpuSample, NodeSample, encode

INTERVAL_MS = 10_000
_CONNECTIONS = 32
_BURSTS_PER_STEP = 500


async def _deliver(connections, record):
    """Retry as an agent does. A new topic's partitions take a moment to get their leaders."""
    for _ in range(100):
        with suppress(KafkaUnavailable):
            return await connections.send([record])
        await asyncio.sleep(0.3)
    return await connections.send([record])


class Feed:
    def __init__(self, kafka, gpus, start_ms):
        self.gpu_samples = 0
        self.at_ms = start_ms
        self._prefix = kafka.prefix
        self._simulator = Simulator(now_ms(), gpus=gpus, seed=1)
        self.node_names = [node.name for node in self._simulator.nodes]
        self._connections = [KafkaConnections(kafka) for _ in range(_CONNECTIONS)]
        self._alarm_connections = KafkaConnections(kafka)

    def close(self):
        for connections in (*self._connections, self._alarm_connections):
            connections.close()

    async def backlog(self, until_ms, interval_ms=INTERVAL_MS):
        """Publish at full speed, up to the time that `until_ms()` gives."""

        async def send(connections, records):
            for record in records:
                await _deliver(connections, record)

        while self.at_ms + interval_ms <= until_ms():
            shares = [[] for _ in self._connections]
            for record in self._step(interval_ms):
                shares[hash(record.key) % len(shares)].append(record)
            await asyncio.gather(*map(send, self._connections, shares))

    async def live(self, seconds):
        """Publish in real time, with the nodes spread evenly over each interval."""
        started, links = time.monotonic(), cycle(self._connections)
        burst = max(1, len(self.node_names) // _BURSTS_PER_STEP)
        for step in range(round(seconds * 1000 / INTERVAL_MS)):
            nodes_done, sends = 0, []
            for record in self._step(INTERVAL_MS):
                sends.append(next(links).send([record]))
                nodes_done += record.value.startswith(b'{"type":"sample"')
                if len(sends) >= burst:
                    await asyncio.gather(*sends)
                    sends = []
                    due = started + (step + nodes_done / len(self.node_names)) * INTERVAL_MS / 1000
                    await asyncio.sleep(max(due - time.monotonic(), 0))
            await asyncio.gather(*sends)

    async def raise_alarm(self, node):
        """Publish a CRIT sample from a node of its own."""
        gpus = (GpuSample(uuid=f"GPU-{node}", xids=(79,)),)
        sample = NodeSample(
            cluster="alarms",
            node=node,
            at_ms=now_ms(),
            interval_ms=3_600_000,
            source="bench",
            gpus=gpus,
        )
        await self._alarm_connections.send([self._record(sample)])

    def _step(self, interval_ms):
        self.at_ms += interval_ms
        for message in self._simulator.step(self.at_ms, interval_ms):
            if isinstance(message, NodeSample):
                self.gpu_samples += len(message.gpus)
            yield self._record(message)

    def _record(self, message):
        topic = DEMAND if isinstance(message, Demand) else TELEMETRY
        return Outgoing(topic.name(self._prefix), message.key.encode(), encode(message))
