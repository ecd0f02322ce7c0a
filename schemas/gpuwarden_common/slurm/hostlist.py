"""Slurm's lists of names and numbers, such as `node[51-53],big1` and `0-1,3`."""

import re
from collections.abc import Iterator
from itertools import islice

NAMES_MAX = 100_000

_ITEM = r"(?:[^\[\],\s]|\[[^\[\]]*\])+"
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_RANGES_PER_NAME_MAX = 8


def expand(text: str) -> list[str]:
    """Return each name once, in order, or raise ValueError with the reason."""
    if re.sub(_ITEM, "", text).replace(",", "").strip():
        raise ValueError("its brackets do not match")
    every = (name for item in re.findall(_ITEM, text) for name in _names(item))
    names = list(islice(every, NAMES_MAX + 1))
    if len(names) > NAMES_MAX:
        raise ValueError(f"it has more than {NAMES_MAX:,} names")
    return list(dict.fromkeys(names))


def _names(item: str) -> Iterator[str]:
    if item.count("[") > _RANGES_PER_NAME_MAX:
        raise ValueError(f"a name has more than {_RANGES_PER_NAME_MAX} ranges")
    start, bracket, rest = item.partition("[")
    if not bracket:
        yield item
        return
    ranges, _, end = rest.partition("]")
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{part!r} is not a number or a rising range")
        for number in range(int(match[1]), int(match[2] or match[1]) + 1):
            for tail in _names(end):
                yield f"{start}{number:0{len(match[1])}}{tail}"
