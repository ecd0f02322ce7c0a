"""Names the GPU or node at which a hung job stopped first, if one stands out."""

from collections.abc import Sequence
from itertools import pairwise

from gpuwarden_common.text import counted, duration
from gpuwarden_sinks.fleet.workloads import Held


def where_it_began(job: Sequence[Held]) -> str:
    """Return a sentence about a workload, or nothing if it does not hang.

    It reads devices, not findings, because the rank that died may alert before the others do.
    """
    idle = [held for held in job if held.device.verdict == "idle"]
    spinning = [held for held in job if held.device.verdict == "stalled"]
    if not spinning or len(idle) + len(spinning) < len(job):
        return ""
    hangs = f"The job hangs on {counted(len(job), 'GPU')}, and"
    interval_ms = max(held.node.interval_ms or 0 for held in job)
    stops = [(at_ms, held) for held in job if (at_ms := held.device.stopped_since_ms) is not None]
    stops.sort(key=lambda stop: stop[0])
    for count, ((at_ms, _), (next_ms, _)) in enumerate(pairwise(stops), 1):
        # Nodes are sampled at different moments, so a shorter lead proves nothing.
        if next_ms - at_ms > 2 * interval_ms:
            if place := _place([held for _, held in stops[:count]], job):
                lead = duration(next_ms - at_ms)
                return f"{hangs} {place} stopped first, {lead} before the rest."
            break
    # The rank that died falls quiet, and the others spin while they wait for it.
    place = _place(idle, job)
    return place and f"{hangs} {place} is idle while the rest wait, so look there first."


def _place(some: Sequence[Held], job: Sequence[Held]) -> str:
    """Name the one GPU or node that these few devices are on."""
    if len({held.node.node for held in some}) != 1 or 2 * len(some) > len(job):
        return ""
    node, device, _ = some[0]
    if len(some) == 1:
        return f"GPU {device.uuid if device.index is None else device.index} on {node.node}"
    return f"node {node.node}" if any(held.node.node != node.node for held in job) else ""
