"""A node's open findings, kept in step with its current conditions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwarden_common.findings import SEVERITY_RANK, finding_id
from gpuwarden_schemas import Finding, FindingKind, Severity
from gpuwarden_stream.engine.stored import Stored

Describe = Callable[[int], Finding]

_REFRESH_MS_MIN, _REFRESH_MS_MAX = 300_000, 900_000


@dataclass(slots=True)
class Condition:
    """Something that is true now, and deserves a finding.

    `describe` gets the time at which the condition began. It is called only when a record must be
    published, such as when `fingerprint` changes. Without `may_open`, the condition keeps a finding
    open but does not open one. With `warn_after_ms`, a finding of that age becomes a warning.
    """

    kind: FindingKind
    subject: str
    severity: Severity
    since_ms: int
    describe: Describe
    fingerprint: str = ""
    may_open: bool = True
    warn_after_ms: int | None = None
    grace_ms: int = 0


class OpenFinding(Stored):
    finding: Finding
    fingerprint: str
    grace_ms: int
    ends_ms: int | None = None


class OpenFindings(Stored):
    entries: dict[str, OpenFinding] = {}
    due_ms: int | None = None
    """When the earliest grace period ends."""

    def reconcile(
        self, conditions: Iterable[Condition], now_ms: int, offset: int, *, allow_grace: bool = True
    ) -> list[Finding]:
        """Return the findings that opened, changed or resolved."""
        changes = []
        current = set()
        for condition in conditions:
            key = f"{condition.kind} {condition.subject}"
            entry = self.entries.get(key)
            if entry is not None and entry.ends_ms is not None and entry.ends_ms < now_ms:
                changes.append(self._resolve(key, entry.ends_ms, offset))
                entry = None
            if entry is not None or condition.may_open:
                current.add(key)
                if finding := self._open_or_update(key, entry, condition, now_ms, offset):
                    changes.append(finding)
        self.due_ms = None
        for key, entry in [item for item in self.entries.items() if item[0] not in current]:
            if entry.ends_ms is None:
                entry.ends_ms = now_ms + entry.grace_ms
            if entry.ends_ms <= now_ms or not allow_grace:
                changes.append(self._resolve(key, min(entry.ends_ms, now_ms), offset))
            elif self.due_ms is None or entry.ends_ms < self.due_ms:
                self.due_ms = entry.ends_ms
        return changes

    def note_acknowledgement(self, uuid: str, by: str) -> None:
        """Name the person in a GPU's health finding. If it stays open, an update drops the name."""
        for entry in self.entries.values():
            if entry.finding.kind == "health" and uuid in ("", entry.finding.uuid):
                entry.finding = replace(entry.finding, acknowledged_by=by)

    def mark_outdated(self) -> None:
        """Make the next `reconcile` bring every summary up to date."""
        for entry in self.entries.values():
            entry.fingerprint = "out of date"

    def restart_timeline(self, at_ms: int) -> None:
        """Bring times that now lie in the future back to `at_ms`. The findings keep their ids."""
        self.mark_outdated()
        for entry in self.entries.values():
            times = ("since_ms", "opened_at_ms", "updated_at_ms")
            changes = {name: min(getattr(entry.finding, name), at_ms) for name in times}
            entry.finding, entry.ends_ms = replace(entry.finding, **changes), None

    def _open_or_update(
        self, key: str, entry: OpenFinding | None, condition: Condition, now_ms: int, offset: int
    ) -> Finding | None:
        old = entry.finding if entry else None
        since_ms, opened_ms = (
            (old.since_ms, old.opened_at_ms) if old else (condition.since_ms, now_ms)
        )
        severity = condition.severity
        if condition.warn_after_ms is not None and now_ms - opened_ms >= condition.warn_after_ms:
            severity = "warning"
        if entry and old:
            entry.ends_ms = None
            # The summary says for how long, so it is rewritten as that grows.
            refresh_ms = min(max((now_ms - since_ms) // 10, _REFRESH_MS_MIN), _REFRESH_MS_MAX)
            fresh = now_ms - old.updated_at_ms < refresh_ms
            if fresh and severity == old.severity and condition.fingerprint == entry.fingerprint:
                return None
        finding = condition.describe(since_ms)
        finding.id = (
            old.id if old else finding_id(finding.kind, now_ms, finding.cluster, finding.node, key)
        )
        finding.severity = severity
        finding.peak_severity = max(
            severity, old.peak_severity if old else severity, key=SEVERITY_RANK.__getitem__
        )
        finding.since_ms, finding.opened_at_ms = since_ms, opened_ms
        finding.updated_at_ms, finding.offset = max(now_ms, old.updated_at_ms if old else 0), offset
        self.entries[key] = OpenFinding(finding, condition.fingerprint, condition.grace_ms)
        return finding

    def _resolve(self, key: str, at_ms: int, offset: int) -> Finding:
        finding = self.entries.pop(key).finding
        at_ms = max(at_ms, finding.updated_at_ms)
        return replace(finding, updated_at_ms=at_ms, resolved_at_ms=at_ms, offset=offset)
