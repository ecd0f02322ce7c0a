"""What the reclaimer needs of a cluster, whichever scheduler it has."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.judgement import Judgement
from gpuwarden_sinks.reclaim.models import Reclaim, Veto
from gpuwarden_sinks.reclaim.store import JobRun, ReclaimRecord


@dataclass(frozen=True)
class Preflight:
    """A workload as its scheduler showed it. What is written next is conditional on this.

    `holders` has the UIDs of its running pods, `jobs` the Slurm jobs to cancel, and `warning` the
    warning that is on its owner. Only the cluster that made it reads `seen`.
    """

    workload: Workload
    vetoes: list[Veto] = field(default_factory=list)
    holders: tuple[str, ...] = ()
    warning: str = ""
    seen: Any = None
    jobs: tuple[JobRun, ...] = ()


class Restart(NamedTuple):
    """How a stopped workload was started again, and by which field manager."""

    phase: Literal["undone", "reverted", "resumed"]
    by: str


class Cluster(Protocol):
    """Every call returns within seconds, or raises UserError. A Conflict wrote nothing."""

    async def preflight(self, judgement: Judgement, leaving: Collection[str]) -> Preflight:
        """Check a workload. The holders whose UIDs are in `leaving` are about to end."""

    async def warn(self, preflight: Preflight, record: ReclaimRecord) -> None:
        """Return only when the record's warning has reached the owner."""

    async def remove_warning(self, workload: Workload, text: str) -> None:
        """Remove this warning, if it is still on the owner."""

    async def stop(self, preflight: Preflight, reclaim_id: str) -> None:
        """Stop the workload and record the undo, unless it has changed since the preflight."""

    async def was_stopped(self, reclaim: ReclaimRecord) -> bool:
        """Find out whether an interrupted stop took effect, and keep it from doing so later."""

    async def find_restart(self, reclaim: Reclaim) -> Restart | None:
        """Return who has started a stopped workload again, if anyone has."""

    async def undo(self, workload: Workload, snooze_until_ms: int) -> str:
        """Restore a workload, and say what was restored. A longer snooze stays."""

    async def snooze(self, workload: Workload, until_ms: int | None) -> None:
        """Set a snooze. None ends it, and forgets an earlier revert."""

    async def record_event(self, workload: Workload, reason: str, text: str) -> None:
        """Write an Event for the workload's owners to read."""
