"""The open findings by subject, kept up to date so that no sink has to scan them all."""

from collections.abc import Callable, Collection

from gpuwarden_schemas import Finding
from gpuwarden_sinks.fleet.subjects import subject_of
from gpuwarden_sinks.fleet.view import Fleet


class FindingIndex:
    def __init__(self, fleet: Fleet) -> None:
        self.on_change: list[Callable[[str, bool], None]] = []
        """Called with a subject that changed, and whether a critical finding is the cause."""
        self._findings: dict[str, dict[str, Finding]] = {}
        self._subjects: dict[str, str] = {}
        for finding in fleet.open.values():
            self._update(finding)
        fleet.on_finding.append(self._update)

    def subjects(self) -> Collection[str]:
        return self._findings.keys()

    def findings(self, subject: str) -> Collection[Finding]:
        return self._findings.get(subject, {}).values()

    def _update(self, finding: Finding) -> None:
        # The subject changes when the cluster agent names the owner of a pod.
        if (old := self._subjects.pop(finding.id, None)) is not None:
            del self._findings[old][finding.id]
            if not self._findings[old]:
                del self._findings[old]
            self._notify(old, urgent=False)
        if finding.resolved_at_ms is None:
            subject = self._subjects[finding.id] = subject_of(finding)
            self._findings.setdefault(subject, {})[finding.id] = finding
            self._notify(subject, urgent=finding.severity == "critical")

    def _notify(self, subject: str, *, urgent: bool) -> None:
        for listener in self.on_change:
            listener(subject, urgent)
