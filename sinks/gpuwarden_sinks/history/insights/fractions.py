"""The smallest fraction of a GPU that fits a workload: a MIG profile or a time-sliced share."""

import math
import re
from dataclasses import dataclass
from typing import Final

MEMORY_USABLE: Final = 0.8
"""A profile offers as little as 0.88 of the memory in its name, and a peak needs some room."""
SHARERS_MAX: Final = 8


@dataclass(frozen=True)
class Family:
    """GPUs with the same MIG profiles. `profiles` are the partial ones, smallest first."""

    model: str
    memory_gb: int
    slices: int
    profiles: str


FAMILIES: Final = (
    Family("A30", 24, 4, "1g.6gb 2g.12gb"),
    Family("A[18]00", 40, 7, "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb"),
    Family("[AH][18]00", 80, 7, "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb"),
    Family("H[18]00", 94, 7, "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb"),
    Family("GH200|H20", 96, 7, "1g.12gb 1g.24gb 2g.24gb 3g.48gb 4g.48gb"),
    Family("H200", 141, 7, "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb"),
    Family("GH200", 144, 7, "1g.18gb 1g.36gb 2g.36gb 3g.72gb 4g.72gb"),
    Family("B200", 180, 7, "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb"),
)


@dataclass(frozen=True)
class GpuFraction:
    """A MIG profile, or with none a time-sliced share. `gpu_share` is what it costs."""

    profile: str | None
    gpu_share: float


def smallest_fraction(
    model: str,
    profile: str,
    gpu_share: float,
    memory_total_mib: float,
    memory_peak_mib: float,
    activity_peak_ratio: float,
) -> GpuFraction | None:
    """Return the fraction that could replace the device, or None if nothing cheaper fits."""
    compute = activity_peak_ratio * gpu_share
    if family := _family(model, profile, memory_total_mib):
        for name in family.profiles.split():
            slices, memory_gb = map(int, re.findall(r"\d+", name))
            share = slices / family.slices
            if compute <= share and memory_peak_mib <= memory_gb * 1024 * MEMORY_USABLE:
                return GpuFraction(name, share) if share < gpu_share - 0.01 else None
    if profile:
        return None
    need = max(compute, memory_peak_mib / (memory_total_mib * 0.9), 1 / SHARERS_MAX)
    sharers = math.floor(1 / need)
    return GpuFraction(None, 1 / sharers) if sharers > 1 else None


def _family(model: str, profile: str, memory_total_mib: float) -> Family | None:
    for family in FAMILIES:
        if re.search(rf"(?<![A-Z0-9])({family.model})(?![0-9])", model.upper()) and (
            profile.partition("+")[0] in family.profiles.split()
            if profile
            else abs(memory_total_mib / 1024 / family.memory_gb - 1) < 0.07
        ):
            return family
    return None
