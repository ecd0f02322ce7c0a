"""Publishes a simulated fleet as its agents would: through their batching, a request a batch."""

import asyncio
from contextlib import suppress

from bench.readings import INTERVAL_MS, RealisticFleet
from gpuwarden_agent.kafka.connections import KafkaConnections, KafkaUnavailable
from gpuwarden_agent.kafka.publisher import outgoing
from gpuwarden_cli.commands.agent import new_batcher
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.clock import now_ms
from gpuwarden_common.times import MINUTE_MS
from gpuwarden_schemas import GpuSample, NodeSample

_CONNECTIONS = 32


async def deliver(connections, records):
    """Retry as an agent does. A new topic's partitions take a moment to get their leaders."""
    for _ in range(100):
        with suppress(KafkaUnavailable):
            return await connections.send(records)
        await asyncio.sleep(0.3)
    return await connections.send(records)


class Feed:
    """`gpu_samples` and `requests` count what has been sent, and not what the agents hold."""

    def __init__(self, kafka, gpus, start_ms, noise=True):
        self.gpu_samples = self.requests = self._alarms = 0
        self.at_ms = start_ms
        self._kafka, self._prefix = kafka, kafka.prefix
        self._fleet = RealisticFleet(now_ms(), gpus, noise)
        self._batcher = new_batcher(Settings())
        self.node_names = self._fleet.node_names
        self._alarm_connections = KafkaConnections(kafka)
        self._all_connections = [self._alarm_connections]
        self.connect()

    def connect(self):
        """Use new connections from now on, as a forked process must."""
        self._connections = [KafkaConnections(self._kafka) for _ in range(_CONNECTIONS)]
        self._all_connections += self._connections

    def close(self):
        for connections in self._all_connections:
            connections.close()

    async def backlog(self, until_ms):
        """Publish at full speed, up to the time that `until_ms()` gives."""

        async def send(connections, requests):
            for records in requests:
                await deliver(connections, records)

        while self.at_ms + INTERVAL_MS <= until_ms():
            shares = {connections: [] for connections in self._connections}
            for _, records in self.step(INTERVAL_MS):
                shares[self._connections_for(records)].append(records)
            await asyncio.gather(*map(send, shares, shares.values()))

    async def fill_windows(self, until_ms=now_ms):
        """Catch up quickly: with a sample a minute, and many nodes in each request."""
        while (left_ms := until_ms() - self.at_ms) >= 2 * INTERVAL_MS:
            requests = self.step(min(left_ms, MINUTE_MS))
            records = [record for _, request in requests for record in request]
            for start in range(0, len(records), 500):
                await deliver(self._connections[0], records[start : start + 500])

    async def live(self, seconds, on_send=lambda late_ms: None):
        """Publish each sample at its own time. Return how late the feed was at the end, in ms."""
        async with asyncio.TaskGroup() as sends:
            for _ in range(round(seconds * 1000 / INTERVAL_MS)):
                for at_ms, records in self.step(INTERVAL_MS):
                    await asyncio.sleep(max(at_ms - now_ms(), 0) / 1000)
                    on_send(now_ms() - at_ms)
                    sends.create_task(self._connections_for(records).send(records))
        return max(now_ms() - self.at_ms, 0)

    async def raise_alarm(self, node):
        """Publish a CRIT sample. Many in one cluster would be grouped into one page."""
        self._alarms += 1
        gpus = (GpuSample(uuid=f"GPU-{node}", xids=(79,)),)
        sample = NodeSample(
            cluster=f"alarms-{self._alarms % 32}",
            node=node,
            at_ms=now_ms(),
            interval_ms=3_600_000,
            source="bench",
            gpus=gpus,
        )
        await self._alarm_connections.send([outgoing(sample, self._prefix, stamped=True)])

    def _connections_for(self, records):
        return self._connections[hash(records[0].key) % _CONNECTIONS]

    def step(self, interval_ms):
        """Yield the time and the records of each request."""
        at_ms = self.at_ms
        self.at_ms += interval_ms
        for message in self._fleet.step(self.at_ms, interval_ms):
            messages = [message]
            if is_sample := isinstance(message, NodeSample):
                at_ms, messages = message.at_ms, self._batcher.add(message)
                self.gpu_samples += sum(len(sample.gpus) for sample in messages)
            if messages:
                self.requests += 1
                yield at_ms, [outgoing(each, self._prefix, is_sample) for each in messages]
