"""The reclaim service and its routes."""

import asyncio
import logging
from collections.abc import Sequence

from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Finding
from gpuwarden_sinks.actions.leadership import Election
from gpuwarden_sinks.actions.models import Outcome
from gpuwarden_sinks.actions.store import KEPT_MAX
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.announcer import Announcer
from gpuwarden_sinks.reclaim.cluster import Cluster
from gpuwarden_sinks.reclaim.commands import Commands
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.informer import Informer
from gpuwarden_sinks.reclaim.judgement import INFORMING, Unblocking, reverted
from gpuwarden_sinks.reclaim.models import (
    ROUTE,
    BreakerStatus,
    Reclaimability,
    Reclaims,
    ResetRequest,
    Snooze,
    SnoozeRequest,
    UndoRequest,
    Veto,
    WouldReclaims,
)
from gpuwarden_sinks.reclaim.savings import forget_old_savings
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.stopper import Stopper
from gpuwarden_sinks.reclaim.store import ReclaimRecord
from gpuwarden_sinks.reclaim.verifier import Verifier
from gpuwarden_sinks.server.caller import acting_user
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.store import StoreError
from gpuwarden_sinks.server.web import json_body, json_response, number

log = logging.getLogger(__name__)

STEP_SECONDS = 5


_BEHIND = Veto("stale", "The server is catching up, and takes no action until it is done.")


