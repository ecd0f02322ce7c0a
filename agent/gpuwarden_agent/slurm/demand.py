"""The GPU requests of pending Slurm jobs.

Where a job could be placed in several ways, the easiest is reported. Understating a request can
only withhold a `stranded` finding, and never causes a false one.
"""

import re
from collections.abc import Iterable

from gpuwarden_agent.slurm.facts import label, resource_of
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_common.slurm import gres
from gpuwarden_common.slurm.records import SlurmJob, names_in
from gpuwarden_schemas import Demand, PendingRequest, Requirement, encode

# The last three stand in for Resources whenever some node of the partition is out of service.
_WAITS_FOR_RESOURCES = re.compile(
    r"Resources$|Priority$|Nodes_required_for_job|ReqNodeNotAvail,_+(UnavailableNodes|May_be)"
)
_DEMAND_BYTES_MAX = MESSAGE_BYTES_MAX * 9 // 10
_TERMS_MAX = 64


def demand(cluster: str, jobs: Iterable[SlurmJob], at_ms: int) -> Demand:
    requests = sorted(filter(None, map(_request, jobs)), key=lambda request: request.since_ms)
    kept, room = [], _DEMAND_BYTES_MAX
    for request in requests:
        if (size := len(encode(request)) + 1) <= room:
            kept.append(request)
            room -= size
    omitted = len(requests) - len(kept)
    return Demand(cluster=cluster, at_ms=at_ms, requests=tuple(kept), omitted=omitted)


def _request(job: SlurmJob) -> PendingRequest | None:
    if job["JobState"] != "PENDING" or not _WAITS_FOR_RESOURCES.match(job["Reason"]):
        return None
    since_ms = job.time_ms("EligibleTime") or job.time_ms("SubmitTime")
    if since_ms is None or not (shape := _shape(job)):
        return None
    wanted, count, nodes = shape
    return PendingRequest(
        holder=job.holder,
        workload=job.workload,
        since_ms=since_ms,
        resource=resource_of(wanted),
        count=count,
        nodes=nodes,
        node_terms=_terms(job, wanted, nodes),
    )


def _shape(job: SlurmJob) -> tuple[gres.Gres, int, int] | None:
    """Return the kind of GPU, how many on each node, and on how many nodes."""
    least, _, most = job["NumNodes"].partition("-")
    nodes = _positive(least)
    asked = {
        scope: next(iter(gres.gpus(job[f"TresPer{scope}"])), None)
        for scope in ("Node", "Socket", "Task", "Job")
    }
    if not (named := [entry for entry in asked.values() if entry]):
        return None
    # Without a fixed number of nodes, Slurm may spread a job's or its tasks' GPUs over any.
    fixed = most == least
    counts = [entry.amount for scope, entry in asked.items() if entry and scope != "Job"]
    if fixed and (task := asked["Task"]):
        counts.append(task.amount * (_positive(job["NumTasks"]) // nodes))
    if fixed and (whole := asked["Job"]):
        counts.append(whole.amount // nodes)
    return max(named, key=lambda entry: bool(entry.type)), max([1, *counts]), nodes


def _terms(job: SlurmJob, wanted: gres.Gres, nodes: int) -> tuple[tuple[Requirement, ...], ...]:
    always = [_has("gres", wanted.type.lower())] if wanted.type else []
    # A list shorter than the job names only some of its nodes.
    if len(required := names_in(job["ReqNodeList"])) >= nodes:
        always.append(Requirement(key="metadata.name", operator="In", values=tuple(required)))
    if excluded := names_in(job["ExcNodeList"]):
        always.append(Requirement(key="metadata.name", operator="NotIn", values=tuple(excluded)))
    return tuple(
        (_has("partition", partition), *(_has("feature", name) for name in features), *always)
        for partition in job["Partition"].split(",")
        for features in _feature_sets(job["Features"])
    )


def _feature_sets(constraint: str) -> list[list[str]]:
    """Return the ways to meet `a&b`, `a|b` or `[a|b]`. Any richer constraint is left out."""
    if re.fullmatch(r"[\w.:-]+([&,][\w.:-]+)*", constraint):
        return [re.split(r"[&,]", constraint)[:_TERMS_MAX]]
    choices = constraint.removeprefix("[").removesuffix("]").split("|")
    if len(choices) <= _TERMS_MAX and all(re.fullmatch(r"[\w.:-]+", name) for name in choices):
        return [[name] for name in choices]
    return [[]]


def _has(kind: str, name: str) -> Requirement:
    return Requirement(key=label(kind, name), operator="Exists")


def _positive(text: str) -> int:
    return max(int(text), 1) if re.fullmatch(r"[0-9]{1,9}", text) else 1
