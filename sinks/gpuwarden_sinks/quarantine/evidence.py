"""What the fleet view says about a node's faults and victims. No I/O."""

from gpuwarden_schemas import Holder, Incident, NodeState
from gpuwarden_sinks.actions.freshness import TRANSIT_MS, is_fresh
from gpuwarden_sinks.fleet.incident_index import device_name
from gpuwarden_sinks.fleet.view import Fleet


def live_state(fleet: Fleet, key: str) -> NodeState | None:
    """Return a node's state, unless it is old, replayed, or dated ahead of this server."""
    node, now_ms = fleet.nodes.get(key), fleet.now_ms()
    if not (node and fleet.caught_up and is_fresh(node, now_ms)) or node.replayed:
        return None
    return node if node.devices and (node.sampled_at_ms or 0) <= now_ms + TRANSIT_MS else None


def fault_of(node: NodeState | None) -> str:
    """Return which GPUs are CRIT and why, such as `GPU 3 is CRIT (xid_79)`, or "" if none is."""
    faults = {
        f"GPU {device.uuid if device.index is None else device.index} is CRIT "
        f"({', '.join(device.health_codes)})": None
        for device in (node.devices if node else ())
        if device.health == "CRIT"
    }
    return ", ".join(faults)[:500]


def victim_pods(node: NodeState, incident: Incident) -> list[Holder]:
    """Return the node's pods that the fault has stopped, without those that work on another GPU."""
    stopped: dict[Holder, set[str]] = {}
    for victim in incident.victims:
        holder = victim.holder
        if (
            victim.node == node.node
            and victim.to_ms is None
            and holder.kind == "pod"
            and holder.uid
        ):
            stopped.setdefault(holder, set()).update(victim.devices)
    return [pod for pod, devices in stopped.items() if _has_stopped(node, pod, devices)]


def _has_stopped(node: NodeState, pod: Holder, victims: set[str]) -> bool:
    held = [d for d in node.devices if any(each.holder.uid == pod.uid for each in d.holdings)]
    return bool(held) and all(
        not device.holders_stale
        and (device_name(device.uuid, device.instance) in victims or device.verdict == "idle")
        for device in held
    )
