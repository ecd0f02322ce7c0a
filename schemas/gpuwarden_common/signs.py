"""What the agent and the engine must agree on, so that no news waits in an agent's batch."""

import zlib
from typing import Final

from gpuwarden_common.limits import HEARTBEAT_MS

WORK_FROM_RATIO: Final = 0.01
"""A reading this high is work, and stops a reclaim. Counters of an unused GPU hover just over 0."""
STOPPED_AFTER_MS: Final = 60_000
"""A device that has worked has stopped once it has done no real work for this long."""

HARDWARE_SLOWDOWN, HARDWARE_THERMAL, POWER_BRAKE = 0x8, 0x40, 0x80
THERMAL_THROTTLING: Final = 0x20 | HARDWARE_THERMAL
SLOWDOWNS: Final = HARDWARE_SLOWDOWN | POWER_BRAKE | THERMAL_THROTTLING
"""The bits of `throttle_reasons` that concern health."""


def phase_ms(node_key: str) -> int:
    """Return how long after the clock's minute a node's own ends. This spreads a fleet's load."""
    return zlib.crc32(node_key.encode()) % HEARTBEAT_MS


def ends_minute(node_key: str, before_ms: int, at_ms: int) -> bool:
    """Whether a node's own minute has ended between two of its samples."""
    return (at_ms - phase_ms(node_key)) % HEARTBEAT_MS < at_ms - before_ms
