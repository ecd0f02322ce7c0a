"""Puts the server's parts together, for `serve`, `run` and `demo`."""

import fcntl
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from gpuwarden_cli.daemon import new_registry, serving
from gpuwarden_cli.interpreter import Interpreter
from gpuwarden_cli.settings import Settings
from gpuwarden_cli.tokens import server_token
from gpuwarden_schemas import Acknowledgement, Finding
from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_sinks.alerts import parts as alerts
from gpuwarden_sinks.api import parts as api
from gpuwarden_sinks.dashboard import parts as dashboard
from gpuwarden_sinks.events import parts as events
from gpuwarden_sinks.fleet import Fleet
from gpuwarden_sinks.fragmentation import parts as fragmentation
from gpuwarden_sinks.history import parts as history
from gpuwarden_sinks.metrics import parts as metrics
from gpuwarden_sinks.reclaim import parts as reclaim
from gpuwarden_sinks.reclaim.cluster import Cluster
from gpuwarden_sinks.server import Context, Part, run_parts
from gpuwarden_sinks.store import FILE_NAME, Store

log = logging.getLogger(__name__)


class Server:
    """Every part around one fleet view. Add the parts that feed the view to `parts`.

    With `from_kafka`, history reads its topics; otherwise give it usage through `history.add`.
    """

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        acknowledge: Callable[[Acknowledgement], Awaitable[None]],
        *,
        from_kafka: bool = False,
        simulated: Cluster | None = None,
    ) -> None:
        self._token = server_token(settings)
        self._claim_state_dir(settings)
        self.context = context = Context(
            cluster=settings.cluster,
            fleet=fleet,
            store=Store(settings.state_path / FILE_NAME),
            registry=new_registry(),
            state_dir=settings.state_path,
            public_url=settings.http.url.rstrip("/"),
            acknowledge=acknowledge,
            simulated=simulated is not None,
        )
        kafka = settings.kafka if from_kafka else None
        (self.history,) = history.build(context, settings.history, kafka)
        (gaps,) = fragmentation.build(context, settings.fragmentation)
        unblocking = gaps.unblocking_workloads
        self.parts: list[Part] = [
            self.history,
            *alerts.build(context, settings.alerts),
            *events.build(context, settings.events, settings.kubernetes),
            *metrics.build(context, settings.metrics),
            *reclaim.build(context, settings.reclaim, settings.kubernetes, unblocking, simulated),
            gaps,
            *api.build(context, settings.rules),
            *dashboard.build(),
            Interpreter(),
        ]
        if simulated is None:
            fleet.on_finding.append(self._log)
        self._logged: dict[str, str] = {}

    @asynccontextmanager
    async def listening(
        self, listen: str, not_ready: Callable[[], str | None]
    ) -> AsyncIterator[str]:
        """Serve every part's routes, and yield the URL."""
        routes = [route for part in self.parts for route in part.routes()]
        async with serving(listen, self.context.registry, not_ready, routes, self._token) as url:
            self._leave_address(url.replace("//0.0.0.0", "//127.0.0.1").replace("[::]", "[::1]"))
            try:
                yield url
            finally:
                self._leave_address("")

    async def run(self) -> None:
        await run_parts(self.parts, self.context.registry)

    def _leave_address(self, url: str) -> None:
        # With a full disk the server must still start, and commands can be given --server.
        with suppress(OSError):
            self._lock.truncate(0)
            os.write(self._lock.fileno(), url.encode())

    def _claim_state_dir(self, settings: Settings) -> None:
        try:
            self._lock = settings.lock_path.open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another gpuwarden is using {settings.state_path}. Stop it, or set state_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot lock {settings.state_path}: {error.strerror}. "
                "Set state_dir to a writable folder on a local disk."
            ) from None

    def _log(self, finding: Finding) -> None:
        """Log the findings that would page by default, as they open, escalate and resolve."""
        if finding.resolved_at_ms is not None:
            if self._logged.pop(finding.id, None) and self.context.fleet.caught_up:
                log.info("Resolved %s", finding.id)
        elif finding.severity in ("warning", "critical"):
            before, self._logged[finding.id] = self._logged.get(finding.id), finding.severity
            if before != finding.severity and self.context.fleet.caught_up:
                log.info("%s %s: %s", finding.severity.capitalize(), finding.id, finding.summary)
