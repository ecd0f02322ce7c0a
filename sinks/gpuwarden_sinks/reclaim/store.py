"""The reclaimer's stored state. Each change is written to disk before it is applied in memory."""

import logging
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct
from prometheus_client import Counter

from gpuwarden_common.text import workload_label
from gpuwarden_sinks.actions.store import KEPT_MAX, ActionStore
from gpuwarden_sinks.reclaim.models import LogEntry, Reclaim
from gpuwarden_sinks.reclaim.savings import Accrual, add_accrual
from gpuwarden_sinks.server.store import Store

log = logging.getLogger(__name__)


class ReleasedGpu(Struct, kw_only=True, omit_defaults=True):
    """A device that a reclaim gave back, as it was at the last verification."""

    node: str
    uuid: str
    instance: int | None
    model: str
    share: float
    price_usd_per_hour: float | None
    released: bool = False
    saving: bool = False
    node_gone: bool = False


class JobRun(Struct, frozen=True):
    """One run of a Slurm job. Its id alone may come to mean another run, or another job."""

    id: str
    exact_id: str
    started_at_ms: int | None


class ReclaimRecord(Reclaim, kw_only=True):
    """A reclaim with what only the server needs. `forgiven` lifts the veto of a revert."""

    warning: str
    pods: tuple[str, ...] = ()
    devices: tuple[ReleasedGpu, ...] = ()
    verified_at_ms: int = 0
    found_stuck: bool = False
    forgiven: bool = False
    jobs: tuple[JobRun, ...] = ()

    @property
    def job_ids(self) -> tuple[str, ...]:
        return tuple(job.id for job in self.jobs)

    @property
    def in_progress(self) -> bool:
        return self.phase in ("warning", "announced", "stopping")

    @property
    def verifying(self) -> bool:
        return self.phase == "reclaimed" and self.ended_at_ms is None

    @property
    def blocked_by_revert(self) -> bool:
        return self.phase == "reverted" and not self.forgiven

    def ended(self, at_ms: int) -> "ReclaimRecord":
        """Return it without what only verification needed."""
        return msgspec.structs.replace(self, ended_at_ms=at_ms, pods=(), devices=())

    def public(self) -> Reclaim:
        return msgspec.convert(msgspec.structs.asdict(self), Reclaim)


class ReclaimStore(ActionStore[ReclaimRecord, LogEntry]):
    """`latest` has each workload's latest record, by its key, and is for reading only."""

    def __init__(self, store: Store, actions: Counter) -> None:
        super().__init__(store, "reclaim", ReclaimRecord, LogEntry)
        self._actions = actions
        self.latest: dict[str, ReclaimRecord] = {}
        self._index()

    def accrue(self, accruals: Iterable[Accrual]) -> None:
        """Add to the savings. Call it through the `also` of a write."""
        for accrual in accruals:
            add_accrual(self._store, accrual)

    def _reload(self) -> None:
        super()._reload()
        self._index()

    def _written(self, entries: Sequence[LogEntry]) -> None:
        self._index()
        for entry in entries:
            self._report(entry)

    def _report(self, entry: LogEntry) -> None:
        self._actions.labels(entry.action).inc()
        level = logging.DEBUG if entry.action == "refused" else logging.INFO
        about = workload_label(entry.workload) if entry.workload else "all workloads"
        log.log(level, "%s, %s: %s", entry.action, about, entry.reason)

    def _surplus(self) -> list[str]:
        if len(self.records) <= KEPT_MAX:
            return []
        finished = [r for r in self.records.values() if not (r.in_progress or r.verifying)]
        finished.sort(key=lambda record: (record.blocked_by_revert, record.announced_at_ms))
        return [record.id for record in finished[:-KEPT_MAX]]

    def _index(self) -> None:
        in_order = sorted(self.records.values(), key=lambda record: record.announced_at_ms)
        self.latest = {record.workload.key: record for record in in_order}
