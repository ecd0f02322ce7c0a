"""The kube-scheduler's extender protocol."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct
from prometheus_client import CollectorRegistry, Histogram

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes import pods
from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_sinks.fragmentation.assumed_pods import GpuPod
from gpuwarden_sinks.fragmentation.placement import Placer
from gpuwarden_sinks.server.web import json_response

PREFIX = "/extender/v1"
SPREAD = "gpuwarden.io/spread"

# A request is answered on the event loop, so these limits bound how long it can delay a page.
REQUEST_BYTES_MAX = 32 << 20
NODES_MAX = 20_000
_VALUES_MAX = 2_000_000
_POD_BYTES_MAX = 3 << 20
_POD_VALUES_MAX = 50_000
_CONTAINERS_MAX = 200

# The API server cuts a longer `generateName` before it adds five characters.
_GENERATED_PREFIX_MAX = 58


class _Metadata(Struct, gc=False):
    name: str


class _NodeObject(Struct, gc=False):
    metadata: _Metadata


class _NodeList(Struct):
    """Whole nodes are large, and go back as they came."""

    items: Annotated[list[Raw], Meta(max_length=NODES_MAX)] | None = None


class _Arguments(Struct, rename="pascal"):
    pod: Raw
    nodes: _NodeList | None = None
    node_names: Annotated[list[str], Meta(max_length=NODES_MAX)] | None = None


_ARGUMENTS = msgspec.json.Decoder(_Arguments)
_NODE = msgspec.json.Decoder(_NodeObject)


class _SchedulerCall:
    """`nodes` is None when the scheduler was told `nodeCacheCapable`, and sent only names."""

    def __init__(self, body: bytes) -> None:
        if body.count(b",") > _VALUES_MAX:
            raise UserError(
                f"The request has over {_VALUES_MAX:,} values. Send at most {NODES_MAX:,} nodes, "
                "and set nodeCacheCapable."
            )
        try:
            arguments = _ARGUMENTS.decode(body)
            self.pod = _gpu_pod(_decode_pod(bytes(arguments.pod)))
            self.names = arguments.node_names or []
            self.nodes: list[Raw] | None = None
            if arguments.node_names is None and arguments.nodes:
                self.nodes = arguments.nodes.items or []
                self.names = [_NODE.decode(node).metadata.name for node in self.nodes]
        except (
            msgspec.DecodeError,
            ValueError,
            TypeError,
            AttributeError,
            RecursionError,
            OverflowError,
        ) as error:
            raise UserError(
                f"This is not a scheduler's request: {error}. Send Pod, and Nodes or NodeNames."
            ) from None


class Extender:
    def __init__(self, placer: Placer, registry: CollectorRegistry) -> None:
        self._placer = placer
        self._seconds = Histogram(
            "gpuwarden_extender_duration_seconds",
            "Time that the extender took to answer the scheduler.",
            ["verb"],
            buckets=(0.005, 0.02, 0.05, 0.25, 1),
            registry=registry,
        )

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return (
            web.post(f"{PREFIX}/filter", self._filter),
            web.post(f"{PREFIX}/prioritize", self._prioritize),
        )

    async def _filter(self, request: web.Request) -> web.Response:
        with self._seconds.labels("filter").time():
            call = await _read_call(request)
            refused = self._placer.refusals(call.pod, call.names) if call.pod else {}
            # Unresolvable, or the scheduler would evict pods from a node that stays refused.
            response: dict[str, object] = {"FailedAndUnresolvableNodes": refused}
            if call.nodes is None:
                response["NodeNames"] = [name for name in call.names if name not in refused]
            else:
                pairs = zip(call.names, call.nodes, strict=True)
                response["Nodes"] = {"items": [node for name, node in pairs if name not in refused]}
            return json_response(response)

    async def _prioritize(self, request: web.Request) -> web.Response:
        with self._seconds.labels("prioritize").time():
            call = await _read_call(request)
            names = call.names
            scores = self._placer.scores(call.pod, names) if call.pod else [0] * len(names)
            pairs = zip(names, scores, strict=True)
            return json_response([{"Host": name, "Score": score} for name, score in pairs])


async def _read_call(request: web.Request) -> _SchedulerCall:
    return _SchedulerCall(await request.clone(client_max_size=REQUEST_BYTES_MAX).read())


def _decode_pod(data: bytes) -> pods.Json:
    if len(data) <= _POD_BYTES_MAX and data.count(b",") <= _POD_VALUES_MAX:
        pod = msgspec.json.decode(data, type=dict[str, Any])
        spec = pod.get("spec") or {}
        if all(len(spec.get(k) or ()) <= _CONTAINERS_MAX for k in ("containers", "initContainers")):
            return pod
    raise UserError(
        f"The pod is too large. The limits are {_POD_BYTES_MAX >> 20} MiB, "
        f"{_POD_VALUES_MAX:,} values and {_CONTAINERS_MAX} containers."
    )


def _gpu_pod(pod: pods.Json) -> GpuPod | None:
    requests = pods.gpu_requests(pod)
    if not requests:
        return None
    metadata = pod.get("metadata") or {}
    uid, namespace, name, prefix = (
        str(metadata.get(key, ""))[:NAME_LENGTH_MAX]
        for key in ("uid", "namespace", "name", "generateName")
    )
    resource = max(requests, key=requests.__getitem__)
    spread = pods.is_marked(metadata, SPREAD)
    return GpuPod(
        uid=uid or f"{namespace}/{name}",
        namespace=namespace,
        name=name,
        resource=resource[:NAME_LENGTH_MAX],
        count=requests[resource],
        priority=int(pod["spec"].get("priority") or 0),
        nvlink=requests[resource] > 1 and pods.is_marked(metadata, pods.NEEDS_NVLINK),
        spread_prefix=_replica_prefix(name, prefix) if spread else "",
    )


def _replica_prefix(name: str, generate_name: str) -> str:
    if generate_name and not name.startswith(generate_name):
        return generate_name[:_GENERATED_PREFIX_MAX]
    return name.rpartition("-")[0] + "-"
