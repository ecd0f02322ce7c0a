"""Settings for Kubernetes Events."""

from gpuwarden_schemas._internal.settings import Section


class EventSettings(Section, frozen=True):
    """Settings for Kubernetes Events."""
