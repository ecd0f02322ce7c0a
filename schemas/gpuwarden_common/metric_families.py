"""Metric families for collectors. An unknown value has no series."""

from collections.abc import Iterable, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Rows = Iterable[tuple[Sequence[str], float | None]]
"""The label values and the value of each series."""


def gauge(name: str, about: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"gpuwarden_{name}", about, labels=labels), rows)


def counter(name: str, about: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"gpuwarden_{name}", about, labels=labels), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for label_values, value in rows:
        if value is not None:
            family.add_metric(label_values, value)
    return family
