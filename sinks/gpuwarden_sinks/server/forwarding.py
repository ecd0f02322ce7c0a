"""Runs each command on the leader. A standby passes it there through Kafka, once it is admitted."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

import msgspec
from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS
from gpuwarden_sinks.server.caller import Caller, current_caller
from gpuwarden_sinks.server.replica import Replica
from gpuwarden_sinks.server.store import Place, Store

log = logging.getLogger(__name__)

_COMMAND: Final = ".command"
_ANSWER: Final = ".answer"
_WAIT_SECONDS: Final = 25
_CONFIRM_SECONDS: Final = 2
_BODY_BYTES_MAX: Final = 64 << 10
_UNCONFIRMED: Final = " Kafka has not stored this yet. Check it again once Kafka is back."


class _Command(msgspec.Struct):
    """It stands in for the request, of which a command's route reads only the body."""

    path: str
    body: bytes
    caller: Caller

    async def read(self) -> bytes:
        return self.body


class _Answer(msgspec.Struct):
    status: int
    body: dict[str, Any]


class Forwarding:
    def __init__(self, replica: Replica, store: Store) -> None:
        self._replica = replica
        self._store = store
        self._handlers: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        self._asked: dict[str, asyncio.Queue[_Answer]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        replica.on_message.append(self._take)

    def wrap(self, route: web.AbstractRouteDef) -> web.AbstractRouteDef:
        """Every POST to the API is a command."""
        posted = isinstance(route, web.RouteDef) and route.method == "POST"
        if not (isinstance(route, web.RouteDef) and posted and route.path.startswith("/api/")):
            return route
        self._handlers[route.path] = route.handler
        return web.post(route.path, partial(self._handle, route.path))

    async def _handle(self, path: str, request: web.Request) -> web.Response:
        command = _Command(path, await request.read(), current_caller.get())
        if len(command.body) > _BODY_BYTES_MAX:
            raise UserError(f"A command may have at most {_BODY_BYTES_MAX:,} bytes.")
        await self._replica.flush(_CONFIRM_SECONDS)  # After a pause, this finds the new leader.
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                while not (self._store.leading or self._replica.hears_leader):
                    await asyncio.sleep(0.05)
                answer = None if self._store.leading else await self._ask(command)
        except KAFKA_ERRORS:
            cause = (
                "The leading server has not answered, so this may not have been done. "
                "Check Kafka and the servers with `gpuwarden doctor`, and try again."
            )
            answer = _Answer(503, {"error": cause})
        answer = answer or await self._run(command)
        return web.json_response(answer.body, status=answer.status)

    async def _ask(self, command: _Command) -> _Answer:
        id_ = secrets.token_hex(8)
        self._asked[id_] = asyncio.Queue()
        try:
            await self._replica.send([((_COMMAND, id_), msgspec.json.encode(command))])
            return await self._asked[id_].get()
        finally:
            del self._asked[id_]

    async def _run(self, command: _Command) -> _Answer:
        current_caller.set(command.caller)
        try:
            response = await self._handlers[command.path](command)
        except UserError as error:
            return _Answer(400, {"error": str(error)})
        body = msgspec.json.decode(response.body)
        if not await self._replica.flush(_CONFIRM_SECONDS) and "message" in body:
            body["message"] += _UNCONFIRMED
        return _Answer(response.status, body)

    def _take(self, place: Place, value: bytes) -> None:
        kind, id_ = place
        if kind == _ANSWER and id_ in self._asked:
            answer = msgspec.json.decode(value, type=_Answer)
            # The changes that were read with it are applied before the waiting task runs.
            self._asked[id_].put_nowait(answer)
        elif kind == _COMMAND and self._store.leading:
            self._answering.add(task := asyncio.create_task(self._answer(id_, value)))
            task.add_done_callback(self._answering.discard)

    async def _answer(self, id_: str, value: bytes) -> None:
        try:
            answer = await self._run(msgspec.json.decode(value, type=_Command))
            await self._replica.send([((_ANSWER, id_), msgspec.json.encode(answer))])
        except Exception:
            log.exception("Cannot answer a command that a standby passed on")
