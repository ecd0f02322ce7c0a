"""Watches Slurm, and publishes node facts, waiting requests and job outcomes.

watcher = SlurmWatcher(cluster, settings.cluster_agent, settings.prices, publish)
await watcher.run()
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.slurm.demand import demand
from gpuwarden_agent.slurm.facts import node_facts, outcomes
from gpuwarden_common.clock import now_ms
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.shell import LocalShell, ShellError
from gpuwarden_common.slurm.client import Slurm
from gpuwarden_common.slurm.records import SlurmJob, SlurmNode
from gpuwarden_schemas import Demand, Holder, JobOutcome, NodeFacts

log = logging.getLogger(__name__)

_POLL_SECONDS = 30
_ACCOUNTING_SECONDS = 300
# slurmdbd may learn late that a job has ended.
_OVERLAP_SECONDS = 600
_LOOK_BACK_SECONDS_MAX = 86_400


class SlurmWatcher:
    """Publishes no facts while the controller is down: old ones must not look new."""

    def __init__(
        self,
        cluster: str,
        settings: ClusterAgentSettings,
        prices: PriceSettings,
        publish: Callable[[NodeFacts | JobOutcome | Demand], None],
    ) -> None:
        self._cluster = cluster
        self._publish = publish
        self._prices = PriceFile(prices)
        self._poll_seconds = min(_POLL_SECONDS, settings.repeat_seconds)
        self._repeat_seconds = settings.repeat_seconds - self._poll_seconds
        self._accounting_seconds = min(_ACCOUNTING_SECONDS, settings.repeat_seconds)
        self._shell = LocalShell()
        self._slurm = Slurm(self._shell)
        self._controller = ProblemLog(log, over="Slurm answers again")
        self._accounting = ProblemLog(log, over="sacct answers again")
        self._polled = False
        self._facts: dict[str, tuple[NodeFacts, float]] = {}
        self._holders: dict[str, Holder] = {}
        self._outcomes: dict[tuple[str, int], float] = {}

    def not_ready(self) -> str | None:
        return self._controller.reason or (None if self._polled else "Still reading Slurm.")

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_controller())
                group.create_task(self._follow_accounting())
        finally:
            await self._shell.close()

    async def _follow_controller(self) -> None:
        while True:
            try:
                nodes, jobs = await self._slurm.nodes(), await self._slurm.jobs()
                if not nodes:
                    raise ShellError("scontrol lists no node. Run as a user who may see them.")
            except ShellError as error:
                self._controller.report(str(error))
            else:
                self._holders = {job.id: job.holder for job in jobs}
                self._send_facts(nodes, jobs)
                self._publish(demand(self._cluster, jobs, now_ms()))
                # The controller sees a job end first, and is the only source without accounting.
                self._send_outcomes(jobs)
                self._polled = True
                self._controller.clear()
            await asyncio.sleep(self._poll_seconds)

    async def _follow_accounting(self) -> None:
        read_at = time.monotonic()
        while True:
            if not self._polled:
                await asyncio.sleep(min(1, self._poll_seconds))
                continue
            now = time.monotonic()
            span = min(now - read_at + _OVERLAP_SECONDS, _LOOK_BACK_SECONDS_MAX)
            try:
                self._send_outcomes(await self._slurm.ended_jobs(span))
            except ShellError as error:
                self._accounting.report(f"{error} Until then, job outcomes come from scontrol.")
            else:
                read_at = now
                self._accounting.clear()
            await asyncio.sleep(self._accounting_seconds)

    def _send_facts(self, nodes: list[SlurmNode], jobs: list[SlurmJob]) -> None:
        jobs_by_node = defaultdict(list)
        for job in jobs:
            for name in job.gres_by_node:
                jobs_by_node[name].append(job)
        now = time.monotonic()
        earlier, self._facts = self._facts, {}
        for node in nodes:
            # A node stays reported if its GPUs stop being registered.
            if not node.gpu_count and node.name not in earlier:
                continue
            price = self._prices.node_price(node.name)
            facts = node_facts(self._cluster, node, jobs_by_node[node.name], price)
            last, repeat_at = earlier.pop(node.name, (None, now))
            if facts != last or now >= repeat_at:
                self._publish(replace(facts, at_ms=now_ms()))
                repeat_at = now + self._repeat_seconds
            self._facts[node.name] = facts, repeat_at
        for name in earlier:
            self._publish(
                NodeFacts(
                    cluster=self._cluster,
                    node=name,
                    at_ms=now_ms(),
                    scheduler="slurm",
                    removed=True,
                )
            )

    def _send_outcomes(self, jobs: Iterable[SlurmJob]) -> None:
        now = time.monotonic()
        for job in jobs:
            ended = [each for each in outcomes(self._cluster, job) if each.node in self._facts]
            if ended:
                key = job.id, ended[0].ended_at_ms
                if key not in self._outcomes:
                    # slurmdbd calls a job `allocation` until it has learnt the name.
                    holder = self._holders.get(job.id, job.holder)
                    for outcome in ended:
                        self._publish(replace(outcome, holder=holder))
                self._outcomes[key] = now
        horizon = now - 2 * (_OVERLAP_SECONDS + _ACCOUNTING_SECONDS)
        self._outcomes = {key: seen for key, seen in self._outcomes.items() if seen > horizon}
