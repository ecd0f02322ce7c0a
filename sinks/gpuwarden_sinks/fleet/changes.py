"""Tells a node's heartbeat, which has only new readings, from a state that changes something."""

from operator import attrgetter

from msgspec.structs import replace

from gpuwarden_schemas import NodeState

_STANDING = attrgetter(
    *("uuid", "instance", "profile", "model", "nvlink_island", "price_usd_per_hour"),
    *("verdict", "reason", "health", "holdings", "holders_stale"),
)


def is_heartbeat(old: NodeState, new: NodeState) -> bool:
    """Whether the node's facts, and each device's hardware, verdict, holders and health stand."""
    facts = replace(old.facts, at_ms=new.facts.at_ms) if old.facts and new.facts else old.facts
    return (
        old.silent == new.silent
        and (old.sampled_at_ms is None) == (new.sampled_at_ms is None)
        and facts == new.facts
        and list(map(_STANDING, old.devices)) == list(map(_STANDING, new.devices))
    )
