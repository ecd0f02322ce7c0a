"""GPUs in Slurm's GRES and TRES lists, in the spellings of every version."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuwarden_common.slurm.hostlist import expand

_ENTRY = re.compile(r"([^,()]+)(?:\(([^()]*)\))?")
# These two hand out shares of a GPU.
_SHARED = ("shard", "mps")


class Gres(NamedTuple):
    """`gpu:a100:3(IDX:0-1,3)`, `gres:gpu:3` or `gres/gpu:a100=3`."""

    name: str
    type: str
    amount: int
    detail: str


def entries(text: str) -> Iterator[Gres]:
    for spec, detail in _ENTRY.findall(text.replace(":(null)", "")):
        name, *words = re.split(r"[:=]", re.sub(r"^gres[:/]", "", spec))
        amount = int(words.pop()) if words and re.fullmatch(r"[0-9]{1,9}", words[-1]) else 1
        yield Gres(name, words[0] if words else "", amount, detail)


def gpus(text: str) -> list[Gres]:
    """Return the entries for whole GPUs or MIG instances."""
    return [gres for gres in entries(text) if gres.name == "gpu" and gres.amount]


def mentions_gpus(text: str) -> bool:
    return any(gres.amount and gres.name in ("gpu", *_SHARED) for gres in entries(text))


def indexes(text: str) -> frozenset[int] | None:
    """Return the positions in the node's list of GPUs, or None if Slurm gives only a count."""
    found: set[int] = set()
    for gres in entries(text):
        if gres.name not in ("gpu", *_SHARED) or not gres.amount or gres.detail == "IDX:N/A":
            continue
        if gres.detail.startswith("IDX:"):
            try:
                found.update(map(int, expand(f"[{gres.detail.removeprefix('IDX:')}]")))
            except ValueError:
                return None
        elif gres.name in _SHARED and "/" in gres.detail:
            # Later versions list each GPU's shares, as in `shard:1(0/2,1/2)`.
            shares = enumerate(gres.detail.split(","))
            found.update(place for place, share in shares if not share.startswith(("0/", "-")))
        elif gres.detail != "CNT:0":
            return None
    return frozenset(found)
