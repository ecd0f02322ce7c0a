"""Settings for metrics."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class MetricSettings(Section, frozen=True):
    """Limits on the cardinality of the server's fleet metrics."""

    workloads_max: Annotated[
        int, about("How many of the most wasteful workloads get series.", ge=0, le=10_000)
    ] = 20
    groups_max: Annotated[
        int,
        about(
            "How many namespaces get series. The same goes for teams and models.", ge=0, le=10_000
        ),
    ] = 200
    devices_max: Annotated[
        int, about("How many devices get their own series. 0 turns them off.", ge=0, le=10_000)
    ] = 0
