"""The routes over the fleet view."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import Final, get_args

from aiohttp import web
from msgspec.structs import asdict, replace

from gpuwarden_common import clock
from gpuwarden_common.errors import UserError
from gpuwarden_common.findings import HEALTH_RANK
from gpuwarden_schemas import DeviceState, Finding, FindingKind, NodeState, Workload
from gpuwarden_sinks.actions.freshness import is_fresh
from gpuwarden_sinks.api.acknowledging import acknowledge
from gpuwarden_sinks.api.evidence import FixedThresholds, explain
from gpuwarden_sinks.api.findings import grouped
from gpuwarden_sinks.api.models import (
    LIST_LENGTH_MAX,
    AckRequest,
    NodeDetail,
    Selection,
    ServerState,
    WorkloadDetail,
)
from gpuwarden_sinks.api.search import HISTORY_WAIT_SECONDS, PastWorkloads, search
from gpuwarden_sinks.api.subjects import Located, devices_named
from gpuwarden_sinks.api.summary import Summarizer
from gpuwarden_sinks.fleet.totals import Likeness, likeness, summed, totals_of
from gpuwarden_sinks.fleet.waste import StoppedDevices
from gpuwarden_sinks.server.caller import current_caller
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.web import json_body, json_response, number, offset
from gpuwarden_sinks.server.yielding import cooperatively

_DEMO_CLUSTER: Final = "simulated"
_DEVICES_MAX: Final = 256
_NODES_SAMPLED: Final = 1000
_VERDICTS_WORST_FIRST: Final = ("stalled", "idle", "unknown", "warming", "busy", "free")


class ApiRoutes(Service):
    name = "api"

    def __init__(self, context: ServerContext, rules: FixedThresholds, past: PastWorkloads) -> None:
        self._past = past
        self._context = context
        self._fleet = context.fleet
        self._rules = rules
        self._summarizer = Summarizer(context.fleet)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return [
            web.get("/api/v1/server", self._server),
            web.get("/api/v1/whoami", self._whoami),
            web.get("/api/v1/status", self._status),
            web.get("/api/v1/map", self._map),
            web.get("/api/v1/node", self._node),
            web.get("/api/v1/workload", self._workload),
            web.get("/api/v1/findings", self._findings),
            web.get("/api/v1/search", self._search),
            web.get("/api/v1/explain", self._explain),
            web.post("/api/v1/ack", self._ack),
        ]

    async def _server(self, _: web.Request) -> web.Response:
        return json_response(self._server_state())

    async def _whoami(self, _: web.Request) -> web.Response:
        return json_response(current_caller.get())

    async def _status(self, request: web.Request) -> web.Response:
        limit, server = _limit(request, 10), self._server_state()
        summary = await self._summarizer.latest()
        return json_response(summary.status(server, limit, offset(request)))

    async def _map(self, _: web.Request) -> web.Response:
        return json_response((await self._summarizer.latest()).fleet_map)

    async def _node(self, request: web.Request) -> web.Response:
        cluster = request.query.get("cluster") or self._context.cluster
        name = _required(request, "node")
        if (node := self._fleet.nodes.get(f"{cluster}/{name}")) is None:
            cause = f"Cluster {cluster} has no node {name} now. Silent nodes expire after a while."
            return json_response({"error": cause}, status=404)
        located = [(node, device) for device in node.devices]
        selection = await self._selection(located, self._fleet.open_on(node.key))
        return json_response(
            NodeDetail(
                **asdict(selection),
                source=node.source,
                sampled_at_ms=node.sampled_at_ms,
                silent=node.silent,
                facts=node.facts,
            )
        )

    async def _workload(self, request: web.Request) -> web.Response:
        cluster = request.query.get("cluster") or self._context.cluster
        name, kind = _required(request, "name"), _required(request, "kind")
        wanted = Workload(kind=kind, name=name, namespace=request.query.get("namespace", ""))
        key = wanted.key

        def is_it(workload: Workload | None) -> bool:
            return workload is not None and workload.name == name and workload.key == key

        located: list[Located] = []
        shares: list[Located] = []
        async for node in cooperatively(self._fleet.nodes.values()):
            for device in node.devices if node.cluster == cluster else ():
                if own := [holding for holding in device.holdings if is_it(holding.workload)]:
                    located.append((node, device))
                    shares.append((node, _share(device, len(own))))
        findings = [f for f in self._fleet.open.values() if is_it(f.workload)]
        findings = [f for f in findings if f.cluster == cluster]
        selection = await self._selection(located, findings, offset(request))
        selection.totals = totals_of(self._fleet, shares)
        known = bool(located or selection.findings.groups) or await self._is_known(cluster, wanted)
        return json_response(WorkloadDetail(**asdict(selection), known=known))

    async def _is_known(self, cluster: str, workload: Workload) -> bool:
        """Whether a workload that holds no GPU waits for one, or had one. In doubt, it is known."""
        demand = self._fleet.demand.get(cluster)
        if demand and any(each.workload.key == workload.key for each in demand.requests):
            return True
        try:
            in_history = self._past.has(cluster, workload)
            found = await asyncio.wait_for(in_history, HISTORY_WAIT_SECONDS)
        except (UserError, TimeoutError):
            return True
        return found or not self._fleet.caught_up

    async def _findings(self, request: web.Request) -> web.Response:
        page = _limit(request, 200), offset(request)
        kind = _choice(request, "kind", get_args(FindingKind))
        resolved = _choice(request, "state", ("open", "resolved")) == "resolved"
        if not (kind or resolved):
            return json_response((await self._summarizer.latest()).findings(*page))
        findings = (self._fleet.resolved if resolved else self._fleet.open).values()
        return json_response(await grouped((f for f in findings if kind in ("", f.kind)), *page))

    async def _search(self, request: web.Request) -> web.Response:
        text, limit = request.query.get("q", ""), _limit(request, 50)
        return json_response(await search(self._fleet, self._past, text, offset(request), limit))

    async def _explain(self, request: web.Request) -> web.Response:
        if subject := request.query.get("subject"):
            located = await devices_named(self._fleet, subject, by_holder=True)
        else:
            nodes = cooperatively(self._fleet.nodes.values())
            located = [(node, device) async for node in nodes for device in node.devices]
        findings = {
            finding.id: finding
            for node, device in await _first(located)
            for finding in self._fleet.open_on(node.key)
            if finding.uuid in (None, device.uuid) and finding.instance in (None, device.instance)
        }
        return json_response(await self._selection(located, findings.values()))

    async def _ack(self, request: web.Request) -> web.Response:
        ack = await json_body(request, AckRequest)
        return json_response(await acknowledge(self._context, ack))

    def _server_state(self) -> ServerState:
        # A real server may be fed by `demo --kafka` alone, and must then say so too.
        nodes = self._fleet.nodes.values()
        fed_by_demo = bool(nodes) and all(node.cluster == _DEMO_CLUSTER for node in nodes)
        simulated = self._context.simulated or fed_by_demo
        at_ms = self._fleet.now_ms()
        # The demo's own clock runs through the past hours as it starts.
        old_ms = _old_readings_ms(list(nodes), clock.now_ms() if self._context.simulated else at_ms)
        return ServerState(at_ms, self._fleet.caught_up and old_ms is None, simulated, old_ms)

    async def _selection(
        self, located: list[Located], findings: Iterable[Finding], skip: int = 0
    ) -> Selection:
        shown = await _first(located, skip)
        alike: Counter[Likeness] = Counter()
        stopped = StoppedDevices(self._fleet)
        async for node, device in cooperatively(located):
            if not node.silent:
                alike[likeness(device, stopped.cause(node, device))] += 1
        return Selection(
            at_ms=self._fleet.now_ms(),
            totals=summed(alike),
            devices=[explain(node, device, self._rules) for node, device in shown],
            omitted=max(0, len(located) - skip - len(shown)),
            findings=await grouped(findings, _DEVICES_MAX),
        )


def _old_readings_ms(nodes: list[NodeState], now_ms: int) -> int | None:
    """Return the time of the median reading, if most are old.

    The server has read all that there is to read while a worker is stopped or behind.
    """
    sample = nodes[:: 1 + len(nodes) // _NODES_SAMPLED]
    reporting = [node for node in sample if node.devices and not node.silent]
    old = [node.sampled_at_ms or 0 for node in reporting if not is_fresh(node, now_ms)]
    return median_low(old) if len(old) > len(reporting) / 2 else None


async def _first(located: list[Located], skip: int = 0) -> list[Located]:
    """Return the devices in their natural order; if there are too many, only the worst."""
    if skip or len(located) > _DEVICES_MAX:
        ranks: dict[tuple[int, int], list[Located]] = {}
        async for node, device in cooperatively(located):
            rank = -HEALTH_RANK[device.health], _VERDICTS_WORST_FIRST.index(device.verdict)
            ranks.setdefault(rank, []).append((node, device))
        located = [each for rank in sorted(ranks) for each in ranks[rank]][skip:][:_DEVICES_MAX]
    return sorted(located, key=lambda at: (at[0].key, at[1].index or 0, at[1].instance or 0))


def _share(device: DeviceState, holders: int) -> DeviceState:
    """Return the device at the price of that many of its holders."""
    if device.price_usd_per_hour is None:
        return device
    price = device.price_usd_per_hour * holders / len(device.holdings)
    return replace(device, price_usd_per_hour=price)


def _limit(request: web.Request, default: int) -> int:
    return int(number(request, "limit", default, most=LIST_LENGTH_MAX))


def _required(request: web.Request, name: str) -> str:
    if not request.query.get(name):
        raise UserError(f"The parameter {name} is missing. Add it to the address.")
    return request.query[name]


def _choice(request: web.Request, name: str, choices: Sequence[str]) -> str:
    if (value := request.query.get(name, "")) and value not in choices:
        raise UserError(f"Give {name} as one of {', '.join(choices)}.")
    return value
