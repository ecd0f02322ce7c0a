"""Whether a node's state is recent enough to act on."""

from gpuwarden_common.limits import HEARTBEAT_MS, PROMETHEUS_SOURCE
from gpuwarden_schemas import NodeState

TRANSIT_MS = 15_000
"""The minimum time allowed for a sample to pass through the worker to the server."""
_SCRAPE_DELAY_MS = 30_000
"""What is allowed on top of that for a scrape to be stored in Prometheus, and read from it."""


def is_fresh(node: NodeState, now_ms: int) -> bool:
    age_ms = now_ms - (node.sampled_at_ms or 0)
    return not node.silent and age_ms <= HEARTBEAT_MS + transit_ms(node)


def transit_ms(node: NodeState) -> int:
    delay_ms = _SCRAPE_DELAY_MS if node.source == PROMETHEUS_SOURCE else 0
    return max(TRANSIT_MS, 2 * (node.interval_ms or 0)) + delay_ms
