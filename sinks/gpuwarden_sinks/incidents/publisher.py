"""Publishes incidents to Kafka. Nothing else waits for it, so pages go out without the topic."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Final

from msgspec.structs import replace
from prometheus_client import Gauge

from gpuwarden_common.errors import UserError
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.retry import Backoff
from gpuwarden_schemas import Incident, encode
from gpuwarden_sinks.incidents.records import MONTH_MS, Records
from gpuwarden_sinks.server.service import ServerContext, Service

log = logging.getLogger(__name__)

Send = Callable[[list[tuple[str, bytes | None]]], Awaitable[None]]

_BYTES_MAX: Final = MESSAGE_BYTES_MAX // 2
_BATCH_MAX: Final = 500
_PAUSE_SECONDS_MAX: Final = 10


def message(incident: Incident) -> bytes:
    """Return an incident with as many of its victims as fit."""
    while len(value := encode(incident)) > _BYTES_MAX and (victims := incident.victims):
        kept = len(victims) * _BYTES_MAX // len(value) * 9 // 10
        omitted = incident.victims_omitted + len(victims) - kept
        incident = replace(incident, victims=victims[:kept], victims_omitted=omitted)
    return value


class IncidentPublisher(Service):
    """An incident leaves the topic 30 days after it resolved."""

    name = "incident-publisher"
    leader_only = True

    def __init__(self, context: ServerContext, records: Records, send: Send) -> None:
        self._fleet = context.fleet
        self._store = context.store
        self._records = records
        self._send = send
        # Without this, an end that a crash kept from Kafka would leave the incident open there.
        self._table = context.store.table("incidents_published", int)
        self._reload()
        context.store.on_role.append(self._reload)
        self._problem = ProblemLog(log, "Incidents are published again")
        Gauge(
            "gpuwarden_incidents_unpublished",
            "Incidents whose latest change is not yet in Kafka.",
            registry=context.registry,
        ).set_function(lambda: len(self._unsent) if self._store.leading else 0)
        self._fleet.on_incident.append(lambda incident: self._unsent.add(incident.id))

    async def run(self) -> None:
        """Each write takes a new connection, so while changes keep coming, the pauses grow."""
        backoff = Backoff(minimum=1, maximum=_PAUSE_SECONDS_MAX)
        while True:
            busy = 0 < len(self._unsent) <= _BATCH_MAX and self._fleet.caught_up
            try:
                if self._fleet.caught_up:
                    await self._publish()
            except UserError as error:
                self._problem.report(f"Incidents page as usual, but are not published. {error}")
            else:
                self._problem.clear()
                if not busy:
                    backoff.succeeded()
            await asyncio.sleep(backoff.next_delay())

    def _reload(self) -> None:
        self._published_ms = self._table.items()
        horizon_ms = self._fleet.now_ms() - MONTH_MS
        self._unsent = {
            each.id
            for each in self._records.all()
            if each.updated_at_ms > self._published_ms.get(each.id, horizon_ms)
        }

    async def _publish(self) -> None:
        ids = [self._unsent.pop() for _ in range(min(len(self._unsent), _BATCH_MAX))]
        if not ids:
            return
        horizon_ms = self._fleet.now_ms() - MONTH_MS
        old = [id_ for id_, at_ms in self._published_ms.items() if at_ms < horizon_ms]
        old = [id_ for id_ in old if id_ not in ids]
        try:
            incidents = [
                incident
                for id_ in ids
                if (incident := self._fleet.incidents.get(id_) or self._records.whole(id_))
            ]
            await self._store.confirm()
            await self._send([*((i.id, message(i)) for i in incidents), *((i, None) for i in old)])
        except BaseException:
            self._unsent.update(ids)
            raise
        if ended := {i.id: i.updated_at_ms for i in incidents if i.resolved_at_ms is not None}:
            self._published_ms |= ended
        if ended or old:
            with self._store.quick_transaction():
                for id_, at_ms in ended.items():
                    self._table.put(id_, at_ms)
                for id_ in old:
                    self._table.delete(id_)
                    del self._published_ms[id_]
