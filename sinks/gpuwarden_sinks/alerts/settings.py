"""Settings for alerts."""

from gpuwarden_schemas._internal.settings import Section


class AlertSettings(Section, frozen=True):
    """Settings for alerts."""
