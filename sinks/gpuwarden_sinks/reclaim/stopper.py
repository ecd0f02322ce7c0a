"""Takes a warned workload through its grace, to a stop or to a withdrawal."""

import logging

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.breaker import NO_ROOM, TRIPPED
from gpuwarden_sinks.reclaim.cluster import Preflight
from gpuwarden_sinks.reclaim.context import ReclaimContext, persistently
from gpuwarden_sinks.reclaim.judgement import INFORMING, LAPSED, WARNING_LAPSES_MS, Judgement
from gpuwarden_sinks.reclaim.models import Veto
from gpuwarden_sinks.reclaim.store import ReclaimRecord, ReleasedGpu

log = logging.getLogger(__name__)

_INTERRUPTED = Veto("changing", "The attempt was interrupted, and nothing is left stopped.")
_UNWARNED = Veto("changing", "The warning was taken off its owner, or replaced.")


class Stopper:
    """A stop is sent at most once: after any doubt, the owner says what has happened."""

    def __init__(self, desk: ReclaimContext) -> None:
        self._desk = desk

    async def advance(self, record: ReclaimRecord, *, leading: bool) -> None:
        desk = self._desk
        lapsed = desk.now_ms() > record.due_at_ms + WARNING_LAPSES_MS
        informing = desk.settings.mode != "enforce"
        if record.phase == "stopping":
            if leading or lapsed or informing:
                await self._settle(record, _INTERRUPTED, leading=leading)
        elif record.phase == "warning":
            desk.book.write(drop=record)
            await desk.withdraw(record)
        elif informing:
            await desk.call_off(record, INFORMING)
        elif desk.book.breaker.tripped_at_ms is not None:
            await desk.call_off(record, TRIPPED)
        elif veto := (judgement := self._judge(record)).objection:
            await desk.call_off(record, veto)
        elif lapsed:
            await desk.call_off(record, LAPSED)
        elif leading and judgement.allows_stop(record.due_at_ms, desk.now_ms()):
            await self._check_again(record, judgement)

    def _judge(self, record: ReclaimRecord) -> Judgement:
        id_ = record.cluster, record.workload.key
        return self._desk.judge.judge(id_, record.announced_at_ms, record.workload.uid)

    async def _check_again(self, record: ReclaimRecord, judgement: Judgement) -> None:
        desk = self._desk
        survey = await desk.survey(judgement)
        if survey.vetoes:
            await desk.call_off(record, survey.vetoes[0])
        elif survey.warning != record.warning:
            await desk.call_off(record, _UNWARNED)
        elif await desk.lead() is None:
            if desk.room():
                await self._stop(record, judgement, survey)
            else:
                await desk.call_off(record, NO_ROOM)

    async def _stop(
        self, announced: ReclaimRecord, judgement: Judgement, survey: Preflight
    ) -> None:
        desk, now_ms = self._desk, self._desk.now_ms()
        record = replace(
            announced,
            phase="stopping",
            reclaimed_at_ms=now_ms,
            pods=survey.pods,
            devices=_devices(judgement),
            saved_usd=None if judgement.cost_usd_per_hour is None else 0.0,
        )
        breaker = desk.book.breaker.counting(record.id, desk.breaker_limit(), now_ms, desk.settings)
        # 1. The intent is on disk. If the disk refuses, that is the end of it.
        desk.book.write(record, breaker=breaker)
        # 2. The stop is counted in the Lease. That fails if another server has taken over.
        await desk.cluster.share(breaker)
        # 3. Samples kept coming during those calls. Nothing is awaited between this and the stop.
        latest = self._judge(record)
        if not (desk.fleet.caught_up and latest.allows_stop(record.due_at_ms, desk.now_ms())):
            await self._step_back(announced)
            return
        try:
            await desk.cluster.stop(survey, record.id)
        except Conflict:
            await self._step_back(announced)
        except UserError as error:
            log.warning("%s", error)
            await self._settle(record, Veto("kubernetes", str(error)), leading=True)
        else:
            self._finish(record)

    async def _step_back(self, announced: ReclaimRecord) -> None:
        """Nothing was written, so the warning stands and every check will be made again."""
        breaker = self._desk.book.breaker.without(announced.id)
        await self._desk.cluster.share(breaker)
        self._desk.book.write(announced, breaker=breaker)

    async def _settle(self, record: ReclaimRecord, veto: Veto, *, leading: bool) -> None:
        """If this raises, the record stays `stopping` on disk, and the next step tries again."""
        desk = self._desk
        if await persistently(lambda: desk.cluster.was_stopped(record)):
            self._finish(record)
            return
        breaker = desk.book.breaker.without(record.id)
        if leading:
            await desk.cluster.share(breaker)
        desk.book.write(breaker=breaker)
        await desk.call_off(record, veto)

    def _finish(self, record: ReclaimRecord) -> None:
        desk, breaker = self._desk, self._desk.book.breaker
        text = wording.reclaimed(record)
        entries = [desk.entry("reclaimed", text, record.workload)]
        if breaker.was_tripped_by(record.id):
            entries.append(desk.entry("breaker_tripped", wording.tripped(desk.name, breaker)))
        done = replace(record, phase="reclaimed", verified_at_ms=desk.now_ms())
        desk.book.write(done, entries=entries)


def _devices(judgement: Judgement) -> tuple[ReleasedGpu, ...]:
    """Pods of one workload may share a device, which is given back once."""
    unique = {
        (node.node, device.uuid, device.instance): ReleasedGpu(
            node=node.node,
            uuid=device.uuid,
            instance=device.instance,
            model=device.model,
            share=device.gpu_share,
            price_usd_per_hour=device.price_usd_per_hour,
        )
        for node, device, _ in judgement.held
    }
    return tuple(unique.values())
