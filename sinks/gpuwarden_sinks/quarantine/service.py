"""The quarantine service, its commands and its routes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from msgspec.structs import replace
from prometheus_client import Gauge

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict, retry_on_conflict
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import Incident, NodeState
from gpuwarden_sinks.actions.leadership import Election, Leadership
from gpuwarden_sinks.actions.models import Outcome
from gpuwarden_sinks.actions.store import KEPT_MAX
from gpuwarden_sinks.quarantine.admission import Admission
from gpuwarden_sinks.quarantine.models import (
    ROUTE,
    QuarantinedNode,
    QuarantineEntry,
    QuarantineRequest,
    QuarantineStatus,
    ReleaseRequest,
)
from gpuwarden_sinks.quarantine.nodes import Nodes
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from gpuwarden_sinks.quarantine.steps import Steps
from gpuwarden_sinks.quarantine.store import AddToTimeline, QuarantineStore
from gpuwarden_sinks.server.caller import acting_user
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.store import StoreError
from gpuwarden_sinks.server.web import json_body, json_response, number

log = logging.getLogger(__name__)

STEP_SECONDS = 5
_BEHIND = "The server is catching up, and takes no action until it is done."


class Quarantine(Service):
    """`step` is all of its work. With no step turned on, only a person's command does anything."""

    name = "quarantine"
    leader_only = True

    def __init__(
        self,
        server: ServerContext,
        settings: QuarantineSettings,
        nodes: Nodes,
        election: Election,
        add_to_timeline: AddToTimeline,
    ) -> None:
        self._server = server
        self._settings = settings
        self._nodes = nodes
        self._store = store = QuarantineStore(server, add_to_timeline)
        self._leadership = Leadership(election, store)
        self._admission = Admission(server, settings, store, nodes, self._leadership)
        self._steps = Steps(server, settings, store, nodes)
        self._lock = asyncio.Lock()
        """Held from reading a node or the Lease until the change that follows is written."""
        self._wake = asyncio.Event()
        self._woken_by: dict[str, str] = {}
        self._problems = ProblemLog(log, over="Quarantine works again")
        self._paused: str | None = _BEHIND
        server.fleet.on_incident.append(self._notice)
        server.on_acknowledged.append(self._acknowledged)
        Gauge(
            "gpuwarden_quarantine_acting",
            "1 while quarantine is on, and this server leads and can make its changes.",
            registry=server.registry,
        ).set_function(lambda: self._paused is None)

    async def run(self) -> None:
        try:
            while self._settings.steps:
                self._wake.clear()
                await self.step()
                with suppress(TimeoutError):
                    wait_seconds = min(STEP_SECONDS, self._settings.healthy_seconds / 4)
                    await asyncio.wait_for(self._wake.wait(), wait_seconds)
        except asyncio.CancelledError:
            self._paused = _BEHIND
            self._steps.healthy_since_ms.clear()
            if self._server.store.leading:
                await self._leadership.release()
            raise

    async def step(self) -> None:
        """Do what is due. A StoreError ends the step, so nothing is done unrecorded."""
        if not self._settings.steps:
            return
        problems: list[str] = []
        standby: str | None = _BEHIND
        if self._server.fleet.caught_up:
            async with self._attempt(problems):
                standby = await self._leadership.acquire()
        if standby:
            self._steps.healthy_since_ms.clear()
        else:
            await self._act(problems)
        self._paused = problems[0] if problems else standby
        if problems:
            self._problems.report(problems[0])
        else:
            self._problems.clear()

    def status(self, limit: int = 100) -> QuarantineStatus:
        nodes = [
            QuarantinedNode(
                node=record.id,
                incident=record.incident,
                since_ms=record.since_ms,
                reason=record.reason,
                steps=record.steps,
                waits_for=self._steps.waits_for(record),
                release_refusal=self._steps.release_refusal(record.id),
            )
            for record in self._store.quarantined()
        ]
        return QuarantineStatus(
            cluster=self._server.cluster,
            steps=self._settings.steps,
            paused=self._paused if self._settings.steps and self._server.store.leading else None,
            breaker_tripped_at_ms=self._store.breaker.tripped_at_ms,
            breaker_limit=self._admission.limit(),
            nodes=sorted(nodes, key=lambda node: -node.since_ms),
            log=self._store.log(limit),
        )

    async def release(self, name: str, by: str = "") -> str:
        name = name.removeprefix(f"{self._server.cluster}/")
        async with self._lock:
            return await retry_on_conflict(lambda: self._release(name, by))

    async def reset_breaker(self, by: str = "") -> str:
        now_ms, shared = self._server.fleet.now_ms(), bool(self._settings.steps)
        async with self._lock:
            breaker = await retry_on_conflict(
                lambda: self._leadership.reset_breaker(now_ms, shared=shared)
            )
            if breaker is None:
                return "The breaker has not tripped, so there is nothing to reset."
            text = "The breaker is reset. The nodes that are in quarantine no longer count."
            entry = QuarantineEntry(at_ms=now_ms, action="breaker_reset", reason=text, by=by)
            self._store.write(breaker=breaker, entries=[entry])
        return text

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        async def status(request: web.Request) -> web.Response:
            return json_response(self.status(int(number(request, "limit", 100, most=2 * KEPT_MAX))))

        async def release(request: web.Request) -> web.Response:
            asked = await json_body(request, ReleaseRequest)
            return json_response(Outcome(await self.release(asked.node, acting_user(asked.by))))

        async def reset_breaker(request: web.Request) -> web.Response:
            asked = await json_body(request, QuarantineRequest)
            return json_response(Outcome(await self.reset_breaker(acting_user(asked.by))))

        return (
            web.get(ROUTE, status),
            web.post(f"{ROUTE}/release", release),
            web.post(f"{ROUTE}/reset-breaker", reset_breaker),
        )

    async def _act(self, problems: list[str]) -> None:
        self._store.announce()
        held = [record.id for record in self._store.quarantined()]
        for incident in self._admission.candidates():
            async with self._attempt(problems):
                if await self._admission.admit(incident):
                    await self._steps.advance(incident.node)
        for name in self._admission.unrecorded():
            async with self._attempt(problems):
                await self._admission.adopt(name)
        for name in held:
            async with self._attempt(problems):
                if name in self._store.records:
                    await self._steps.advance(name)

    @asynccontextmanager
    async def _attempt(self, problems: list[str]) -> AsyncIterator[None]:
        """A node that cannot be changed holds up no other, and is tried again in the next step."""
        try:
            async with self._lock:
                yield
        except StoreError as error:
            self._paused = str(error)
            raise
        except Conflict:
            log.debug("A node or the Lease changed just as it was written.")
        except UserError as error:
            problems.append(str(error))
        await asyncio.sleep(0)  # Thousands of refusals in a storm must delay no page.

    async def _release(self, name: str, by: str) -> str:
        if (record := self._store.records.get(name)) is None or record.phase != "quarantined":
            raise UserError(f"Node {name} is not in quarantine. See `gpuwarden quarantine list`.")
        if (node := await self._nodes.read(name)) is None or node.uid != record.uid:
            await self._steps.advance(name)
        elif refusal := self._steps.release_refusal(name):
            raise UserError(refusal)
        else:
            text = f"Node {name} has left quarantine, because a person released it."
            await self._steps.end(record, node, self._store.entry("returned", text, record, by))
        return next(entry.reason for entry in self._store.log(KEPT_MAX) if entry.node == name)

    def _notice(self, incident: Incident) -> None:
        """Cordon at once, before the job that failed is placed on the same node again."""
        is_new = self._woken_by.get(incident.node) != incident.id
        if is_new and self._admission.is_candidate(incident):
            self._woken_by[incident.node] = incident.id
            self._wake.set()

    async def _acknowledged(self, node: NodeState, by: str) -> None:
        if node.cluster == self._server.cluster and node.node in self._store.records:
            async with self._lock:
                if record := self._store.records.get(node.node):
                    at_ms = self._server.fleet.now_ms()
                    self._store.write(replace(record, acknowledged_at_ms=at_ms, acknowledged_by=by))
