"""Settings for metrics."""

from gpuwarden_schemas._internal.settings import Section


class MetricSettings(Section, frozen=True):
    """Settings for metrics."""
