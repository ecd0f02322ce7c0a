"""What a workload's owners read about a reclaim, and the findings that carry it."""

import shlex
from collections.abc import Collection, Iterator, Sequence

from gpuwarden_common.findings import finding_id
from gpuwarden_common.kubernetes.pods import SNOOZE
from gpuwarden_common.slurm.records import OPT_IN
from gpuwarden_common.text import counted, dollars, duration, moment, rfc3339, workload_label
from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import Finding, Severity, Workload
from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.reclaim.judgement import Judgement, reverted
from gpuwarden_sinks.reclaim.models import Reclaim
from gpuwarden_sinks.reclaim.owners import is_bare_pod
from gpuwarden_sinks.reclaim.slurm.vetoes import is_job
from gpuwarden_sinks.reclaim.store import JobRun, ReclaimRecord

NOTICE_OPEN_MS = 3_600_000
"""How long the finding about a stop, undo or revert stays open."""
_JOBS_NAMED_MAX = 20


def warning(judgement: Judgement, jobs: Sequence[JobRun], due_at_ms: int, now_ms: int) -> str:
    """What matters most comes first, because an Event cuts the text at 1 KiB."""
    workload = judgement.workload
    idle_ms = now_ms - max(held.device.verdict_since_ms for held in judgement.held)
    held = f"{counted(judgement.gpus, 'GPU')} idle for over {duration(max(0, idle_ms))}"
    if jobs:
        return (
            f"gpuwarden will cancel {_jobs(jobs)} after {moment(due_at_ms)}. "
            f"Save your work: a cancel cannot be undone. It has held {held}{_price(judgement)}. "
            f"To keep it, use the GPUs, or run: {snooze_command(workload, due_at_ms)}"
        )
    verb = "evict" if is_bare_pod(workload) else "stop"
    return (
        f"gpuwarden will {verb} {workload_label(workload)} after {moment(due_at_ms)}. "
        "Save your work: an undo cannot bring back lost progress or an evicted pod. "
        f"It has held {held}{_price(judgement)}. "
        f"To keep it, use the GPUs, or run: {snooze_command(workload, due_at_ms + DAY_MS)}"
    )


def snooze_command(workload: Workload, until_ms: int) -> str:
    """Owners have no token, so it goes to their scheduler. A Slurm job opts out until it ends."""
    if is_job(workload):
        return f"scontrol update JobId={shlex.quote(workload.name)} Comment={OPT_IN}=false"
    kind = f"{workload.kind.lower()}.{workload.api_version.rpartition('/')[0]}".rstrip(".")
    target = shlex.join(["-n", workload.namespace, f"{kind}/{workload.name}"])
    return f"kubectl annotate --overwrite {target} {SNOOZE}={rfc3339(until_ms // 1000 * 1000)}"


def reclaimed(reclaim: ReclaimRecord) -> str:
    workload = reclaim.workload
    held = f"which held {counted(reclaim.gpus, 'GPU')} idle{_price(reclaim)}"
    if reclaim.jobs:
        return (
            f"Cancelled {_jobs(reclaim.jobs)}, {held}. This cannot be undone, so submit it again."
        )
    if is_bare_pod(workload):
        return f"Evicted {workload_label(workload)}, {held}. It has no owner to restore it."
    return (
        f"Stopped {workload_label(workload)}, {held}. "
        f"Unsaved progress is lost. To start it again, run: gpuwarden reclaim undo {workload.key}"
    )


def ended(reclaim: Reclaim) -> str:
    label, by = workload_label(reclaim.workload), reclaim.brought_back_by or "someone"
    if reclaim.phase == "undone":
        return f"The reclaim of {label} was undone, and it is snoozed."
    if reclaim.phase == "resumed":
        return f"{label} was started again by {by}."
    return f"{label} is running again. {reverted(reclaim.workload, by).reason}"


def tripped(cluster: str, breaker: Breaker) -> str:
    return (
        f"Reclaiming in cluster {cluster} has stopped: the breaker tripped after "
        f"{counted(len(breaker.stops), 'reclaim')}. Check them with `gpuwarden reclaim list`, "
        "then run `gpuwarden reclaim reset-breaker`."
    )


def findings(
    cluster: str, records: Collection[ReclaimRecord], breaker: Breaker, now_ms: int
) -> Iterator[Finding]:
    """Each phase is a finding of its own, so that receivers are notified of each."""
    in_doubt = any(r.phase == "stopping" and breaker.was_tripped_by(r.id) for r in records)
    if breaker.tripped_at_ms is not None and not in_doubt:
        yield _finding(cluster, "warning", breaker.tripped_at_ms, tripped(cluster, breaker))
    for record in records:
        if record.phase in ("announced", "stopping"):
            yield _finding(cluster, "notice", record.announced_at_ms, record.warning, record)
        elif record.phase in ("reclaimed", "undone", "reverted"):
            done = record.phase == "reclaimed"
            at_ms = (record.reclaimed_at_ms if done else record.ended_at_ms) or 0
            if now_ms - at_ms < NOTICE_OPEN_MS:
                summary = reclaimed(record) if done else ended(record)
                yield _finding(cluster, "notice", at_ms, summary, record)


def _finding(
    cluster: str, severity: Severity, at_ms: int, summary: str, record: ReclaimRecord | None = None
) -> Finding:
    subject = (record.id, record.in_progress or record.phase) if record else ()
    phase = ("announced" if record.in_progress else record.phase) if record else ""
    return Finding(
        id=finding_id("reclaim", at_ms, cluster, *subject),
        kind="reclaim",
        severity=severity,
        peak_severity=severity,
        summary=summary,
        cluster=cluster,
        since_ms=at_ms,
        opened_at_ms=at_ms,
        updated_at_ms=at_ms,
        workload=record.workload if record else None,
        team=record.team if record else "",
        cost_usd_per_hour=record.cost_usd_per_hour if record else None,
        reclaim_phase=phase,
    )


def _jobs(jobs: Sequence[JobRun]) -> str:
    ids = ", ".join(job.exact_id for job in jobs[:_JOBS_NAMED_MAX])
    more = len(jobs) - _JOBS_NAMED_MAX
    return f"Slurm job {ids} and {counted(more, 'more task')}" if more > 0 else f"Slurm job {ids}"


def _price(held: Judgement | Reclaim) -> str:
    if held.cost_usd_per_hour is None:
        return " (unpriced)"
    hourly = f"{dollars(held.cost_usd_per_hour)} an hour"
    if held.unpriced_gpus:
        return f", costing at least {hourly} ({counted(held.unpriced_gpus, 'GPU')} unpriced)"
    return f" at {hourly}"
