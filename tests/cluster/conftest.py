import asyncio
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.kubernetes.watcher import KubernetesWatcher
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_schemas import DEMAND, TELEMETRY, Demand, JobOutcome, NodeFacts, encode
from tests.support.processes import eventually_async


class Agent:
    """A running watcher, and all that it has published."""

    def __init__(self, kubeconfig, prices=None, label_keys=(), repeat_seconds=180):
        self.messages = []
        self.watcher = KubernetesWatcher(
            "test",
            KubernetesSettings(kubeconfig=str(kubeconfig)).client(),
            ClusterAgentSettings(debounce_seconds=0.05, repeat_seconds=repeat_seconds),
            prices or PriceSettings(),
            frozenset(label_keys),
            self._publish,
        )
        self.task = asyncio.create_task(self.watcher.run())

    def _publish(self, message):
        topic = DEMAND if isinstance(message, Demand) else TELEMETRY
        self.messages.append(topic.decode(encode(message)))

    def all_facts(self, node):
        return [m for m in self.messages if isinstance(m, NodeFacts) and m.node == node]

    def outcomes(self, namespace):
        outcomes = (m for m in self.messages if isinstance(m, JobOutcome))
        return [outcome for outcome in outcomes if outcome.holder.namespace == namespace]

    async def facts(self, node, wanted=lambda _: True):
        """Wait until the node's latest facts are as wanted."""

        def latest():
            facts = self.all_facts(node)
            assert facts and wanted(facts[-1]), facts[-1:]
            return facts[-1]

        return await self.until(latest)

    async def demand(self, namespace, names):
        """Wait until just these pods of a namespace wait, and return their requests by name."""
        found = {}

        def latest():
            demands = [m for m in self.messages if isinstance(m, Demand)]
            assert demands
            found.clear()
            found.update(
                (r.holder.name, r) for r in demands[-1].requests if r.holder.namespace == namespace
            )
            assert set(found) == set(names)
            return True

        await self.until(latest)
        return found

    async def until(self, check):
        def unless_crashed():
            if self.task.done():
                raise RuntimeError("The watcher ended") from self.task.exception()
            return check()

        return await eventually_async(unless_crashed, timeout=90, interval=0.05)


@pytest.fixture
async def start_agent():
    agents = []

    def start(kubeconfig, **options):
        agents.append(Agent(kubeconfig, **options))
        return agents[-1]

    yield start
    for agent in agents:
        agent.task.cancel()
        with suppress(asyncio.CancelledError):
            await agent.task


class Karpenter:
    """Karpenter's metrics endpoint. `prices` is by instance type, capacity type and zone."""

    name = "karpenter_cloudprovider_instance_type_offering_price_estimate"

    def __init__(self):
        self.prices = {}
        self.status = 200
        self.url = self.address = ""

    async def metrics(self, _):
        lines = [f"# TYPE {self.name} gauge"] + [
            f'{self.name}{{capacity_type="{capacity}",instance_type="{kind}",zone="{zone}"}} {usd}'
            for (kind, capacity, zone), usd in self.prices.items()
        ]
        return web.Response(text="\n".join([*lines, "go_goroutines 7", ""]), status=self.status)


@pytest.fixture
async def karpenter():
    endpoint = Karpenter()
    app = web.Application()
    app.router.add_get("/metrics", endpoint.metrics)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint.address = f"127.0.0.1:{server.port}"
        endpoint.url = f"http://{endpoint.address}/metrics"
        yield endpoint
