"""Which findings a receiver wants."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import Finding, FindingKind, Incident, Severity
from gpuwarden_sinks.fleet.subjects import namespace_of


class Route(Section, frozen=True, kw_only=True):
    """Which findings a receiver wants. A finding must pass all three filters."""

    min_severity: Annotated[Severity, about("The lowest severity to send.")] = "warning"
    kinds: Annotated[tuple[FindingKind, ...], about("Kinds to send. Empty means all.")] = ()
    namespaces: Annotated[
        tuple[str, ...],
        about("Namespaces or Slurm accounts to send, such as `ml-*`. Empty means every finding."),
    ] = ()

    def covers(self, finding: Finding) -> bool:
        """Whether a finding passes the filters other than severity."""
        return self._covers([finding.kind], [namespace_of(finding)])

    def wants(self, finding: Finding) -> bool:
        return self._is_severe(finding.severity) and self.covers(finding)

    def wants_incident(self, incident: Incident, namespaces: Iterable[str]) -> bool:
        """An incident has the kinds of its faults' findings, and its workloads' `namespaces`."""
        kinds = ("health" if fault.uuid else "node_silent" for fault in incident.faults)
        return self._is_severe(incident.severity) and self._covers(kinds, namespaces)

    def _is_severe(self, severity: Severity) -> bool:
        return SEVERITY_RANK[severity] >= SEVERITY_RANK[self.min_severity]

    def _covers(self, kinds: Iterable[str], namespaces: Iterable[str]) -> bool:
        if self.kinds and not any(kind in self.kinds for kind in kinds):
            return False
        return not self.namespaces or any(
            fnmatchcase(namespace, pattern)
            for namespace in filter(None, namespaces)
            for pattern in self.namespaces
        )
