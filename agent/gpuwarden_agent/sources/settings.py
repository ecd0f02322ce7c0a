"""Settings for reading GPUs."""

from gpuwarden_schemas._internal.settings import Section


class SourceSettings(Section, frozen=True):
    """Settings for reading GPUs."""
