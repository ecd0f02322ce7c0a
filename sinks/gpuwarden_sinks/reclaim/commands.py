"""What a person may ask for: undo, snooze and reset. All work in either mode, on any server."""

import logging
import re
from contextlib import suppress

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import moment, workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.breaker import Breaker
from gpuwarden_sinks.reclaim.context import ReclaimContext, persistently
from gpuwarden_sinks.reclaim.models import LogEntry, Veto
from gpuwarden_sinks.reclaim.store import ReclaimRecord
from gpuwarden_sinks.server.store import StoreError

log = logging.getLogger(__name__)

_NAME = re.compile(r"([a-z0-9][a-z0-9-]*)/(?:(\w+)/)?([a-z0-9][a-z0-9.-]*)", re.ASCII)


class Commands:
    """Each returns a sentence that says what was done."""

    def __init__(self, desk: ReclaimContext) -> None:
        self._desk = desk

    async def undo(self, name: str) -> str:
        desk, workload = self._desk, self._find(name)
        until_ms = desk.now_ms() + round(desk.settings.undo_snooze_seconds * 1000)
        async with desk.lock:
            restored = await persistently(lambda: desk.cluster.undo(workload, until_ms))
            text = (
                f"Restored {workload_label(workload)}: {restored}. Lost progress is not restored. "
                f"It is snoozed until at least {moment(until_ms)}."
            )
            entry = desk.entry("undone", text, workload)
            last = desk.book.latest.get(workload.key)
            if last and last.phase in ("stopping", "reclaimed"):
                self._note(entry, replace(last, phase="undone").ended(entry.at_ms))
            else:
                self._note(entry)
        return text

    async def snooze(self, name: str, hours: float) -> str:
        desk, workload = self._desk, self._find(name)
        until_ms = desk.now_ms() + round(hours * 3_600_000) if hours else None
        state = f"snoozed until {moment(until_ms)}" if until_ms else "not snoozed any more"
        text = f"{workload_label(workload)} is {state}."
        async with desk.lock:
            await persistently(lambda: desk.cluster.snooze(workload, until_ms))
            entry = desk.entry("snoozed", text, workload)
            last = desk.book.latest.get(workload.key)
            if last and last.hands_off and until_ms is None:
                desk.book.write(replace(last, forgiven=True), entries=[entry])
            else:
                self._note(entry)
            if last and last.phase == "announced" and until_ms:
                with suppress(StoreError):
                    await desk.call_off(last, Veto("snoozed", text))
        return text

    async def reset_breaker(self) -> str:
        desk = self._desk
        async with desk.lock:
            if (breaker := await persistently(self._reset)) is None:
                return "The breaker has not tripped, so there is nothing to reset."
            text = "The breaker is reset. Each workload gets a new warning before it is stopped."
            desk.book.write(breaker=breaker, entries=[desk.entry("breaker_reset", text)])
        return text

    async def _reset(self) -> Breaker | None:
        """A server that only informs keeps away from the Lease. Its reset wins when they meet."""
        desk = self._desk
        enforcing = desk.settings.mode == "enforce"
        if enforcing:
            await desk.lead()
        if desk.book.breaker.tripped_at_ms is None:
            return None
        breaker = desk.book.breaker.reset(desk.now_ms())
        if enforcing:
            await desk.cluster.share(breaker)
        return breaker

    def _note(self, entry: LogEntry, *records: ReclaimRecord) -> None:
        """The owner holds the truth, so a full disk must not fail what is done already."""
        try:
            self._desk.book.write(*records, entries=[entry])
        except StoreError as error:
            log.error("Not recorded: %s %s", entry.reason, error)

    def _find(self, name: str) -> Workload:
        """Needs no memory of the workload when the name has its kind."""
        if (match := _NAME.fullmatch(name)) is None:
            raise UserError("Name the workload as NAMESPACE/KIND/NAME, such as ml/Deployment/chat.")
        namespace, kind, short = match.groups()
        owners = self._desk.judge.owners
        possible = [
            Workload(kind=each, name=short, namespace=namespace, api_version=api_version)
            for api_version, each in owners.called(kind)
        ]
        known = {found.key: found for each in possible if (found := self._recall(each))}
        choices = list(known.values()) or (possible if kind else [])
        if len(choices) == 1:
            return choices[0]
        if kind and not choices:
            raise UserError(f"gpuwarden never stops a {kind}. Check the kind, or reclaim.owners.")
        options = " or ".join(each.key for each in choices) or f"{namespace}/KIND/{short}"
        raise UserError(f"Cannot tell which workload {name} is. Name it as {options}.")

    def _recall(self, workload: Workload) -> Workload | None:
        desk = self._desk
        if held := desk.judge.index.held((desk.name, workload.key)):
            return held[0].holding.workload
        last = desk.book.latest.get(workload.key)
        return last.workload if last else None
