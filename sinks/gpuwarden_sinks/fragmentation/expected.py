"""Pods that the extender has just placed, and that no facts show yet.

The scheduler places a hundred pods a second, and facts take a second or two to come back.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

_EXPECTED_MS = 30_000
_EXPECTED_MAX = 4096


class Applicant(Struct, frozen=True, kw_only=True, gc=False):
    """A pod that asks for GPUs. One to be spread has the prefix of its replicas' names."""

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


class Expected:
    """A guess that no facts confirm expires: the scheduler may have chosen otherwise."""

    def __init__(self) -> None:
        self._entries: dict[str, _PlacedPod] = {}
        self._by_node: dict[str, dict[str, Applicant]] = {}

    def add(self, pod: Applicant, node: str, now_ms: int) -> None:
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
            if now_ms - oldest.at_ms < _EXPECTED_MS and len(self._entries) < _EXPECTED_MAX:
                return
            self.drop(uid)

    def on(self, node: str) -> Collection[Applicant]:
        pods = self._by_node.get(node)
        return pods.values() if pods else ()

    def nodes(self) -> Iterable[str]:
        return self._by_node.keys()
