"""The metrics of the latest analysis."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuwarden_sinks.fragmentation.models import ModelMeasure

# Model names come from the nodes, so their number needs a bound.
_MODELS_MAX = 256

_BY_MODEL: tuple[tuple[str, str, Callable[[ModelMeasure], float | None]], ...] = (
    (
        "gpuwarden_free_devices",
        "Devices that are healthy, unheld and on a node that takes work.",
        lambda model: model.free,
    ),
    (
        "gpuwarden_largest_free_block_devices",
        "The most free devices on one node.",
        lambda model: model.largest_block,
    ),
    (
        "gpuwarden_scattered_devices",
        "Free devices on nodes that waiting requests may use, and where none of them fits.",
        lambda model: model.scattered,
    ),
    (
        "gpuwarden_scattered_cost_usd_per_hour",
        "What the priced ones among the scattered devices cost.",
        lambda model: model.scattered_cost_usd_per_hour,
    ),
    (
        "gpuwarden_longest_multi_gpu_wait_seconds",
        "How long the oldest request for several GPUs has waited.",
        lambda model: None if model.longest_wait_ms is None else model.longest_wait_ms / 1000,
    ),
)


class Gauges(Collector):
    """An unknown value has no series."""

    def __init__(self, latest: Callable[[], list[ModelMeasure]]) -> None:
        self._latest = latest

    def collect(self) -> Iterator[GaugeMetricFamily]:
        models = sorted(self._latest(), key=lambda m: -m.devices)[:_MODELS_MAX]
        stranded = GaugeMetricFamily(
            "gpuwarden_stranded_ratio",
            "Share of the free devices that requests of this size cannot use.",
            labels=("cluster", "model", "size", "nvlink"),
        )
        for model in models:
            for size in model.sizes:
                labels = model.cluster, model.model, str(size.size), str(size.nvlink).lower()
                stranded.add_metric(labels, size.stranded_ratio)
        yield stranded
        for name, text, read in _BY_MODEL:
            node_type = GaugeMetricFamily(name, text, labels=("cluster", "model"))
            for model in models:
                if (value := read(model)) is not None:
                    node_type.add_metric((model.cluster, model.model), value)
            yield node_type
