"""Chooses which idle workloads to warn, and records why the others are left alone."""

import logging
import secrets
from collections.abc import Collection

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict
from gpuwarden_sinks.actions.store import KEPT_MAX
from gpuwarden_sinks.fleet.workloads import WorkloadId
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.cluster import Preflight
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.judgement import AT_LIMIT, NO_DEMAND, TRIPPED, Judgement
from gpuwarden_sinks.reclaim.models import LogEntry, Veto, VetoCode
from gpuwarden_sinks.reclaim.store import ReclaimRecord
from gpuwarden_sinks.server.yielding import cooperatively

log = logging.getLogger(__name__)

PREFLIGHTS_MAX = 10
"""The limit for one review, because each preflight check lists a whole namespace."""


class Announcer:
    """Warns no more workloads than the breaker would let it stop."""

    def __init__(self, context: ReclaimContext) -> None:
        self._context = context
        self._needless: set[str] = set()
        self._logged: dict[str, set[VetoCode | None]] = {}
        for entry in context.store.log(2 * KEPT_MAX):
            if entry.action == "refused" and entry.workload:
                self._logged.setdefault(entry.workload.key, set()).add(entry.code)

    def last_veto(self, key: str) -> Veto | None:
        """Return the veto of the workload's last preflight check, or of the last review."""
        if key in self._context.live_vetoes:
            return self._context.live_vetoes[key][1]
        return NO_DEMAND if key in self._needless else None

    def breaker_veto(self) -> Veto | None:
        store = self._context.store
        if store.breaker.tripped_at_ms is not None:
            return TRIPPED
        warned = sum(record.in_progress for record in store.records.values())
        return AT_LIMIT if self._context.stops_left() <= warned else None

    async def review(self) -> None:
        context = self._context
        keys = {
            key for cluster, key in context.judge.candidates() if cluster == context.cluster_name
        }
        context.live_vetoes = {
            key: last for key, last in context.live_vetoes.items() if key in keys
        }
        self._logged = {key: codes for key, codes in self._logged.items() if key in keys}
        refused: list[tuple[Judgement, Veto]] = []
        ready: list[Judgement] = []
        async for key in cooperatively(sorted(keys)):
            if (
                self._is_open(key)
                and (judgement := context.judge.judge((context.cluster_name, key))).held
            ):
                if judgement.vetoes:
                    refused.append((judgement, judgement.vetoes[0]))
                else:
                    ready.append(judgement)
        limit_veto = self.breaker_veto()
        needed = () if limit_veto else await self._needed(ready)
        if context.settings.only_for_demand:
            self._needless = {each.id[1] for each in ready if each.id[1] not in needed}
        # One that failed a check is checked again, as it cannot be chosen until it passes.
        spared = set() if limit_veto else self._needless - context.live_vetoes.keys()
        refused += ((each, NO_DEMAND) for each in ready if each.id[1] in spared)
        ready = [each for each in ready if each.id[1] not in spared]
        for number, judgement in enumerate(self._in_order(ready, needed)):
            if limit_veto:
                refused.append((judgement, limit_veto))
            elif number < PREFLIGHTS_MAX:
                if veto := await self._try(judgement.id):
                    refused.append((judgement, veto))
                limit_veto = self.breaker_veto()
        self._log(refused)

    def _is_open(self, key: str) -> bool:
        last = self._context.store.latest.get(key)
        if last and last.verifying and last.jobs:
            # The other tasks of an array need not wait for the verification to end.
            return not self._context.judge.held((last.cluster, key), last.job_ids)
        return last is None or not (last.in_progress or last.verifying or last.blocked_by_revert)

    async def _needed(self, ready: list[Judgement]) -> Collection[str]:
        context = self._context
        keys = {each.id[1] for each in ready} - context.live_vetoes.keys()
        matters = len(keys) > (0 if context.settings.only_for_demand else 1)
        return await context.needed(keys) if matters else ()

    def _in_order(self, ready: list[Judgement], first: Collection[str]) -> list[Judgement]:
        """Workloads that failed a preflight check go last, so they cannot starve the others."""

        def place(judgement: Judgement) -> tuple[object, ...]:
            refused_at_ms, _ = self._context.live_vetoes.get(judgement.id[1], (0, None))
            return refused_at_ms, judgement.id[1] not in first, judgement.rank

        return sorted(ready, key=place)

    async def _try(self, id_: WorkloadId) -> Veto | None:
        context = self._context
        async with context.lock:
            judgement = context.judge.judge(id_)
            if judgement.vetoes or not context.fleet.caught_up:
                return None
            preflight = await context.preflight(judgement)
            veto = preflight.vetoes[0] if preflight.vetoes else None
            if veto is None and context.snoozes.get(id_[1]):
                context.snoozes.set(judgement.workload, None)  # Someone has removed it by hand.
            if veto is None and id_[1] not in self._needless:
                veto = await self._warn(judgement, preflight)
        if veto:
            context.live_vetoes[id_[1]] = context.now_ms(), veto
        else:
            context.live_vetoes.pop(id_[1], None)
        return veto

    async def _warn(self, judgement: Judgement, preflight: Preflight) -> Veto | None:
        context, now_ms = self._context, self._context.now_ms()
        due_at_ms = now_ms + context.settings.grace_ms
        record = ReclaimRecord(
            id=secrets.token_hex(8),
            cluster=context.cluster_name,
            workload=judgement.workload,
            team=judgement.team,
            phase="warning",
            gpus=judgement.gpus,
            cost_usd_per_hour=judgement.cost_usd_per_hour,
            unpriced_gpus=judgement.unpriced_gpus,
            announced_at_ms=now_ms,
            due_at_ms=due_at_ms,
            warning=wording.warning(judgement, preflight.jobs, due_at_ms, now_ms),
            jobs=preflight.jobs,
        )
        # Recording first means that a full disk warns nobody, and a crash leaves no stray warning.
        context.store.write(record)
        try:
            await context.cluster_for(record.workload).warn(preflight, record)
        except UserError as error:
            context.store.write(drop=record)
            await context.remove_warning(record)
            code: VetoCode = "unwarned" if record.jobs else "kubernetes"
            return None if isinstance(error, Conflict) else Veto(code, str(error))
        record = replace(
            record, phase="announced", due_at_ms=context.now_ms() + context.settings.grace_ms
        )
        context.store.write(
            record, entries=[context.entry("announced", record.warning, record.workload)]
        )
        self._logged.pop(record.workload.key, None)
        return None

    def _log(self, refused: list[tuple[Judgement, Veto]]) -> None:
        """Log each reason once for as long as a workload stays idle."""
        unlogged = [
            (j, veto) for j, veto in refused if veto.code not in self._logged.get(j.id[1], ())
        ]
        entries: list[LogEntry] = [
            self._context.entry("refused", veto.reason, judgement.workload, veto.code)
            for judgement, veto in unlogged
        ]
        if entries:
            self._context.store.write(entries=entries)
        for judgement, veto in unlogged:
            self._logged.setdefault(judgement.id[1], set()).add(veto.code)
            if veto.code in ("kubernetes", "slurm", "unwarned", "unknown_kind"):
                log.warning("Cannot reclaim %s. %s", judgement.workload.key, veto.reason)
