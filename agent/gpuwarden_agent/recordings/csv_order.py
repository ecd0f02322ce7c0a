"""Tells how many GPUs a log has when nothing but the order of its rows tells them apart."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Final, NamedTuple

_GPUS_MAX: Final = 32
_WITHIN_ROUND_MS_MAX: Final = 250
_SURELY_WITHIN_ROUND_MS: Final = 5


class Order(NamedTuple):
    """`gpus` rows make a round. Rows further apart than `parted_by_ms` are in different rounds."""

    gpus: int
    parted_by_ms: float | None = None


def order_by_times(times_ms: Sequence[int]) -> Order | None:
    """Find the bursts in which nvidia-smi writes its rows. Return None where they are uneven."""
    gaps = [abs(later - earlier) for earlier, later in pairwise(times_ms)]
    if not gaps:
        return Order(1)
    ordered = sorted(gaps)
    short, long = ordered[len(gaps) // 4], ordered[-1 - len(gaps) // (2 * _GPUS_MAX)]
    if long <= _SURELY_WITHIN_ROUND_MS:
        return Order(len(times_ms)) if len(times_ms) <= _GPUS_MAX else None
    if short > _WITHIN_ROUND_MS_MAX or long < 8 * short:
        return Order(1)
    # From the usual long gap and not the longest, which may be an outage.
    longs = [gap for gap in ordered if gap >= max(8 * short, long / 100, 20)] or [long]
    parted_by_ms = longs[len(longs) // 2] / 3
    starts = [0, *(place + 1 for place, gap in enumerate(gaps) if gap > parted_by_ms)]
    sizes = [later - earlier for earlier, later in pairwise([*starts, len(times_ms)])]
    if short > 10 * _SURELY_WITHIN_ROUND_MS and (len(sizes) < 4 or min(sizes[1:-1]) > _GPUS_MAX):
        return Order(1)  # One GPU, sampled quickly, with a pause or two.
    whole = sizes[1:-1] or sizes[:1]
    ((size, count),) = Counter(whole).most_common(1)
    return Order(size, parted_by_ms) if count >= 0.7 * len(whole) and size <= _GPUS_MAX else None
