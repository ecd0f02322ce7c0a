"""Nodes' facts as they were, from what kube-state-metrics and Karpenter left in Prometheus."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from operator import itemgetter
from typing import Any, Final

from msgspec.structs import replace

from gpuwarden_agent.kubernetes.nodes import KubernetesNode, compact_node
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.karpenter import PRICE_METRICS
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prices.table import USD_PER_HOUR_MAX, Offering
from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.prometheus import PrometheusReader
from gpuwarden_common.kubernetes.pods import OPT_IN_KEYS, opted_in
from gpuwarden_common.prometheus import PrometheusError, ResultSeries, seconds
from gpuwarden_common.text import bounded, counted
from gpuwarden_common.times import MINUTE_MS
from gpuwarden_schemas import Holder, HolderFacts, NodeFacts, NodeSample, Workload

_MARGIN_MS: Final = 10 * MINUTE_MS
"""A short pod may show in kube-state-metrics only before or after it shows in the exporter."""
_NAMES_PER_QUERY: Final = 40  # Proxies refuse a URL of more than 8 kB.
_API_VERSIONS: Final = {
    **dict.fromkeys(("ReplicaSet", "Deployment", "StatefulSet", "DaemonSet"), "apps/v1"),
    **dict.fromkeys(("Job", "CronJob"), "batch/v1"),
}
_OWNED_KINDS: Final = ("Pod", "ReplicaSet", "Job")
_NO_NODE: Final = compact_node({"metadata": {"name": ""}}, None)


class _Labels(dict[str, str]):
    """A series' labels, looked up by the names that they have in Kubernetes."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(_label_name(str(key)))

    def __getitem__(self, key: str) -> str:
        return bounded(super().__getitem__(_label_name(key)))

    def get(self, key: str, default: Any = "") -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@cache
def _label_name(key: str) -> str:
    return "label_" + re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[^a-zA-Z0-9_]", "_", key).lower()


