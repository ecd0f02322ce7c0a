"""What quarantine stores: one record for each node, the breaker and the log."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, get_args

from msgspec import Struct
from prometheus_client import Counter, Gauge

from gpuwarden_schemas import TimelineEntry
from gpuwarden_sinks.actions.store import ActionStore
from gpuwarden_sinks.quarantine.models import Action, QuarantineEntry
from gpuwarden_sinks.quarantine.settings import Step
from gpuwarden_sinks.server.service import ServerContext

log = logging.getLogger(__name__)

AddToTimeline = Callable[[str, TimelineEntry], object]
"""Takes an incident's id, and ignores an entry that the incident already has."""


class QuarantineRecord(Struct, kw_only=True):
    """The intent to keep a node out of service, written before the node is touched.

    `ending` is the intent to stop, as the line to log once that is done, and `evicting` has the
    pods whose eviction may have been sent. A record that is `left_alone` only keeps the
    node from being quarantined again for the same fault.
    """

    id: str
    """The node's name."""
    incident: str
    since_ms: int
    reason: str
    phase: Literal["quarantined", "left_alone"] = "quarantined"
    uid: str = ""
    needs_person: bool = False
    steps: tuple[Step, ...] = ()
    seen_cordoned: bool = False
    evicting: dict[str, tuple[str, str]] = {}
    """The namespace and name of each pod, by its UID."""
    ending: QuarantineEntry | None = None
    acknowledged_at_ms: int = 0
    acknowledged_by: str = ""


class QuarantineStore(ActionStore[QuarantineRecord, QuarantineEntry]):
    """Each log entry is also counted, logged and added to its incident's timeline."""

    def __init__(self, server: ServerContext, add_to_timeline: AddToTimeline) -> None:
        super().__init__(server.store, "quarantine", QuarantineRecord, QuarantineEntry)
        self._now_ms = server.fleet.now_ms
        self._add_to_timeline = add_to_timeline
        self._logged = {(e.node, e.incident, e.reason) for e in self.log(1000)}
        self._unannounced = self.log(1)  # A crash may have come just after it was written.
        self._actions = Counter(
            "gpuwarden_quarantine_actions",
            "Entries in the quarantine log.",
            ["action"],
            registry=server.registry,
        )
        for action in get_args(Action):
            self._actions.labels(action)
        Gauge(
            "gpuwarden_quarantine_nodes", "Nodes in quarantine.", registry=server.registry
        ).set_function(lambda: len(self.quarantined()))
        Gauge(
            "gpuwarden_quarantine_breaker_tripped",
            "1 while the breaker waits for a person.",
            registry=server.registry,
        ).set_function(lambda: self.breaker.tripped_at_ms is not None)

    def quarantined(self) -> list[QuarantineRecord]:
        return [record for record in self.records.values() if record.phase == "quarantined"]

    def entry(
        self, action: Action, reason: str, about: QuarantineRecord, by: str = ""
    ) -> QuarantineEntry:
        now_ms, node, incident = self._now_ms(), about.id, about.incident
        return QuarantineEntry(
            at_ms=now_ms, action=action, reason=reason, node=node, incident=incident, by=by
        )

    def refuse(self, reason: str, about: QuarantineRecord) -> None:
        """Log why something was not done, once for each incident."""
        if (key := (about.id, about.incident, reason)) not in self._logged:
            self.write(entries=[self.entry("refused", reason, about)])
            self._logged.add(key)

    def announce(self) -> None:
        """Add the entries written since the last call to their incidents' timelines."""
        while self._unannounced:
            entry = self._unannounced[0]
            if entry.incident:
                event = TimelineEntry(
                    at_ms=entry.at_ms, kind=entry.action, text=entry.reason, by=entry.by
                )
                self._add_to_timeline(entry.incident, event)
            del self._unannounced[0]

    def _reload(self) -> None:
        super()._reload()
        self._logged = {(e.node, e.incident, e.reason) for e in self.log(1000)}
        self._unannounced = self.log(1)

    def _written(self, entries: Sequence[QuarantineEntry]) -> None:
        for entry in entries:
            self._actions.labels(entry.action).inc()
            level = logging.WARNING if entry.action == "breaker_tripped" else logging.INFO
            log.log(level, "%s, %s: %s", entry.action, entry.node or "all nodes", entry.reason)
        self._unannounced += entries
        self.announce()
