"""Node facts and job outcomes, from Slurm's records."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

from gpuwarden_common.kubernetes.pods import GPU_RESOURCE, MIG_PREFIX
from gpuwarden_common.slurm import gres
from gpuwarden_common.slurm.records import SlurmJob, SlurmNode, names_in
from gpuwarden_common.text import bounded
from gpuwarden_schemas import HolderFacts, JobOutcome, NodeFacts
from gpuwarden_schemas.facts import JobResult

_CORDONING: Final = frozenset(
    {"DOWN", "DRAIN", "DRAINED", "DRAINING", "FAIL", "FAILING", "FUTURE", "INVAL", "INVALID_REG"}
    | {"MAINT", "MAINTENANCE", "REBOOT", "REBOOT_ISSUED", "REBOOT_REQUESTED"}
    | {"POWER", "POWER_DOWN", "POWERED_DOWN", "POWERING_DOWN", "POWER_UP", "POWERING_UP"}
    | set("~#!%$@^")
)
_BY_HAND: Final = ("DRAIN", "MAINT", "REBOOT", "$", "@", "^")
_AUTOMATIC_REASON: Final = re.compile(
    r"\[slurm@|^(Kill task failed|Prolog error|Epilog error|gres/|NHC|Low )"
)
_UNHEALTHY: Final = frozenset({"DOWN", "NOT_RESPONDING", "UNKNOWN", "*"})
# A time limit ends most interactive sessions by design, so it is not held against their owners.
_RESULTS: Final[dict[str, JobResult]] = {
    "COMPLETED": "succeeded",
    "FAILED": "failed",
    "NODE_FAIL": "failed",
    "BOOT_FAIL": "failed",
    "OUT_OF_MEMORY": "out_of_memory",
    "CANCELLED": "cancelled",
    "PREEMPTED": "cancelled",
    "TIMEOUT": "cancelled",
    "DEADLINE": "cancelled",
}
_MIG_PROFILE = re.compile(r"\d+g\.\d+gb")
_HOLDERS_MAX = 1024


def resource_of(entry: gres.Gres) -> str:
    profile = _MIG_PROFILE.search(entry.type)
    return bounded(MIG_PREFIX + profile[0]) if profile else GPU_RESOURCE


def label(kind: str, name: str) -> str:
    return bounded(f"{kind}/{name}")


def node_facts(
    cluster: str, node: SlurmNode, jobs: Iterable[SlurmJob], price: float | None
) -> NodeFacts:
    """Return the facts with `at_ms` at 0, so that they can be compared with the last."""
    allocatable = _resources(node.gres)
    keys = [
        *(label("partition", name) for name in node.partitions),
        *(label("feature", name) for name in node.features),
        *(label("gres", entry.type.lower()) for entry in gres.gpus(node.gres) if entry.type),
    ]
    holders = [
        HolderFacts(
            holder=job.holder,
            workload=job.workload,
            team=job.holder.namespace,
            reapable=job.facts.opt_in is True,
            requests=_resources(job.gres_by_node[node.name]),
            slurm=job.facts,
        )
        for job in sorted(jobs, key=lambda job: job.id)[:_HOLDERS_MAX]
    ]
    return NodeFacts(
        cluster=cluster,
        node=node.name,
        at_ms=0,
        scheduler="slurm",
        cordoned=bool(node.states & _CORDONING),
        cordoned_by=_cordoned_by(node),
        ready=not node.states & _UNHEALTHY,
        price_usd_per_hour=price,
        price_source="file" if price else "",
        physical_gpus=node.gpu_count if set(allocatable) == {GPU_RESOURCE} else None,
        allocatable=allocatable,
        labels=dict.fromkeys(keys, "true"),
        holders=tuple(holders),
    )


def outcomes(cluster: str, job: SlurmJob) -> Iterator[JobOutcome]:
    """Yield one for each node of a GPU job that has ended."""
    result, ended_at_ms = _RESULTS.get(job["JobState"]), job.time_ms("EndTime")
    if result and ended_at_ms and job.uses_gpus:
        for node in names_in(job["NodeList"]):
            yield JobOutcome(
                cluster=cluster,
                node=node,
                ended_at_ms=ended_at_ms,
                holder=job.holder,
                workload=job.workload,
                result=result,
                team=job.holder.namespace,
            )


def _cordoned_by(node: SlurmNode) -> str:
    if node.drained_by_gpuwarden:
        return "gpuwarden"
    by_hand = any(state.startswith(_BY_HAND) for state in node.states)
    automatic = not by_hand or _AUTOMATIC_REASON.search(node.reason)
    return "automation" if automatic and node.states & _CORDONING else ""


def _resources(text: str) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for entry in gres.gpus(text):
        counts[resource_of(entry)] += entry.amount
    return dict(counts)
