"""Opens the sources that suit a node."""

from dataclasses import dataclass

from gpuwarden_agent.sources.base import Reading, Source
from gpuwarden_agent.sources.settings import SourceName, SourceSettings
from gpuwarden_agent.sources.shell import Shell


@dataclass(frozen=True)
class Trial:
    """What one source gave when tried alone: a reading, or else the reason why not."""

    name: SourceName
    reading: Reading | None
    reason: str = ""


def open_source(
    settings: SourceSettings, interval_seconds: float, shell: Shell | None = None
) -> Source:
    """Return a source that reads through the best that the node has. Nothing runs until `read`.

    With an SSH shell, only dcgmi and nvidia-smi are used. The caller closes a shell that it gives.
    """
    raise NotImplementedError


async def try_sources(
    settings: SourceSettings, interval_seconds: float, shell: Shell | None = None
) -> list[Trial]:
    """Try each allowed source alone, best first."""
    raise NotImplementedError
