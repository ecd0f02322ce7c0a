"""The vetoes that only Slurm has. They are checked on the facts, and again on the live job."""

from collections.abc import Iterator

from gpuwarden_common.slurm.records import OPT_IN
from gpuwarden_schemas import Holder, SlurmFacts, Workload
from gpuwarden_sinks.reclaim.models import Veto
from gpuwarden_sinks.reclaim.settings import ReclaimSettings

ANOTHER_RUN = Veto("replaced", "Its job id no longer means the run that was found idle.")


def is_job(workload: Workload) -> bool:
    return workload.kind == "SlurmJob" and not workload.api_version


def job_vetoes(job: Holder, facts: SlurmFacts | None, settings: ReclaimSettings) -> Iterator[Veto]:
    if facts is None:
        yield Veto("unconfirmed", f"The cluster agent has not described job {job.name}.")
        facts = SlurmFacts()
    if facts.heterogeneous:
        yield Veto("heterogeneous", "It is a heterogeneous job, and so is never cancelled.")
    if facts.requeued:
        yield Veto("replaced", f"Job {job.name} has been requeued, and so is never cancelled.")
    listed = (
        facts.partition in settings.slurm_partitions or job.namespace in settings.slurm_accounts
    )
    if facts.opt_in is False:
        yield Veto("not_opted_in", f"Job {job.name} has opted out in its comment.")
    elif not (facts.opt_in or listed):
        yield Veto(
            "not_opted_in",
            f"Job {job.name} is not in reclaim.slurm_partitions or reclaim.slurm_accounts, "
            f"and its comment lacks {OPT_IN}=true.",
        )
