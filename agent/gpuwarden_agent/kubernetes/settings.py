"""Settings for the cluster agent."""

from typing import Annotated

from gpuwarden_common.settings import Section, about


class ClusterAgentSettings(Section, frozen=True):
    """What the cluster agent reads from Kubernetes, and how often it reports."""

    team_labels: Annotated[
        tuple[str, ...],
        about("Labels that name a team. The pod is checked first, then its owners and namespace."),
    ] = ("gpuwarden.io/team", "team")
    debounce_seconds: Annotated[
        float, about("Changes within this time are sent as one message.", ge=0.01, le=30)
    ] = 1
    repeat_seconds: Annotated[
        float, about("Longest time between two reports of a node.", ge=0.1, le=300)
    ] = 150
