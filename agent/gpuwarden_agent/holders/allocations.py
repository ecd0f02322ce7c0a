"""The Slurm jobs that have GPUs on one node, kept current at little cost to the controller.

In the steady state this asks for the node's own record twice a minute. Jobs are asked for one by
one, when that record changes. The whole queue is fetched only when a GPU is in use by a job that
the node's cgroups do not show.
"""

import asyncio
import logging
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.shell import Shell, ShellError
from gpuwarden_common.slurm import gres
from gpuwarden_common.slurm.client import Slurm
from gpuwarden_common.slurm.records import SlurmJob, SlurmNode

log = logging.getLogger(__name__)

_REVIEW_POLLS = 10


@dataclass(frozen=True)
class Allocations:
    """`jobs` has GPU jobs, and any other whose process is on a GPU. `asked` names the latter."""

    node: SlurmNode
    jobs: dict[str, SlurmJob] = field(default_factory=dict)
    asked: frozenset[str] = frozenset()

    def indexes(self, job: SlurmJob) -> frozenset[int] | None:
        return gres.indexes(job.gres_by_node.get(self.node.name, ""))

    def find(self, id_or_sluid: str) -> SlurmJob | None:
        named = (job for job in self.jobs.values() if job["SLUID"] == id_or_sluid)
        return self.jobs.get(id_or_sluid) or next(named, None)

    @property
    def unexplained(self) -> frozenset[int] | None:
        """The GPUs that are in use by no job that we can see, or None if Slurm only counts."""
        used = gres.indexes(self.node.gres_used)
        return used and used.difference(*(self.indexes(job) or () for job in self.jobs.values()))


class AllocationTracker:
    """`current` is None where Slurm is absent, and while `known` is false."""

    def __init__(
        self, node: str, shell: Shell, poll_seconds: float = 30, wait_seconds: float = 2
    ) -> None:
        self.current: Allocations | None = None
        self.known = False
        self.problem_log = ProblemLog(log, over=f"{node}: Slurm names the holders again")
        self._node = node
        self._slurm = Slurm(shell)
        self._poll_seconds = poll_seconds
        self._wait_seconds = wait_seconds
        self._configured = False
        self._running: frozenset[str] = frozenset()
        self._poll_at = self._review_at = 0.0
        self._task: asyncio.Task[None] | None = None

    async def update(self, running: frozenset[str]) -> None:
        """Poll if due, without waiting for a slow controller. `running` have GPU processes."""
        if self._task and not self._task.done():
            return
        if self._task:
            self._task.result()
        changed = running != self._running and self.current is not None
        if changed or time.monotonic() >= self._poll_at:
            self._running = running
            self._task = asyncio.create_task(self._refresh(running))
            await asyncio.wait([self._task], timeout=self._wait_seconds)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _refresh(self, running: frozenset[str]) -> None:
        polls = 1
        try:
            self._configured = self._configured or await self._slurm.is_configured()
            self.current = await self._query(running) if self._configured else None
        except ShellError as error:
            self.current, self.known = None, False
            self.problem_log.report(f"{self._node}: {error}")
        else:
            self.known = True
            polls = 1 if self.current else _REVIEW_POLLS
        # The jitter keeps nodes that started together from polling together.
        self._poll_at = time.monotonic() + polls * self._poll_seconds * random.uniform(0.8, 1)

    async def _query(self, running: frozenset[str]) -> Allocations | None:
        node = next(iter(await self._slurm.nodes(self._node)), None)
        if node is None or not node.gpu_count:
            self.problem_log.report(
                f"Slurm has no node {self._node} with GPUs, so a job is seen only while it has a "
                "process on one. If Slurm spells the name differently, set agent.node."
            )
            return None
        last = self.current
        # One job can follow another of the same shape between two polls, so recheck them.
        if (
            last
            and (last.node, last.asked) == (node, running)
            and time.monotonic() < self._review_at
        ):
            return last
        now = await self._gather(node, running, last)
        self._review_at = time.monotonic() + _REVIEW_POLLS * self._poll_seconds
        if now.unexplained:
            self.problem_log.report(
                f"{self._node}: Slurm hides a job that has GPUs here. With PrivateData=jobs, run "
                "the agent as root or as a Slurm operator."
            )
        else:
            self.problem_log.clear()
        return now

    async def _gather(
        self, node: SlurmNode, running: frozenset[str], last: Allocations | None
    ) -> Allocations:
        found = Allocations(node, asked=running)
        tried: set[str] = set()

        def complete() -> bool:
            sluids = (name for name in running if not name.isdecimal())
            return found.unexplained == frozenset() and all(map(found.find, sluids))

        async def fetch(ids: Iterable[str]) -> None:
            for id in sorted(set(filter(str.isdecimal, ids)) - tried):
                tried.add(id)
                # The id of an array's last task also stands for the whole array.
                for job in await self._slurm.jobs(id):
                    tried.add(job.id)
                    if node.name in job.gres_by_node or {job.id, job["SLUID"]} & running:
                        found.jobs[job.id] = job

        await fetch([*running, *(last.jobs if last else ())])
        if not complete():
            await fetch(await self._slurm.job_ids_in_cgroups())
        if not complete():
            await fetch(await self._slurm.job_ids_on(node.name))
        return found
