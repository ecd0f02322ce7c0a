"""Settings for the stream worker."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class StreamSettings(Section, frozen=True):
    """The Faust worker."""

    checkpoint_seconds: Annotated[
        float, about("Time between checkpoints. A crash repeats at most this much work.", gt=0)
    ] = 120
    tick_seconds: Annotated[float, about("How often to check for silent nodes.", gt=0, le=60)] = 10
    session_seconds: Annotated[
        float, about("A worker with no heartbeat for this long loses its partitions.", ge=2, le=300)
    ] = 20
    retention_hours: Annotated[
        float, about("How long a new telemetry topic keeps its messages.", gt=0)
    ] = 24
