"""The cluster as last seen, and what has changed in it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gpuwarden_agent.kubernetes.drains import Budget, compact_budget
from gpuwarden_agent.kubernetes.nodes import KubernetesNode, compact_node, compact_pool
from gpuwarden_agent.kubernetes.pods import Ending, GpuUse, Pod, PodReader
from gpuwarden_agent.kubernetes.queued import Claim, QueuedJob, compact_claim, compact_queued
from gpuwarden_agent.kubernetes.watch_cache import Key, WatchCache, WatchedKind
from gpuwarden_common.clock import now_ms
from gpuwarden_common.kubernetes import kueue
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_schemas import PendingRequest

PODS = WatchedKind("v1", "Pod", "pods", namespaced=True)
NODES = WatchedKind("v1", "Node", "nodes")
NAMESPACES = WatchedKind("v1", "Namespace", "namespaces", optional=True)
BUDGETS = WatchedKind(
    "policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", namespaced=True, optional=True
)
POOLS = WatchedKind("karpenter.sh/v1", "NodePool", "nodepools", optional=True)
SLICES = WatchedKind(
    "resource.k8s.io/v1",
    "ResourceSlice",
    "resourceslices",
    optional=True,
    fields={"spec.driver": "gpu.nvidia.com"},
)
CLAIMS = WatchedKind(
    "resource.k8s.io/v1", "ResourceClaim", "resourceclaims", namespaced=True, optional=True
)
QUEUED = WatchedKind(
    kueue.API_VERSIONS[0],
    "Workload",
    "workloads",
    namespaced=True,
    optional=True,
    older_version=kueue.API_VERSIONS[1],
)

_ENDED_KEPT = 50_000
# Finished pods can linger for months, and each start of the agent finds them again.
_ENDED_AGE_MS_MAX = 86_400_000
# A new key sends every node's facts again, so a key outlives the pods that used it.
_SELECTED_KEY_KEPT_MS = 3_600_000
_SELECTED_KEYS_MAX = 256


class Ended(NamedTuple):
    node: str
    gpu: GpuUse
    ending: Ending


class Namespace(NamedTuple):
    name: str
    metadata: Json


class ClusterView:
    """The reporting code empties `changed_nodes` and `ended`, and clears `demand_changed`."""

    def __init__(self, reader: PodReader) -> None:
        self._reader = reader
        self.pods = WatchCache(PODS, reader.compact, self._pod_changed)
        self.nodes = WatchCache(NODES, compact_node, self._node_changed)
        self.namespaces = WatchCache(NAMESPACES, self._compact_namespace, self._namespace_changed)
        self.pools = WatchCache(POOLS, compact_pool, lambda _, __: self.touch_all())
        self.claims = WatchCache(CLAIMS, compact_claim, self._claim_changed)
        self.queued = WatchCache(QUEUED, partial(compact_queued, reader), self._queued_changed)
        self.caches: tuple[WatchCache[Any], ...] = (
            *(self.pods, self.nodes, self.namespaces, self.pools, self.claims, self.queued),
            WatchCache(BUDGETS, compact_budget, self._budget_changed),
            WatchCache(SLICES, _node_of_slice, self._slice_changed),
        )
        self.pods_by_node: defaultdict[str, dict[Key, Pod]] = defaultdict(dict)
        self.waiting: dict[Key, GpuUse] = {}
        self.budgets: defaultdict[str, dict[str, Budget]] = defaultdict(dict)
        self.changed_nodes: set[str] = set()
        self.demand_changed = False
        self.ended: deque[Ended] = deque(maxlen=_ENDED_KEPT)
        self._slices: Counter[str] = Counter()
        self._nodes_by_namespace: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._key_users: Counter[str] = Counter()
        self._key_used_at_ms: dict[str, int] = {}
        self._selected_keys: frozenset[str] = frozenset()

    @property
    def problem(self) -> str | None:
        """Why nothing may be reported from this view, if anything."""
        return next((cache.problem for cache in self.caches if not cache.usable), None)

    def node(self, name: str) -> KubernetesNode | None:
        return self.nodes.items.get(("", name))

    def has_gpus(self, name: str) -> bool:
        node = self.node(name)
        return node is not None and (node.has_gpus or self.uses_dra(name))

    def uses_dra(self, name: str) -> bool:
        return name in self._slices

    def touch_all(self) -> None:
        self.changed_nodes.update(name for _, name in self.nodes.items)

    def selected_keys(self) -> frozenset[str]:
        """Return the node labels that pods select on. A new one marks every node as changed."""
        at_ms = now_ms()
        used = self._key_used_at_ms | dict.fromkeys(self._key_users, at_ms)
        recent = [key for key in used if at_ms - used[key] < _SELECTED_KEY_KEPT_MS]
        recent = sorted(recent, key=lambda key: (-used[key], key))[:_SELECTED_KEYS_MAX]
        self._key_used_at_ms = {key: used[key] for key in recent}
        if not self._selected_keys.issuperset(recent):
            self.touch_all()
        self._selected_keys = frozenset(recent)
        return self._selected_keys

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            self._unindex(old)
        if new:
            self._index(new)
        before, after = old.gpu if old else None, new.gpu if new else None
        if old and before and not (after and after.holder == before.holder):
            if before.ending is None:
                self._end(old.node, before, Ending(before.if_deleted, now_ms()))
            before = None
        if new and after and after.ending and not (before and before.ending):
            self._end(new.node, after, after.ending)

    def _end(self, node: str, gpu: GpuUse, ending: Ending) -> None:
        if node and ending.result and now_ms() - ending.at_ms < _ENDED_AGE_MS_MAX:
            self.ended.append(Ended(node, gpu, ending))

    def _index(self, pod: Pod) -> None:
        key = pod.namespace, pod.name
        self._key_users.update(_selected_by(pod))
        if pod.node:
            self.pods_by_node[pod.node][key] = pod
            self._nodes_by_namespace[pod.namespace][pod.node] += 1
            self.changed_nodes.add(pod.node)
        elif pod.gpu and pod.gpu.waiting_since_ms and (pod.gpu.requests or pod.gpu.claims):
            self.waiting[key] = pod.gpu
            self.demand_changed = True

    def _unindex(self, pod: Pod) -> None:
        key = pod.namespace, pod.name
        for label in _selected_by(pod):
            _decrement(self._key_users, label)
        if pod.node:
            del self.pods_by_node[pod.node][key]
            _decrement(self._nodes_by_namespace[pod.namespace], pod.node)
            _drop_if_empty(self.pods_by_node, pod.node)
            _drop_if_empty(self._nodes_by_namespace, pod.namespace)
            self.changed_nodes.add(pod.node)
        elif self.waiting.pop(key, None):
            self.demand_changed = True

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        self.demand_changed = True

    def _queued_changed(self, old: QueuedJob | None, new: QueuedJob | None) -> None:
        self._key_users.update(_keys_of(new.requests if new else ()))
        for label in _keys_of(old.requests if old else ()):
            _decrement(self._key_users, label)
        self.demand_changed = True

    def _node_changed(self, old: KubernetesNode | None, new: KubernetesNode | None) -> None:
        self.changed_nodes.update(node.name for node in (old, new) if node)

    def _compact_namespace(self, body: Json, _: Namespace | None) -> Namespace | None:
        metadata = self._reader.trimmed(body["metadata"])
        marked = "labels" in metadata or "annotations" in metadata
        return Namespace(metadata["name"], metadata) if marked else None

    def _namespace_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        if namespace := old or new:
            self.changed_nodes.update(self._nodes_by_namespace.get(namespace.name, {}))

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        if old:
            del self.budgets[old.namespace][old.name]
            _drop_if_empty(self.budgets, old.namespace)
        if new:
            self.budgets[new.namespace][new.name] = new
        if budget := old or new:
            self.changed_nodes.update(self._nodes_by_namespace.get(budget.namespace, {}))

    def _slice_changed(self, old: str | None, new: str | None) -> None:
        if old:
            _decrement(self._slices, old)
            self.changed_nodes.add(old)
        if new:
            self._slices[new] += 1
            self.changed_nodes.add(new)


def _node_of_slice(body: Json, _: str | None) -> str | None:
    return body["spec"].get("nodeName") or None


def _selected_by(pod: Pod) -> Iterator[str]:
    return _keys_of([pod.gpu] if pod.gpu else [])


def _keys_of(requests: Iterable[GpuUse | PendingRequest]) -> Iterator[str]:
    return (test.key for request in requests for term in request.node_terms for test in term)


def _decrement(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    _drop_if_empty(counts, key)


def _drop_if_empty(index: dict[str, Any], key: str) -> None:
    if not index[key]:
        del index[key]
