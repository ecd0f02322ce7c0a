"""The operator's commands: undo, snooze and reset. All work in either mode, on any server."""

import logging
import re
from contextlib import suppress

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import retry_on_conflict
from gpuwarden_common.text import moment, workload_label
from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.models import LogEntry, Veto
from gpuwarden_sinks.reclaim.store import ReclaimRecord
from gpuwarden_sinks.server.store import StoreError

log = logging.getLogger(__name__)

_NAME = re.compile(r"([a-z0-9][a-z0-9-]*)/(?:(\w+)/)?([a-z0-9][a-z0-9.-]*)", re.ASCII)
_JOB_NAME = re.compile(r"([^/]*)/SlurmJob/([0-9]+)")


class Commands:
    """Each returns a sentence that says what was done."""

    def __init__(self, context: ReclaimContext) -> None:
        self._context = context

    async def undo(self, name: str, by: str = "") -> str:
        context, workload = self._context, self._find(name)
        cluster = context.cluster_for(workload)
        until_ms = context.now_ms() + round(context.settings.undo_snooze_seconds * 1000)
        async with context.lock:
            restored = await retry_on_conflict(lambda: cluster.undo(workload, until_ms))
            text = (
                f"Restored {workload_label(workload)}: {restored}. Lost progress is not restored. "
                f"It is snoozed until at least {moment(until_ms)}."
            )
            earlier = context.snoozes.get(workload.key)
            self._note_snooze(workload, max(until_ms, (earlier and earlier.until_ms) or 0))
            entry = context.entry("undone", text, workload, by=by)
            last = context.store.latest.get(workload.key)
            if last and last.phase in ("stopping", "reclaimed"):
                undone = replace(last, phase="undone", brought_back_by=by or None)
                self._record(entry, undone.ended(entry.at_ms))
            else:
                self._record(entry)
        return text

    async def snooze(self, name: str, hours: float, by: str = "") -> str:
        context, workload = self._context, self._find(name)
        cluster = context.cluster_for(workload)
        until_ms = context.now_ms() + round(hours * HOUR_MS) if hours else None
        state = f"snoozed until {moment(until_ms)}" if until_ms else "no longer snoozed"
        text = f"{workload_label(workload)} is {state}."
        async with context.lock:
            await retry_on_conflict(lambda: cluster.snooze(workload, until_ms))
            self._note_snooze(workload, until_ms)
            entry = context.entry("snoozed", text, workload, by=by)
            last = context.store.latest.get(workload.key)
            if last and last.blocked_by_revert and until_ms is None:
                context.store.write(replace(last, forgiven=True), entries=[entry])
            else:
                self._record(entry)
            if last and last.phase == "announced" and until_ms:
                with suppress(StoreError):
                    await context.cancel(last, Veto("snoozed", text))
        return text

    def can_snooze(self, name: str) -> bool:
        """Whether `snooze` would get as far as asking the scheduler."""
        try:
            self._context.cluster_for(self._find(name))
        except UserError:
            return False
        return True

    async def reset_breaker(self, by: str = "") -> str:
        context = self._context
        async with context.lock:
            shared = context.settings.mode == "enforce"
            breaker = await retry_on_conflict(
                lambda: context.leadership.reset_breaker(context.now_ms(), shared=shared)
            )
            if breaker is None:
                return "The breaker has not tripped, so there is nothing to reset."
            text = "The breaker is reset. Each workload gets a new warning before it is stopped."
            entry = context.entry("breaker_reset", text, by=by)
            context.store.write(breaker=breaker, entries=[entry])
        return text

    def _note_snooze(self, workload: Workload, until_ms: int | None) -> None:
        """Show the change at once. It replaces what the last preflight check found."""
        self._context.live_vetoes.pop(workload.key, None)
        with suppress(StoreError):
            self._context.snoozes.set(workload, until_ms)

    def _record(self, entry: LogEntry, *records: ReclaimRecord) -> None:
        """The change is already made in Kubernetes, so a full disk must not fail the command."""
        try:
            self._context.store.write(*records, entries=[entry])
        except StoreError as error:
            log.error("Not recorded: %s %s", entry.reason, error)

    def _find(self, name: str) -> Workload:
        """A name that includes the kind works even for a workload that this server never saw."""
        if match := _JOB_NAME.fullmatch(name):
            job = Workload(kind="SlurmJob", namespace=match[1], name=match[2])
            if self._known_workload(job) is None:
                raise UserError(
                    f"{name} holds no GPU. Check the account, and the job's or array's id."
                )
            return job
        if (match := _NAME.fullmatch(name)) is None:
            raise UserError(
                "Name the workload as NAMESPACE/KIND/NAME, such as ml/Deployment/chat, "
                "or a Slurm job as ACCOUNT/SlurmJob/ID."
            )
        namespace, kind, short = match.groups()
        owners = self._context.judge.owners
        possible = [
            Workload(kind=each, name=short, namespace=namespace, api_version=api_version)
            for api_version, each in owners.matching(kind)
        ]
        known = {found.key: found for each in possible if (found := self._known_workload(each))}
        choices = list(known.values()) or (possible if kind else [])
        if len(choices) == 1:
            return choices[0]
        if kind and not choices:
            raise UserError(f"gpuwarden never stops a {kind}. Check the kind, or reclaim.owners.")
        options = " or ".join(each.key for each in choices) or f"{namespace}/KIND/{short}"
        raise UserError(f"Cannot tell which workload {name} is. Name it as {options}.")

    def _known_workload(self, workload: Workload) -> Workload | None:
        context = self._context
        if held := context.fleet.workloads.held((context.cluster_name, workload.key)):
            return held[0].holding.workload
        last = context.store.latest.get(workload.key)
        return last.workload if last else None
