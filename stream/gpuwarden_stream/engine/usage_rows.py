"""Turns a device's closed account into rows of the usage topic."""

from collections.abc import Sequence
from typing import TypeVar

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import HoldingUsage, Verdict
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.holdings import TrackedHolding
from gpuwarden_stream.engine.ledger import DeviceAccount

K = TypeVar("K")


def usage_rows(
    account: DeviceAccount,
    holdings: Sequence[TrackedHolding | None],
    *,
    uuid: str,
    instance: int | None,
    profile: str,
    gpu_share: float,
    memory_total_mib: float | None,
    process_count: int | None,
) -> list[HoldingUsage]:
    """Return a row for each holder, or one row for a free device."""
    verdict_ms: dict[Verdict, int] = {}
    cost: dict[Verdict, int] = {}
    unpriced_ms = 0
    for verdict, price_nano, span_ms in account.booked:
        verdict_ms[verdict] = verdict_ms.get(verdict, 0) + span_ms
        if price_nano is None:
            unpriced_ms += span_ms
        else:
            cost[verdict] = cost.get(verdict, 0) + price_nano * span_ms // HOUR_MS
    if not verdict_ms:
        return []
    means = window.Averages(account.slices)
    activity, util, sm, tensor, dram, fp64, _, _, _, real_util, *_ = means.all_shown()
    memory_mib = means.memory_mib()
    count = len(holdings) or 1
    return [
        HoldingUsage(
            uuid=uuid,
            instance=instance,
            profile=profile,
            gpu_share=gpu_share,
            holder=holding.holder if holding else None,
            workload=holding.workload if holding else None,
            team=holding.team if holding else "",
            samples=account.samples,
            sharers=count,
            verdict_ms=_parts(verdict_ms, place, count),
            cost_nano_usd=_parts(cost, place, count),
            class_ms=_parts(account.class_ms or {}, place, count),
            unpriced_ms=_part(unpriced_ms, place, count),
            activity_ratio=activity,
            activity_peak_ratio=account.activity_peak if account.activity_peak >= 0 else None,
            gpu_util_percent=util,
            sm_ratio=sm,
            tensor_ratio=tensor,
            dram_ratio=dram,
            fp64_ratio=fp64,
            real_util_percent=real_util,
            memory_used_mib=None if memory_mib is None else float(round(memory_mib)),
            memory_peak_mib=account.memory_peak_mib if account.memory_peak_mib >= 0 else None,
            memory_total_mib=memory_total_mib,
            process_count=process_count,
        )
        for place, holding in enumerate(holdings or [None])
    ]


def _part(total: int, place: int, count: int) -> int:
    """Return one of `count` nearly equal parts, which add up to the total exactly."""
    return (total + count - 1 - place) // count


def _parts(totals: dict[K, int], place: int, count: int) -> dict[K, int]:
    return totals if count == 1 else {k: _part(total, place, count) for k, total in totals.items()}
