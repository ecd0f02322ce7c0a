"""Puts the server's services together, for `serve`, `run` and `demo`."""

import fcntl
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.access import Access
from gpuwarden_cli.daemons.quarantine import scheduler_nodes
from gpuwarden_cli.daemons.reclaim import scheduler_cluster
from gpuwarden_cli.daemons.runtime import new_registry, serving
from gpuwarden_cli.daemons.tokens import server_token
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Acknowledgement, Finding
from gpuwarden_sinks.actions.leadership import Election, SoleServer
from gpuwarden_sinks.alerts.service import Alerts
from gpuwarden_sinks.api.routes import ApiRoutes
from gpuwarden_sinks.dashboard.routes import DashboardRoutes
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.plans import unblocking
from gpuwarden_sinks.fragmentation.service import FragmentationService
from gpuwarden_sinks.history.service import HistoryService
from gpuwarden_sinks.incidents.service import IncidentService
from gpuwarden_sinks.metrics.service import FleetMetrics
from gpuwarden_sinks.owners.service import Owners
from gpuwarden_sinks.quarantine import settings as quarantine_settings
from gpuwarden_sinks.quarantine.service import Quarantine
from gpuwarden_sinks.quarantine.simulated import SimulatedNodes
from gpuwarden_sinks.reclaim.cluster import Cluster
from gpuwarden_sinks.reclaim.reclaimer import Reclaimer
from gpuwarden_sinks.reclaim.settings import LEASE_NAME
from gpuwarden_sinks.server.forwarding import Forwarding
from gpuwarden_sinks.server.gc_tuning import GcTuning
from gpuwarden_sinks.server.replica import Replica
from gpuwarden_sinks.server.service import ServerContext, Service, run_services
from gpuwarden_sinks.server.store import FILE_NAME, Store
from gpuwarden_sinks.silences.service import Silences

log = logging.getLogger(__name__)


class Server:
    """Every service around one fleet view. Add the services that feed the view to `services`.

    With `from_kafka`, the store is shared with other servers, and history reads its topics.
    Otherwise, give history its usage through `history.add`.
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
        self._access = Access(server_token(settings), settings.http, simulated is not None)
        self._send_ack = acknowledge
        self._lock_state_dir(settings)
        self.context = context = ServerContext(
            cluster=settings.cluster,
            fleet=fleet,
            store=Store(settings.state_path / FILE_NAME, leading=not from_kafka),
            registry=new_registry(),
            state_dir=settings.state_path,
            public_url=settings.http.url.rstrip("/"),
            acknowledge=self._acknowledge,
            simulated=simulated is not None,
        )
        name = f"{socket.gethostname()}:{settings.state_path.resolve()}"
        self._replica = Replica(context, settings.kafka, name) if from_kafka else None
        fleet.may_declare = lambda: context.store.leading
        self.incidents = IncidentService(context)
        kafka = settings.kafka if from_kafka else None
        self.history = HistoryService(context, settings.history, kafka)
        self.fragmentation = FragmentationService(context, settings.fragmentation)
        # A simulated server has the routes, but tells no owner and reaches no scheduler.
        acting = Settings() if simulated else settings
        silences = Silences(context)
        self.owners = Owners(context, acting.owners, acting.alerts, silences)
        self.reclaimer = Reclaimer(
            context,
            settings.reclaim,
            simulated or scheduler_cluster(settings, context, self.owners),
            SoleServer() if simulated else _election(settings, context, LEASE_NAME),
            partial(unblocking, fleet),
        )
        self.quarantine = Quarantine(
            context,
            settings.quarantine,
            SimulatedNodes() if simulated else scheduler_nodes(settings, context.store.confirm),
            _election(acting, context, quarantine_settings.LEASE_NAME),
            self.incidents.note,
        )
        self.services: list[Service] = [
            self.incidents,
            silences,
            self.owners,
            self.history,
            FleetMetrics(context, settings.metrics),
            self.reclaimer,
            self.quarantine,
            self.fragmentation,
            ApiRoutes(context, settings.rules, self.history.workloads),
            DashboardRoutes(),
            GcTuning(),
        ]
        if simulated is None:
            self.services += _external_services(context, settings, silences, self.owners)
            fleet.on_finding.append(self._log)
        self._logged: dict[str, str] = {}

    @asynccontextmanager
    async def listening(
        self, listen: str, not_ready: Callable[[], str | None]
    ) -> AsyncIterator[str]:
        """Serve every service's routes, and yield the URL."""
        routes = [route for service in self.services for route in service.routes()]
        if self._replica:
            routes = list(map(Forwarding(self._replica, self.context.store).wrap, routes))
        async with serving(listen, self.context.registry, not_ready, routes, self._access) as url:
            self._write_address(url.replace("//0.0.0.0", "//127.0.0.1").replace("[::]", "[::1]"))
            try:
                yield url
            finally:
                self._write_address("")

    async def run(self) -> None:
        async with self._replica.running() if self._replica else nullcontext():
            await run_services(self.services, self.context.registry, self.context.store)

    async def _acknowledge(self, command: Acknowledgement) -> None:
        await self._send_ack(command)
        self.incidents.note_ack(command)

    def _write_address(self, url: str) -> None:
        # With a full disk the server must still start, and commands can be given --server.
        with suppress(OSError):
            self._lock.truncate(0)
            os.write(self._lock.fileno(), url.encode())

    def _lock_state_dir(self, settings: Settings) -> None:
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


def _external_services(
    context: ServerContext, settings: Settings, silences: Silences, owners: Owners
) -> list[Service]:
    """Return the services that write to other systems. A simulated server has none of them."""
    services: list[Service] = [Alerts(context, settings.alerts, silences, owners.dispatchers)]
    if settings.events.enabled and settings.kubernetes.configured:
        # The Kubernetes client is slow to load, and a server outside Kubernetes never needs it.
        from gpuwarden_sinks.events.reporter import Reporter

        services.append(Reporter(context, settings.events, settings.kubernetes))
    return services


def _election(settings: Settings, context: ServerContext, lease_name: str) -> Election:
    if not settings.kubernetes.configured:
        return SoleServer()
    from gpuwarden_common.kubernetes.api import KubernetesApi
    from gpuwarden_sinks.actions.lease import Lease

    api = KubernetesApi(settings.kubernetes.client())
    namespace = settings.reclaim.lease_namespace
    return Lease(api, namespace, lease_name, context.fleet.now_ms, lambda: context.store.group)
