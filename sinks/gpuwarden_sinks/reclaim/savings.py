"""Released GPU-hours and verified dollars, kept by the hour."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_schemas import Workload
from gpuwarden_sinks.server.store import Store, Table

KEPT_MS = 400 * 24 * HOUR_MS

Dimension = Literal["cluster", "namespace", "team", "workload", "model"]
_FIELDS = {"namespace": "workload.namespace", "workload": "workload.key"}


class Accrual(Struct, kw_only=True):
    """What one workload's GPUs of one model gave back between two times."""

    cluster: str
    workload: Workload
    team: str
    model: str
    from_ms: int
    to_ms: int
    released_gpu_ms: int = 0
    saved_nano_usd: int = 0
    unpriced_gpu_ms: int = 0


class Savings(Struct, kw_only=True):
    """A free GPU is still billed, so released hours are not all saved.

    `unpriced_gpu_hours` is the released time of GPUs with no price. `saved_usd` is null when that
    is all of it.
    """

    released_gpu_hours: float
    saved_usd: float | None
    unpriced_gpu_hours: float


async def read_savings(
    store: Store,
    from_ms: int,
    to_ms: int,
    by: Iterable[Dimension] = (),
    cluster: str | None = None,
) -> dict[tuple[str, ...], Savings]:
    """Return the savings of a span, keyed by the values of `by`. A workload's value is its key.

    With no `by`, the one key is `()`. With no reclaims there are no keys. An hour that the span
    cuts is counted in proportion.
    """
    values = [attrgetter(_FIELDS.get(dimension, dimension)) for dimension in by]
    sums: defaultdict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    # An accrual is filed under the hour in which it began, and may end in the next.
    stop_ms = max(0, to_ms) + HOUR_MS
    for day_ms in range(max(0, from_ms - HOUR_MS), stop_ms, DAY_MS):
        await asyncio.sleep(0)  # The event loop also sends pages.
        first, last = _prefix(day_ms), _prefix(min(day_ms + DAY_MS, stop_ms))
        for accrual in _table(store).items(first, last).values():
            overlap_ms = min(to_ms, accrual.to_ms) - max(from_ms, accrual.from_ms)
            if overlap_ms <= 0 or cluster not in (None, accrual.cluster):
                continue
            part = overlap_ms / (accrual.to_ms - accrual.from_ms)
            total = sums[tuple([value(accrual) for value in values])]
            total[0] += accrual.released_gpu_ms * part
            total[1] += accrual.saved_nano_usd * part
            total[2] += accrual.unpriced_gpu_ms * part
    return {
        key: Savings(
            released_gpu_hours=round(released / HOUR_MS, 6),
            saved_usd=round(saved / 1e9, 6) if unpriced < released else None,
            unpriced_gpu_hours=round(unpriced / HOUR_MS, 6),
        )
        for key, (released, saved, unpriced) in sums.items()
    }


def add_accrual(store: Store, accrual: Accrual) -> None:
    """Add to the hour in which the accrual began."""
    table = _table(store)
    key = "/".join((_prefix(accrual.from_ms), accrual.cluster, accrual.workload.key, accrual.model))
    total = table.get(key) or accrual
    if total is not accrual:
        total.to_ms = max(total.to_ms, accrual.to_ms)
        total.released_gpu_ms += accrual.released_gpu_ms
        total.saved_nano_usd += accrual.saved_nano_usd
        total.unpriced_gpu_ms += accrual.unpriced_gpu_ms
    table.put(key, total)


def forget_old_savings(store: Store, now_ms: int) -> None:
    table = _table(store)
    for key in table.items(stop=_prefix(max(0, now_ms - KEPT_MS))):
        table.delete(key)


def _table(store: Store) -> Table[Accrual]:
    return store.table("reclaim.savings", Accrual)


def _prefix(at_ms: int) -> str:
    return f"{at_ms // HOUR_MS:012d}"
