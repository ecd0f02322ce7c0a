"""Turns the view into messages."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from gpuwarden_agent.kubernetes.drains import drain_blockers, pod_blockers
from gpuwarden_agent.kubernetes.nodes import POOL_LABEL, KubernetesNode
from gpuwarden_agent.kubernetes.owners import OwnerCache
from gpuwarden_agent.kubernetes.pods import GpuUse, Pod
from gpuwarden_agent.kubernetes.view import ClusterView, Ended
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.karpenter import KarpenterPrices
from gpuwarden_common.kubernetes.pods import (
    NOTIFY,
    SNOOZE,
    Json,
    has_copied_annotations,
    opted_in,
    owner_chain,
    top_workload,
)
from gpuwarden_schemas import HolderFacts, JobOutcome, NodeFacts, Workload

_HOLDERS_MAX = 1024
_TERMS_BYTES_MAX = 1000
# Moving one of their pods loses a user's working state, or restarts all its peers too.
_NOT_MOVED_KINDS = ("Notebook", "LeaderWorkerSet")


class _Lineage(NamedTuple):
    """`metadatas` are the pod's and then its owners', nearest first."""

    workload: Workload
    team: str
    metadatas: list[Json]
    owner_unread: bool
    notify: str


def _annotation(places: Iterable[Json], key: str) -> str:
    """Return the first value, leaving out the copies that a ReplicaSet keeps for ever."""
    own = (place.get("annotations", {}) for place in places if not has_copied_annotations(place))
    return next(filter(None, (annotations.get(key) for annotations in own)), "")


class Reports:
    """Each method may raise OwnerUnavailable, and should then be called again later."""

    def __init__(
        self,
        cluster: str,
        view: ClusterView,
        owners: OwnerCache,
        prices: tuple[KarpenterPrices, PriceFile],
        team_labels: tuple[str, ...],
        label_keys: frozenset[str],
    ) -> None:
        self._cluster = cluster
        self._view = view
        self._owners = owners
        self._karpenter, self._file = prices
        self._team_labels = team_labels
        self._label_keys = label_keys

    async def facts(self, name: str, selected_keys: frozenset[str]) -> NodeFacts:
        """Return a node's facts, with `at_ms` left at 0 so that they can be compared."""
        node = self._view.node(name)
        if node is None:
            return NodeFacts(
                cluster=self._cluster, node=name, at_ms=0, scheduler="kubernetes", removed=True
            )
        pods = [pod for _, pod in sorted(self._view.pods_by_node.get(name, {}).items())]
        holding = [(pod, pod.gpu) for pod in pods if pod.gpu and not pod.gpu.ending]
        holders = [await self._holder(pod, gpu) for pod, gpu in holding[:_HOLDERS_MAX]]
        price, source = self._price(node)
        pool_name = node.labels.get(POOL_LABEL, "")
        pool = self._view.pools.items.get(("", pool_name))
        return NodeFacts(
            cluster=self._cluster,
            node=name,
            at_ms=0,
            scheduler="kubernetes",
            cordoned=node.cordoned,
            cordoned_by=node.cordoned_by,
            ready=node.ready,
            price_usd_per_hour=price,
            price_source=source,
            physical_gpus=node.physical_gpus or self._file.node_gpus(name, node.offering),
            allocatable=node.allocatable,
            labels={key: value for key, value in node.labels.items() if key in selected_keys},
            taints=node.taints,
            holders=tuple(holders),
            node_pool=pool_name if pool else "",
            consolidate_after_seconds=pool.consolidate_after_seconds if pool else None,
            dra=self._view.uses_dra(name),
            drain_blockers=drain_blockers(node, pods, self._view.budgets),
        )

    async def outcome(self, ended: Ended) -> JobOutcome:
        lineage = await self._lineage(ended.gpu)
        return JobOutcome(
            cluster=self._cluster,
            node=ended.node,
            ended_at_ms=ended.ending.at_ms,
            holder=ended.gpu.holder,
            workload=lineage.workload,
            result=ended.ending.result or "cancelled",
            team=lineage.team,
        )

    async def _holder(self, pod: Pod, gpu: GpuUse) -> HolderFacts:
        lineage = await self._lineage(gpu)
        restartable = (
            gpu.replaced
            and lineage.workload.kind not in _NOT_MOVED_KINDS
            and not any(pod_blockers(pod, self._view.budgets))
            and len(msgspec.json.encode(gpu.node_terms)) <= _TERMS_BYTES_MAX
        )
        return HolderFacts(
            holder=gpu.holder,
            workload=lineage.workload,
            team=lineage.team,
            labels={
                key: value
                for metadata in reversed(lineage.metadatas)
                for key, value in metadata.get("labels", {}).items()
                if key in self._label_keys
            },
            reapable=opted_in(lineage.metadatas),
            requests=gpu.requests,
            restartable=restartable,
            node_terms=gpu.node_terms if restartable else (),
            owner_unread=lineage.owner_unread,
            notify=lineage.notify,
            snoozed_until=_annotation(reversed(lineage.metadatas), SNOOZE),
        )

    async def _lineage(self, gpu: GpuUse) -> _Lineage:
        chain = await owner_chain(gpu.metadata, self._owners.read)
        metadatas = [gpu.metadata, *(link.body["metadata"] for link in chain if link.body)]
        namespace = self._view.namespaces.items.get(("", gpu.holder.namespace))
        places = [*metadatas, namespace.metadata] if namespace else metadatas
        teams = (place.get("labels", {}).get(key) for place in places for key in self._team_labels)
        team, unread = next(filter(None, teams), ""), bool(chain) and chain[-1].body is None
        notify = _annotation(places, NOTIFY)
        return _Lineage(top_workload(gpu.metadata, chain), team, metadatas, unread, notify)

    def _price(self, node: KubernetesNode) -> tuple[float | None, str]:
        if price := node.annotated_price:
            return price, "annotation"
        if price := self._karpenter.prices.get(node.offering):
            return price, "karpenter"
        if price := self._file.node_price(node.name, node.offering):
            return price, "file"
        return None, ""