class Reclaimer(Service):
    """`step` is all of its work, so that it can also be driven on message time."""

    name = "reclaim"
    leader_only = True

    def __init__(
        self,
        server: ServerContext,
        settings: ReclaimSettings,
        cluster: Cluster | None,
        election: Election,
        unblocking: Unblocking = lambda *_: (),
    ) -> None:
        self._context = context = ReclaimContext(server, settings, cluster, election, unblocking)
        self.commands = Commands(context)
        self._server_store = server.store
        self._announcer = Announcer(context)
        self._informer = Informer(context, server.store)
        self._stopper = Stopper(context)
        self._verifier = Verifier(context)
        self._enforcing = settings.mode == "enforce"
        self._paused: Veto | None = _BEHIND
        self._reviewed_at_ms = 0
        self._declared: list[Finding] | None = [] if self._enforcing else None
        context.metrics.tripped.set_function(
            lambda: context.store.breaker.tripped_at_ms is not None
        )
        context.metrics.enforcing.set_function(lambda: self._enforcing and self._paused is None)

    async def run(self) -> None:
        try:
            while True:
                await self.step()
                await asyncio.sleep(min(STEP_SECONDS, self._context.settings.grace_seconds / 4))
        except asyncio.CancelledError:
            self._paused = _BEHIND
            if self._enforcing and self._server_store.leading:
                await self._context.leadership.release()
            raise

    async def step(self) -> None:
        """Do what is due. A StoreError ends the step, so nothing is done unrecorded."""
        context = self._context
        if not context.fleet.caught_up:
            self._paused = _BEHIND
            return
        try:
            paused = await self._acquire_lease() if self._enforcing else INFORMING
            await self._advance(leading=paused is None)
            if not self._enforcing:
                await self._informer.tick()
            if abs(context.now_ms() - self._reviewed_at_ms) >= context.settings.review_ms:
                started_ms = context.now_ms()
                await self._verifier.review()
                forget_old_savings(self._server_store, started_ms)
                if paused is None:
                    await self._announcer.review()
                if not self._enforcing:
                    self._informer.save()
                self._reviewed_at_ms = started_ms
        except StoreError as error:
            self._paused = Veto("standby", str(error))
            raise
        if paused and paused != self._paused and self._enforcing:
            log.warning("Not reclaiming. %s", paused.reason)
        self._paused = paused
        self._declare()

    def status(self, limit: int = 100, offset: int = 0) -> Reclaims:
        page = slice(offset, offset + limit)
        context, breaker = self._context, self._context.store.breaker
        records = sorted(
            context.store.records.values(), key=lambda r: -(r.reclaimed_at_ms or r.announced_at_ms)
        )
        announced = [record for record in records if record.phase in ("announced", "stopping")]
        done = [record for record in records if not record.in_progress]
        stopped = [record for record in done if self._is_still_stopped(record)]
        return Reclaims(
            cluster=context.cluster_name,
            mode=context.settings.mode,
            paused=paused.reason if self._enforcing and (paused := self._own_veto()) else None,
            breaker=BreakerStatus(
                tripped_at_ms=breaker.tripped_at_ms,
                reclaimed=len(breaker.recent(context.now_ms(), context.settings)),
                limit=context.breaker_limit(),
                window_seconds=context.settings.breaker_window_seconds,
            ),
            announced=[record.public() for record in announced[page]],
            done=[record.public() for record in done[page]],
            log=context.store.log(offset + limit)[page],
            stopped=[record.public() for record in stopped[page]],
            snoozed=self._snoozed()[page],
        )

    def dry_run(self, limit: int = 100, offset: int = 0) -> WouldReclaims:
        return self._informer.status(slice(offset, offset + limit))

    def explain(self, cluster: str, key: str) -> Reclaimability:
        """Say why a workload is or is not reclaimable, without asking its scheduler."""
        context = self._context
        last = context.store.latest.get(key) if cluster == context.cluster_name else None
        warned = last if last and last.in_progress else None
        vetoes = context.judge.judge(
            (cluster, key),
            warned.announced_at_ms if warned else None,
            jobs=warned.job_ids if warned else (),
        ).vetoes
        if cluster == context.cluster_name and (snooze := context.snoozes.get(key)):
            vetoes.insert(0, Veto("snoozed", snooze.reason))
        if cluster != context.cluster_name:
            vetoes.append(
                Veto("other_cluster", f"This server acts only in cluster {context.cluster_name}.")
            )
        elif not self._enforcing:
            vetoes.append(INFORMING)
        else:
            if last and last.blocked_by_revert:
                vetoes.append(reverted(last.workload, last.brought_back_by or "someone"))
            waits = None if warned else self._announcer.breaker_veto()
            live = self._announcer.last_veto(key)
            if live and live.code == "snoozed" and context.snoozes.get(key):
                live = None
            vetoes += filter(None, (live, waits, self._own_veto()))
        if last and last.verifying:
            summary = wording.reclaimed(last)
        elif vetoes:
            summary = f"Not reclaimable. {vetoes[0].reason}"
        else:
            summary = warned.warning if warned else "Reclaimable, if the scheduler's checks pass."
        return Reclaimability(
            reclaimable=not (vetoes or (last and last.verifying)),
            summary=summary,
            vetoes=vetoes,
            reclaim=last.public() if last else None,
            stopped=last is not None and self._is_still_stopped(last),
            can_snooze=cluster == context.cluster_name and self.commands.can_snooze(key),
        )

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        async def status(request: web.Request) -> web.Response:
            return json_response(self.status(*_page(request)))

        async def dry_run(request: web.Request) -> web.Response:
            return json_response(self.dry_run(*_page(request)))

        async def explain(request: web.Request) -> web.Response:
            if not (key := request.query.get("workload")):
                raise UserError("Give workload as NAMESPACE/KIND/NAME.")
            return json_response(
                self.explain(request.query.get("cluster") or self._context.cluster_name, key)
            )

        async def undo(request: web.Request) -> web.Response:
            asked = await json_body(request, UndoRequest)
            message = await self.commands.undo(asked.workload, acting_user(asked.by))
            return json_response(Outcome(message))

        async def snooze(request: web.Request) -> web.Response:
            asked = await json_body(request, SnoozeRequest)
            message = await self.commands.snooze(asked.workload, asked.hours, acting_user(asked.by))
            return json_response(Outcome(message))

        async def reset_breaker(request: web.Request) -> web.Response:
            by = (await json_body(request, ResetRequest)).by if await request.read() else ""
            return json_response(Outcome(await self.commands.reset_breaker(acting_user(by))))

        return (
            web.get(ROUTE, status),
            web.get(f"{ROUTE}/dry-run", dry_run),
            web.get(f"{ROUTE}/workload", explain),
            web.post(f"{ROUTE}/undo", undo),
            web.post(f"{ROUTE}/snooze", snooze),
            web.post(f"{ROUTE}/reset-breaker", reset_breaker),
        )

    def _own_veto(self) -> Veto | None:
        """Standing by is no veto, because the leader reclaims."""
        return self._paused if self._server_store.leading else None

    def _is_still_stopped(self, record: ReclaimRecord) -> bool:
        """Once verification has ended, only its GPUs show that a workload runs again."""
        context, key = self._context, record.workload.key
        if record.phase != "reclaimed" or context.store.latest[key].id != record.id:
            return False
        return record.verifying or not context.fleet.workloads.nodes((record.cluster, key))

    def _snoozed(self) -> list[Snooze]:
        context = self._context
        found = {
            key: Snooze(workload=held[0].holding.workload, until_ms=None, reason=veto.reason)
            for key, (_, veto) in context.live_vetoes.items()
            if veto.code == "snoozed"
            and (held := context.fleet.workloads.held((context.cluster_name, key)))
        }
        return [snooze for _, snooze in sorted((found | context.snoozes.current()).items())]

    async def _acquire_lease(self) -> Veto | None:
        try:
            async with self._context.lock:
                standby = await self._context.leadership.acquire()
        except StoreError:
            raise
        except UserError as error:
            return Veto("kubernetes", str(error))
        return Veto("standby", standby) if standby else None

    async def _advance(self, *, leading: bool) -> None:
        context = self._context
        for id_ in [record.id for record in context.store.records.values() if record.in_progress]:
            try:
                async with context.lock:
                    if (record := context.store.records.get(id_)) and record.in_progress:
                        await self._stopper.advance(record, leading=leading)
            except StoreError:
                raise
            except UserError as error:
                log.warning("%s", error)

    def _declare(self) -> None:
        """Publish findings, without undoing those of another server.

        The leader owns its cluster's findings, and a standby only those that it declared itself.
        Another cluster's findings are resolved only once that cluster has stopped reporting.
        """
        context, store = self._context, self._context.store
        wanted = list(
            wording.findings(
                context.cluster_name, store.latest.values(), store.breaker, context.now_ms()
            )
        )
        leading = self._paused is None or self._declared is None
        if not leading and wanted == self._declared:
            return
        own = {finding.id for finding in self._declared or ()}
        found = [finding for finding in context.fleet.open.values() if finding.kind == "reclaim"]
        spared = {
            name
            for name in {f.cluster for f in found} - {context.cluster_name}
            if self._is_reporting(name)
        }
        if not leading:
            spared.add(context.cluster_name)
        others = [each for each in found if each.cluster in spared and each.id not in own]
        context.fleet.declare("reclaim", [*others, *wanted])
        self._declared = wanted

    def _is_reporting(self, cluster: str) -> bool:
        fleet = self._context.fleet
        demand = fleet.demand.get(cluster)
        if demand and fleet.now_ms() - demand.at_ms < wording.NOTICE_OPEN_MS:
            return True
        return any(node.cluster == cluster for node in fleet.nodes.values())


def _page(request: web.Request) -> tuple[int, int]:
    most = 2 * KEPT_MAX
    first = request.query.get("offset", "0") == "0"
    offset = 0 if first else number(request, "offset", 0, most=most)
    return int(number(request, "limit", 100, most=most)), int(offset)
