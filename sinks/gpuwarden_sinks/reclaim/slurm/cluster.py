"""Warns a job's user, and cancels the job."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from gpuwarden_common.errors import UserError
from gpuwarden_common.shell import ShellError
from gpuwarden_common.slurm import gres
from gpuwarden_common.slurm.client import Slurm, for_user
from gpuwarden_common.slurm.records import SlurmJob, names_in
from gpuwarden_schemas import Workload
from gpuwarden_sinks.actions.freshness import TRANSIT_MS
from gpuwarden_sinks.actions.notifier import Notifier
from gpuwarden_sinks.fleet.workloads import Held
from gpuwarden_sinks.reclaim.cluster import Preflight, Restart
from gpuwarden_sinks.reclaim.judgement import Judgement, by_holder, unsampled
from gpuwarden_sinks.reclaim.models import Reclaim, Veto
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.slurm.vetoes import ANOTHER_RUN, job_vetoes
from gpuwarden_sinks.reclaim.snoozes import Snoozes
from gpuwarden_sinks.reclaim.store import JobRun, ReclaimRecord
from gpuwarden_sinks.server.service import ServerContext

NO_RIGHTS = (
    "This user may not cancel other users' jobs. Run the server as SlurmUser, "
    "or give its user AdminLevel=Operator with sacctmgr."
)
_CANCEL_ARRIVES_MS = 120_000
"""How late a cancel may reach Slurm. An scancel outlives a server that is killed."""
# Slurm shows a cancelled job as COMPLETING until its processes have ended.
_CANCELLED = ("CANCELLED", "COMPLETING")


class SlurmCluster:
    """See `Cluster` for what each call promises."""

    def __init__(
        self, server: ServerContext, settings: ReclaimSettings, slurm: Slurm, notifier: Notifier
    ) -> None:
        self._name = server.cluster
        self._now_ms = server.fleet.now_ms
        self._settings = settings
        self._slurm = slurm
        self._notifier = notifier
        # A job has no annotations, so the server's table of snoozes is the only record of them.
        self._snoozes = Snoozes(server.store, self._now_ms)

    async def preflight(self, judgement: Judgement, leaving: Collection[str]) -> Preflight:
        workload = judgement.workload
        if snooze := self._snoozes.get(workload.key):
            return Preflight(workload, [Veto("snoozed", snooze.reason)])
        if reason := self._notifier.why_unreachable(self._name, workload):
            return Preflight(workload, [Veto("unwarned", f"Its user cannot be warned. {reason}")])
        if not await for_user(self._slurm.is_operator()):
            raise UserError(NO_RIGHTS)
        live = await self._read(workload)
        vetoes: list[Veto] = []
        runs: list[JobRun] = []
        for id_, held in by_holder(judgement.held).items():
            # A job's name or comment can imitate a second record.
            if len(live[id_]) != 1:
                vetoes.append(Veto("changing", f"Slurm does not list job {id_} exactly once."))
            else:
                vetoes += self._vetoes(live[id_][0], held)
                runs.append(_run(live[id_][0]))
        return Preflight(workload, vetoes, jobs=tuple(runs))

    async def warn(self, preflight: Preflight, record: ReclaimRecord) -> None:
        try:
            await self._notifier.warn(self._name, preflight.workload, record.warning)
        except UserError as error:
            raise UserError(f"Its user has not been warned. {error}") from error

    async def remove_warning(self, workload: Workload, text: str) -> None:
        """A message that was sent cannot be taken back."""

    async def stop(self, preflight: Preflight, reclaim_id: str) -> None:
        await for_user(self._slurm.cancel(*(job.exact_id for job in preflight.jobs)))
        if not _cancelled(preflight.jobs, await self._read(preflight.workload)):
            raise UserError("scancel had no effect. Check the job, and this user's rights.")

    async def was_stopped(self, reclaim: ReclaimRecord) -> bool:
        sent_at_ms = reclaim.reclaimed_at_ms or 0
        live = await self._read(reclaim.workload)
        ended = _cancelled(reclaim.jobs, live)
        if forgotten := {id_ for id_ in reclaim.job_ids if not live[id_]}:
            try:
                past = await self._slurm.ended_jobs(max(0, self._now_ms() - sent_at_ms) / 1000 + 60)
            except ShellError:
                # Without accounting, all that is known is that it was running, and is now gone.
                return True
            ended += (job for job in past if job.id in forgotten and job["JobState"] in _CANCELLED)
        if any((job.time_ms("EndTime") or 0) <= sent_at_ms + _CANCEL_ARRIVES_MS for job in ended):
            return True
        if self._now_ms() < sent_at_ms + _CANCEL_ARRIVES_MS:
            raise UserError(f"Waiting to see whether Slurm cancels job {reclaim.workload.name}.")
        return False

    async def find_restart(self, reclaim: Reclaim) -> Restart | None:
        return None

    async def undo(self, workload: Workload, snooze_until_ms: int) -> str:
        raise UserError(
            "There is no undo for a cancelled Slurm job. Its user must submit it again."
        )

    async def snooze(self, workload: Workload, until_ms: int | None) -> None:
        self._snoozes.set(workload, until_ms)

    async def record_event(self, workload: Workload, reason: str, text: str) -> None:
        """Slurm has no Events. The log says the same."""

    async def _read(self, workload: Workload) -> defaultdict[str, list[SlurmJob]]:
        """Return the records of a job, or of all tasks of an array, by their ids."""
        found: defaultdict[str, list[SlurmJob]] = defaultdict(list)
        if workload.name.isdecimal():
            for job in await for_user(self._slurm.jobs(workload.name)):
                found[job.id].append(job)
        return found

    def _vetoes(self, job: SlurmJob, held: list[Held]) -> Iterator[Veto]:
        holding = held[0].holding
        yield from job_vetoes(job.holder, job.facts, self._settings)
        if job["JobState"] != "RUNNING":
            yield Veto("changing", f"Job {job.exact_id} is not running.")
        idle_from_ms = min(each.device.verdict_since_ms for each in held)
        started_at_ms = job.time_ms("StartTime")
        same = (job.workload, job.holder.user) == (holding.workload, holding.holder.user)
        if not (same and started_at_ms and started_at_ms <= idle_from_ms + TRANSIT_MS):
            yield ANOTHER_RUN
        nodes = names_in(job["NodeList"])
        if any(each.node.node not in nodes for each in held):
            yield ANOTHER_RUN
        for node in nodes:
            given = sum(entry.amount for entry in gres.gpus(job.gres_by_node.get(node, "")))
            if not (seen := sum(each.node.node == node for each in held)):
                yield Veto("no_sample", f"Job {job.id} also runs on {node}, where it is not seen.")
            elif seen < given:
                yield unsampled(job.holder, given, seen)


def _run(job: SlurmJob) -> JobRun:
    return JobRun(job.id, job.exact_id, job.time_ms("StartTime"))


def _cancelled(runs: Sequence[JobRun], live: defaultdict[str, list[SlurmJob]]) -> list[SlurmJob]:
    same = (job for run in runs for job in live[run.id] if _run(job) == run)
    return [job for job in same if job["JobState"] in _CANCELLED and not job.facts.requeued]
