"""The limits and timing that the topics promise."""

from gpuwarden_schemas._base import (
    GPUS_PER_NODE_MAX,
    HEARTBEAT_MS,
    HOLDERS_PER_DEVICE_MAX,
    INSTANCES_PER_GPU_MAX,
    MESSAGE_BYTES_MAX,
    NAME_LENGTH_MAX,
    USAGE_SPAN_MS,
    Text,
    TimeMs,
)

PROMETHEUS_SOURCE = "prometheus"
"""The `source` of the samples that `run` and `agent` read from a Prometheus."""

__all__ = [
    "GPUS_PER_NODE_MAX",
    "HEARTBEAT_MS",
    "HOLDERS_PER_DEVICE_MAX",
    "INSTANCES_PER_GPU_MAX",
    "MESSAGE_BYTES_MAX",
    "NAME_LENGTH_MAX",
    "PROMETHEUS_SOURCE",
    "USAGE_SPAN_MS",
    "Text",
    "TimeMs",
]
