"""The stranded share. The command's offline form loads only this."""

from collections.abc import Mapping
from typing import NamedTuple


class Gaps(NamedTuple):
    """`requests_fitting` is how many could start at once."""

    free_total: int
    largest_block: int
    stranded_share: float
    requests_fitting: int


def gaps(blocks: Mapping[int, int], size: int) -> Gaps:
    """Measure for requests of `size`. `blocks` counts nodes or islands by their free GPUs."""
    total = sum(free * count for free, count in blocks.items())
    fits = sum(free // size * count for free, count in blocks.items())
    stranded = (total - size * fits) / total if total else 0.0
    return Gaps(total, max(blocks, default=0), stranded, fits)
