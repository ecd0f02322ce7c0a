"""Settings for prices."""

from gpuwarden_schemas._internal.settings import Section


class PriceSettings(Section, frozen=True):
    """Settings for prices."""
