"""Changes to the file. Everything here blocks, and belongs to one thread."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import Finding, Incident, JobOutcome, NodeUsage
from gpuwarden_sinks.history import daily, incidents, inserts
from gpuwarden_sinks.history.counters import UsageCounters
from gpuwarden_sinks.history.database import Connection, get_note, put_note, transaction
from gpuwarden_sinks.history.settings import HistorySettings

_skipped = ProblemLog(logging.getLogger(__name__), repeat_seconds=60)

Positions = dict[tuple[str, int], int]
Record = NodeUsage | JobOutcome | Finding | Incident

_ROWS_KEPT_MS: Final = 90 * DAY_MS
_DAILY_KEPT_MS: Final = 400 * DAY_MS
_NUMBER_MAX: Final = 2**53
_EXPIRES_BY: Final = {
    "spans": "from_ms",
    "daily_spans": "from_ms",
    "usage": "from_ms",
    "gpus": "from_ms",
    "jobs": "ended_at_ms",
    "findings": "resolved_at_ms",
    "incidents": "resolved_at_ms",
    "stops": "to_ms",
}


@dataclass
class WriteBatch:
    """Records that wait for one transaction, and the Kafka offsets after them."""

    spans: dict[tuple[str, str, int], NodeUsage] = field(default_factory=dict)
    jobs: list[JobOutcome] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    incidents: dict[str, Incident] = field(default_factory=dict)
    lost_incidents: set[str] = field(default_factory=set)
    positions: Positions | None = None
    rows: int = 0

    def __bool__(self) -> bool:
        return bool(self.rows) or self.positions is not None

    def add(self, record: Record) -> None:
        if not _is_possible(record):
            _skipped.report(
                f"Skipped a record of {record.key}: its numbers are impossible", key="bad"
            )
        elif isinstance(record, NodeUsage):
            self.spans.setdefault((record.cluster, record.node, record.from_ms), record)
            self.rows += len(record.holdings) or 1
        elif isinstance(record, JobOutcome):
            self.jobs.append(record)
            self.rows += 1
        elif isinstance(record, Incident):
            known = self.incidents.setdefault(record.id, record)
            self.incidents[record.id] = max(record, known, key=incidents.revision)
            self.rows += known is record
        else:
            held = self.findings.get(record.id)
            if held is None or inserts.revision(record) >= inserts.revision(held):
                self.findings[record.id] = record
            self.rows += held is None


class Writer:
    """An open file, and the notes in it that every write needs."""

    def __init__(self, db: Connection, settings: HistorySettings) -> None:
        self.root = db
        """Only for making cursors, which would otherwise wait for a write."""
        self.db = db.cursor()
        self._settings = settings
        self.counters = get_note(db, "ledger", UsageCounters) or UsageCounters()
        stored = get_note(db, "positions", list[tuple[tuple[str, int], int]])
        self.positions: Positions = dict(stored or ())
        self._deleted_until_ms = get_note(db, "deleted_until_ms", int)

    def write(self, batch: WriteBatch, catching_up: bool = False) -> None:
        """Commit all of the batch or none of it. Writing it again changes nothing."""
        # A span that retention deleted would look new in a replay, and be counted a second time.
        floor_ms = -1 if self._deleted_until_ms is None else self._deleted_until_ms
        spans = [span for span in batch.spans.values() if span.from_ms > floor_ms]
        counters = self.counters
        with transaction(self.db):
            new = inserts.insert_usage(self.db, spans)
            daily.forget_days(self.db, (span.from_ms for span in new))
            changed_ms = incidents.end_incidents(self.db, batch.lost_incidents)
            changed_ms += incidents.merge_incidents(self.db, list(batch.incidents.values()))
            changes = incidents.book_hardware(self.db, new, changed_ms)
            if new or changes:
                most = self._settings.ledger_workloads_max
                counters = counters.plus(new, changes, most, catching_up)
                put_note(self.db, "ledger", counters)
            inserts.insert_jobs(self.db, batch.jobs)
            inserts.merge_findings(self.db, list(batch.findings.values()))
            if batch.positions is not None:
                put_note(self.db, "positions", list(batch.positions.items()))
        self.counters = counters
        self.positions = batch.positions or self.positions

    def open_ids(self, table: Literal["findings", "incidents"]) -> set[str]:
        rows = self.db.execute(f"SELECT id FROM {table} WHERE resolved_at_ms IS NULL").fetchall()
        return {id_ for (id_,) in rows}

    def end_findings(self, ends_ms: dict[str, int]) -> None:
        """Resolve stored findings, by id, for which no resolving record will come."""
        statement = """
            SELECT record FROM findings
            WHERE resolved_at_ms IS NULL AND id IN (SELECT unnest(json_keys(?)))
        """
        rows = self.db.execute(statement, [msgspec.json.encode(ends_ms).decode()]).fetchall()
        with transaction(self.db):
            inserts.merge_findings(self.db, list(_ended(rows, ends_ms)))

    def unsummed_days(self, until_ms: int) -> list[int]:
        return daily.unsummed_days(self.db, until_ms)

    def sum_day(self, day_ms: int) -> None:
        with transaction(self.db):
            daily.sum_day(self.db, day_ms)

    def prune(self, now_ms: int) -> None:
        """Delete rows older than the retention period.

        Age counts from the newest usage, unless that is in the future. So a wrong clock on either
        side cannot empty the file. Rows that leave daily totals behind go a whole day at a time.
        """
        [(newest_ms,)] = self.db.execute("SELECT max(to_ms) FROM spans").fetchall()
        latest_ms, days = min(now_ms, newest_ms or now_ms), self._settings.retention_days
        if days is None:
            horizon_ms = daily.day_start(latest_ms - _ROWS_KEPT_MS)
            daily_horizon_ms = latest_ms - _DAILY_KEPT_MS
        else:
            horizon_ms = daily_horizon_ms = latest_ms - round(days * DAY_MS)
        statement = "SELECT max(from_ms) FROM spans WHERE from_ms < ?"
        [(deleted_until_ms,)] = self.db.execute(statement, [horizon_ms]).fetchall()
        with transaction(self.db):
            if days is None and deleted_until_ms is not None:
                daily.outlive_rows(self.db, horizon_ms)
                # A late span must not replace the totals of a day whose other rows are gone.
                deleted_until_ms = daily.day_start(deleted_until_ms) + DAY_MS - 1
            for table in ("daily", "old_spans"):
                self.db.execute(
                    f"DELETE FROM {table} WHERE {daily.DAY_START} < {daily_horizon_ms:d}"
                )
            for table, column in _EXPIRES_BY.items():
                self.db.execute(f"DELETE FROM {table} WHERE {column} < ?", [horizon_ms])
            if deleted_until_ms is not None:
                put_note(self.db, "deleted_until_ms", deleted_until_ms)
        if deleted_until_ms is not None:
            self._deleted_until_ms = deleted_until_ms


def _is_possible(record: Record) -> bool:
    """A record that could never be written would hold up every one behind it."""
    if isinstance(record, NodeUsage):
        return 0 <= record.from_ms <= record.to_ms < _NUMBER_MAX and all(
            0 <= holding.gpu_share <= 1 for holding in record.holdings
        )
    if isinstance(record, Finding):
        numbers = (record.opened_at_ms, record.resolved_at_ms or 0, inserts.revision(record)[0])
        return all(abs(number) < _NUMBER_MAX for number in numbers)
    if isinstance(record, Incident):
        times = [record.updated_at_ms, record.resolved_at_ms or 0]
        times += [at_ms or 0 for each in record.victims for at_ms in (each.from_ms, each.to_ms)]
        return all(abs(at_ms) < _NUMBER_MAX for at_ms in times)
    return True


def _ended(rows: Iterable[tuple[str]], ends_ms: dict[str, int]) -> Iterable[Finding]:
    for (record,) in rows:
        finding = msgspec.json.decode(record, type=Finding)
        yield replace(finding, resolved_at_ms=max(finding.opened_at_ms, ends_ms[finding.id]))
