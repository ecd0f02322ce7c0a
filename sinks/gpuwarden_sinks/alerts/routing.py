"""Which findings a receiver wants."""

from fnmatch import fnmatchcase
from typing import Annotated

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import Finding, FindingKind, Severity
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
        if self.kinds and finding.kind not in self.kinds:
            return False
        if not self.namespaces:
            return True
        namespace = namespace_of(finding)
        return bool(namespace) and any(fnmatchcase(namespace, name) for name in self.namespaces)

    def wants(self, finding: Finding) -> bool:
        severe = SEVERITY_RANK[finding.severity] >= SEVERITY_RANK[self.min_severity]
        return severe and self.covers(finding)
