"""The metrics of the latest analysis."""

from collections.abc import Callable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuwarden_common.metric_families import gauge
from gpuwarden_sinks.fragmentation.models import ModelMeasure

# Model names come from the nodes, so their number needs a bound.
_MODELS_MAX = 256

_BY_MODEL: tuple[tuple[str, str, Callable[[ModelMeasure], float | None]], ...] = (
    (
        "free_devices",
        "Devices that are healthy, unheld and on a node that takes work.",
        lambda model: model.free,
    ),
    (
        "largest_free_block_devices",
        "The most free devices on one node.",
        lambda model: model.largest_block,
    ),
    (
        "scattered_devices",
        "Free devices on nodes that waiting requests may use, and where none of them fits.",
        lambda model: model.scattered,
    ),
    (
        "scattered_cost_usd_per_hour",
        "What the priced ones among the scattered devices cost.",
        lambda model: model.scattered_cost_usd_per_hour,
    ),
    (
        "longest_multi_gpu_wait_seconds",
        "How long the oldest request for several GPUs has waited.",
        lambda model: None if model.longest_wait_ms is None else model.longest_wait_ms / 1000,
    ),
)


class Gauges(Collector):
    def __init__(self, latest: Callable[[], list[ModelMeasure]]) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        models = sorted(self._latest(), key=lambda m: -m.devices)[:_MODELS_MAX]
        yield gauge(
            "stranded_ratio",
            "Share of the free devices that requests of this size cannot use.",
            ["cluster", "model", "size", "nvlink"],
            [
                ((m.cluster, m.model, str(s.size), str(s.nvlink).lower()), s.stranded_ratio)
                for m in models
                for s in m.sizes
            ],
        )
        for name, about, read in _BY_MODEL:
            rows = [((model.cluster, model.model), read(model)) for model in models]
            yield gauge(name, about, ["cluster", "model"], rows)
