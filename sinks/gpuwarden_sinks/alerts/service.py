"""The server's part that runs a lane for each destination, and reports on them."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.alerts.dispatcher import Dispatcher
from gpuwarden_sinks.alerts.outbox import Address, Outbox, stored_addresses
from gpuwarden_sinks.alerts.receivers.alertmanager import Alertmanager
from gpuwarden_sinks.alerts.receivers.base import Receiver
from gpuwarden_sinks.alerts.receivers.pagerduty import PagerDuty
from gpuwarden_sinks.alerts.receivers.webhook import Webhook
from gpuwarden_sinks.alerts.settings import (
    AlertmanagerReceiver,
    AlertSettings,
    PagerDutyReceiver,
    Route,
)
from gpuwarden_sinks.fleet.open_findings import FindingIndex
from gpuwarden_sinks.server.service import RESTART_DELAY_SECONDS, ServerContext, Service

log = logging.getLogger(__name__)

_SECRETS_REREAD_SECONDS: Final = 2


class Alerts(Service, Collector):
    """A lane belongs to a destination, not to a receiver's name.

    So receivers that share a routing key share its rate limit, and renaming one pages nobody. When
    a destination leaves the settings, or its secret changes, its lane stays to resolve its alerts.
    """

    name = "alerts"

    def __init__(self, context: ServerContext, settings: AlertSettings) -> None:
        self._context = context
        self._settings = settings
        self._results: Counter[tuple[str, str]] = Counter()
        self._lanes: dict[str, Dispatcher] = {}
        self._unreadable: set[Address] = set()
        self._configured = {
            address: (self._channel(address, route), route) for address, route in self._addresses()
        }
        stored = stored_addresses(context.store)
        self._board = FindingIndex(context.fleet) if self._configured or stored else None
        if self._board is not None:
            self._board.on_change.append(self._notice)
        self._route()
        for destination in stored.keys() - self._lanes.keys():
            self._retire(destination, stored[destination])
        context.registry.register(self)

    async def run(self) -> None:
        if not self._lanes:
            log.info("No receiver is set under [alerts], so findings page nobody")
            return
        running: set[Dispatcher] = set()
        async with asyncio.TaskGroup() as group:
            while True:
                running.intersection_update(self._lanes.values())
                for lane in set(self._lanes.values()) - running:
                    running.add(lane)
                    group.create_task(self._keep_running(lane))
                await asyncio.sleep(_SECRETS_REREAD_SECONDS)
                self._reread_secrets()
                self._route()

    def collect(self) -> Iterator[Metric]:
        lanes: dict[str, list[Dispatcher]] = {name: [] for name in self._settings.receivers}
        for lane in self._lanes.values():
            lanes.setdefault(lane.channel.address.receiver, []).append(lane)
        requests = CounterMetricFamily(
            "gpuwarden_alert_requests",
            "Requests to a receiver: delivered, failed (tried again) or refused (given up).",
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
            "Deliveries that only memory holds, because the disk refuses.",
            labels=["receiver"],
        )
        for name in sorted({*lanes, *(name for name, _ in self._results)}):
            own = lanes.get(name, [])
            for result in ("delivered", "failed", "refused"):
                requests.add_metric([name, result], self._results[name, result])
            sent.add_metric([name], max((len(lane.outbox) for lane in own), default=0))
            delay.add_metric([name], max((lane.delay_seconds() for lane in own), default=0))
            unsaved.add_metric([name], sum(lane.outbox.unsaved for lane in own))
        yield from (requests, sent, delay, unsaved)

    def _addresses(self) -> Iterator[tuple[Address, Route]]:
        for name, receiver in self._settings.receivers.items():
            if isinstance(receiver, PagerDutyReceiver):
                yield Address(name, receiver.url, receiver.routing_key), receiver
            elif isinstance(receiver, AlertmanagerReceiver):
                yield from ((Address(name, url, receiver.token), receiver) for url in receiver.urls)
            else:
                yield Address(name, secret=receiver.url), receiver

    def _channel(self, address: Address, route: Route | None) -> Receiver:
        kind, public_url = address.receiver.partition(".")[0], self._context.public_url
        try:
            if kind == "alertmanager":
                seconds = route.resend_seconds if isinstance(route, AlertmanagerReceiver) else None
                return Alertmanager(address, public_url, seconds)
            return (PagerDuty if kind == "pagerduty" else Webhook)(address, public_url)
        except UserError as error:
            raise UserError(f"alerts.{address.receiver}: {error}") from None

    def _reread_secrets(self) -> None:
        for address, (_, route) in self._configured.items():
            try:
                self._configured[address] = (self._channel(address, route), route)
                self._unreadable.discard(address)
            except UserError as error:
                if address not in self._unreadable:
                    log.error("%s The last good value stays in use.", error)
                self._unreadable.add(address)

    def _route(self) -> None:
        routes: defaultdict[str, list[Route]] = defaultdict(list)
        for channel, route in self._configured.values():
            if channel.destination not in routes:
                self._lane(channel).channel = channel
            routes[channel.destination].append(route)
        for destination, lane in self._lanes.items():
            lane.route(routes[destination])

    def _lane(self, channel: Receiver) -> Dispatcher:
        assert self._board is not None
        if channel.destination not in self._lanes:
            self._lanes[channel.destination] = Dispatcher(
                self._context, self._board, channel, self._settings.settle_seconds, self._results
            )
        return self._lanes[channel.destination]

    def _retire(self, destination: str, address: Address) -> None:
        """Resolve what an earlier server sent to a place that the settings no longer name."""
        try:
            channel = self._channel(address, None)
        except UserError:
            channel = None
        if channel is not None and channel.destination == destination:
            self._lane(channel)
            return
        outbox = Outbox(self._context.store, destination, address)
        places = [(subject, id_) for subject in outbox.subjects() for id_ in outbox.of(subject)]
        for _, id_ in places:
            log.error("%s: resolve %s by hand: its secret is gone", address.receiver, id_)
        self._results[address.receiver, "refused"] += len(places)
        outbox.write(dict.fromkeys(places))

    def _notice(self, subject: str, urgent: bool) -> None:
        for lane in self._lanes.values():
            lane.notice(subject, urgent)

    async def _keep_running(self, lane: Dispatcher) -> None:
        while not lane.finished:
            try:
                await lane.run()
            except Exception:
                receiver = lane.channel.address.receiver
                log.exception("%s failed, and will start again", receiver)
                self._results[receiver, "failed"] += 1
                await asyncio.sleep(RESTART_DELAY_SECONDS)
        del self._lanes[lane.channel.destination]