class PastFacts:
    """`names` are all the metrics that the server has. With no `prices`, no node gets one."""

    def __init__(
        self,
        reader: PrometheusReader,
        names: Iterable[str],
        context: ReadContext,
        team_labels: tuple[str, ...],
        label_keys: frozenset[str],
        prices: PriceSettings | None,
    ) -> None:
        self._reader, self._names, self._context = reader, set(names), context
        self._team_labels, self._label_keys = team_labels, label_keys
        self._file = PriceFile(prices) if prices else None
        self._series: defaultdict[tuple[str, ...], list[ResultSeries]] = defaultdict(list)
        self._sent: dict[str, object] = {}
        self._missing: defaultdict[str, set[str]] = defaultdict(set)
        self._has_teams = self._has_pods = False
        context.has_owners = "kube_pod_owner" in self._names

    def with_facts(self, samples: list[NodeSample]) -> Iterator[NodeSample | NodeFacts]:
        """Yield the samples, each after its node's facts if those have changed."""
        self._series.clear()
        span = samples[0].at_ms - _MARGIN_MS, samples[-1].at_ms + _MARGIN_MS
        pods = {pod for sample in samples for pod in _pods(sample)}
        self._has_pods |= bool(pods)
        self._fetch_objects("Pod", {pod.name for pod in pods}, span)
        self._fetch_objects("Namespace", {pod.namespace for pod in pods}, span)
        nodes = self._fetch("kube_node_labels", "node", {sample.node for sample in samples}, span)
        types = {_node(series).offering.instance_type for series in nodes}
        for metric in PRICE_METRICS if self._file else ():
            self._fetch(metric, "instance_type", types, span)
        for sample in samples:
            holders = tuple(filter(None, (self._holder(pod, sample) for pod in _pods(sample))))
            price, source, gpus = self._price(sample)
            known = holders, price, source, gpus
            if known != self._sent.get(sample.key, ((), None, "", None)):
                self._sent[sample.key] = known
                yield NodeFacts(
                    cluster=sample.cluster,
                    node=sample.node,
                    at_ms=sample.at_ms,
                    scheduler="kubernetes",
                    holders=holders,
                    price_usd_per_hour=price,
                    price_source=source,
                    physical_gpus=gpus,
                )
            yield sample

    def note_what_was_missing(self) -> None:
        note, allow = self._context.note, "in kube-state-metrics' --metric-labels-allowlist"
        if self._has_pods and not self._context.has_owners:
            note("Owners are unknown, as Prometheus has no kube_pod_owner from kube-state-metrics.")
        if self._has_pods and not self._has_teams and self._team_labels:
            note(
                "Teams are unknown, as kube_pod_labels and kube_namespace_labels have no team "
                f"label. List {' or '.join(self._team_labels)} for pods and namespaces {allow}."
            )
        for metric, names in sorted(self._missing.items()):
            some = f"{counted(len(names), 'name')}, such as {min(names)}"
            if metric.endswith("_owner") and self._context.has_owners:
                note(f"{metric} has nothing on {some}, so their owners are unknown.")
            elif metric == "kube_node_labels" and self._has_pods:
                note(f"{metric} has no instance type for {some}. List nodes=[*] {allow}.")
            elif metric == "price":
                types = ", ".join(sorted(names)[:10])
                note(f"Neither Karpenter nor prices.file has a node price for {types}.")

    def _fetch_objects(self, kind: str, names: set[str], span: tuple[int, int]) -> None:
        """Fetch the labels of objects of one kind, and then those of their owners."""
        label = "job_name" if kind == "Job" else kind.lower()
        self._fetch(f"kube_{kind.lower()}_labels", label, names, span)
        owners = defaultdict(set)
        for series in self._fetch(f"kube_{kind.lower()}_owner", label, names, span):
            owners[_own(series, "owner_kind")].add(_own(series, "owner_name"))
        for owner_kind in owners.keys() & _API_VERSIONS.keys():
            if kind == "Pod" or owner_kind not in _OWNED_KINDS:
                self._fetch_objects(owner_kind, owners[owner_kind], span)

    def _fetch(
        self, metric: str, label: str, names: set[str], span: tuple[int, int]
    ) -> list[ResultSeries]:
        if metric not in self._names:
            return []
        patterns = sorted(re.sub(r"[^\w-]", ".", name) for name in names if name)
        only = ',owner_is_controller!="false"' if metric.endswith("_owner") else ""
        found = []
        for first in range(0, len(patterns), _NAMES_PER_QUERY):
            pattern = "|".join(patterns[first : first + _NAMES_PER_QUERY])
            query = " or ".join(
                f'last_over_time({metric}{{{name}=~"{pattern}"{only}}}[1m])'
                for name in (label, f"exported_{label}")
            )
            times = {"start": seconds(span[0]), "end": seconds(span[1]), "step": "60"}
            try:
                found += self._reader.query("query_range", query=query, **times)
            except PrometheusError as error:
                self._context.note(f"Some of {metric} could not be read: {error.cause}.")
        for series in found:
            cluster = _own(series, "cluster").replace("/", "-") or self._context.cluster
            if label == "instance_type":
                key = "price", cluster, *(_own(series, part) for part in Offering._fields)
            else:
                namespace = "" if label == "node" else _own(series, "namespace")
                key = metric, cluster, namespace, _own(series, label)
            self._series[key] += [series] if series.values else []
        return found

    def _at(self, sample: NodeSample, metric: str, *key: str) -> ResultSeries | None:
        """Return the series that was there at the sample's time, or else nearest to it."""
        found = self._series.get((metric, sample.cluster, *key), ())
        if len(found) < 2:
            return found[0] if found else None
        return min(found, key=lambda s: (_nearest(s, sample.at_ms)[0], -s.values[-1][0]))

    def _holder(self, pod: Holder, sample: NodeSample) -> HolderFacts | None:
        chain = [("Pod", pod.name)]
        while (kind := chain[-1][0]) in _OWNED_KINDS and len(chain) <= len(_OWNED_KINDS):
            metric = f"kube_{kind.lower()}_owner"
            if not (owner := self._at(sample, metric, pod.namespace, chain[-1][1])):
                self._missing[metric].add(f"{pod.namespace}/{chain[-1][1]}")
                break
            if _own(owner, "owner_kind") in ("", "<none>", "Node"):
                break
            chain.append((_own(owner, "owner_kind"), _own(owner, "owner_name")))
        *own, namespace = (
            _labels(self._at(sample, f"kube_{kind.lower()}_labels", pod.namespace, name))
            for kind, name in (*chain, ("Namespace", pod.namespace))
        )
        teams = (place.get(key) for place in (*own, namespace) for key in self._team_labels)
        team, (kind, name) = next(filter(None, teams), ""), chain[-1]
        self._has_teams |= bool(team)
        if not (chain[1:] or team or any(own)):
            return None
        version = "v1" if kind == "Pod" else _API_VERSIONS.get(kind, "")
        marks = ({key: place[key] for key in OPT_IN_KEYS if key in place} for place in own)
        return HolderFacts(
            holder=pod,
            workload=Workload(kind=kind, name=name, namespace=pod.namespace, api_version=version),
            team=team,
            labels={k: place[k] for place in reversed(own) for k in self._label_keys if k in place},
            reapable=opted_in({"labels": labels} for labels in marks),
        )

    def _price(self, sample: NodeSample) -> tuple[float | None, str, int | None]:
        """Return the node's dollars per hour, their source, and how many GPUs share them."""
        if self._file is None:
            return None, "", None
        node = _node(self._at(sample, "kube_node_labels", "", sample.node))
        if not (offering := node.offering).instance_type:
            self._missing["kube_node_labels"].add(sample.node)
            return None, "", None
        gpus = node.physical_gpus or self._file.node_gpus(sample.node, offering)
        if offering.capacity_type != "reserved" and (
            series := self._at(sample, "price", *offering)
        ):
            usd = _nearest(series, sample.at_ms)[1]
            if 0 < usd <= USD_PER_HOUR_MAX:
                return usd, "karpenter", gpus
        if price := self._file.node_price(sample.node, offering):
            return price, "file", gpus
        self._missing["price"].add(offering.instance_type)
        return None, "", gpus


def _pods(sample: NodeSample) -> list[Holder]:
    loads = (load for gpu in sample.gpus for load in gpu.instances or (gpu,))
    return list({h: None for load in loads for h in load.holders or () if h.kind == "pod"})


def _own(series: ResultSeries, label: str) -> str:
    """Prometheus renames a series' own label where the scraped pod has one of the same name."""
    return bounded(series.metric.get(f"exported_{label}") or series.metric.get(label) or "")


def _labels(series: ResultSeries | None) -> _Labels:
    pairs = series.metric.items() if series else ()
    return _Labels({name: value for name, value in pairs if value and name.startswith("label_")})


def _node(series: ResultSeries | None) -> KubernetesNode:
    return replace(_NO_NODE, labels=_labels(series))


def _nearest(series: ResultSeries, at_ms: int) -> tuple[float, float]:
    """Return the distance in seconds and the value of the point that best covers this time."""
    at = at_ms / 1000
    after = bisect_left(series.values, at, key=itemgetter(0))
    points = series.values[max(after - 1, 0) : after + 1]
    return min((abs(end - 30 - at), float(value)) for end, value in points)
