"""The service that runs a dispatcher for each destination, and reports on them."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuwarden_common.errors import UserError
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_sinks.alerts.dispatcher import Dispatcher
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.outbox import Outbox, stored_addresses
from gpuwarden_sinks.alerts.receivers.base import Receiver, ReceiverSettings
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.schedule import Schedule
from gpuwarden_sinks.alerts.sent import Address
from gpuwarden_sinks.alerts.settings import RECEIVERS, AlertSettings
from gpuwarden_sinks.server.service import RESTART_DELAY_SECONDS, ServerContext, Service
from gpuwarden_sinks.silences.service import Silences

log = logging.getLogger(__name__)

_SECRETS_REREAD_SECONDS: Final = 2


class Alerts(Service, Collector):
    """A dispatcher belongs to a destination, not to a receiver's name.

    So receivers that share a routing key share its rate limit, and renaming one pages nobody. When
    a destination is removed, or its secret changes, its dispatcher stays to resolve its alerts.
    The dispatchers in `others` run elsewhere, and only share the metrics.
    """

    name = "alerts"

    def __init__(
        self,
        context: ServerContext,
        settings: AlertSettings,
        silences: Silences | None = None,
        others: Sequence[Dispatcher] = (),
    ) -> None:
        self._others = others
        self._context = context
        self._settings = settings
        self._results: Counter[tuple[str, str]] = Counter()
        self._dispatchers: dict[str, Dispatcher] = {}
        self._configured = {
            address: (self._create(address, route), route)
            for name, route in settings.receivers.items()
            for address in route.addresses(name)
        }
        self._secret_problem = ProblemLog(log, level=logging.ERROR)
        stored = stored_addresses(context.store)
        self._index = AlertIndex(context.fleet, silences) if self._configured or stored else None
        if self._index is not None:
            self._index.on_change.append(self._mark_changed)
        self._route()
        self._retire_unconfigured()
        context.store.on_role.append(self._retire_unconfigured)
        context.registry.register(self)

    async def run(self) -> None:
        if self._index is None or (self._context.store.leading and not self._dispatchers):
            log.info("No receiver is set under [alerts], so nobody is paged")
            return
        running: set[Dispatcher] = set()
        async with asyncio.TaskGroup() as group:
            while True:
                running.intersection_update(self._dispatchers.values())
                for dispatcher in set(self._dispatchers.values()) - running:
                    running.add(dispatcher)
                    group.create_task(self._keep_running(dispatcher))
                await asyncio.sleep(_SECRETS_REREAD_SECONDS)
                self._index.tick(self._context.fleet.now_ms())
                self._reread_secrets()
                self._route()

    def collect(self) -> Iterator[Metric]:
        dispatchers: dict[str, list[Dispatcher]] = {name: [] for name in self._settings.receivers}
        results = sum((dispatcher.results for dispatcher in self._others), self._results)
        for dispatcher in (*self._dispatchers.values(), *self._others):
            dispatchers.setdefault(dispatcher.receiver.address.receiver, []).append(dispatcher)
        requests = CounterMetricFamily(
            "gpuwarden_alert_requests",
            "Requests to a receiver: delivered, failed (will be retried) or refused (not retried).",
            labels=["receiver", "result"],
        )
        sent = GaugeMetricFamily(
            "gpuwarden_alerts_open", "Alerts sent and not yet resolved.", labels=["receiver"]
        )
        delay = GaugeMetricFamily(
            "gpuwarden_alert_delay_seconds",
            "How long the oldest undelivered alert or resolution has been due.",
            labels=["receiver"],
        )
        unsaved = GaugeMetricFamily(
            "gpuwarden_alerts_unrecorded",
            "Deliveries recorded only in memory, because the disk cannot be written.",
            labels=["receiver"],
        )
        for name in sorted({*dispatchers, *(name for name, _ in results)}):
            own = dispatchers.get(name, [])
            for result in ("delivered", "failed", "refused"):
                requests.add_metric([name, result], results[name, result])
            sent.add_metric([name], max((len(dispatcher.outbox) for dispatcher in own), default=0))
            delay.add_metric(
                [name], max((dispatcher.delay_seconds() for dispatcher in own), default=0)
            )
            unsaved.add_metric([name], sum(dispatcher.outbox.unsaved for dispatcher in own))
        yield from (requests, sent, delay, unsaved)

    def _create(self, address: Address, settings: ReceiverSettings | None) -> Receiver:
        if address.type not in RECEIVERS:
            raise UserError(f"This version has no receiver of type {address.type!r}.")
        try:
            return RECEIVERS[address.type].create(address, self._context.public_url, settings)
        except UserError as error:
            raise UserError(f"alerts.{address.receiver}: {error}") from None

    def _reread_secrets(self) -> None:
        for address, (_, route) in self._configured.items():
            try:
                self._configured[address] = (self._create(address, route), route)
            except UserError as error:
                self._secret_problem.report(f"{error} The last good value stays in use.")

    def _route(self) -> None:
        routes: defaultdict[str, list[Route]] = defaultdict(list)
        for receiver, route in self._configured.values():
            if receiver.destination not in routes:
                self._dispatcher(receiver).receiver = receiver
            routes[receiver.destination].append(route)
        for destination, dispatcher in self._dispatchers.items():
            dispatcher.schedule.set_routes(routes[destination])

    def _dispatcher(self, receiver: Receiver) -> Dispatcher:
        assert self._index is not None
        if receiver.destination not in self._dispatchers:
            outbox = Outbox(self._context.store, receiver.destination, receiver.address)
            schedule = Schedule(self._index, outbox, type(receiver), self._settings.settle_seconds)
            self._dispatchers[receiver.destination] = Dispatcher(
                self._context.fleet, receiver, outbox, schedule, self._results
            )
        return self._dispatchers[receiver.destination]

    def _retire_unconfigured(self) -> None:
        if self._index is not None and self._context.store.leading:
            stored = stored_addresses(self._context.store)
            for destination in stored.keys() - self._dispatchers.keys():
                self._retire(destination, stored[destination])

    def _retire(self, destination: str, address: Address) -> None:
        """Resolve what an earlier server sent to a place that the settings no longer name."""
        try:
            receiver = self._create(address, None)
            if receiver.destination == destination:
                self._dispatcher(receiver)
                return
            cause = "Its secret has changed."
        except UserError as error:
            cause = str(error)
        outbox = Outbox(self._context.store, destination, address)
        places = [(subject, id_) for subject in outbox.subjects() for id_ in outbox.of(subject)]
        for _, id_ in places:
            log.error("%s: resolve %s by hand. %s", address.receiver, id_, cause)
        self._results[address.receiver, "refused"] += len(places)
        outbox.write(dict.fromkeys(places))

    def _mark_changed(self, subject: str, urgent: bool) -> None:
        for dispatcher in self._dispatchers.values():
            dispatcher.mark_changed(subject, urgent)

    async def _keep_running(self, dispatcher: Dispatcher) -> None:
        while not dispatcher.finished:
            try:
                await dispatcher.run()
            except Exception:
                name = dispatcher.receiver.address.receiver
                log.exception("%s failed, and will start again", name)
                self._results[name, "failed"] += 1
                await asyncio.sleep(RESTART_DELAY_SECONDS)
        del self._dispatchers[dispatcher.receiver.destination]
