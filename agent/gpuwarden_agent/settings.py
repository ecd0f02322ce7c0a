"""Settings for the node agent."""

from gpuwarden_schemas._internal.settings import Section


class AgentSettings(Section, frozen=True):
    """Settings for the node agent."""
