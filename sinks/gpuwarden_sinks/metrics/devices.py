"""The optional series of single devices."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Final

from prometheus_client.core import Metric

from gpuwarden_common.metric_families import gauge
from gpuwarden_schemas import DeviceState
from gpuwarden_sinks.fleet.view import Fleet

_Reading = tuple[str, str, Callable[[DeviceState], float | None], float]
"""A metric's name and help, the reading, and what turns the reading into the metric's unit."""

_OF_DEVICES: Final[tuple[_Reading, ...]] = (
    ("device_activity_ratio", "Mean activity over the window.", lambda d: d.activity_ratio, 1),
    ("device_real_util_ratio", "Latest Real Util.", lambda d: d.real_util_percent, 0.01),
    ("device_memory_used_bytes", "Memory in use.", lambda d: d.memory_used_mib, 2**20),
    ("device_cost_usd_per_hour", "The device's price.", lambda d: d.price_usd_per_hour, 1),
)
_GPU_LABELS: Final = ["cluster", "node", "uuid"]
# Prometheus keeps `instance` for the target.
_DEVICE_LABELS: Final = [*_GPU_LABELS, "mig_instance"]


def device_metrics(fleet: Fleet, devices_max: int) -> Iterator[Metric]:
    """Take nodes by name, so that the same devices are offered from one scrape to the next."""
    nodes = (fleet.nodes[key] for key in sorted(fleet.nodes)) if devices_max else ()
    found = ((node, device) for node in nodes if not node.silent for device in node.devices)
    devices = {
        (node.cluster, node.node, d.uuid, "" if d.instance is None else str(d.instance)): d
        for node, d in islice(found, devices_max)
    }
    yield gauge(
        "device_info",
        "Always 1. The labels describe the device now.",
        [*_DEVICE_LABELS, "model", "verdict", "health"],
        [((*labels, d.model, d.verdict, d.health), 1) for labels, d in devices.items()],
    )
    for name, about, read, scale in _OF_DEVICES:
        values = {labels: read(device) for labels, device in devices.items()}
        rows = [(labels, value * scale) for labels, value in values.items() if value is not None]
        yield gauge(name, about, _DEVICE_LABELS, rows)
    # These readings repeat on each MIG instance, and are offered once for the GPU.
    gpus = {labels[:-1]: device for labels, device in devices.items()}
    watts = [(labels, gpu.power_watts) for labels, gpu in gpus.items()]
    yield gauge("gpu_power_watts", "Power draw.", _GPU_LABELS, watts)
    celsius = [(labels, gpu.temperature_celsius) for labels, gpu in gpus.items()]
    yield gauge("gpu_temperature_celsius", "Temperature.", _GPU_LABELS, celsius)
