"""One line of advice for a job. What hardware did is never put down to the job's owner."""

from collections.abc import Sequence
from typing import Final

from gpuwarden_common.text import counted, percent
from gpuwarden_common.waste import HARDWARE, NEVER_USED, WASTE_CAUSES
from gpuwarden_sinks.history.insights.jobs import MEMORY_FULL_SHARE
from gpuwarden_sinks.history.scope import Row

_WASTE_FROM_SHARE: Final = 0.1
_UNUSED_BELOW_RATIO: Final = 0.05
_LOW_BELOW_RATIO: Final = 0.3


def advice(job: Row, devices: Sequence[Row]) -> str:
    """`job` has the sums of SPEND, its `result`, and any `incident` that named its workload."""
    shares = {c: (job[f"waste_{c}_gpu_ms"] or 0) / (job["gpu_ms"] or 1) for c in WASTE_CAUSES}
    faulty = job["incident"] or shares[HARDWARE] or any(d["critical"] for d in devices)
    own = _about_waste(shares, devices)
    if job["result"] == "out_of_memory":
        return "It ran out of host memory, not GPU memory. Request more memory for it."
    if faulty and (job["result"] != "succeeded" or not own):
        see = f"gpuwarden incidents {job['incident']}" if job["incident"] else "gpuwarden diag"
        again = "" if job["result"] == "succeeded" else " If it did not finish, run it again."
        return f"A hardware fault affected it, which is not its owner's doing. See `{see}`.{again}"
    if job["result"] == "failed":
        if any(_filled_memory(device) for device in devices):
            return (
                "It failed after filling a GPU's memory. Use smaller batches, activation "
                "checkpointing, or a GPU with more memory."
            )
        return f"It failed, and no hardware fault was recorded, so read its log. {own}".strip()
    return own or _about_activity(devices)


def _about_waste(shares: dict[str, float], devices: Sequence[Row]) -> str:
    unused = sum(_was_unused(device) for device in devices)
    if unused and unused == len(devices):
        return "It never used its GPUs. Check that the program finds CUDA, or request no GPU."
    if unused:
        return (
            f"It never used {unused:,} of its {counted(len(devices), 'GPU')}. "
            "Request fewer, or spread the work over all of them."
        )
    idle, stalled = shares["idle"] + shares[NEVER_USED], shares["stalled"]
    if stalled >= max(idle, _WASTE_FROM_SHARE):
        return (
            f"It was stalled for {percent(stalled)} of its GPU time. "
            "Set a timeout on collective operations, so that a hang ends the job."
        )
    if idle >= _WASTE_FROM_SHARE:
        return (
            f"It was idle for {percent(idle)} of its GPU time. "
            "Release GPUs when the work is done, and run steps that need none in another job."
        )
    return ""


def _about_activity(devices: Sequence[Row]) -> str:
    known = [d["activity_ratio"] for d in devices if d["activity_ratio"] is not None]
    if not known or not any(device["busy_ms"] for device in devices):
        return "There are too few readings to judge how it used its GPUs."
    if (activity := sum(known) / len(known)) < _LOW_BELOW_RATIO:
        return (
            f"Its GPUs were only {percent(activity)} active. "
            "Check whether it waits for data, or try a smaller or shared GPU."
        )
    return "It kept its GPUs busy. There is nothing to change."


def _was_unused(device: Row) -> bool:
    peak = device["activity_peak_ratio"]
    wasted = device["waste_idle_gpu_ms"] or device[f"waste_{NEVER_USED}_gpu_ms"]
    return bool(wasted and not device["busy_ms"] and (peak or 0) < _UNUSED_BELOW_RATIO)


def _filled_memory(device: Row) -> bool:
    total_mib = device["memory_total_mib"]
    return bool(total_mib and (device["memory_peak_mib"] or 0) >= MEMORY_FULL_SHARE * total_mib)
