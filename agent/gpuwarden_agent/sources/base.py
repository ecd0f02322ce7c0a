"""What every GPU source offers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_agent.sources.table import SOURCES, SourceType
from gpuwarden_common.shell import Shell
from gpuwarden_schemas import GpuSample


@dataclass(frozen=True)
class GpuProcess:
    """A process with a context on a GPU, or on its MIG instance."""

    pid: int
    uuid: str
    instance: int | None = None


@dataclass
class NodeReading:
    """One reading of a node's GPUs, with the clues that holder sources need.

    `processes` is None where the source cannot list them. `minors` gives each UUID's number in
    /dev/nvidiaN, and `buses` its PCI address.

    A GPU's `holders` is None unless the source itself names them. Where a GPU's `process_count` is
    None, `processes` says nothing about it. `xids_watched` are the GPUs whose every XID it tells,
    and `dropped` counts impossible values and broken lines by kind.
    """

    source: str
    gpus: list[GpuSample]
    lists_all_gpus: bool
    processes: list[GpuProcess] | None = None
    minors: dict[str, int] = field(default_factory=dict)
    lists_all_instances: bool = False
    xids_watched: frozenset[str] = frozenset()
    dropped: Counter[str] = field(default_factory=Counter)
    buses: dict[str, str] = field(default_factory=dict)

    @property
    def traits(self) -> SourceType:
        """The row of the one source that gave this reading."""
        return SOURCES[self.source]


class SourceContext(NamedTuple):
    """What every source's class is constructed with.

    A source that hears of XIDs as they happen leaves them out of its readings. It calls `tell_xids`
    on the event loop instead, with its name and each UUID's codes.
    """

    settings: SourceSettings
    interval_seconds: float
    shell: Shell
    tell_xids: Callable[[str, dict[str, list[int]]], None] = lambda _name, _xids: None


class Source(Protocol):
    """One way to read a node's GPUs."""

    name: str

    async def read(self) -> NodeReading:
        """Return a new reading, or raise SourceUnavailable.

        Every source has a time limit. After its first read, `SourceChooser` keeps
        within the sampling interval, unless its only working source is slower.
        """

    async def close(self) -> None:
        """Release libraries, connections and child processes."""
