"""Settings for the stream worker."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class StreamSettings(Section, frozen=True):
    """The Faust worker."""

    checkpoint_seconds: Annotated[
        float, about("Time between checkpoints, and so the most to redo after a crash.", gt=0)
    ] = 120
    tick_seconds: Annotated[float, about("Step in which silence is counted.", gt=0, le=60)] = 10
    session_seconds: Annotated[
        float, about("A worker unheard for this long loses its partitions.", ge=2, le=300)
    ] = 20
    retention_hours: Annotated[
        float, about("How long a new telemetry topic keeps its messages.", gt=0)
    ] = 24
