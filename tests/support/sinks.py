"""A server's services in this process, on a fleet view that the test fills by hand.

    async with Server(tmp_path, lambda context: [Alerts(context, settings)]) as server:
        crit = server.open(finding("health", "critical"))
        server.resolve(crit)
        server.metric("gpuwarden_alerts_open", receiver="pagerduty.oncall")

Leaving the block cancels the services in mid-request, and they write nothing on the way out. So a
second Server on the same folder finds what it would find after kill -9.
"""

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuwarden_common.findings import finding_id
from gpuwarden_schemas import Finding, Holder, Workload
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.service import ServerContext, run_services
from gpuwarden_sinks.server.store import FILE_NAME, Store

MINUTE = 60_000
T0 = 1_700_000_000_000


def finding(kind="health", severity="warning", *, node="n1", gpu=0, at=T0, **fields):
    """`job="name"` and `namespace=` make it about a Job's pod on that node."""
    job, namespace = fields.pop("job", None), fields.pop("namespace", "ml")
    if job is not None:
        pod = Holder(kind="pod", name=f"{job}-{node}", namespace=namespace)
        owner = Workload(kind="Job", name=job, namespace=namespace, api_version="batch/v1")
        fields = {"holder": pod, "workload": owner} | fields
    uuid = None if kind.startswith("node_") or node is None else f"GPU-{node}-{gpu}"
    defaults = {
        "id": finding_id(kind, at, node, uuid, job, namespace),
        "summary": f"{kind} on {node}",
        "cluster": "default",
        "since_ms": at,
        "opened_at_ms": at,
        "updated_at_ms": at,
        "uuid": uuid,
        "model": "Tesla T4",
    }
    return Finding(
        kind=kind, severity=severity, peak_severity=severity, node=node, **(defaults | fields)
    )


class Server:
    def __init__(self, folder, build, findings=(), *, caught_up=True):
        self.fleet = Fleet(lambda: int(time.time() * 1000))
        self.fleet.set_caught_up(caught_up)
        self.store = Store(folder / FILE_NAME)
        self.registry = CollectorRegistry()
        context = ServerContext(
            cluster="default",
            fleet=self.fleet,
            store=self.store,
            registry=self.registry,
            state_dir=folder,
            public_url="https://gpus.example",
            acknowledge=None,
        )
        self.services = build(context)
        self.open(*findings)

    def open(self, *findings):
        for one in findings:
            self.fleet.apply(one)
        return findings[0] if findings else None

    def change(self, one, **fields):
        held = self.fleet.open[one.id]
        self.fleet.apply(replace(held, updated_at_ms=held.updated_at_ms + 1, **fields))

    def resolve(self, *findings):
        for one in findings:
            self.change(one, resolved_at_ms=self.fleet.now_ms())

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels)

    def refuse_writes(self, refuse=True):
        """Make SQLite fail every write, as it does on a full disk."""
        self.store.execute(f"PRAGMA query_only = {int(refuse)}")

    async def __aenter__(self):
        self._task = asyncio.create_task(run_services(self.services, self.registry))
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task
        self.store.close()
