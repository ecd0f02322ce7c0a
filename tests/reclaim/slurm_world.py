"""Slurm's jobs, sampled into the real engine on a test clock, with a server that reclaims.

Only the GPUs are made up. They are idle unless `activity` names the job, as in `6_7`. A job is
idle after 60 s, warned after 90 s and cancelled after 150 s.
"""

import time
from pathlib import Path

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuwarden_agent.slurm.facts import node_facts
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_common.slurm import gres
from gpuwarden_common.slurm.client import Slurm
from gpuwarden_common.slurm.records import SlurmNode
from gpuwarden_sinks.actions.leadership import SoleServer
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.slurm.cluster import SlurmCluster
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import Store
from tests.reclaim.world import RULES
from tests.support import messages

NODES = ("node51", "node52")


class SlurmWorld:
    """With `frozen`, the agents repeat the jobs that they last saw. `silent` nodes send nothing."""

    def __init__(self, shell):
        self.slurm = Slurm(shell)
        self.pipeline = Pipeline(RULES)
        self.fleet = self.pipeline.fleet
        self.now_ms = self.pipeline.driver.now_ms = (int(time.time()) // 10 + 6) * 10_000
        self.activity = {}
        self.fields = {}
        self.frozen = False
        self.silent = set()
        self.reclaimer = None

    def serve(self, notifier_for, store=None, **settings):
        defaults = {"mode": "enforce", "grace_seconds": 60, "breaker_ratio": 1}
        settings = ReclaimSettings(**defaults | settings)
        self.store = store or Store()
        context = ServerContext(
            "default", self.fleet, self.store, CollectorRegistry(), Path(), "", None
        )
        cluster = SlurmCluster(context, settings, self.slurm, notifier_for(context))
        self.reclaimer = Reclaimer(context, settings, cluster, SoleServer())
        return self.reclaimer

    def log(self, *actions):
        return [each for each in reversed(self.reclaimer.status().log) if each.action in actions]

    def explain(self, id_):
        return self.reclaimer.explain("default", f"vision/SlurmJob/{id_}")

    def codes(self, id_):
        return [veto.code for veto in self.explain(id_).vetoes]

    async def run(self, seconds):
        for _ in range(seconds // 10):
            await self.sample()
            await self.reclaimer.step()

    async def until(self, action):
        for _ in range(60):
            await self.run(10)
            if self.log(action):
                return
        raise AssertionError(f"Nothing was {action}: {self.reclaimer.status().log}")

    async def sample(self):
        if not self.frozen:
            self._jobs = await self.slurm.jobs()
        self.now_ms += 10_000
        for name in NODES:
            jobs = [job for job in self._jobs if name in job.gres_by_node]
            node = SlurmNode(name, frozenset({"MIXED"}), "gpu:4", "", "", ("batch",), ())
            self.pipeline.feed(replace(node_facts("default", node, jobs, 4), at_ms=self.now_ms))
            if name not in self.silent:
                given = {i: job for job in jobs for i in gres.indexes(job.gres_by_node[name])}
                gpus = [self._gpu(name, index, given.get(index)) for index in range(4)]
                self.pipeline.feed(messages.sample(self.now_ms, gpus, name, **self.fields))
        self.pipeline.advance(self.now_ms)

    def _gpu(self, node, index, job):
        activity, holders = (self.activity.get(job.exact_id, 0.0), [job.holder]) if job else (0, [])
        return messages.gpu(activity, *holders, index=index, uuid=f"GPU-{node}-{index}")
