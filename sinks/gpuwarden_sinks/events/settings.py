"""Settings for Kubernetes Events."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class EventSettings(Section, frozen=True):
    """What the server writes to Kubernetes about findings, when it can reach a cluster."""

    enabled: Annotated[bool, about("Write Events on pods, nodes and workloads.")] = True
    annotate_pods: Annotated[
        bool, about("Also annotate pods that have findings. It needs `patch` on pods.")
    ] = True
