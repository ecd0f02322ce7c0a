"""The store's file as a copy of Kafka's entries, and which of its own changes Kafka still lacks."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

import msgspec

from gpuwarden_sinks.server.store import UNSENT, Place, Store, StoreError

log = logging.getLogger(__name__)

Entries = Mapping[Place, bytes | None]
"""Values by table and key. None is an entry that was deleted."""

_STATE: Final = ".shared"


class Sharing(msgspec.Struct):
    """`epoch` is the last in which this file's server led. With `alone`, it led without Kafka."""

    epoch: int | None = None
    alone: bool = False


class Cache:
    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.table(_STATE, Sharing).get("")
        store.marks_unsent = stored is not None
        self.sharing = stored or Sharing(alone=True)

    def remember(self, sharing: Sharing) -> None:
        """If the disk is full, the next start only takes longer to lead."""
        self.sharing = sharing
        if self._store.marks_unsent:
            with suppress(StoreError):
                self._store.set_row(_STATE, "", msgspec.json.encode(sharing))

    def reconcile(self, kafka: Entries, epoch: int | None) -> None:
        """Make the file equal to Kafka's entries, except for its own changes that still count.

        `epoch` is the latest in Kafka. A server's changes count until another server leads. What
        it wrote without Kafka, as an earlier release did, counts where Kafka has no entry.
        """
        rows = self._store.execute("SELECT space, key, value FROM entries WHERE space >= 'a'")
        local = {(table, key): value for table, key, value in rows}
        unsent = set(self.unsent())
        if epoch is None or not self._store.marks_unsent:
            own = local.keys() - kafka.keys()
        elif epoch == self.sharing.epoch:
            own = unsent
        else:
            own = (unsent & local.keys()) - kafka.keys() if self.sharing.alone else set()
        places = (local.keys() | kafka.keys() | unsent) - own
        changes = {p: kafka.get(p) for p in places if p in unsent or kafka.get(p) != local.get(p)}
        self.apply(changes, unsent=own - unsent)
        self._store.marks_unsent = True
        self.remember(Sharing(self.sharing.epoch, self.sharing.alone and bool(own)))

    def apply(self, changes: Entries, unsent: set[Place] | None = None) -> None:
        """Take in another server's changes, and mark the `unsent` entries for sending."""
        if not (changes or unsent):
            return
        try:
            self._write(changes, unsent or set())
        except StoreError as error:
            log.error("%s Until a restart, this server keeps its copy in memory.", error)
            self._store.move_to_memory()
            self._write(changes, unsent or set())
        self._store.announce(changes)

    def unsent(self) -> dict[Place, bytes | None]:
        marks = self._store.execute("SELECT key FROM entries WHERE space = ?", UNSENT)
        places = (msgspec.json.decode(key, type=Place) for (key,) in marks)
        return {place: self.value(place) for place in places}

    def mark_sent(self, sent: Entries) -> None:
        """If the disk is full, they are sent again, which changes nothing."""
        if not sent:
            return
        with suppress(StoreError), self._store.quick_transaction():
            for place, value in sent.items():
                if self.value(place) == value:
                    self._store.mark(place, unsent=False)

    def value(self, place: Place) -> bytes | None:
        found = self._store.execute("SELECT value FROM entries WHERE space = ? AND key = ?", *place)
        return found[0][0] if found else None

    def _write(self, changes: Entries, unsent: set[Place]) -> None:
        with self._store.transaction():
            for place, value in changes.items():
                self._store.set_row(*place, value)
                self._store.mark(place, unsent=False)
            for place in unsent:
                self._store.mark(place, unsent=True)
