"""A history service behind real HTTP, and usage records for it."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import ClientSession
from prometheus_client import CollectorRegistry

from gpuwarden_cli.daemons.runtime import serving
from gpuwarden_schemas import (
    Finding,
    GpuUsage,
    HoldingUsage,
    Incident,
    JobOutcome,
    NodeUsage,
    Victim,
    Workload,
)
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.history.service import HistoryService
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.server.service import ServerContext
from gpuwarden_sinks.server.store import FILE_NAME, Store
from tests.support.messages import START_MS, pod

SPAN_MS = 300_000
HOUR_MS = 3_600_000
NASTY = "=cmd|' /C calc'!A0 [bold]<b>\"x\"); DROP TABLE usage; -- $node \x1b[2J"


class Server:
    """The clock stands a day after START_MS until a test moves it."""

    def __init__(self, state_dir, kafka=None, fleet=None, **settings):
        self.state_dir = state_dir
        self.now_ms = START_MS + 24 * HOUR_MS
        self.fleet = fleet or Fleet(lambda: self.now_ms)
        self.fleet.set_caught_up(True)
        self.registry = CollectorRegistry()
        self.store = Store(state_dir / FILE_NAME)
        context = ServerContext(
            "default", self.fleet, self.store, self.registry, state_dir, "", None
        )
        self.service = HistoryService(context, HistorySettings(**settings), kafka)

    async def __aenter__(self):
        self._serving = serving("127.0.0.1:0", self.registry, lambda: None, self.service.routes())
        self.url = await self._serving.__aenter__()
        self.task = asyncio.create_task(self.service.run())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *error):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task
        await self._serving.__aexit__(*error)
        self.store.close()

    async def add(self, *records):
        for record in records:
            self.service.add(record)
        await self.service.flush()

    async def request(self, path, **query):
        async with ClientSession() as http, http.get(self.url + path, params=query) as response:
            return response.status, await response.read()

    async def get(self, route, **query):
        status, body = await self.request(f"/api/v1/{route}", **query)
        assert status == 200, body
        return msgspec.json.decode(body)

    async def total(self, **query):
        return (await self.get("history/fleet", **query))["total"]

    async def insights(self, signal, hours=24, **query):
        found = await self.get("insights", hours=hours, **query)
        return [insight for insight in found["insights"] if insight["signal"] == signal]

    def samples(self, name):
        return [s for family in self.registry.collect() for s in family.samples if s.name == name]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())


def holding(name="train", verdict="busy", usd_per_hour=1.2, index=0, namespace="ml", **fields):
    """Five minutes of one Job on one GPU. With no name the GPU is free."""
    verdict = verdict if name else "free"
    defaults = {"uuid": f"GPU-{index}", "gpu_share": 1.0, "samples": 30}
    if name:
        workload = Workload(kind="Job", name=name, namespace=namespace)
        defaults |= {"holder": pod(f"{name}-0", namespace), "workload": workload}
    if usd_per_hour is None:
        defaults["unpriced_ms"] = SPAN_MS
    else:
        defaults["cost_nano_usd"] = {verdict: round(usd_per_hour * 1e9 / 12)}
    return HoldingUsage(**defaults | {"verdict_ms": {verdict: SPAN_MS}} | fields)


def span(step, *holdings, node="n1", model="Tesla T4", cluster="default", **gpu):
    """The `step`th five minutes after START_MS."""
    uuids = dict.fromkeys(h.uuid for h in holdings)
    gpu = {"health": "OK", "model": model} | gpu
    return NodeUsage(
        cluster=cluster,
        node=node,
        from_ms=START_MS + step * SPAN_MS,
        to_ms=START_MS + (step + 1) * SPAN_MS,
        offset=step,
        source="test",
        gpus=tuple(GpuUsage(uuid=uuid, index=n, **gpu) for n, uuid in enumerate(uuids)),
        holdings=holdings,
    )


def outcome(name, result, node="n1", holder=None):
    return JobOutcome(
        cluster="default",
        node=node,
        ended_at_ms=START_MS + HOUR_MS,
        holder=holder or pod(f"{name}-0"),
        workload=Workload(kind="Job", name=name, namespace="ml"),
        result=result,
    )


def finding(id_="idle-1", offset=10, **fields):
    defaults = {
        "kind": "idle",
        "severity": "notice",
        "peak_severity": "notice",
        "summary": "GPU 0 is idle.",
        "cluster": "default",
        "node": "n1",
        "since_ms": START_MS,
        "opened_at_ms": START_MS,
        "updated_at_ms": START_MS,
    }
    return Finding(id=id_, offset=offset, **defaults | fields)


def victim(from_minute, to_minute=None, name="train", devices=("GPU-0",), node="n1"):
    return Victim(
        node=node,
        devices=devices,
        holder=pod(f"{name}-0"),
        workload=Workload(kind="Job", name=name, namespace="ml"),
        gpu_share=len(devices),
        from_ms=START_MS + from_minute * 60_000,
        to_ms=None if to_minute is None else START_MS + to_minute * 60_000,
    )


def incident(*victims, id_="incident-1", minute=60, **fields):
    """An incident on n1, as it was that many minutes after START_MS."""
    defaults = {"cluster": "default", "node": "n1", "cause": "xid_79", "severity": "critical"}
    return Incident(
        id=id_,
        summary="GPU 0 fell off the bus.",
        since_ms=START_MS,
        opened_at_ms=START_MS,
        updated_at_ms=START_MS + minute * 60_000,
        victims=victims,
        **defaults | fields,
    )
