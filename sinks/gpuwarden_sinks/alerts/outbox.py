"""Keeps the record of sent alerts on disk, so that a restart pages nobody twice."""

import logging
import time
from typing import Final

from msgspec import Struct

from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_sinks.alerts.sent import Address, Edits, Sent, SentAlerts
from gpuwarden_sinks.server.store import Store, StoreError

log = logging.getLogger(__name__)

_TABLE: Final = "alerts"
_RETRY_SECONDS: Final = 1


class _Row(Struct):
    destination: str
    address: Address
    sent: Sent


def stored_addresses(store: Store) -> dict[str, Address]:
    """Return the destinations that have unresolved alerts."""
    return {row.destination: row.address for row in store.table(_TABLE, _Row).items().values()}


class Outbox(SentAlerts):
    """One destination's records. Reads come from memory, and failed writes are retried."""

    def __init__(
        self, store: Store, destination: str, address: Address, table: str = _TABLE
    ) -> None:
        super().__init__()
        self.store = store
        self._table = store.table(table, _Row)
        self._destination = destination
        self._address = address
        self._problem = ProblemLog(
            log, f"{address.receiver}: the disk is writable again", level=logging.ERROR
        )
        self._unsaved: dict[tuple[str, str], Sent | None] = {}
        self._retry_at: float | None = None
        self.reload()

    def reload(self) -> None:
        """Read the records again. A standby has no use for them."""
        self._records.clear()
        self._unsaved.clear()
        if self.store.leading:
            prefix = f"{self._destination}/"
            rows = self._table.items(prefix, f"{prefix}\U0010ffff").values()
            super().write({(row.sent.alert.subject, row.sent.id): row.sent for row in rows})

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    @property
    def writable(self) -> bool:
        """Whether the disk is worth trying now."""
        return self._retry_at is None or time.monotonic() >= self._retry_at

    def write(self, edits: Edits) -> None:
        """Record the edits, in memory only while the disk cannot be written."""
        if not self.write_durably(edits):
            self._unsaved.update(edits)
            super().write(edits)

    def write_durably(self, edits: Edits) -> bool:
        """Record the edits on disk, or not at all."""
        if not edits and not self._unsaved:
            return True
        if not self.writable:
            return False
        try:
            self._save({**self._unsaved, **edits})
        except StoreError as error:
            self._problem.report(
                f"{self._address.receiver}: {error} Until then, only critical alerts are sent."
            )
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return False
        self._problem.clear()
        self._retry_at = None
        self._unsaved.clear()
        super().write(edits)
        return True

    def _save(self, edits: Edits) -> None:
        with self.store.quick_transaction():
            for (_, id_), sent in edits.items():
                key = f"{self._destination}/{id_}"
                if sent is None:
                    self._table.delete(key)
                else:
                    self._table.put(key, _Row(self._destination, self._address, sent))
