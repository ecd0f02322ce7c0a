"""What has been sent, or may have been, to each destination."""

import logging
import time
from collections.abc import Collection, Mapping
from typing import Final, Literal

from msgspec import Struct

from gpuwarden_schemas import Secret, Severity
from gpuwarden_sinks.alerts.alert import Alert
from gpuwarden_sinks.server.store import Store, StoreError

log = logging.getLogger(__name__)

_TABLE: Final = "alerts"
_RETRY_SECONDS: Final = 1


class Address(Struct, frozen=True):
    """Enough to resolve an alert after its receiver has left the settings. No secret's value."""

    receiver: str
    url: str = ""
    secret: Secret | None = None


class Sent(Struct, frozen=True):
    """An alert under the `id` that the destination knows it by.

    `opening` and `closing` are written before the request, and mean that it may have arrived.
    A finding above `severity` pages again.
    """

    id: str
    state: Literal["opening", "open", "closing"]
    severity: Severity
    alert: Alert


Edits = Mapping[tuple[str, str], Sent | None]
"""New records by subject and id. None deletes one."""


class _Row(Struct):
    destination: str
    address: Address
    sent: Sent


def stored_addresses(store: Store) -> dict[str, Address]:
    """Return the destinations that have unresolved alerts."""
    return {row.destination: row.address for row in store.table(_TABLE, _Row).items().values()}


class Outbox:
    """One destination's records. Memory is the truth, and the disk follows as soon as it can."""

    def __init__(self, store: Store, destination: str, address: Address) -> None:
        self._store = store
        self._table = store.table(_TABLE, _Row)
        self._destination = destination
        self._address = address
        self._records: dict[str, dict[str, Sent]] = {}
        self._unsaved: dict[tuple[str, str], Sent | None] = {}
        self._retry_at: float | None = None
        rows = self._table.items(f"{destination}/", f"{destination}/\U0010ffff").values()
        self._remember({(row.sent.alert.subject, row.sent.id): row.sent for row in rows})

    def __len__(self) -> int:
        return sum(map(len, self._records.values()))

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    @property
    def writable(self) -> bool:
        """Whether the disk is worth trying now."""
        return self._retry_at is None or time.monotonic() >= self._retry_at

    def subjects(self) -> Collection[str]:
        return self._records.keys()

    def of(self, subject: str) -> Mapping[str, Sent]:
        return self._records.get(subject, {})

    def write(self, edits: Edits) -> None:
        """Record the edits, in memory alone for as long as the disk refuses."""
        if not self.write_durably(edits):
            self._unsaved.update(edits)
            self._remember(edits)

    def write_durably(self, edits: Edits) -> bool:
        """Record the edits on disk, or not at all."""
        if not edits and not self._unsaved:
            return True
        if not self.writable:
            return False
        try:
            self._save({**self._unsaved, **edits})
        except StoreError as error:
            if self._retry_at is None:
                log.error("%s: %s Until then only critical alerts open.", self._name, error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return False
        if self._retry_at is not None:
            log.info("%s: the disk takes records again", self._name)
        self._retry_at = None
        self._unsaved.clear()
        self._remember(edits)
        return True

    @property
    def _name(self) -> str:
        return self._address.receiver

    def _save(self, edits: Edits) -> None:
        with self._store.transaction():
            for (_, id_), sent in edits.items():
                key = f"{self._destination}/{id_}"
                if sent is None:
                    self._table.delete(key)
                else:
                    self._table.put(key, _Row(self._destination, self._address, sent))

    def _remember(self, edits: Edits) -> None:
        for (subject, id_), sent in edits.items():
            records = self._records.setdefault(subject, {})
            if sent is not None:
                records[id_] = sent
            else:
                records.pop(id_, None)
            if not records:
                del self._records[subject]
