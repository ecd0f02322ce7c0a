"""What every daemon shares: probes, metrics and a clean stop."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvloop
from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.access import Access, AccessDenied, is_loopback
from gpuwarden_cli.daemons.logs import log_to_stderr
from gpuwarden_common.errors import UserError
from gpuwarden_sinks.server.caller import current_caller
from gpuwarden_sinks.server.yielding import cooperatively

log = logging.getLogger(__name__)

REQUEST_BYTES_MAX = 64 << 10
_LEFTOVER_SECONDS = 2

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Family:
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> Iterable[Metric]:
        return [self._family]


def run_daemon(settings: Settings, main: Coroutine[Any, Any, None]) -> None:
    """Run `main` until it ends. SIGTERM and SIGINT cancel it, so that it can clean up."""
    log_to_stderr(settings.log_level)
    disable_created_metrics()  # type: ignore[no-untyped-call]

    async def until_signalled() -> None:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task
        log.info("Stopped")

    loop = uvloop.new_event_loop()
    try:
        loop.run_until_complete(until_signalled())
    except ExceptionGroup as group:
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, UserError):
            raise first from None
        raise
    finally:
        loop.run_until_complete(_cancel_leftovers())
        loop.close()


async def _cancel_leftovers() -> None:
    """`asyncio.run` would wait for ever on a library's task that ignores being cancelled."""
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=_LEFTOVER_SECONDS)


def new_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


@asynccontextmanager
async def serving(
    listen: str,
    registry: CollectorRegistry,
    not_ready: Callable[[], str | None],
    routes: Iterable[web.AbstractRouteDef] = (),
    access: Access | None = None,
    needs_restart: Callable[[], str | None] = lambda: None,
) -> AsyncIterator[str]:
    """Serve /healthz, /readyz, /metrics and `routes`, and yield the URL.

    `not_ready` returns the reason why the daemon is not ready, or None. `needs_restart` does
    the same for /healthz.
    """
    host, port = _address(listen)

    def probe(problem: Callable[[], str | None]) -> _Handler:
        async def answer(_: web.Request) -> web.Response:
            reason = problem()
            return web.Response(text=f"{reason or 'ok'}\n", status=503 if reason else 200)

        return answer

    async def metrics(_: web.Request) -> web.Response:
        # All figures are read at one moment. Formatting is the slow part, and gives way to pages.
        texts = [generate_latest(_Family(each)) async for each in cooperatively(registry.collect())]
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=b"".join(texts), headers=headers)

    @web.middleware
    async def guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            if access:
                current_caller.set(access.admit(request, bound_to_loopback=is_loopback(host)))
            return await handler(request)
        except AccessDenied as error:
            challenge = {"WWW-Authenticate": "Bearer"}
            return web.json_response({"error": str(error)}, status=error.status, headers=challenge)
        except UserError as error:
            return web.json_response({"error": str(error)}, status=400)
        except web.HTTPRequestEntityTooLarge as error:
            return web.json_response({"error": error.text}, status=error.status)
        except web.RequestPayloadError:
            return web.json_response({"error": "Cannot decode the request's body."}, status=400)

    app = web.Application(middlewares=[guard], client_max_size=REQUEST_BYTES_MAX)
    probes = {"/healthz": probe(needs_restart), "/readyz": probe(not_ready), "/metrics": metrics}
    app.add_routes([*(web.get(path, handler) for path, handler in probes.items()), *routes])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UserError(
                f"Cannot listen on {listen}: {error.strerror}. Choose another with --listen."
            ) from None
        url = f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
        log.info("Listening on %s", url)
        yield url
    finally:
        await runner.cleanup()


def _address(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise UserError(f"--listen {listen} is not HOST:PORT. Write it like 127.0.0.1:9470.")
    return host.strip("[]"), int(port)
