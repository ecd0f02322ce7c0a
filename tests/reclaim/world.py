"""A real cluster's pods, sampled into the real engine on a test clock, with servers that reclaim.

Only the GPUs are made up: each running pod gets free ones on its node, and they are idle unless
`activity` says otherwise. A workload is idle after 60 s, warned after 90 s and stopped after 150 s.
"""

import time
from pathlib import Path

from prometheus_client import CollectorRegistry

from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_common.kubernetes import api, pods
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_schemas import HolderFacts
from gpuwarden_sinks.actions.lease import Lease
from gpuwarden_sinks.reclaim.kubernetes.cluster import KubernetesCluster
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import LEASE_NAME, ReclaimSettings
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import Store
from gpuwarden_stream.engine.settings import Rules
from tests.support import messages
from tests.support.manifests import POOL

OPT_IN = {"gpuwarden.io/reapable": "true"}
GPU_USD_PER_HOUR = 0.526
RULES = Rules(window_seconds=60, idle_warn_after_seconds=30)

_PODS = api.PODS
_NODES = api.NODES


class Server:
    """A reclaimer with a disk and metrics of its own."""

    def __init__(self, world, store=None, unblocking=None, cluster_name="default", **settings):
        defaults = {"mode": "enforce", "grace_seconds": 60, "breaker_ratio": 1}
        settings = ReclaimSettings(**defaults | settings)
        self.store = store or Store()
        self.registry = CollectorRegistry()
        self.client = KubernetesSettings(str(world.kubeconfig)).client()
        context = ServerContext(
            cluster_name, world.fleet, self.store, self.registry, Path(), "", None
        )
        cluster = KubernetesCluster(self.client, settings, world.fleet.now_ms)
        lease = Lease(
            api.KubernetesApi(self.client), settings.lease_namespace, LEASE_NAME, world.fleet.now_ms
        )
        self.reclaimer = Reclaimer(context, settings, cluster, lease, unblocking or (lambda *_: ()))
        self.commands = self.reclaimer.commands
        self.status = self.reclaimer.status

    def log(self, *actions):
        """Oldest first."""
        entries = reversed(self.status().log)
        return [entry for entry in entries if not actions or entry.action in actions]

    def actions(self):
        return [entry.action for entry in self.log() if entry.action != "refused"]

    def codes(self, *actions):
        return [entry.code for entry in self.log(*actions or ("refused", "cancelled"))]

    def metric(self, name):
        return self.registry.get_sample_value(f"gpuwarden_reclaim_{name}")

    def on_http(self, moment, hook):
        """Call `hook` with each `request` before it leaves, or each `response` as it arrives."""
        self.client._client._client.event_hooks[moment].append(hook)


class World:
    """`activity` and `readings` go by the start of a pod's name. `frozen` repeats the last pods."""

    def __init__(self, admin_kubeconfig, kubeconfig, namespace):
        self.kubeconfig = kubeconfig
        self.namespace = namespace
        self.pipeline = Pipeline(RULES)
        self.fleet = self.pipeline.fleet
        self.now_ms = self.pipeline.driver.now_ms = int(time.time()) // 10 * 10_000
        self.servers = []
        self.activity = {}
        self.readings = {}
        self.frozen = False
        self.removed = set()
        self._admin = KubernetesSettings(str(admin_kubeconfig)).client()
        self._clients = [self._admin]
        self._reader = api.KubernetesApi(self._admin)
        self._slots = {}
        self._facts = {}

    def serve(self, **options):
        self.servers.append(server := Server(self, **options))
        self._clients.append(server.client)
        return server

    async def close(self):
        for client in self._clients:
            await client.close()

    async def run(self, seconds):
        for _ in range(seconds // 10):
            await self.step()

    async def until(self, check, seconds=400):
        for _ in range(seconds // 10):
            await self.step()
            if check():
                return
        raise AssertionError(f"Not within {seconds} s: {[s.log() for s in self.servers]}")

    async def step(self):
        await self.sample()
        for server in self.servers:
            await server.reclaimer.step()

    async def sample(self):
        if not self.frozen:
            await self._look()
        self.now_ms += 10_000
        for node, slots in self._slots.items():
            holders = [self._facts[uid] for uid in dict.fromkeys(slots) if uid]
            facts = messages.facts(
                *holders,
                node=node,
                at_ms=self.now_ms,
                removed=node in self.removed,
                price_usd_per_hour=GPU_USD_PER_HOUR * len(slots),
            )
            self.pipeline.feed(facts)
            if node not in self.removed:
                gpus = [self._gpu(node, index, uid) for index, uid in enumerate(slots)]
                self.pipeline.feed(messages.sample(self.now_ms, gpus, node))
        self.pipeline.advance(self.now_ms)

    def _gpu(self, node, index, uid):
        if uid is None:
            return messages.gpu(0.0, index=index, uuid=f"GPU-{node}-{index}")
        holder = self._facts[uid].holder
        activity = next((a for n, a in self.activity.items() if holder.name.startswith(n)), 0.0)
        readings = next((r for n, r in self.readings.items() if holder.name.startswith(n)), {})
        return messages.gpu(activity, holder, index=index, uuid=f"GPU-{node}-{index}", **readings)

    async def _look(self):
        if not self._slots:
            async for node in self._admin.list(_NODES, labels={POOL: self.namespace}):
                count = sum(pods.gpu_counts(node["status"]["allocatable"]).values())
                self._slots[node["metadata"]["name"]] = [None] * count
        listed = self._admin.list(_PODS, namespace=self.namespace)
        running = {
            p["metadata"]["uid"]: p async for p in listed if p["status"]["phase"] == "Running"
        }
        for slots in self._slots.values():
            slots[:] = [uid if uid in running else None for uid in slots]
        for uid, pod in running.items():
            if uid not in self._facts:
                self._facts[uid] = facts = await self._describe(pod)
                slots = self._slots[pod["spec"]["nodeName"]]
                for _ in range(sum(facts.requests.values())):
                    slots[slots.index(None)] = uid

    async def _describe(self, pod):
        metadata = pod["metadata"]
        chain = await pods.owner_chain(metadata, self._reader.read_owner)
        return HolderFacts(
            holder=messages.pod(metadata["name"], self.namespace, metadata["uid"]),
            workload=pods.top_workload(metadata, chain),
            team="vision",
            reapable=pods.opted_in([metadata, *(link.body["metadata"] for link in chain)]),
            requests=pods.gpu_requests(pod),
        )


def is_stop(request):
    """Whether an HTTP request is the one that stops an owner."""
    real = request.method == "PATCH" and "dryRun" not in request.url.params
    return real and b'reclaim-undo":"' in request.content
