"""Names the GPU or node at which a hung job stopped first, if one stands out."""

from collections.abc import Sequence
from itertools import pairwise

from gpuwarden_common.text import duration
from gpuwarden_schemas import Finding
from gpuwarden_sinks.fleet.view import Fleet


def where_it_began(fleet: Fleet, findings: Sequence[Finding]) -> str:
    """Return a sentence about one workload's findings, or nothing."""
    hung = [finding for finding in findings if finding.kind in ("stalled", "idle")]
    idle = [finding for finding in hung if finding.kind == "idle"]
    if len(hung) == len(idle):
        return ""
    stops, interval_ms = [], 0
    for finding in hung:
        if node := fleet.nodes.get(f"{finding.cluster}/{finding.node}"):
            interval_ms = max(interval_ms, node.interval_ms or 0)
            stops += [
                (device.stopped_since_ms, finding)
                for device in node.devices
                if (device.uuid, device.instance) == (finding.uuid, finding.instance)
                if device.stopped_since_ms is not None
            ]
    stops.sort(key=lambda stop: stop[0])
    for count, ((at_ms, _), (next_ms, _)) in enumerate(pairwise(stops), 1):
        # Nodes are sampled at different moments, so a shorter lead proves nothing.
        if next_ms - at_ms > 2 * interval_ms:
            if place := _place([finding for _, finding in stops[:count]], hung):
                return f"{place} stopped first, {duration(next_ms - at_ms)} before the rest."
            break
    # The rank that died falls quiet, and the others spin while they wait for it.
    place = _place(idle, hung)
    return place and f"{place} is idle while the rest wait, so look there first."


def _place(some: Sequence[Finding], all_: Sequence[Finding]) -> str:
    """Name the one GPU or node that these few findings are on."""
    if len({finding.node for finding in some}) != 1 or 2 * len(some) > len(all_):
        return ""
    first = some[0]
    if len(some) == 1:
        return f"GPU {first.uuid if first.index is None else first.index} on {first.node}"
    return f"Node {first.node}" if any(other.node != first.node for other in all_) else ""
