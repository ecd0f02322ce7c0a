"""Chooses which idle workloads to warn, and records why the others are left alone."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import WorkloadId
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.breaker import NO_ROOM, TRIPPED
from gpuwarden_sinks.reclaim.cluster import Preflight
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.judgement import Judgement
from gpuwarden_sinks.reclaim.models import LogEntry, Veto, VetoCode
from gpuwarden_sinks.reclaim.store import KEPT_MAX, ReclaimRecord

log = logging.getLogger(__name__)

Unblocking = Callable[[Fleet], Collection[WorkloadId]]
"""Returns the workloads whose GPUs would let a waiting request run."""

SURVEYS_MAX = 10
"""For each review. A survey lists a whole namespace."""


class Announcer:
    """Warns no more workloads than the breaker would let it stop."""

    def __init__(self, desk: ReclaimContext, unblocking: Unblocking | None) -> None:
        self._desk = desk
        self._unblocking = unblocking
        self._surveyed: dict[str, tuple[int, Veto]] = {}
        self._logged: dict[str, set[VetoCode | None]] = {}
        for entry in desk.book.log(2 * KEPT_MAX):
            if entry.action == "refused" and entry.workload:
                self._logged.setdefault(entry.workload.key, set()).add(entry.code)

    def live_veto(self, key: str) -> Veto | None:
        """Return what the live API last had against a workload."""
        return self._surveyed[key][1] if key in self._surveyed else None

    def room_veto(self) -> Veto | None:
        book = self._desk.book
        if book.breaker.tripped_at_ms is not None:
            return TRIPPED
        warned = sum(record.underway for record in book.records.values())
        return NO_ROOM if self._desk.room() <= warned else None

    async def review(self) -> None:
        desk = self._desk
        keys = {key for cluster, key in desk.judge.index.candidates() if cluster == desk.name}
        self._surveyed = {key: said for key, said in self._surveyed.items() if key in keys}
        self._logged = {key: codes for key, codes in self._logged.items() if key in keys}
        refused: list[tuple[Judgement, Veto]] = []
        ready: list[Judgement] = []
        for number, key in enumerate(sorted(keys), 1):
            if number % 100 == 0:
                await asyncio.sleep(0)
            if self._is_open(key) and (judgement := desk.judge.judge((desk.name, key))).held:
                if judgement.vetoes:
                    refused.append((judgement, judgement.vetoes[0]))
                else:
                    ready.append(judgement)
        no_room = self.room_veto()
        for number, judgement in enumerate(ready if no_room else self._in_order(ready)):
            if no_room:
                refused.append((judgement, no_room))
            elif number < SURVEYS_MAX:
                if veto := await self._try(judgement.id):
                    refused.append((judgement, veto))
                no_room = self.room_veto()
        self._log(refused)

    def _is_open(self, key: str) -> bool:
        last = self._desk.book.latest.get(key)
        return last is None or not (last.underway or last.verifying or last.hands_off)

    def _in_order(self, ready: list[Judgement]) -> list[Judgement]:
        """Those that the API refused take turns, so that they cannot starve the others."""
        first: Collection[WorkloadId] = ()
        if self._unblocking and len(ready) > 1:
            first = self._unblocking(self._desk.fleet)

        def place(judgement: Judgement) -> tuple[object, ...]:
            refused_at_ms, _ = self._surveyed.get(judgement.id[1], (0, None))
            return refused_at_ms, judgement.id not in first, judgement.rank

        return sorted(ready, key=place)

    async def _try(self, id_: WorkloadId) -> Veto | None:
        desk = self._desk
        async with desk.lock:
            judgement = desk.judge.judge(id_)
            if judgement.vetoes or not desk.fleet.caught_up:
                return None
            survey = await desk.survey(judgement)
            veto = survey.vetoes[0] if survey.vetoes else await self._warn(judgement, survey)
        if veto:
            self._surveyed[id_[1]] = desk.now_ms(), veto
        else:
            self._surveyed.pop(id_[1], None)
        return veto

    async def _warn(self, judgement: Judgement, survey: Preflight) -> Veto | None:
        desk, now_ms = self._desk, self._desk.now_ms()
        due_at_ms = now_ms + desk.settings.grace_ms
        record = ReclaimRecord(
            id=secrets.token_hex(8),
            cluster=desk.name,
            workload=judgement.workload,
            team=judgement.team,
            phase="warning",
            gpus=judgement.gpus,
            cost_usd_per_hour=judgement.cost_usd_per_hour,
            unpriced_gpus=judgement.unpriced_gpus,
            announced_at_ms=now_ms,
            due_at_ms=due_at_ms,
            warning=wording.warning(judgement, due_at_ms, now_ms),
        )
        # Recording first means that a full disk warns nobody, and a crash leaves no stray warning.
        desk.book.write(record)
        try:
            await desk.cluster.warn(survey, record.warning)
        except UserError as error:
            desk.book.write(drop=record)
            await desk.withdraw(record)
            return None if isinstance(error, Conflict) else Veto("kubernetes", str(error))
        record = replace(
            record, phase="announced", due_at_ms=desk.now_ms() + desk.settings.grace_ms
        )
        desk.book.write(record, entries=[desk.entry("announced", record.warning, record.workload)])
        self._logged.pop(record.workload.key, None)
        return None

    def _log(self, refused: list[tuple[Judgement, Veto]]) -> None:
        """Log each reason once for as long as a workload stays idle."""
        news = [(j, veto) for j, veto in refused if veto.code not in self._logged.get(j.id[1], ())]
        entries: list[LogEntry] = [
            self._desk.entry("refused", veto.reason, judgement.workload, veto.code)
            for judgement, veto in news
        ]
        if entries:
            self._desk.book.write(entries=entries)
        for judgement, veto in news:
            self._logged.setdefault(judgement.id[1], set()).add(veto.code)
            if veto.code == "kubernetes":
                log.warning("%s", veto.reason)
