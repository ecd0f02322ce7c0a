"""Settings for the cluster agent."""

from gpuwarden_schemas._internal.settings import Section


class ClusterAgentSettings(Section, frozen=True):
    """Settings for the cluster agent."""
