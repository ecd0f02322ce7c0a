"""What the reclaimer, the verifier and the operator's commands share."""

import asyncio
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import retry_on_conflict
from gpuwarden_schemas import Workload
from gpuwarden_sinks.actions.leadership import Election, Leadership
from gpuwarden_sinks.reclaim.cluster import Cluster, Preflight
from gpuwarden_sinks.reclaim.judge import Judge
from gpuwarden_sinks.reclaim.judgement import Judgement, Unblocking, failed
from gpuwarden_sinks.reclaim.metrics import ReclaimMetrics
from gpuwarden_sinks.reclaim.models import Action, LogEntry, Veto, VetoCode
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.slurm.cluster import SlurmCluster
from gpuwarden_sinks.reclaim.slurm.vetoes import is_job
from gpuwarden_sinks.reclaim.snoozes import Snoozes
from gpuwarden_sinks.reclaim.store import ReclaimRecord, ReclaimStore
from gpuwarden_sinks.server.service import ServerContext

log = logging.getLogger(__name__)


class ReclaimContext:
    """Hold `lock` from reading a record or the Lease until the change that follows is written."""

    def __init__(
        self,
        server: ServerContext,
        settings: ReclaimSettings,
        cluster: Cluster | None,
        election: Election,
        unblocking: Unblocking,
    ) -> None:
        self.cluster_name = server.cluster
        self.fleet = server.fleet
        self.settings = settings
        self.metrics = ReclaimMetrics(server.registry)
        self.store = ReclaimStore(server.store, self.metrics.actions)
        self.leadership = Leadership(election, self.store)
        self.judge = Judge(server.fleet, settings)
        self.unblocking = unblocking
        self.snoozes = Snoozes(server.store, server.fleet.now_ms)
        self.live_vetoes: dict[str, tuple[int, Veto]] = {}
        """The time and veto of the last preflight check of each workload that failed it."""
        self.lock = asyncio.Lock()
        self._cluster = cluster

    def cluster_for(self, workload: Workload) -> Cluster:
        """A server acts on one scheduler, and a workload of the other gets a UserError."""
        if is_job(workload) and not isinstance(self._cluster, SlurmCluster):
            raise UserError(
                "This server cancels no Slurm job. That takes a server where scontrol works, "
                "and which has no Kubernetes configured."
            )
        if self._cluster is None or is_job(workload) != isinstance(self._cluster, SlurmCluster):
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
        by: str = "",
    ) -> LogEntry:
        return LogEntry(
            at_ms=self.now_ms(), action=action, reason=reason, workload=workload, code=code, by=by
        )

    def breaker_limit(self) -> int:
        """Workloads that were just stopped still count, or each stop would lower the limit."""
        recent = self.store.breaker.recent(self.now_ms(), self.settings)
        keys = {self.store.records[id_].workload.key for id_ in recent if id_ in self.store.records}
        index = self.fleet.workloads
        stopped = sum(not index.nodes((self.cluster_name, key)) for key in keys)
        return self.settings.breaker_limit(index.count(self.cluster_name) + stopped)

    def stops_left(self) -> int:
        return self.store.breaker.stops_left(self.breaker_limit(), self.now_ms(), self.settings)

    async def needed(self, keys: Iterable[str] = ()) -> Collection[str]:
        """Return which of these workloads, and of the warned ones, would let a request start."""
        records = self.store.latest.items()
        warned = {key for key, record in records if record.in_progress}
        # One that was just stopped may still hold its GPUs, and has already been counted.
        leaving = {
            key
            for key, record in records
            if record.verifying and self.fleet.workloads.nodes((self.cluster_name, key))
        }
        able, most = {*keys, *warned, *leaving}, self.stops_left() + len(leaving)
        return await asyncio.to_thread(self.unblocking, self.cluster_name, able, most)

    async def preflight(self, judgement: Judgement) -> Preflight:
        """Check against the live API. A check that fails to run is a veto."""
        leaving = {uid for record in self.store.records.values() for uid in record.pods}
        try:
            return await self.cluster_for(judgement.workload).preflight(judgement, leaving)
        except UserError as error:
            return Preflight(judgement.workload, [failed(judgement.workload, error)])

    async def cancel(self, record: ReclaimRecord, veto: Veto) -> None:
        """Cancel a warning. Its record goes first, so that no stop can follow a failure here."""
        entry = self.entry("cancelled", veto.reason, record.workload, veto.code)
        self.store.write(drop=record, entries=[entry])
        await self.remove_warning(record)
        # The phases after a stop get their Events from findings. A cancellation does not.
        with suppress(UserError):
            text = f"It will not be stopped. {veto.reason}"
            cluster = self.cluster_for(record.workload)
            await cluster.record_event(record.workload, "ReclaimCancelled", text)

    async def remove_warning(self, record: ReclaimRecord) -> None:
        try:
            cluster = self.cluster_for(record.workload)
            await retry_on_conflict(lambda: cluster.remove_warning(record.workload, record.warning))
        except UserError as error:
            log.warning("A cancelled warning may still be on the workload. %s", error)
