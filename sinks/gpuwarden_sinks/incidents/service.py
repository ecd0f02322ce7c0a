"""Runs the decider in a server, and answers questions about incidents."""

import asyncio
from collections.abc import Sequence
from typing import Final

from aiohttp import web
from msgspec import to_builtins
from prometheus_client import Counter

from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Acknowledgement, Incident, TimelineEntry
from gpuwarden_sinks.fleet.incident_index import STRAGGLER
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.incidents.models import LIMIT_MAX, IncidentList
from gpuwarden_sinks.incidents.records import node_key
from gpuwarden_sinks.incidents.wording import advice
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.web import json_response, number, offset

_STEP_SECONDS: Final = 1


class IncidentService(Service):
    name = "incidents"

    def __init__(self, context: ServerContext) -> None:
        self.decider = Decider(context.fleet, context.store)
        self.note = self.decider.note
        self._fleet = context.fleet
        self._store = context.store
        self._counted = set(context.fleet.incidents)
        self._opened = Counter(
            "gpuwarden_incidents_opened",
            "Incidents that opened, and whether the node had one in the 30 days before.",
            ["cause", "repeat"],
            registry=context.registry,
        )
        context.fleet.on_incident.append(self._count)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return [web.get("/api/v1/incidents", self._list), web.get("/api/v1/incident", self._one)]

    async def run(self) -> None:
        while True:
            self.decider.step()
            await asyncio.sleep(_STEP_SECONDS)

    def note_ack(self, command: Acknowledgement) -> None:
        """The engine may have resolved the incident already, so this takes the latest."""
        records = self.decider.records.of_node(command.key)
        for incident in [each for each in records if each.cause != STRAGGLER][-1:]:
            text = f"The fault of {command.uuid or 'every GPU'} was acknowledged."
            entry = TimelineEntry(at_ms=command.at_ms, kind="ack", text=text, by=command.by)
            self.note(incident.id, entry)

    def _count(self, incident: Incident) -> None:
        if incident.id not in self._counted:
            self._counted.add(incident.id)
            opened = self._opened.labels(incident.cause, str(incident.repeats > 0).lower())
            opened.inc(self._store.leading)

    async def _list(self, request: web.Request) -> web.Response:
        limit, query = int(number(request, "limit", 50, most=LIMIT_MAX)), request.query
        if (state := query.get("state", "")) not in ("", "open", "resolved"):
            raise UserError("Give state as open or resolved.")
        records, subject = self.decider.records, query.get("subject", "")
        gpu = self._gpu(subject) if subject else None
        found = [
            incident
            for incident in reversed(records.of_gpu(gpu) if gpu else records.all())
            if (gpu or subject in _names(incident))
            and state != ("open" if incident.resolved_at_ms else "resolved")
            and query.get("cluster", "") in ("", incident.cluster)
            and query.get("cause", "") in ("", incident.cause)
        ]
        if after := query.get("after"):
            if (last := records.whole(after)) is None:
                raise UserError("Give after as the `next` of the page before.")
            found = [each for each in found if (each.since_ms, each.id) < (last.since_ms, last.id)]
        found = found[offset(request) :]
        page, omitted = found[:limit], max(0, len(found) - limit)
        after = page[-1].id if omitted and page else None
        return json_response(IncidentList(page, omitted, after, gpu))

    async def _one(self, request: web.Request) -> web.Response:
        id_ = request.query.get("id", "")
        if (incident := self.decider.records.whole(id_)) is None:
            cause = f"No incident has the id '{id_[:100]}'. `gpuwarden incidents` lists them."
            return json_response({"error": cause}, status=404)
        return json_response(to_builtins(incident) | {"advice": advice(incident)})

    def _gpu(self, subject: str) -> str | None:
        """Return the UUID for a UUID, a serial number, or the GPU that is in NODE:INDEX now."""
        name, _, index = subject.rpartition(":")
        nodes = [n for n in self._fleet.nodes.values() if name in (n.node, n.key)] if name else []
        uuids = {d.uuid for node in nodes for d in node.devices if str(d.index) == index}
        if len(uuids) > 1:
            raise UserError(f"Several clusters have a node {name}. Write CLUSTER/{subject}.")
        faults = (fault for incident in self.decider.records.all() for fault in incident.faults)
        named = (fault.uuid for fault in faults if subject in (fault.uuid, fault.serial))
        return uuids.pop() if uuids else next(named, None)


def _names(incident: Incident) -> set[str]:
    names = {"", incident.id, incident.node, node_key(incident)}
    for workload in (each.workload for each in incident.workloads):
        names |= {workload.name, workload.key, f"{workload.namespace}/{workload.name}"}
    return names
