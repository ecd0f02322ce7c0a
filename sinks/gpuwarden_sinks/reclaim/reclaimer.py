"""The server's part that reclaims, and its routes."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict
from gpuwarden_schemas import Finding
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.announcer import Announcer, Unblocking
from gpuwarden_sinks.reclaim.cluster import Cluster
from gpuwarden_sinks.reclaim.commands import Commands
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.judgement import INFORMING, reverted
from gpuwarden_sinks.reclaim.models import (
    ROUTE,
    BreakerStatus,
    Outcome,
    Reclaimability,
    Reclaims,
    SnoozeRequest,
    UndoRequest,
    Veto,
)
from gpuwarden_sinks.reclaim.savings import forget_old_savings
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.stopper import Stopper
from gpuwarden_sinks.reclaim.store import KEPT_MAX
from gpuwarden_sinks.reclaim.verifier import Verifier
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.store import StoreError
from gpuwarden_sinks.server.web import json_response, number

log = logging.getLogger(__name__)

STEP_SECONDS = 5

T = TypeVar("T")

_BEHIND = Veto("stale", "The server is catching up, and acts on nothing until it has.")


class Reclaimer(Service):
    """`step` is all of its work, so that it can also be driven on message time."""

    name = "reclaim"

    def __init__(
        self,
        context: ServerContext,
        settings: ReclaimSettings,
        cluster: Cluster | None,
        unblocking: Unblocking | None = None,
    ) -> None:
        self._desk = desk = ReclaimContext(context, settings, cluster)
        self.orders = Commands(desk)
        self._store = context.store
        self._announcer = Announcer(desk, unblocking)
        self._stopper = Stopper(desk)
        self._verifier = Verifier(desk)
        self._enforcing = settings.mode == "enforce"
        self._paused: Veto | None = _BEHIND
        self._reviewed_at_ms = 0
        self._declared: list[Finding] | None = [] if self._enforcing else None
        desk.metrics.tripped.set_function(lambda: desk.book.breaker.tripped_at_ms is not None)
        desk.metrics.enforcing.set_function(lambda: self._enforcing and self._paused is None)

    async def run(self) -> None:
        try:
            while True:
                await self.step()
                await asyncio.sleep(min(STEP_SECONDS, self._desk.settings.grace_seconds / 4))
        except asyncio.CancelledError:
            if self._enforcing:
                with suppress(UserError, TimeoutError):
                    await asyncio.wait_for(self._desk.cluster.resign(), 5)
            raise

    async def step(self) -> None:
        """Do what is due. A StoreError ends the step, so nothing is done unrecorded."""
        desk = self._desk
        if not desk.fleet.caught_up:
            self._paused = _BEHIND
            return
        try:
            paused = await self._lead() if self._enforcing else INFORMING
            await self._advance(leading=paused is None)
            if abs(desk.now_ms() - self._reviewed_at_ms) >= desk.settings.review_ms:
                started_ms = desk.now_ms()
                await self._verifier.review()
                forget_old_savings(self._store, started_ms)
                if paused is None:
                    await self._announcer.review()
                self._reviewed_at_ms = started_ms
        except StoreError as error:
            self._paused = Veto("standby", str(error))
            raise
        if paused and paused != self._paused and self._enforcing:
            log.warning("Not reclaiming. %s", paused.reason)
        self._paused = paused
        self._declare()

    def status(self, limit: int = 100) -> Reclaims:
        desk, breaker = self._desk, self._desk.book.breaker
        records = sorted(
            desk.book.records.values(), key=lambda r: -(r.reclaimed_at_ms or r.announced_at_ms)
        )
        announced = [record for record in records if record.phase in ("announced", "stopping")]
        done = [record for record in records if not record.underway]
        return Reclaims(
            cluster=desk.name,
            mode=desk.settings.mode,
            paused=self._paused.reason if self._enforcing and self._paused else None,
            breaker=BreakerStatus(
                tripped_at_ms=breaker.tripped_at_ms,
                reclaimed=len(breaker.recent(desk.now_ms(), desk.settings)),
                limit=desk.breaker_limit(),
                window_seconds=desk.settings.breaker_window_seconds,
            ),
            announced=[record.public() for record in announced[:limit]],
            done=[record.public() for record in done[:limit]],
            log=desk.book.log(limit),
        )

    def explain(self, cluster: str, key: str) -> Reclaimability:
        """Say why a workload is or is not reclaimable, without asking Kubernetes."""
        desk = self._desk
        last = desk.book.latest.get(key) if cluster == desk.name else None
        warned = last if last and last.underway else None
        vetoes = desk.judge.judge((cluster, key), warned.announced_at_ms if warned else None).vetoes
        if cluster != desk.name:
            vetoes.append(Veto("other_cluster", f"This server acts only in cluster {desk.name}."))
        elif not self._enforcing:
            vetoes.append(INFORMING)
        else:
            if last and last.hands_off:
                vetoes.append(reverted(last.workload, last.brought_back_by or "someone"))
            waits = None if warned else self._announcer.room_veto()
            vetoes += filter(None, (self._announcer.live_veto(key), waits, self._paused))
        if last and last.verifying:
            summary = wording.reclaimed(last)
        elif vetoes:
            summary = f"Not reclaimable. {vetoes[0].reason}"
        else:
            summary = (
                warned.warning if warned else "Reclaimable, unless Kubernetes shows otherwise."
            )
        return Reclaimability(
            reclaimable=not (vetoes or (last and last.verifying)),
            summary=summary,
            vetoes=vetoes,
            reclaim=last.public() if last else None,
        )

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        async def status(request: web.Request) -> web.Response:
            return json_response(self.status(int(number(request, "limit", 100, most=2 * KEPT_MAX))))

        async def explain(request: web.Request) -> web.Response:
            if not (key := request.query.get("workload")):
                raise UserError("Give workload as NAMESPACE/KIND/NAME.")
            return json_response(self.explain(request.query.get("cluster") or self._desk.name, key))

        async def undo(request: web.Request) -> web.Response:
            asked = await _body(request, UndoRequest)
            return json_response(Outcome(await self.orders.undo(asked.workload)))

        async def snooze(request: web.Request) -> web.Response:
            asked = await _body(request, SnoozeRequest)
            return json_response(Outcome(await self.orders.snooze(asked.workload, asked.hours)))

        async def reset_breaker(_: web.Request) -> web.Response:
            return json_response(Outcome(await self.orders.reset_breaker()))

        return (
            web.get(ROUTE, status),
            web.get(f"{ROUTE}/workload", explain),
            web.post(f"{ROUTE}/undo", undo),
            web.post(f"{ROUTE}/snooze", snooze),
            web.post(f"{ROUTE}/reset-breaker", reset_breaker),
        )

    async def _lead(self) -> Veto | None:
        try:
            async with self._desk.lock:
                rival = await self._desk.lead()
        except StoreError:
            raise
        except Conflict:
            rival = "unknown"
        except UserError as error:
            return Veto("kubernetes", str(error))
        return Veto("standby", f"Another server ({rival}) holds the Lease.") if rival else None

    async def _advance(self, *, leading: bool) -> None:
        desk = self._desk
        for id_ in [record.id for record in desk.book.records.values() if record.underway]:
            try:
                async with desk.lock:
                    if (record := desk.book.records.get(id_)) and record.underway:
                        await self._stopper.advance(record, leading=leading)
            except StoreError:
                raise
            except UserError as error:
                log.warning("%s", error)

    def _declare(self) -> None:
        """A server resolves only what it answers for, or two would quarrel.

        One that does not lead answers for its own changes. None answers for another cluster, until
        nothing is heard of that any more.
        """
        desk, book = self._desk, self._desk.book
        wanted = list(
            wording.findings(desk.name, book.latest.values(), book.breaker, desk.now_ms())
        )
        in_charge = self._paused is None or self._declared is None
        if not in_charge and wanted == self._declared:
            return
        own = {finding.id for finding in self._declared or ()}
        found = [finding for finding in desk.fleet.open.values() if finding.kind == "reclaim"]
        spared = {name for name in {f.cluster for f in found} - {desk.name} if self._lives(name)}
        if not in_charge:
            spared.add(desk.name)
        others = [each for each in found if each.cluster in spared and each.id not in own]
        desk.fleet.declare("reclaim", [*others, *wanted])
        self._declared = wanted

    def _lives(self, cluster: str) -> bool:
        fleet = self._desk.fleet
        demand = fleet.demand.get(cluster)
        if demand and fleet.now_ms() - demand.at_ms < wording.NEWS_MS:
            return True
        return any(node.cluster == cluster for node in fleet.nodes.values())


async def _body(request: web.Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the request: {error}.") from None
