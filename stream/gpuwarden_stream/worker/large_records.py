"""Makes the records of a node with very many holders fit into Kafka.

Kafka's limit applies after compression, which every client undoes. That is enough for real names.
"""

import zlib
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_schemas import NodeState, NodeUsage, Usage, encode

UNCOMPRESSED_BYTES_MAX: Final = 16 << 20


def fits(value: bytes) -> bool:
    if len(value) <= MESSAGE_BYTES_MAX:
        return True
    # The producer compresses harder than this.
    return len(value) < UNCOMPRESSED_BYTES_MAX and len(zlib.compress(value, 1)) <= MESSAGE_BYTES_MAX


def usage_values(usage: Usage) -> list[bytes]:
    """Deal the rows out to shorter spans if need be, because a span is counted only once."""
    value = encode(usage)
    if fits(value) or not isinstance(usage, NodeUsage) or usage.to_ms - usage.from_ms < 2:
        return [value]
    middle_ms, half = (usage.from_ms + usage.to_ms) // 2, len(usage.holdings) // 2
    without_errors = tuple(replace(gpu, new_pcie_replays=None, xids=()) for gpu in usage.gpus)
    first = replace(usage, to_ms=middle_ms, holdings=usage.holdings[:half], gpus=without_errors)
    second = replace(usage, from_ms=middle_ms, holdings=usage.holdings[half:])
    return [value] if not half else usage_values(first) + usage_values(second)


def state_value(state: NodeState) -> bytes:
    """List fewer holders if need be. The list then counts as stale, so nothing is reclaimed."""
    value = encode(state)
    if fits(value):
        return value
    if state.facts is not None and state.facts.holders:
        state = replace(state, facts=replace(state.facts, holders=()))
    elif (most := max((len(device.holdings) for device in state.devices), default=0)) > 1:
        devices = (replace(d, holdings=d.holdings[: most // 2]) for d in state.devices)
        state = replace(state, devices=tuple(devices))
    elif state.facts is not None:
        state = replace(state, facts=None)
    else:
        return value
    stale = tuple(replace(device, holders_stale=True) for device in state.devices)
    return state_value(replace(state, devices=stale))
