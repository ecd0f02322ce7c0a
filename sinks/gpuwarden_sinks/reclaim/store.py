"""The reclaimer's stored state. Each change is written to disk before it is applied in memory."""

import logging
from collections.abc import Iterable, Sequence
from heapq import merge
from itertools import islice

import msgspec
from msgspec import Struct
from prometheus_client import Counter

from gpuwarden_common.text import workload_label
from gpuwarden_sinks.reclaim.breaker import Breaker
from gpuwarden_sinks.reclaim.models import LogEntry, Reclaim
from gpuwarden_sinks.reclaim.savings import Accrual, add_accrual
from gpuwarden_sinks.server.store import Store

log = logging.getLogger(__name__)

KEPT_MAX = 1000
"""A separate limit for finished reclaims, actions and refusals, so refusals displace no action."""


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


class ReclaimRecord(Reclaim, kw_only=True):
    """A reclaim with what only the server needs. `forgiven` lifts the veto of a revert."""

    warning: str
    pods: tuple[str, ...] = ()
    devices: tuple[ReleasedGpu, ...] = ()
    verified_at_ms: int = 0
    found_stuck: bool = False
    forgiven: bool = False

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


class ReclaimStore:
    """`records` and `latest`, by workload key, are for reading only."""

    def __init__(self, store: Store, actions: Counter) -> None:
        self._store = store
        self._actions = actions
        self._records = store.table("reclaim.records", ReclaimRecord)
        self._breaker = store.table("reclaim.breaker", Breaker)
        self._logs = _Log(store, "reclaim.actions"), _Log(store, "reclaim.refusals")
        self.breaker = self._breaker.get("") or Breaker()
        self.records = self._records.items()
        self.latest: dict[str, ReclaimRecord] = {}
        self._index()

    def write(
        self,
        *records: ReclaimRecord,
        drop: ReclaimRecord | None = None,
        entries: Sequence[LogEntry] = (),
        breaker: Breaker | None = None,
        accruals: Iterable[Accrual] = (),
    ) -> None:
        """Make all these changes, or raise StoreError and make none."""
        breaker = breaker or self.breaker
        dropped = [*([drop.id] if drop else []), *self._surplus()]
        refusals = [entry for entry in entries if entry.action == "refused"]
        split = [entry for entry in entries if entry.action != "refused"], refusals
        with self._store.transaction():
            for id_ in dropped:
                self._records.delete(id_)
            for record in records:
                self._records.put(record.id, record)
            for accrual in accruals:
                add_accrual(self._store, accrual)
            if breaker != self.breaker:
                self._breaker.put("", breaker)
            logs = [each.extended(new) for each, new in zip(self._logs, split, strict=True)]
        self.breaker = breaker
        for each, lines in zip(self._logs, logs, strict=True):
            each.lines = lines
        for id_ in dropped:
            self.records.pop(id_, None)
        self.records.update((record.id, record) for record in records)
        self._index()
        for entry in entries:
            self._report(entry)

    def log(self, limit: int) -> list[LogEntry]:
        """Return the newest entries first."""
        newest_first = (reversed(each.lines.values()) for each in self._logs)
        return list(islice(merge(*newest_first, key=lambda entry: -entry.at_ms), limit))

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


class _Log:
    def __init__(self, store: Store, name: str) -> None:
        self._table = store.table(name, LogEntry)
        self.lines = self._table.items()

    def extended(self, entries: Sequence[LogEntry]) -> dict[str, LogEntry]:
        """Write entries, and return the lines as they are once that is committed."""
        if not entries:
            return self.lines
        lines = dict(self.lines)
        for number, entry in enumerate(entries[-KEPT_MAX:], int(max(lines, default=0)) + 1):
            lines[key := f"{number:015d}"] = entry
            self._table.put(key, entry)
        for key in list(lines)[:-KEPT_MAX]:
            self._table.delete(key)
            del lines[key]
        return lines
