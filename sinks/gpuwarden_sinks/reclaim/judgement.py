"""What was decided about a workload, and the vetoes that several checks share."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted
from gpuwarden_schemas import (
    DeviceState,
    Holder,
    HolderFacts,
    Holding,
    Workload,
)
from gpuwarden_sinks.actions.freshness import transit_ms
from gpuwarden_sinks.fleet.totals import priced_sum
from gpuwarden_sinks.fleet.workloads import Held, WorkloadId
from gpuwarden_sinks.reclaim.models import Veto
from gpuwarden_sinks.reclaim.slurm.vetoes import is_job

WARNING_LAPSES_MS = 900_000
"""A warning that could not be carried out this long after its time is withdrawn."""
ASSUMED_IN_DRY_RUN = ("not_opted_in", "unconfirmed")
INFORMING = Veto("mode", "reclaim.mode is inform, so gpuwarden stops nothing.")
LAPSED = Veto("stale", "The warning lapsed, because no complete check on fresh data was possible.")
REPLACED = Veto("replaced", "It was deleted and created again since it was found idle.")
NO_DEMAND = Veto(
    "no_demand",
    "reclaim.only_for_demand is on, and no waiting request could start if it were stopped, "
    "even with as many other idle workloads as the breaker allows.",
)
TRIPPED = Veto(
    "breaker", "The breaker has tripped. To reset it, run `gpuwarden reclaim reset-breaker`."
)
AT_LIMIT = Veto("breaker", "The breaker's limit on warned and stopped workloads has been reached.")

Unblocking = Callable[[str, Collection[str], int], Collection[str]]
"""Takes a cluster, workloads' keys and a limit. Returns those to stop for waiting requests."""


@dataclass(frozen=True)
class Judgement:
    """A workload's holdings, and the first veto of each code. With none, it may be reclaimed."""

    id: WorkloadId
    held: list[Held]
    vetoes: list[Veto]
    opted_in: bool

    @property
    def workload(self) -> Workload:
        return self.held[0].holding.workload

    @property
    def team(self) -> str:
        return self.held[0].holding.team

    @property
    def job_ids(self) -> tuple[str, ...]:
        return tuple(by_holder(held for held in self.held if held.holding.holder.kind == "job"))

    @property
    def gpus(self) -> float:
        return round(sum(held.gpus for held in self.held), 6)

    @property
    def cost_usd_per_hour(self) -> float | None:
        return priced_sum(held.cost_usd_per_hour for held in self.held)

    @property
    def unpriced_gpus(self) -> float:
        return round(sum(held.gpus for held in self.held if held.cost_usd_per_hour is None), 6)

    @property
    def cancelling_veto(self) -> Veto | None:
        """The veto that cancels a warning. Late samples only delay the stop."""
        return next((veto for veto in self.vetoes if veto.code != "stale"), None)

    @property
    def rank(self) -> tuple[float, float, WorkloadId]:
        """Sorts the most expensive first."""
        return -(self.cost_usd_per_hour or 0), -self.gpus, self.id

    def allows_stop(self, due_at_ms: int, now_ms: int) -> bool:
        """Whether there is no veto, all samples postdate the grace period, and one is very new.

        Work is reported at once, but only by a worker that keeps up. State that is a minute old
        looks the same from a worker that is a minute behind, so the stop waits for a new one.
        """
        if self.vetoes or now_ms < due_at_ms:
            return False
        nodes = [held.node for held in self.held]
        return all((node.sampled_at_ms or 0) >= due_at_ms for node in nodes) and any(
            now_ms - (node.sampled_at_ms or 0) <= transit_ms(node) for node in nodes
        )


def has_worked(device: DeviceState, since_ms: int) -> bool:
    return (device.last_active_at_ms or 0) >= since_ms


def is_among(holding: Holding | HolderFacts, jobs: Collection[str]) -> bool:
    """No `jobs` means the whole workload."""
    return not jobs or holding.holder.name in jobs


def by_holder(held: Iterable[Held]) -> dict[str, list[Held]]:
    found: defaultdict[str, list[Held]] = defaultdict(list)
    for each in held:
        found[each.holding.holder.name].append(each)
    return dict(sorted(found.items(), key=lambda item: (len(item[0]), item[0])))


def failed(workload: Workload, error: UserError) -> Veto:
    return Veto("slurm" if is_job(workload) else "kubernetes", str(error))


def pending(pod: str) -> Veto:
    return Veto("pending", f"Pod {pod} is Pending, and the others may be waiting for it.")


def not_opted_in(pod: str) -> Veto:
    return Veto("not_opted_in", f"Neither pod {pod} nor its owner has gpuwarden.io/reapable=true.")


def reverted(workload: Workload, by: str) -> Veto:
    return Veto(
        "reverted",
        f"The last reclaim was reverted by {by}, so gpuwarden has stopped trying. To let it try "
        f"again, run: gpuwarden reclaim snooze {workload.key} --hours 0",
    )


def unsampled(holder: Holder, asked: int, seen: int) -> Veto:
    return Veto(
        "no_sample", f"{named(holder)} has {counted(asked, 'GPU')}, and samples show {seen}."
    )


def named(holder: Holder) -> str:
    return f"{holder.kind.capitalize()} {holder.name}"
