"""GPUs of one node that report the same UUID, as some virtual machines' do."""

from collections.abc import Sequence
from typing import Final

from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_schemas import GpuSample

SAME_UUID: Final = (
    "Another GPU of the node reports the same UUID, so they are told apart only by their order."
)
_MARK: Final = "#"


def tell_apart(gpus: Sequence[GpuSample]) -> None:
    """Add its index, or else its place, to each UUID that an earlier GPU has."""
    seen = set()
    for place, gpu in enumerate(gpus):
        if gpu.uuid in seen:
            number = place if gpu.index is None else gpu.index
            gpu.uuid = f"{gpu.uuid[: NAME_LENGTH_MAX - 20]}{_MARK}{number}"
        seen.add(gpu.uuid)


def was_told_apart(uuid: str) -> bool:
    return _MARK in uuid
