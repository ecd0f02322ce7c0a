"""Slowdown temperatures and default power limits by model, for sources that give neither.

Temperatures are those in published `nvidia-smi -q` output. Power limits are the boards' defaults.
"""

import re
from functools import lru_cache
from typing import Final, NamedTuple

from gpuwarden_stream.engine.settings import HealthRules


class GpuModel(NamedTuple):
    slowdown_celsius: float | None = None
    power_limit_watts: float | None = None


MODELS: Final = {
    "GB300": GpuModel(None, 1400),
    "B300": GpuModel(None, 1100),
    "GB200": GpuModel(None, 1200),
    "B200": GpuModel(91, 1000),
    "GH200": GpuModel(89, 700),
    "H200 NVL": GpuModel(89, 600),
    "H200": GpuModel(89, 700),
    "H100 NVL": GpuModel(89, 400),
    "H100 PCIe": GpuModel(89, 350),
    "H100": GpuModel(89, 700),
    "H800 PCIe": GpuModel(89, 350),
    "H800": GpuModel(89, 700),
    "H20": GpuModel(None, 500),
    "A100 PCIe 40GB": GpuModel(89, 250),
    "A100 PCIe": GpuModel(89, 300),
    "A100": GpuModel(89, 400),
    "A800 PCIe": GpuModel(89, 300),
    "A800 SXM4": GpuModel(89, 400),
    "A40": GpuModel(95, 300),
    "A30": GpuModel(None, 165),
    "A10G": GpuModel(None, 300),
    "A10": GpuModel(None, 150),
    "L40S": GpuModel(90, 350),
    "L40": GpuModel(None, 300),
    "L20": GpuModel(None, 350),
    "L4": GpuModel(None, 72),
    "T4": GpuModel(93, 70),
    "V100S": GpuModel(None, 250),
    "V100 PCIe": GpuModel(87, 250),
    "V100": GpuModel(87, 300),
    "RTX 6000 Ada": GpuModel(92, 300),
    "RTX A6000": GpuModel(95, 300),
    "RTX A5000": GpuModel(None, 230),
    "RTX 3090": GpuModel(95, 350),
    "RTX 4090": GpuModel(None, 450),
    "RTX 5090": GpuModel(None, 575),
}
"""A model gets the first row whose words are all in its name."""

_SLOWDOWN_CELSIUS_MIN = 50
"""A lower figure is a margin or a blank, and not a temperature."""
_HOT_CELSIUS_DEFAULT = HealthRules().hot_celsius
_EXEMPT_FROM_HOT_CELSIUS = ("h100", "h200", "rtx 6000 ada")


@lru_cache(maxsize=1024)
def gpu_model(name: str) -> GpuModel:
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    rows = (row for key, row in MODELS.items() if words.issuperset(key.lower().split()))
    # A laptop's GPU has the name of a desktop card, and a fraction of its power.
    return GpuModel() if "laptop" in words else next(rows, GpuModel())


def hot_celsius(model: str, own_celsius: float | None, rules: HealthRules) -> float:
    """Return the temperature limit. A setting cannot raise it above the GPU's own figure."""
    name = model.lower()
    if own_celsius is not None and own_celsius < _SLOWDOWN_CELSIUS_MIN:
        own_celsius = None
    if parts := [part for part in rules.hot_celsius_by_model if part.lower() in name]:
        chosen = rules.hot_celsius_by_model[max(parts, key=len)]
    elif rules.hot_celsius == _HOT_CELSIUS_DEFAULT or any(
        part in name for part in _EXEMPT_FROM_HOT_CELSIUS
    ):
        chosen = own_celsius or gpu_model(model).slowdown_celsius or _HOT_CELSIUS_DEFAULT
    else:
        chosen = rules.hot_celsius
    return float(min(chosen, own_celsius or chosen))
