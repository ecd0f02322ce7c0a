"""The stored incidents, which are each node's and GPU's record."""

from collections import defaultdict
from collections.abc import Collection
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import Incident, Victim
from gpuwarden_sinks.server.store import Store

MONTH_MS: Final = 30 * 24 * HOUR_MS
"""How far back a repeat counts, and how long victims are kept."""
_KEPT_MS: Final = 400 * 24 * HOUR_MS


def node_key(incident: Incident) -> str:
    return f"{incident.cluster}/{incident.node}"


class Records:
    """Lists have the oldest incident first, and leave out victims: `whole` adds them.

    Each victim is a row of its own, so that a change to a large incident is a small write.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._table = store.table("incidents", Incident)
        self._victims = store.table("incident_victims", Victim)
        self._by_id: dict[str, Incident] = {}
        self._by_node: defaultdict[str, set[str]] = defaultdict(set)
        self._by_gpu: defaultdict[str, set[str]] = defaultdict(set)
        self._unsaved: dict[str, Incident] = {}
        self._saved_victims: dict[str, tuple[Victim, ...]] = {}
        for incident in self._table.items().values():
            self._index(incident)

    def all(self) -> list[Incident]:
        return self._sorted(self._by_id)

    def of_node(self, key: str) -> list[Incident]:
        return self._sorted(self._by_node.get(key, ()))

    def of_gpu(self, uuid: str) -> list[Incident]:
        return self._sorted(self._by_gpu.get(uuid, ()))

    def whole(self, id_: str) -> Incident | None:
        if id_ in self._unsaved or id_ not in self._by_id:
            return self._unsaved.get(id_)
        incident, victims = self._by_id[id_], self._stored_victims(id_)
        omitted = incident.victims_omitted - len(victims)
        return replace(incident, victims=victims, victims_omitted=omitted)

    def put(self, incident: Incident) -> None:
        self._unsaved[incident.id] = incident
        omitted = incident.victims_omitted + len(incident.victims)
        self._index(replace(incident, victims=(), victims_omitted=omitted))

    def reload(self, ids: Collection[str]) -> set[str]:
        """Take in another server's changes, drop the unsaved ones, and return the ids of both."""
        for id_ in (changed := {*ids, *self._unsaved}):
            self._by_id.pop(id_, None)
            self._saved_victims.pop(id_, None)
            if incident := self._table.get(id_):
                self._index(incident)
        self._unsaved.clear()
        return changed

    def save(self) -> None:
        """Write what has changed. After a StoreError, the next call tries again."""
        if not self._unsaved:
            return
        with self._store.quick_transaction():
            for id_, incident in self._unsaved.items():
                self._table.put(id_, self._by_id[id_])
                self._write_victims(id_, incident.victims)
        for id_, incident in self._unsaved.items():
            self._saved_victims[id_] = incident.victims
            if incident.resolved_at_ms is not None:
                del self._saved_victims[id_]
        self._unsaved.clear()

    def forget_old(self, now_ms: int) -> None:
        with self._store.transaction():
            for incident in self.all():
                age_ms = now_ms - (incident.resolved_at_ms or now_ms)
                if age_ms > MONTH_MS and incident.victims_omitted:
                    self._write_victims(incident.id, ())
                if age_ms > _KEPT_MS:
                    self._table.delete(incident.id)
                    del self._by_id[incident.id]

    def _write_victims(self, id_: str, victims: tuple[Victim, ...]) -> None:
        saved = self._saved_victims.get(id_) or self._stored_victims(id_)
        for number, victim in enumerate(victims):
            if number >= len(saved) or victim != saved[number]:
                self._victims.put(f"{id_}/{number:06}", victim)
        for number in range(len(victims), len(saved)):
            self._victims.delete(f"{id_}/{number:06}")

    def _stored_victims(self, id_: str) -> tuple[Victim, ...]:
        return tuple(self._victims.items(f"{id_}/", f"{id_}/~").values())

    def _index(self, incident: Incident) -> None:
        self._by_id[incident.id] = incident
        self._by_node[node_key(incident)].add(incident.id)
        for fault in incident.faults:
            if fault.uuid:
                self._by_gpu[fault.uuid].add(incident.id)

    def _sorted(self, ids: Collection[str]) -> list[Incident]:
        found = [self._by_id[id_] for id_ in ids if id_ in self._by_id]
        return sorted(found, key=lambda incident: (incident.since_ms, incident.id))
