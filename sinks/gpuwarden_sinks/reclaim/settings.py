"""Settings for reclaiming."""

from gpuwarden_schemas._internal.settings import Section


class ReclaimSettings(Section, frozen=True):
    """Settings for reclaiming."""
