"""Tells a dead man's switch that samples are flowing from the agents to this server."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Final

from gpuwarden_common.errors import UserError
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import NodeState, Secret
from gpuwarden_sinks.alerts.receivers.base import Message
from gpuwarden_sinks.alerts.receivers.http import HttpReceiver, is_http_url
from gpuwarden_sinks.alerts.sent import Address
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.service import Service

log = logging.getLogger(__name__)

PAUSE_SECONDS: Final = 30
_SAMPLE_AGE_MS_MAX: Final = 300_000


class _Switch(HttpReceiver):
    def __init__(self, secret: Secret) -> None:
        if not is_http_url(url := secret.reveal()):
            raise UserError("alerts.heartbeat_url is not a URL. Put the whole https:// URL there.")
        super().__init__(Address("heartbeat"), "", url)

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        return {"status": "alive"}


class Heartbeat(Service):
    """Each heartbeat follows a new sample, so no timer can send one while the flow has stopped."""

    name = "heartbeat"
    leader_only = True

    def __init__(self, fleet: Fleet, url: Secret | None) -> None:
        self._fleet = fleet
        self._url = url
        self._sampled = asyncio.Event()
        self._problem = ProblemLog(log, "The heartbeat is delivered again", level=logging.ERROR)
        if url is not None:
            _Switch(url)  # A missing secret stops the start.
            fleet.on_node.append(self._note)

    async def run(self) -> None:
        while self._url is not None:
            self._sampled.clear()
            await self._sampled.wait()
            switch = _Switch(self._url)
            async with switch.connect() as connection:
                result = await switch.send(connection, (), self._fleet.now_ms())
            if result.outcome == "delivered":
                self._problem.clear()
            else:
                self._problem.report(f"Cannot send the heartbeat: {result.cause}.")
            await asyncio.sleep(PAUSE_SECONDS)

    def _note(self, old: NodeState | None, new: NodeState | None) -> None:
        """A state also changes with the node's facts, and is sent again when a worker starts."""
        if old is None or new is None or not new.devices or new.replayed:
            return
        at_ms = new.sampled_at_ms or 0
        is_recent = self._fleet.now_ms() - at_ms < _SAMPLE_AGE_MS_MAX + (new.interval_ms or 0)
        is_new = at_ms > (old.sampled_at_ms or 0)
        if self._fleet.caught_up and is_recent and is_new and not new.silent:
            self._sampled.set()
