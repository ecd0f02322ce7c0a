"""Watches Kubernetes, and publishes node facts, waiting requests and job outcomes.

watcher = KubernetesWatcher(cluster, client, settings, prices, rules.label_keys, publish)
await watcher.run()
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from lightkube import AsyncClient
from msgspec.structs import replace

from gpuwarden_agent.kubernetes.demand import read_demand
from gpuwarden_agent.kubernetes.owners import OwnerCache, OwnerUnavailable
from gpuwarden_agent.kubernetes.pods import PodReader
from gpuwarden_agent.kubernetes.reports import Reports
from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.kubernetes.view import ClusterView
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.karpenter import KarpenterPrices
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_common.clock import now_ms
from gpuwarden_common.kubernetes.api import KubernetesApi
from gpuwarden_schemas import Demand, JobOutcome, NodeFacts, encode

Publish = Callable[[NodeFacts | JobOutcome | Demand], None]

_DEMAND_REPEAT_SECONDS = 60
_DEMAND_REQUESTS_PER_SECOND = 200
_NODES_AT_ONCE = 64
_OWNER_KEPT_REPEATS = 2


class _Sent(NamedTuple):
    digest: int
    repeat_at: float


class KubernetesWatcher:
    """Publishes nothing while its view is incomplete or behind: old facts must not look new."""

    def __init__(
        self,
        cluster: str,
        client: AsyncClient,
        settings: ClusterAgentSettings,
        prices: PriceSettings,
        label_keys: frozenset[str],
        publish: Publish,
    ) -> None:
        self._client = client
        self._settings = settings
        self._publish = publish
        self._file = PriceFile(prices)
        self.karpenter = KarpenterPrices(prices)
        reader = PodReader((*label_keys, *settings.team_labels))
        self.view = ClusterView(reader)
        owners = OwnerCache(
            KubernetesApi(client), reader.trimmed, _OWNER_KEPT_REPEATS * settings.repeat_seconds
        )
        sources = self.karpenter, self._file
        self._reports = Reports(
            cluster, self.view, owners, sources, settings.team_labels, label_keys
        )
        self._read_demand = partial(read_demand, cluster, self.view, owners)
        self._sent: dict[str, _Sent] = {}
        self._prices_seen: tuple[object, object] = (None, None)
        self._demand_repeat_at = 0.0

    def not_ready(self) -> str | None:
        """Return the reason why nothing is published, or None."""
        return self.view.problem or (None if self.karpenter.tried else "Still reading prices.")

    async def run(self) -> None:
        """Work until cancelled, and then close the client."""
        absent_retry_seconds = min(self._settings.repeat_seconds, 60)
        async with self._client, asyncio.TaskGroup() as group:
            for cache in self.view.caches:
                group.create_task(cache.run(self._client, absent_retry_seconds))
            group.create_task(self.karpenter.run())
            for step in (self._send_facts, self._send_demand, self._send_outcomes):
                group.create_task(self._keep_doing(step))

    async def _keep_doing(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self._settings.debounce_seconds)
            if not self.not_ready():
                await step()

    async def _send_facts(self) -> None:
        view = self.view
        prices = self.karpenter.prices, self._file.table()
        if any(new is not seen for new, seen in zip(prices, self._prices_seen, strict=True)):
            self._prices_seen = prices
            view.touch_all()
        keys = view.selected_keys()
        now = time.monotonic()
        # A node stays reported if its device plugin goes away, which is when it matters most.
        due = {name for name in view.changed_nodes if name in self._sent or view.has_gpus(name)}
        due.update(name for name, sent in self._sent.items() if sent.repeat_at <= now)
        view.changed_nodes.clear()
        names = sorted(due)
        for start in range(0, len(names), _NODES_AT_ONCE):
            batch = names[start : start + _NODES_AT_ONCE]
            await asyncio.gather(*(self._send_node(name, keys) for name in batch))

    async def _send_node(self, name: str, keys: frozenset[str]) -> None:
        facts = None
        with suppress(OwnerUnavailable):
            facts = await self._reports.facts(name, keys)
        if facts is None or self.not_ready():
            self.view.changed_nodes.add(name)
            return
        digest, now, sent = hash(encode(facts)), time.monotonic(), self._sent.get(name)
        if sent and sent.digest == digest and now < sent.repeat_at:
            return
        self._publish(replace(facts, at_ms=now_ms()))
        if facts.removed:
            self._sent.pop(name, None)
        else:
            # Jitter spreads the repeats of nodes that were first sent together.
            wait = self._settings.repeat_seconds * random.uniform(0.5, 1)
            self._sent[name] = _Sent(digest, now + wait)

    async def _send_demand(self) -> None:
        if not self.view.demand_changed and time.monotonic() < self._demand_repeat_at:
            return
        self.view.demand_changed = False
        demand = await self._read_demand()
        if self.not_ready():
            self.view.demand_changed = True
            return
        self._publish(demand)
        wait = min(self._settings.repeat_seconds, _DEMAND_REPEAT_SECONDS)
        self._demand_repeat_at = time.monotonic() + wait
        # A long queue changes all the time, and each message holds all of it.
        await asyncio.sleep(
            len(demand.requests + demand.other_requests) / _DEMAND_REQUESTS_PER_SECOND
        )

    async def _send_outcomes(self) -> None:
        queue = self.view.ended
        for _ in range(len(queue)):
            ended = queue.popleft()
            # A claim may be for a network card, on a node that has no GPU.
            if ended.gpu.requests or self.view.has_gpus(ended.node):
                try:
                    self._publish(await self._reports.outcome(ended))
                except OwnerUnavailable:
                    queue.append(ended)
            await asyncio.sleep(0)
