"""Pods that the extender has just placed, and that no facts show yet.

The scheduler places a hundred pods a second, and facts take a second or two to come back.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

_ASSUMED_MS = 30_000
_ASSUMED_MAX = 4096


class GpuPod(Struct, frozen=True, kw_only=True, gc=False):
    """A pod that asks for GPUs. If it is to be spread, `spread_prefix` matches its replicas."""

    uid: str
    namespace: str
    name: str
    resource: str
    count: int
    priority: int = 0
    nvlink: bool = False
    spread_prefix: str = ""

    def is_sibling(self, namespace: str, name: str) -> bool:
        return (
            namespace == self.namespace
            and name.startswith(self.spread_prefix)
            and "-" not in name.removeprefix(self.spread_prefix)
        )


class _PlacedPod(NamedTuple):
    node: str
    at_ms: int


class AssumedPods:
    """An entry expires unless facts confirm it, as the scheduler may have chosen another node."""

    def __init__(self) -> None:
        self._entries: dict[str, _PlacedPod] = {}
        self._by_node: dict[str, dict[str, GpuPod]] = {}

    def add(self, pod: GpuPod, node: str, now_ms: int) -> None:
        self.drop(pod.uid)
        self._entries[pod.uid] = _PlacedPod(node, now_ms)
        self._by_node.setdefault(node, {})[pod.uid] = pod

    def drop(self, uid: str) -> None:
        if entry := self._entries.pop(uid, None):
            del self._by_node[entry.node][uid]
            if not self._by_node[entry.node]:
                del self._by_node[entry.node]

    def expire(self, now_ms: int) -> None:
        while self._entries:
            uid, oldest = next(iter(self._entries.items()))
            if now_ms - oldest.at_ms < _ASSUMED_MS and len(self._entries) < _ASSUMED_MAX:
                return
            self.drop(uid)

    def on(self, node: str) -> Collection[GpuPod]:
        pods = self._by_node.get(node)
        return pods.values() if pods else ()

    def nodes(self) -> Iterable[str]:
        return self._by_node.keys()
