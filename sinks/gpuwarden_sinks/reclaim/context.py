"""What the reclaimer, the verifier and people's commands share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.breaker import breaker_limit
from gpuwarden_sinks.reclaim.cluster import Cluster, Preflight
from gpuwarden_sinks.reclaim.judgement import Judge, Judgement
from gpuwarden_sinks.reclaim.metrics import ReclaimMetrics
from gpuwarden_sinks.reclaim.models import Action, LogEntry, Veto, VetoCode
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.store import ReclaimRecord, ReclaimStore
from gpuwarden_sinks.server.service import ServerContext

log = logging.getLogger(__name__)

T = TypeVar("T")


class ReclaimContext:
    """Hold `lock` from reading a record or the Lease until the change that follows is written."""

    def __init__(
        self, context: ServerContext, settings: ReclaimSettings, cluster: Cluster | None
    ) -> None:
        self.name = context.cluster
        self.fleet = context.fleet
        self.settings = settings
        self.metrics = ReclaimMetrics(context.registry)
        self.book = ReclaimStore(context.store, self.metrics.actions)
        self.judge = Judge(context.fleet, settings)
        self.lock = asyncio.Lock()
        self._cluster = cluster

    @property
    def cluster(self) -> Cluster:
        if self._cluster is None:
            raise UserError(
                "This server cannot reach Kubernetes, which reclaiming needs. "
                "Set kubernetes.kubeconfig, or run it in a pod."
            )
        return self._cluster

    def now_ms(self) -> int:
        return self.fleet.now_ms()

    def entry(
        self,
        action: Action,
        reason: str,
        workload: Workload | None = None,
        code: VetoCode | None = None,
    ) -> LogEntry:
        return LogEntry(
            at_ms=self.now_ms(), action=action, reason=reason, workload=workload, code=code
        )

    def breaker_limit(self) -> int:
        """Workloads that were just stopped still count, or each stop would lower the limit."""
        recent = self.book.breaker.recent(self.now_ms(), self.settings)
        keys = {self.book.records[id_].workload.key for id_ in recent if id_ in self.book.records}
        index = self.judge.index
        stopped = sum(not index.nodes((self.name, key)) for key in keys)
        return breaker_limit(index.count(self.name) + stopped, self.settings)

    def room(self) -> int:
        return self.book.breaker.room(self.breaker_limit(), self.now_ms(), self.settings)

    async def lead(self) -> str | None:
        """Renew the Lease and agree with it on the breaker. Return the rival that holds it."""
        rival, shared = await self.cluster.lead()
        breaker = shared.merged(self.book.breaker)
        if breaker != self.book.breaker:
            self.book.write(breaker=breaker)
        if breaker != shared and rival is None:
            await self.cluster.share(breaker)
        return rival

    async def survey(self, judgement: Judgement) -> Preflight:
        """Check against the live API. What cannot be checked is a veto."""
        leaving = {uid for record in self.book.records.values() for uid in record.pods}
        try:
            return await self.cluster.survey(judgement, leaving)
        except UserError as error:
            return Preflight(judgement.workload, [Veto("kubernetes", str(error))])

    async def call_off(self, record: ReclaimRecord, veto: Veto) -> None:
        """Once it is off the book, nothing can come of a warning."""
        entry = self.entry("cancelled", veto.reason, record.workload, veto.code)
        self.book.write(drop=record, entries=[entry])
        await self.withdraw(record)
        # What follows a stop is a finding, and reaches Kubernetes that way.
        with suppress(UserError):
            text = f"It will not be stopped. {veto.reason}"
            await self.cluster.tell(record.workload, "ReclaimCancelled", text)

    async def withdraw(self, record: ReclaimRecord) -> None:
        try:
            await persistently(lambda: self.cluster.withdraw(record.workload, record.warning))
        except UserError as error:
            log.warning("A withdrawn warning may be left on its owner. %s", error)


async def persistently(change: Callable[[], Awaitable[T]]) -> T:
    """Repeat a read and its write while controllers get in between. Never use it for a stop."""
    for _ in range(4):
        with suppress(Conflict):
            return await change()
    return await change()
