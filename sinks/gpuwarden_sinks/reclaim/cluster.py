"""What the reclaimer needs of a cluster."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.breaker import Breaker
from gpuwarden_sinks.reclaim.judgement import Judgement
from gpuwarden_sinks.reclaim.models import Reclaim, Veto


@dataclass(frozen=True)
class Preflight:
    """A workload as the live API showed it. What is written next is conditional on this.

    `pods` has the UIDs of all its running pods, and `warning` the warning that its owner bears.
    """

    workload: Workload
    vetoes: list[Veto] = field(default_factory=list)
    pods: tuple[str, ...] = ()
    warning: str = ""
    owner: Json = field(default_factory=dict)
    jobs: tuple[Json, ...] = ()
    gpu_pods: tuple[Workload, ...] = ()


class Comeback(NamedTuple):
    """How a stop ended, and the field manager that ended it."""

    phase: Literal["undone", "reverted", "resumed"]
    by: str


class Leadership(NamedTuple):
    """`rival` is the other server that holds the Lease, if one does."""

    rival: str | None
    breaker: Breaker


class Cluster(Protocol):
    """Every call returns within seconds, or raises KubernetesError."""

    async def lead(self) -> Leadership:
        """Take or renew the right to act, unless another server has it."""

    async def share(self, breaker: Breaker) -> None:
        """Publish the breaker, only if nothing has changed the Lease since `lead`."""

    async def resign(self) -> None:
        """Let another server take over at once."""

    async def survey(self, judgement: Judgement, leaving: Collection[str]) -> Preflight:
        """Check a workload. The pods whose UIDs are in `leaving` are about to end."""

    async def warn(self, survey: Preflight, text: str) -> None:
        """Return only when the warning has reached the owner."""

    async def withdraw(self, workload: Workload, text: str) -> None:
        """Take away this warning, if the owner still bears it."""

    async def stop(self, survey: Preflight, reclaim_id: str) -> None:
        """Stop the workload and record the undo, unless it has changed since the survey."""

    async def was_stopped(self, reclaim: Reclaim) -> bool:
        """Find out how an interrupted stop ended, and see to it that the answer stays true."""

    async def comeback(self, reclaim: Reclaim) -> Comeback | None:
        """Return who has started a stopped workload again, if anyone has."""

    async def undo(self, workload: Workload, snooze_until_ms: int) -> str:
        """Restore a workload, and say what was restored. A longer snooze stays."""

    async def snooze(self, workload: Workload, until_ms: int | None) -> None:
        """Set a snooze. None ends it, and the memory of a revert."""

    async def tell(self, workload: Workload, reason: str, text: str) -> None:
        """Leave a note for the workload's people."""
