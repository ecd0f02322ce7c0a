"""What every GPU source offers."""

from dataclasses import dataclass, field
from typing import Protocol

from gpuwarden_schemas import GpuSample


class SourceUnavailable(Exception):
    """The source cannot read now. The message names the cause and the remedy."""


@dataclass(frozen=True)
class GpuProcess:
    """A process with a context on a GPU, or on its MIG instance."""

    pid: int
    uuid: str
    instance: int | None = None


@dataclass
class Reading:
    """One look at a node's GPUs, with the clues that holder sources need.

    `processes` is None where the source cannot list them. `minors` gives each UUID's number in
    /dev/nvidiaN. A GPU's `holders` is None unless the source itself names them.
    """

    source: str
    gpus: list[GpuSample]
    lists_all_gpus: bool
    processes: list[GpuProcess] | None = None
    minors: dict[str, int] = field(default_factory=dict)


class Source(Protocol):
    """One way to read a node's GPUs."""

    name: str

    async def read(self) -> Reading:
        """Return within the sampling interval, or raise SourceUnavailable."""

    async def close(self) -> None:
        """Release libraries, connections and child processes."""
