"""The optional series of single devices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Final

from prometheus_client.core import GaugeMetricFamily, Metric

from gpuwarden_schemas import DeviceState
from gpuwarden_sinks.fleet.view import Fleet


@dataclass(frozen=True)
class DeviceMetric:
    """One that is `physical` repeats on each MIG instance, and is offered once for the GPU."""

    name: str
    help: str
    value: Callable[[DeviceState], float | None]
    scale: float = 1
    physical: bool = False


READINGS: Final = (
    DeviceMetric(
        "device_activity_ratio", "Mean activity over the window.", lambda d: d.activity_ratio
    ),
    DeviceMetric(
        "device_real_util_ratio", "Latest Real Util.", lambda d: d.real_util_percent, 0.01
    ),
    DeviceMetric("device_memory_used_bytes", "Memory in use.", lambda d: d.memory_used_mib, 2**20),
    DeviceMetric("device_cost_usd_per_hour", "The device's price.", lambda d: d.price_usd_per_hour),
    DeviceMetric("gpu_power_watts", "Power draw.", lambda d: d.power_watts, physical=True),
    DeviceMetric(
        "gpu_temperature_celsius", "Temperature.", lambda d: d.temperature_celsius, physical=True
    ),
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
    gpus = {labels[:-1]: device for labels, device in devices.items()}
    info = GaugeMetricFamily(
        "gpuwarden_device_info",
        "Always 1. The labels describe the device now.",
        labels=[*_DEVICE_LABELS, "model", "verdict", "health"],
    )
    for labels, device in devices.items():
        info.add_metric([*labels, device.model, device.verdict, device.health], 1)
    yield info
    for reading in READINGS:
        names = _GPU_LABELS if reading.physical else _DEVICE_LABELS
        family = GaugeMetricFamily(f"gpuwarden_{reading.name}", reading.help, labels=names)
        for values, device in gpus.items() if reading.physical else devices.items():
            if (value := reading.value(device)) is not None:
                family.add_metric(values, value * reading.scale)
        yield family
