"""Keeps the silences, and serves their routes."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Final

import msgspec
from aiohttp import web
from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import moment
from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_schemas import NodeState
from gpuwarden_sinks.server.caller import acting_user
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.web import json_body, json_response
from gpuwarden_sinks.silences.models import (
    DAYS_MAX,
    ROUTE,
    EndRequest,
    Silence,
    SilenceList,
    SilenceRequest,
    SilenceResult,
)

log = logging.getLogger(__name__)

_TICK_SECONDS: Final = 0.5
_ENDED_KEPT_MS: Final = 30 * DAY_MS
_ACTIVE_MAX: Final = 1000
_TEXT_LENGTH_MAX: Final = 500


class Silences(Service):
    name = "silences"

    def __init__(self, context: ServerContext) -> None:
        self.on_change: list[Callable[[], None]] = []
        """Called when a silence begins or ends."""
        self._fleet = context.fleet
        self._table = context.store.table("silences", Silence)
        self.active = self.listed().active
        context.store.watch("silences", lambda _: self._reload())

    def listed(self) -> SilenceList:
        now_ms = self._fleet.now_ms()
        stored = sorted(self._table.items().values(), key=lambda silence: silence.until_ms)
        stored = [silence for silence in stored if silence.until_ms > now_ms - _ENDED_KEPT_MS]
        return SilenceList(
            active=[silence for silence in stored if silence.until_ms > now_ms],
            ended=[silence for silence in reversed(stored) if silence.until_ms <= now_ms],
        )

    def create(self, request: SilenceRequest) -> SilenceResult:
        if not 0 < request.hours <= DAYS_MAX * 24:
            raise UserError(
                f"A silence must last more than no time, and at most {DAYS_MAX} days. To leave "
                "something out for good, use a receiver's filters."
            )
        if len(self.active) >= _ACTIVE_MAX:
            raise UserError(f"There are already {_ACTIVE_MAX:,} silences. End some first.")
        now_ms = self._fleet.now_ms()
        hashed = msgspec.json.encode([now_ms, request.scope, request.name, request.cluster])
        silence = Silence(
            id=hashlib.blake2b(hashed, digest_size=5).hexdigest(),
            scope=request.scope,
            name=_text("a name", request.name),
            cluster=request.cluster and _text("a cluster", request.cluster),
            reason=_text("a reason", request.reason),
            by=_text("who asks, as `by`", acting_user(request.by)),
            created_at_ms=now_ms,
            until_ms=now_ms + round(request.hours * HOUR_MS),
        )
        clusters = {node.cluster for node in self._fleet.nodes.values() if _is_on(node, silence)}
        if silence.scope == "node" and len(clusters) > 1:
            raise UserError(
                f"The clusters {', '.join(sorted(clusters))} each have a node {silence.name}. "
                "Write CLUSTER/NODE."
            )
        message = (
            f"Silenced {silence.scope} {silence.name} until {moment(silence.until_ms)}. "
            f"To end it sooner, run `gpuwarden silence end {silence.id}`."
        )
        if not clusters:
            message += f" No {silence.scope} of that name has GPUs now, so check the spelling."
        if not request.dry_run:
            self._save(silence)
            log.info("%s: %s Reason: %s", silence.by, message, silence.reason)
        return SilenceResult(silence, message)

    def end(self, request: EndRequest) -> SilenceResult:
        by, now_ms = _text("who asks, as `by`", acting_user(request.by)), self._fleet.now_ms()
        silence = self._table.get(_text("the silence's id", request.id))
        if silence is None:
            raise UserError(f"No silence has the id {request.id}. See `gpuwarden silence list`.")
        about = f"The silence of {silence.scope} {silence.name}"
        if silence.until_ms <= now_ms:
            return SilenceResult(silence, f"{about} already ended at {moment(silence.until_ms)}.")
        silence = replace(silence, until_ms=now_ms, ended_by=by)
        if not request.dry_run:
            self._save(silence)
            log.info("%s ended silence %s", by, silence.id)
        return SilenceResult(silence, f"{about} has ended. What is still wrong will alert again.")

    async def run(self) -> None:
        while True:
            if self.active and self.active[0].until_ms <= self._fleet.now_ms():
                self._reload()
            await asyncio.sleep(_TICK_SECONDS)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        async def listed(_: web.Request) -> web.Response:
            return json_response(self.listed())

        async def create(request: web.Request) -> web.Response:
            return json_response(self.create(await json_body(request, SilenceRequest)))

        async def end(request: web.Request) -> web.Response:
            return json_response(self.end(await json_body(request, EndRequest)))

        return web.get(ROUTE, listed), web.post(ROUTE, create), web.post(f"{ROUTE}/end", end)

    def _save(self, silence: Silence) -> None:
        for old in self._table.items().values():
            if old.until_ms < self._fleet.now_ms() - _ENDED_KEPT_MS:
                self._table.delete(old.id)
        self._table.put(silence.id, silence)
        self._reload()

    def _reload(self) -> None:
        self.active = self.listed().active
        for listener in self.on_change:
            listener()


def _text(what: str, text: str) -> str:
    if not 0 < len(text.strip()) <= _TEXT_LENGTH_MAX:
        raise UserError(f"Give {what}, in 1 to {_TEXT_LENGTH_MAX} characters.")
    return text.strip()


def _is_on(node: NodeState, silence: Silence) -> bool:
    """Whether a silence names this node, or anything that holds its GPUs."""
    if silence.scope == "node":
        return silence.matches(node.cluster, node.node, None, "")
    holdings = (holding for device in node.devices for holding in device.holdings)
    return any(silence.matches(node.cluster, "", each.workload, each.team) for each in holdings)
