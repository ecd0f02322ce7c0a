"""Which findings a receiver wants."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import AffectedWorkload, Finding, FindingKind, Incident, Severity
from gpuwarden_sinks.fleet.subjects import namespace_of


class Route(Section, frozen=True, kw_only=True):
    """Which findings a receiver wants. A finding must pass every filter."""

    min_severity: Annotated[Severity, about("The lowest severity to send.")] = "warning"
    kinds: Annotated[tuple[FindingKind, ...], about("Kinds to send. Empty means all.")] = ()
    namespaces: Annotated[
        tuple[str, ...],
        about("Namespaces or Slurm accounts to send, such as `ml-*`. Empty means every finding."),
    ] = ()
    teams: Annotated[
        tuple[str, ...], about("Teams to send, such as `vision-*`. Empty means every finding.")
    ] = ()

    @property
    def is_for_some_workloads(self) -> bool:
        return bool(self.namespaces or self.teams)

    def covers(self, finding: Finding) -> bool:
        """Whether a finding passes the filters other than severity."""
        return self._covers([finding.kind], [(namespace_of(finding), finding.team)])

    def wants(self, finding: Finding) -> bool:
        return self._is_severe(finding.severity) and self.covers(finding)

    def wants_incident(self, incident: Incident, affected: Iterable[AffectedWorkload]) -> bool:
        """An incident has the kinds of its faults' findings, and the owners of `affected`."""
        kinds = ("health" if fault.uuid else "node_silent" for fault in incident.faults)
        owners = ((each.workload.namespace, each.team) for each in affected)
        return self._is_severe(incident.severity) and self._covers(kinds, owners)

    def _is_severe(self, severity: Severity) -> bool:
        return SEVERITY_RANK[severity] >= SEVERITY_RANK[self.min_severity]

    def _covers(self, kinds: Iterable[str], owners: Iterable[tuple[str, str]]) -> bool:
        if self.kinds and not any(kind in self.kinds for kind in kinds):
            return False
        return not self.is_for_some_workloads or any(
            _passes(namespace, self.namespaces) and _passes(team, self.teams)
            for namespace, team in owners
        )


def _passes(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or (bool(name) and any(fnmatchcase(name, each) for each in patterns))
