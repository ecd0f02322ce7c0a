"""Holders that the source itself names, as dcgm-exporter does in its labels."""

import time

from gpuwarden_agent.holders.claims import Claims, loads
from gpuwarden_agent.sources.base import NodeReading

# The exporter drops its labels both when its own call to the kubelet fails and when the node's last
# pod ends. Only time tells the two apart. Waiting forever would leave a dead pod holding the GPU.
GRACE_SECONDS = 90


class LabelHolders:
    def __init__(self, grace_seconds: float = GRACE_SECONDS) -> None:
        self._grace_seconds = grace_seconds
        self._named_at: float | None = None

    def claims(self, reading: NodeReading) -> Claims | None:
        """Return None if the source has never named a holder."""
        claims = Claims()
        for device, load in loads(reading):
            if load.holders is None:
                claims.doubtful.add(device)
            elif load.holders:
                claims.held[device] = set(load.holders)
        if claims.held:
            self._named_at = time.monotonic()
        elif self._named_at is None:
            return None
        elif time.monotonic() - self._named_at >= self._grace_seconds:
            claims.doubtful.clear()
        return claims
