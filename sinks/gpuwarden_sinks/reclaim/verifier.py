"""Follows finished reclaims: do the GPUs stay released, and does that save anything?"""

import logging
from collections.abc import Iterator

from msgspec.structs import replace

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes.errors import KubernetesError
from gpuwarden_common.text import duration
from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import DeviceState, NodeState
from gpuwarden_sinks.actions.freshness import is_fresh
from gpuwarden_sinks.reclaim import wording
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.judgement import has_worked, is_among, named
from gpuwarden_sinks.reclaim.models import LogEntry
from gpuwarden_sinks.reclaim.savings import Accrual
from gpuwarden_sinks.reclaim.store import ReclaimRecord, ReleasedGpu

log = logging.getLogger(__name__)

GAP_MS_MAX = 300_000
"""A longer gap between two checks is not counted as released time."""
STUCK_AFTER_MS = 900_000


class Verifier:
    """Time counts only when a GPU was seen released at both ends of it."""

    def __init__(self, context: ReclaimContext) -> None:
        self._context = context

    async def review(self) -> None:
        for id_ in [
            record.id for record in self._context.store.records.values() if record.verifying
        ]:
            try:
                async with self._context.lock:
                    await self._check_for_restart(self._context.store.records[id_])
            except UserError as error:
                log.warning("%s", error)
                if isinstance(error, KubernetesError) and error.status is None:
                    break
        async with self._context.lock:
            self._accrue()

    async def _check_for_restart(self, record: ReclaimRecord) -> None:
        context = self._context
        if not record.verifying:
            return
        if (restart := await context.cluster_for(record.workload).find_restart(record)) is None:
            return
        record = replace(record, phase=restart.phase, brought_back_by=restart.by)
        text = wording.ended(record)
        entry = context.entry(restart.phase, text, record.workload)
        context.store.write(record.ended(entry.at_ms), entries=[entry])

    def _accrue(self) -> None:
        context, now_ms = self._context, self._context.now_ms()
        verifying = [record for record in context.store.records.values() if record.verifying]
        counted: set[tuple[str, str, int | None]] = set()
        records: list[ReclaimRecord] = []
        accruals: list[Accrual] = []
        entries: list[LogEntry] = []
        # A GPU that was reclaimed twice is still one GPU, and counts for the later reclaim.
        for record in sorted(verifying, key=lambda record: -(record.reclaimed_at_ms or 0)):
            mine = [g for g in record.devices if (g.node, g.uuid, g.instance) not in counted]
            counted.update((gpu.node, gpu.uuid, gpu.instance) for gpu in mine)
            record, earned = self._verify(replace(record, devices=tuple(mine)), now_ms)
            if not record.found_stuck and (entry := self._stuck(record, now_ms)):
                record.found_stuck = True
                entries.append(entry)
            records.append(record)
            accruals += earned
        if records:
            context.store.write(
                *records, entries=entries, also=lambda: context.store.accrue(accruals)
            )
        context.metrics.released.inc(sum(each.released_gpu_ms for each in accruals) / 1000)
        context.metrics.saved.inc(sum(each.saved_nano_usd for each in accruals) / 1e9)

    def _verify(self, record: ReclaimRecord, now_ms: int) -> tuple[ReclaimRecord, list[Accrual]]:
        context = self._context
        end_ms = (record.reclaimed_at_ms or 0) + round(context.settings.verify_seconds * 1000)
        held = context.fleet.workloads.held((record.cluster, record.workload.key))
        is_back = not record.jobs and any(
            each.holding.holder.uid not in record.pods for each in held
        )
        devices = tuple(
            replace(gpu, released=False, saving=False)
            if is_back
            else _check_device(
                gpu, context.fleet.nodes.get(f"{record.cluster}/{gpu.node}"), record, now_ms
            )
            for gpu in record.devices
        )
        observed = now_ms - record.verified_at_ms <= GAP_MS_MAX
        earned = list(_earned(record, devices, min(now_ms, end_ms))) if observed else []
        record = replace(record, devices=devices, verified_at_ms=max(now_ms, record.verified_at_ms))
        for accrual in earned:
            record.released_gpu_hours += accrual.released_gpu_ms / HOUR_MS
            if not accrual.unpriced_gpu_ms:
                record.saved_usd = (record.saved_usd or 0) + accrual.saved_nano_usd / 1e9
        return record.ended(end_ms) if now_ms >= end_ms else record, earned

    def _stuck(self, record: ReclaimRecord, now_ms: int) -> LogEntry | None:
        waited_ms = now_ms - (record.reclaimed_at_ms or 0)
        if waited_ms < STUCK_AFTER_MS:
            return None
        for node, _, holding in self._context.judge.held(
            (record.cluster, record.workload.key), record.job_ids
        ):
            if is_fresh(node, now_ms):
                remedy = f"its finalizers, and the controller of {record.workload.kind}"
                text = (
                    f"{named(holding.holder)} still holds a GPU {duration(waited_ms)} after the "
                    f"stop. Check {'it with squeue' if record.jobs else remedy}."
                )
                return self._context.entry("not_released", text, record.workload)
        return None


def _check_device(
    gpu: ReleasedGpu, node: NodeState | None, record: ReclaimRecord, now_ms: int
) -> ReleasedGpu:
    """A node that is merely silent or unknown may still be billed, so it proves nothing."""
    if gpu.node_gone if node is None else node.facts is not None and node.facts.removed:
        return replace(gpu, released=True, saving=True, node_gone=True)
    devices = node.devices if node and is_fresh(node, now_ms) else ()
    device = next((d for d in devices if (d.uuid, d.instance) == (gpu.uuid, gpu.instance)), None)
    if device is None or device.holders_stale:
        return replace(gpu, released=False, saving=False, node_gone=False)
    released = not any(
        holding.workload.key == record.workload.key and is_among(holding, record.job_ids)
        for holding in device.holdings
    )
    return replace(
        gpu,
        released=released,
        saving=released and _is_used(device),
        node_gone=False,
        price_usd_per_hour=device.price_usd_per_hour,
    )


def _is_used(device: DeviceState) -> bool:
    """Passing a GPU from one idle holder to the next saves nothing."""
    if device.verdict == "warming":
        return any(has_worked(device, holding.since_ms) for holding in device.holdings)
    return device.verdict == "busy"


def _earned(
    record: ReclaimRecord, devices: tuple[ReleasedGpu, ...], to_ms: int
) -> Iterator[Accrual]:
    """Yield one accrual for each model and price, at the price in force when the time began."""
    if (span_ms := to_ms - record.verified_at_ms) <= 0:
        return
    accruals: dict[tuple[str, float | None], Accrual] = {}
    for before, after in zip(record.devices, devices, strict=True):
        if not (before.released and after.released):
            continue
        price = before.price_usd_per_hour
        blank = Accrual(
            cluster=record.cluster,
            workload=record.workload,
            team=record.team,
            model=before.model,
            from_ms=record.verified_at_ms,
            to_ms=to_ms,
        )
        accrual = accruals.setdefault((before.model, price), blank)
        gpu_ms = round(span_ms * before.share)
        accrual.released_gpu_ms += gpu_ms
        if price is None:
            accrual.unpriced_gpu_ms += gpu_ms
        elif before.saving and after.saving:
            accrual.saved_nano_usd += round(price * 1e9 * span_ms / HOUR_MS)
    yield from accruals.values()
