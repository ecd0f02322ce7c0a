"""The records, breaker and action log of one service. Each change reaches the disk first."""

from collections.abc import Callable, Sequence
from heapq import merge
from itertools import islice
from typing import Generic, Protocol, TypeVar

from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.server.store import Store

KEPT_MAX = 1000
"""A separate limit for actions and refusals, so that refusals displace no action."""


class _Record(Protocol):
    @property
    def id(self) -> str: ...


class _Entry(Protocol):
    @property
    def at_ms(self) -> int: ...

    @property
    def action(self) -> str: ...


R = TypeVar("R", bound=_Record)
E = TypeVar("E", bound=_Entry)


class ActionStore(Generic[R, E]):
    """`records`, by id, and `breaker` are for reading only. `name` starts the tables' names."""

    def __init__(self, store: Store, name: str, record_type: type[R], entry_type: type[E]) -> None:
        self._store = store
        self._records = store.table(f"{name}.records", record_type)
        self._breaker = store.table(f"{name}.breaker", Breaker)
        self._logs = [_Log(store, f"{name}.{log}", entry_type) for log in ("actions", "refusals")]
        self.breaker = self._breaker.get("") or Breaker()
        self.records = self._records.items()
        store.watch(f"{name}.", lambda _: self._reload())

    def write(
        self,
        *records: R,
        drop: R | None = None,
        entries: Sequence[E] = (),
        breaker: Breaker | None = None,
        also: Callable[[], None] = lambda: None,
    ) -> None:
        """Make these changes and the writes in `also`, or raise StoreError and make none."""
        breaker = breaker or self.breaker
        dropped = [*([drop.id] if drop else []), *self._surplus()]
        refusals = [entry for entry in entries if entry.action == "refused"]
        split = [entry for entry in entries if entry.action != "refused"], refusals
        with self._store.transaction():
            for id_ in dropped:
                self._records.delete(id_)
            for record in records:
                self._records.put(record.id, record)
            also()
            if breaker != self.breaker:
                self._breaker.put("", breaker)
            logs = [each.extended(new) for each, new in zip(self._logs, split, strict=True)]
        self.breaker = breaker
        for each, lines in zip(self._logs, logs, strict=True):
            each.lines = lines
        for id_ in dropped:
            self.records.pop(id_, None)
        self.records.update((record.id, record) for record in records)
        self._written(entries)

    async def confirm(self) -> None:
        """Raise StoreError unless this server leads, and any other would find all its writes."""
        await self._store.confirm()

    def log(self, limit: int) -> list[E]:
        """Return the newest entries first."""
        newest_first = (reversed(each.lines.values()) for each in self._logs)
        return list(islice(merge(*newest_first, key=lambda entry: -entry.at_ms), limit))

    def _reload(self) -> None:
        """Take in what another server wrote."""
        self.breaker = self._breaker.get("") or Breaker()
        self.records = self._records.items()
        for each in self._logs:
            each.lines = each.table.items()

    def _surplus(self) -> list[str]:
        """Return the ids of records that need no longer be kept."""
        return []

    def _written(self, entries: Sequence[E]) -> None:
        """Called after each write, with its log entries."""


class _Log(Generic[E]):
    def __init__(self, store: Store, name: str, entry_type: type[E]) -> None:
        self.table = store.table(name, entry_type)
        self.lines = self.table.items()

    def extended(self, entries: Sequence[E]) -> dict[str, E]:
        """Write entries, and return the lines as they are once that is committed."""
        if not entries:
            return self.lines
        lines = dict(self.lines)
        # Keys follow the time, so that the logs of two files can be merged.
        first = max(int(max(lines, default=0)) + 1, entries[0].at_ms)
        for number, entry in enumerate(entries[-KEPT_MAX:], first):
            lines[key := f"{number:015d}"] = entry
            self.table.put(key, entry)
        for key in list(lines)[:-KEPT_MAX]:
            self.table.delete(key)
            del lines[key]
        return lines
