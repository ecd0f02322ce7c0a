"""Four 8-GPU nodes and eight 1-GPU pods, with a real kube-scheduler, cluster agent and engine."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import pytest
from lightkube.resources.core_v1 import Pod

from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.kubernetes.watcher import KubernetesWatcher
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings, FragmentationSettings
from gpuwarden_stream.engine.settings import Rules
from tests.support import messages
from tests.support.kubernetes import Kubernetes
from tests.support.manifests import GPU, gpu_deployment, gpu_pod
from tests.support.processes import eventually_async, free_port

SETTINGS = FragmentationSettings(
    stranded_after_seconds=0, refresh_seconds=0.1, extender=ExtenderSettings(enabled=True)
)


@pytest.fixture(scope="module")
def cluster():
    with Kubernetes() as own:
        yield own


class Site:
    """Only the GPUs are stand-ins: they show as held what the facts have given out."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = cluster.create_namespace()
        self.nodes = [f"{self.namespace}-{number}" for number in range(4)]
        for node in self.nodes:
            cluster.add_node(node, gpus=8, pool=self.namespace)
        self.pipeline = Pipeline(Rules())
        self.fleet = self.pipeline.fleet

    async def run(self):
        client = KubernetesSettings(kubeconfig=str(self.cluster.kubeconfig)).client()
        watcher = KubernetesWatcher(
            "default", client, ClusterAgentSettings(), PriceSettings(), frozenset(), self._feed
        )
        await asyncio.gather(watcher.run(), self._sample())

    async def use_extender(self, url, node_cache_capable=True):
        extender = {
            "urlPrefix": f"{url}/extender/v1",
            "filterVerb": "filter",
            "prioritizeVerb": "prioritize",
            "weight": 10,
            "nodeCacheCapable": node_cache_capable,
            "ignorable": True,
            "httpTimeout": "30s",
            "managedResources": [{"name": GPU}],
        }
        await asyncio.to_thread(self.cluster.restart_scheduler, extenders=[extender])

    async def running(self, count):
        """Wait for so many pods to run, and count them by node."""
        pods = await asyncio.to_thread(self.cluster.running_pods, self.namespace, count)
        return Counter(pod.spec.nodeName for pod in pods)

    def _feed(self, message):
        self.pipeline.feed(message)
        self.pipeline.flush()

    async def _sample(self):
        while True:
            for node in self.nodes:
                state = self.fleet.nodes.get(f"default/{node}")
                claims = state.facts.holders if state and state.facts else ()
                held = [(c.holder,) for c in claims for _ in range(c.requests[GPU])] + [()] * 8
                gpus = [messages.gpu(0.9 if held[n] else 0.0, *held[n], index=n) for n in range(8)]
                self._feed(messages.sample(time.time_ns() // 1_000_000, gpus, node))
            await asyncio.sleep(0.5)


@pytest.fixture
async def site(cluster):
    site = Site(cluster)
    task = asyncio.create_task(site.run())
    await eventually_async(lambda: sum(bool(n.facts) for n in site.fleet.nodes.values()) == 4)
    yield site
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    cluster.delete_namespace(site.namespace)
    for node in site.nodes:
        cluster.delete_node(node)


async def test_without_the_extender_a_large_pod_waits_and_stranded_fires(site, serve):
    await asyncio.to_thread(site.cluster.restart_scheduler)
    await serve(site.fleet, SETTINGS)
    site.cluster.client.create(gpu_deployment("small", site.namespace, replicas=8))
    assert len(await site.running(8)) == 4
    site.cluster.client.create(gpu_pod("large", site.namespace, gpus=8))

    def stranded():
        return [finding for finding in site.fleet.open.values() if finding.kind == "stranded"]

    [finding] = await eventually_async(stranded, timeout=60)
    assert finding.workload.key == f"{site.namespace}/Pod/large"
    assert "24 are free" in finding.summary
    large = site.cluster.client.get(Pod, "large", namespace=site.namespace)
    assert (large.status.phase, large.spec.nodeName) == ("Pending", None)


@pytest.mark.parametrize("node_cache_capable", [True, False])
async def test_with_it_three_nodes_stay_whole_and_the_pod_runs(site, serve, node_cache_capable):
    server = await serve(site.fleet, SETTINGS)
    await site.use_extender(server.url, node_cache_capable)
    site.cluster.client.create(gpu_deployment("small", site.namespace, replicas=8))
    assert list((await site.running(8)).values()) == [8]
    site.cluster.client.create(gpu_pod("large", site.namespace, gpus=8))
    assert sorted((await site.running(9)).values()) == [1, 8]


async def test_an_extender_that_is_down_blocks_nothing(site):
    await site.use_extender(f"http://127.0.0.1:{free_port()}")
    site.cluster.client.create(gpu_pod("large", site.namespace, gpus=8))
    assert (await site.running(1)).total() == 1
