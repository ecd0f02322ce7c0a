"""The snoozes that this server has set, kept to be shown. The cluster has the last say."""

from collections.abc import Callable

from gpuwarden_common.text import moment, workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.models import Snooze
from gpuwarden_sinks.server.store import Store

TABLE = "reclaim.snoozes"


class Snoozes:
    def __init__(self, store: Store, now_ms: Callable[[], int]) -> None:
        self._table = store.table(TABLE, Snooze)
        self._known = self._table.items()
        self._now_ms = now_ms

    def get(self, key: str) -> Snooze | None:
        snooze = self._known.get(key)
        return snooze if snooze and (snooze.until_ms or 0) > self._now_ms() else None

    def current(self) -> dict[str, Snooze]:
        return {key: snooze for key in self._known if (snooze := self.get(key))}

    def set(self, workload: Workload, until_ms: int | None) -> None:
        """None ends a snooze. The change shows even if this raises StoreError."""
        ended = [key for key in self._known if key == workload.key or self.get(key) is None]
        self._known = {key: each for key, each in self._known.items() if key not in ended}
        if until_ms:
            reason = f"{workload_label(workload)} is snoozed until {moment(until_ms)}."
            self._known[workload.key] = Snooze(workload=workload, until_ms=until_ms, reason=reason)
            self._table.put(workload.key, self._known[workload.key])
        for key in set(ended) - self._known.keys():
            self._table.delete(key)
