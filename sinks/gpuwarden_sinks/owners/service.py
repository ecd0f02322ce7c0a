"""The service that tells owners, with a dispatcher for each receiver that reaches them."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Final

from aiohttp import web

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Workload
from gpuwarden_sinks.alerts.dispatcher import Dispatcher
from gpuwarden_sinks.alerts.index import AlertIndex
from gpuwarden_sinks.alerts.outbox import Outbox
from gpuwarden_sinks.alerts.receivers.base import DeliveryResult, Limits, Receiver
from gpuwarden_sinks.alerts.receivers.email import Email
from gpuwarden_sinks.alerts.receivers.webhook import Webhook
from gpuwarden_sinks.alerts.sent import Address
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.owners.directory import Directory
from gpuwarden_sinks.owners.models import ROUTE, Contact
from gpuwarden_sinks.owners.notices import Notices, notice_id, subject_for
from gpuwarden_sinks.owners.schedule import OwnerSchedule
from gpuwarden_sinks.owners.settings import OwnerSettings
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.web import json_response
from gpuwarden_sinks.silences.service import Silences

_TABLE: Final = "owner_notices"
_REVIEW_SECONDS: Final = 60
_WARN_TIMEOUT_SECONDS: Final = 15


class _OwnerEmail(Email):
    # These count the mail to all owners together.
    limits = Limits(
        window_seconds=60,
        requests_max=120,
        routine_requests_max=60,
        routine_in_flight_max=1,
        batch_max=500,
    )


class Owners(Service):
    """It is also the reclaimer's `Notifier`. With no receiver set, it only answers its route."""

    name = "owners"

    def __init__(
        self,
        context: ServerContext,
        settings: OwnerSettings,
        alerts: AlertSettings,
        silences: Silences,
    ) -> None:
        self.dispatchers: list[Dispatcher] = []
        self._context = context
        self._settings = settings
        self._receivers = settings.receivers(alerts)
        self._schedules: dict[str, OwnerSchedule] = {}
        if not self._receivers:
            return
        fleet = context.fleet
        self._index = AlertIndex(fleet, silences)
        self._directory = Directory(context, settings)
        self._notices = Notices(fleet, self._index, self._directory)
        for name in self._receivers:
            receiver = self._create(name)
            outbox = Outbox(context.store, name, receiver.address, _TABLE)
            self._schedules[name] = schedule = OwnerSchedule(
                self._index,
                outbox,
                partial(self._notices.of, reaches=partial(self._reaches, name)),
                fleet.now_ms,
                alerts.settle_seconds,
                settings.interval_seconds * 1000,
            )
            self.dispatchers.append(Dispatcher(fleet, receiver, outbox, schedule, Counter()))
            self._notices.on_change.append(self.dispatchers[-1].mark_changed)
        silences.on_change.append(self.review)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        async def contact(request: web.Request) -> web.Response:
            if not (key := request.query.get("workload")):
                raise UserError("Give `workload`, as NAMESPACE/KIND/NAME.")
            return json_response(
                self.contact(request.query.get("cluster") or self._context.cluster, key)
            )

        return [web.get(ROUTE, contact)]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for dispatcher in self.dispatchers:
                group.create_task(dispatcher.run())
            while self.dispatchers:
                self.review()
                await asyncio.sleep(_REVIEW_SECONDS)

    def review(self) -> None:
        """Plan everything again, because intervals and snoozes end without any record."""
        self._directory.forget_departed()
        self._index.tick(self._context.fleet.now_ms())
        for name, dispatcher in zip(self._receivers, self.dispatchers, strict=True):
            with suppress(UserError):  # The last good secret stays in use.
                dispatcher.receiver = self._create(name)
            for subject in (*self._notices.watched, *dispatcher.outbox.subjects()):
                dispatcher.mark_changed(subject, urgent=False)

    def contact(self, cluster: str, workload_key: str) -> Contact:
        if not self._receivers:
            return Contact(reason="Set owners.email or owners.webhooks to reach owners.")
        return self._directory.contact((cluster, workload_key))

    def why_unreachable(self, cluster: str, workload: Workload) -> str:
        return self.contact(cluster, workload.key).reason

    async def warn(self, cluster: str, workload: Workload, text: str) -> None:
        if self.was_warned(cluster, workload, text):
            return
        contact = self.contact(cluster, workload.key)
        if not contact.recipient:
            raise UserError(contact.reason)
        schedule = next(
            s for n, s in self._schedules.items() if self._reaches(n, contact.recipient)
        )
        id_ = notice_id(subject_for(cluster, workload), text)
        results: asyncio.Queue[DeliveryResult] = asyncio.Queue()
        schedule.on_result[id_] = results.put_nowait
        self._notices.set_stop(cluster, workload, id_, text)
        try:
            result = await asyncio.wait_for(results.get(), _WARN_TIMEOUT_SECONDS)
        except TimeoutError:
            result = DeliveryResult("unsure", f"no response within {_WARN_TIMEOUT_SECONDS} s")
        finally:
            schedule.on_result.pop(id_, None)
            self._notices.set_stop(cluster, workload, id_, None)
        if result.outcome != "delivered":
            raise UserError(f"The warning did not reach {contact.recipient}: {result.cause}.")

    def was_warned(self, cluster: str, workload: Workload, text: str) -> bool:
        subject = subject_for(cluster, workload)
        id_ = notice_id(subject, text)
        records = (schedule.sent.of(subject).get(id_) for schedule in self._schedules.values())
        return any(record is not None and record.state == "open" for record in records)

    def _reaches(self, name: str, recipient: str) -> bool:
        return name == (f"email.{self._settings.email}" if "@" in recipient else recipient)

    def _create(self, name: str) -> Receiver:
        settings, label = self._receivers[name], f"owners.{name}"
        public_url = self._context.public_url
        try:
            if name.startswith("email."):
                return _OwnerEmail.create(Address(label), public_url, settings)
            return Webhook.create(settings.addresses(label)[0], public_url, settings)
        except UserError as error:
            raise UserError(f"alerts.{name}: {error}") from None
