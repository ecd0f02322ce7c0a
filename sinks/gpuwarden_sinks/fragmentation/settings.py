"""Settings for fragmentation and the extender."""

from gpuwarden_schemas._internal.settings import Section


class FragmentationSettings(Section, frozen=True):
    """Settings for fragmentation and the extender."""
