"""Settings for metrics."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class MetricSettings(Section, frozen=True):
    """Caps on the series that the server offers about the fleet."""

    workloads_max: Annotated[
        int, about("How many of the most wasteful workloads get series.", ge=0, le=10_000)
    ] = 20
    groups_max: Annotated[
        int,
        about("How many namespaces, teams and models get series, each.", ge=0, le=10_000),
    ] = 200
    devices_max: Annotated[
        int, about("How many devices get series of their own. 0: none.", ge=0, le=10_000)
    ] = 0
