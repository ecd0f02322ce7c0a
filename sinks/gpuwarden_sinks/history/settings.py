"""Settings for history."""

from gpuwarden_schemas._internal.settings import Section


class HistorySettings(Section, frozen=True):
    """Settings for history."""
