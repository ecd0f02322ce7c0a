"""Prints the jobs that `explain` found in history."""

from typing import Final

from gpuwarden_cli.output.fleet import gpu_name
from gpuwarden_cli.output.terminal import print_table, say, say_more
from gpuwarden_common.text import cents, counted, duration, hours, moment, percent, workload_label
from gpuwarden_sinks.history.jobs.models import JobDevice, PastJob, PastJobs
from gpuwarden_sinks.history.models import Spend

_RESULTS: Final = {
    "succeeded": "succeeded",
    "failed": "failed",
    "out_of_memory": "ran out of memory",
    "cancelled": "was cancelled",
    None: "ended with no recorded outcome",
}


def print_jobs(found: PastJobs) -> None:
    """Print the latest job in full, and a line for each if there are several."""
    _print_job(found.jobs[0])
    if found.count > 1:
        rows = (
            (
                job.holder.name,
                moment(job.ended_at_ms),
                job.result and job.result.replace("_", " "),
                None if job.duration_ms is None else duration(job.duration_ms),
                cents(job.total.cost_usd) if job.devices else None,
                cents(job.total.waste_cost_usd) if job.devices else None,
            )
            for job in found.jobs
        )
        columns = ("Name", "Ended", "Result", ">Duration", ">Cost", ">Waste")
        print_table(f"{counted(found.count, 'job')} of that name", columns, rows)
        say_more(found.omitted, "see the workload's page on the dashboard")
        say(f"All together: {_spent(found.total)}")


def _print_job(job: PastJob) -> None:
    holder = job.holder
    result = "still held GPUs when history last saw it" if job.running else _RESULTS[job.result]
    say(f"{holder.kind.capitalize()} {holder.name} {result}, at {moment(job.ended_at_ms)}", "bold")
    owners = {"name": holder.job_name, "user": holder.user, "team": job.team}
    who = "".join(f", {what} {name}" for what, name in owners.items() if name)
    say(f"{workload_label(job.workload)} in cluster {job.cluster}{who}.")
    if job.duration_ms is not None:
        held = counted(len(job.devices) + job.devices_omitted, "GPU")
        say(f"It held {held} for {duration(job.duration_ms)}: {_spent(job.total)}")
        columns = ("GPU", "Model", ">Mean activity", ">Peak memory")
        print_table("Devices", columns, map(_device_cells, job.devices))
        say_more(job.devices_omitted, "`gpuwarden export` has them all")
        say()
    if job.partial:
        say("Its last few minutes are not in history yet.", "yellow")
    say(job.advice)


def _spent(total: Spend) -> str:
    def amount(cost_usd: float | None, gpu_hours: float) -> str:
        return f"{hours(gpu_hours)} unpriced GPU-hours" if cost_usd is None else cents(cost_usd)

    causes = ", ".join(
        f"{amount(each.cost_usd, each.gpu_hours)} {cause.replace('_', ' ')}"
        for cause, each in total.waste_by_cause.items()
        if each.gpu_hours
    )
    waste = f"{amount(total.waste_cost_usd, total.waste_gpu_hours)} was wasted ({causes})"
    bound = "at least " if total.cost_usd is not None and total.unpriced_gpu_hours else ""
    spent = amount(total.cost_usd, total.gpu_hours)
    return f"{bound}{spent}, of which {waste if causes else 'nothing was wasted'}."


def _device_cells(device: JobDevice) -> tuple[str | None, ...]:
    mig = "" if device.instance is None else f" MIG {device.instance}"
    sizes_mib = device.memory_peak_mib, device.memory_total_mib
    memory = " of ".join(f"{mib / 1024:,.1f} GiB" for mib in sizes_mib if mib is not None)
    return (
        gpu_name(device.node, device.index, device.uuid) + mig,
        device.model,
        percent(device.activity_ratio),
        None if device.memory_peak_mib is None else memory,
    )
