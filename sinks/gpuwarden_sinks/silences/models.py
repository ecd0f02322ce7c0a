"""A silence, what it matches, and the bodies of its routes."""

from typing import Final, Literal

from msgspec import Struct

from gpuwarden_schemas import Workload

ROUTE: Final = "/api/v1/silences"
DAYS_MAX: Final = 30

Scope = Literal["node", "workload", "namespace", "team"]


class Silence(Struct, frozen=True, kw_only=True):
    """An empty `cluster` means every cluster. One that was ended early has that as `until_ms`."""

    id: str
    scope: Scope
    name: str
    cluster: str
    reason: str
    by: str
    created_at_ms: int
    until_ms: int
    ended_by: str = ""

    def matches(self, cluster: str, node: str, workload: Workload | None, team: str) -> bool:
        if self.cluster not in ("", cluster):
            return False
        if self.scope == "node":
            return self.name in (node, f"{cluster}/{node}", node.partition(".")[0])
        if self.scope == "team":
            return self.name == team
        if workload is None:
            return False
        if self.scope == "namespace":
            return self.name == workload.namespace
        return _is_called(workload, self.name)


class SilenceRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """With `dry_run`, the response is the same, and nothing changes."""

    scope: Scope
    name: str
    hours: float
    reason: str
    by: str = ""
    cluster: str = ""
    dry_run: bool = False


class EndRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    id: str
    by: str = ""
    dry_run: bool = False


class SilenceResult(Struct):
    silence: Silence
    message: str


class SilenceList(Struct):
    """`active` is in the order that they will end, and `ended` has the latest first."""

    active: list[Silence]
    ended: list[Silence]


def _is_called(workload: Workload, name: str) -> bool:
    """A name alone is enough only for a Slurm job's id, or where there is no namespace."""
    match name.split("/", 2):
        case [namespace, kind, short]:
            same_kind = kind.casefold() == workload.kind.casefold()
            return same_kind and (namespace, short) == (workload.namespace, workload.name)
        case [namespace, short]:
            return (namespace, short) == (workload.namespace, workload.name)
    return name == workload.name and (workload.kind == "SlurmJob" or not workload.namespace)
