"""Takes a warned workload through its grace period, to a stop or a cancellation."""

import logging

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import Conflict, retry_on_conflict
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.cluster import Preflight
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.judgement import (
    AT_LIMIT,
    INFORMING,
    LAPSED,
    NO_DEMAND,
    TRIPPED,
    WARNING_LAPSES_MS,
    Judgement,
    failed,
)
from gpuwarden_sinks.reclaim.models import Veto
from gpuwarden_sinks.reclaim.slurm.vetoes import ANOTHER_RUN
from gpuwarden_sinks.reclaim.store import ReclaimRecord, ReleasedGpu

log = logging.getLogger(__name__)

_INTERRUPTED = Veto(
    "changing", "The stop was interrupted, and did not take effect or was rolled back."
)
_UNWARNED = Veto("changing", "The warning annotation was removed or changed.")


class Stopper:
    """A stop is sent at most once: if its result is unknown, the owner is read to find out."""

    def __init__(self, context: ReclaimContext) -> None:
        self._context = context

    async def advance(self, record: ReclaimRecord, *, leading: bool) -> None:
        context = self._context
        lapsed = context.now_ms() > record.due_at_ms + WARNING_LAPSES_MS
        informing = context.settings.mode != "enforce"
        if record.phase == "stopping":
            if leading or lapsed or informing:
                await self._recover(record, _INTERRUPTED, leading=leading)
        elif record.phase == "warning":
            context.store.write(drop=record)
            await context.remove_warning(record)
        elif informing:
            await context.cancel(record, INFORMING)
        elif context.store.breaker.tripped_at_ms is not None:
            await context.cancel(record, TRIPPED)
        elif veto := (judgement := self._judge(record)).cancelling_veto:
            await context.cancel(record, veto)
        elif lapsed:
            await context.cancel(record, LAPSED)
        elif leading and judgement.allows_stop(record.due_at_ms, context.now_ms()):
            await self._check_again(record, judgement)

    def _judge(self, record: ReclaimRecord) -> Judgement:
        id_ = record.cluster, record.workload.key
        judge = self._context.judge.judge
        return judge(id_, record.announced_at_ms, record.workload.uid, record.job_ids)

    async def _check_again(self, record: ReclaimRecord, judgement: Judgement) -> None:
        context = self._context
        preflight = await context.preflight(judgement)
        if preflight.vetoes:
            await context.cancel(record, preflight.vetoes[0])
        elif not set(preflight.jobs) <= set(record.jobs):
            await context.cancel(record, ANOTHER_RUN)
        # A job's warning was delivered before it counted as announced, and nobody can remove it.
        elif not record.jobs and preflight.warning != record.warning:
            await context.cancel(record, _UNWARNED)
        elif context.settings.only_for_demand and record.workload.key not in await context.needed():
            await context.cancel(record, NO_DEMAND)
        elif await context.leadership.acquire() is None:
            if context.stops_left():
                await self._stop(record, judgement, preflight)
            else:
                await context.cancel(record, AT_LIMIT)

    async def _stop(
        self, announced: ReclaimRecord, judgement: Judgement, preflight: Preflight
    ) -> None:
        context, now_ms = self._context, self._context.now_ms()
        record = replace(
            announced,
            phase="stopping",
            reclaimed_at_ms=now_ms,
            pods=preflight.holders,
            devices=_devices(judgement),
            saved_usd=None if judgement.cost_usd_per_hour is None else 0.0,
        )
        if preflight.jobs:
            # Some of the tasks that were warned may have ended, or gone back to work.
            record = replace(
                record,
                jobs=preflight.jobs,
                gpus=judgement.gpus,
                cost_usd_per_hour=judgement.cost_usd_per_hour,
                unpriced_gpus=judgement.unpriced_gpus,
            )
        breaker = context.store.breaker.with_stop(
            record.id, context.breaker_limit(), now_ms, context.settings
        )
        # 1. Record the intent on disk. If that fails, nothing is stopped.
        context.store.write(record, breaker=breaker)
        # 2. Count the stop in the Lease. That fails if another server has taken over.
        await context.leadership.save_breaker(breaker)
        # 3. Samples kept coming during those calls. Nothing is awaited between this and the stop.
        latest = self._judge(record)
        allowed = latest.allows_stop(record.due_at_ms, context.now_ms())
        if not (context.fleet.caught_up and allowed and latest.job_ids == judgement.job_ids):
            await self._roll_back(announced)
            return
        try:
            await context.cluster_for(record.workload).stop(preflight, record.id)
        except Conflict:
            await self._roll_back(announced)
        except UserError as error:
            log.warning("%s", error)
            await self._recover(record, failed(record.workload, error), leading=True)
        else:
            self._finish(record)

    async def _roll_back(self, announced: ReclaimRecord) -> None:
        """Nothing was written, so the warning stays and every check will be made again."""
        breaker = self._context.store.breaker.without(announced.id)
        await self._context.leadership.save_breaker(breaker)
        self._context.store.write(announced, breaker=breaker)

    async def _recover(self, record: ReclaimRecord, veto: Veto, *, leading: bool) -> None:
        """If this raises, the record stays `stopping` on disk, and the next step tries again."""
        context = self._context
        cluster = context.cluster_for(record.workload)
        if await retry_on_conflict(lambda: cluster.was_stopped(record)):
            self._finish(record)
            return
        breaker = context.store.breaker.without(record.id)
        if leading:
            await context.leadership.save_breaker(breaker)
        context.store.write(breaker=breaker)
        await context.cancel(record, veto)

    def _finish(self, record: ReclaimRecord) -> None:
        context, breaker = self._context, self._context.store.breaker
        text = wording.reclaimed(record)
        entries = [context.entry("reclaimed", text, record.workload)]
        if breaker.was_tripped_by(record.id):
            entries.append(
                context.entry("breaker_tripped", wording.tripped(context.cluster_name, breaker))
            )
        done = replace(record, phase="reclaimed", verified_at_ms=context.now_ms())
        context.store.write(done, entries=entries)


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
