"""What each kind of work looks like on a GPU."""

from functools import cache
from random import Random
from typing import NamedTuple

from gpuwarden_agent.simulator.hardware import Model
from gpuwarden_schemas import GpuSample

LEVELS = 64


class Profile(NamedTuple):
    """Mean readings as ratios. They move up and down by as much as `swing` of themselves."""

    engine: float
    sm: float
    tensor: float
    dram: float
    util: float
    memory: float
    power: float
    fp64: float = 0.0
    pcie_gb_per_second: float = 0.2
    swing: float = 0.12


# One for each workload class.
PARKED = Profile(0, 0, 0, 0, 0, memory=0.42, power=0.16, pcie_gb_per_second=0)
TENSOR_HEAVY = Profile(0.93, 0.82, 0.64, 0.44, 0.98, memory=0.88, power=0.86)
TENSOR = Profile(0.74, 0.60, 0.34, 0.36, 0.62, memory=0.62, power=0.62, swing=0.3)
FP64 = Profile(0.92, 0.74, 0, 0.34, 0.96, memory=0.55, power=0.78, fp64=0.46)
IO = Profile(0.28, 0.14, 0.03, 0.08, 0.33, memory=0.5, power=0.3, pcie_gb_per_second=7)
MEMORY_BOUND = Profile(0.82, 0.34, 0.09, 0.68, 0.86, memory=0.9, power=0.6, swing=0.2)
COMPUTE_HEAVY = Profile(0.97, 0.92, 0.03, 0.26, 0.99, memory=0.3, power=0.88, swing=0.06)
COMPUTE_ACTIVE = Profile(0.76, 0.64, 0.05, 0.26, 0.72, memory=0.36, power=0.64)
MEMORY_ACTIVE = Profile(0.52, 0.33, 0.04, 0.45, 0.46, memory=0.7, power=0.5, swing=0.07)
BUSY_LOW_SM = Profile(0.66, 0.15, 0.04, 0.09, 0.72, memory=0.22, power=0.34, swing=0.2)
LOW_UTILIZATION = Profile(0.10, 0.06, 0.02, 0.05, 0.12, memory=0.11, power=0.22, swing=0.3)
MIXED = Profile(0.40, 0.33, 0.09, 0.20, 0.38, memory=0.4, power=0.42, swing=0.2)

FREE = PARKED._replace(memory=0, power=0.1)
UNTOUCHED = PARKED._replace(memory=0.005, power=0.12)
MEMORY_FULL = TENSOR._replace(memory=0.995)
HUNG = Profile(1, 0.12, 0, 0.002, 1, memory=0.86, power=0.2, pcie_gb_per_second=0, swing=0)
POLLING = Profile(0.012, 0.004, 0, 0.001, 0.6, memory=0.01, power=0.2, pcie_gb_per_second=0)
STUCK_COUNTER = TENSOR._replace(engine=0, util=0.9, swing=0.1)


@cache
def readings(profile: Profile, model: Model) -> tuple[GpuSample, ...]:
    """Return noisy samples from the lowest level to the highest.

    Copying one of these costs a tenth of drawing twelve random numbers for each GPU.
    """
    random = Random(repr(profile))
    swings = (profile.swing * (2 * level / (LEVELS - 1) - 1) for level in range(LEVELS))
    return tuple(_reading(profile, model, 1 + swing, random) for swing in swings)


def _reading(profile: Profile, model: Model, level: float, random: Random) -> GpuSample:
    def ratio(mean: float) -> float:
        return round(min(1.0, mean * level * random.uniform(0.98, 1.02)), 4)

    power_ratio = ratio(profile.power)
    sample = GpuSample(
        uuid="template",
        model=model.name,
        gpu_util_percent=float(round(100 * ratio(profile.util))),
        encoder_percent=0.0,
        decoder_percent=0.0,
        memory_used_mib=float(round(profile.memory * model.memory_mib)),
        memory_total_mib=float(model.memory_mib),
        power_watts=round(power_ratio * model.power_limit_watts, 1),
        power_limit_watts=float(model.power_limit_watts),
        temperature_celsius=float(round(28 + 52 * power_ratio)),
        slowdown_celsius=95.0,
        throttle_reasons=0 if profile.util else 1,
        nvlink_island=0 if model.nvlink else None,
    )
    if model.profiling:
        pcie_bytes = profile.pcie_gb_per_second * 1e9 * level
        sample.engine_ratio = ratio(profile.engine)
        sample.sm_ratio = ratio(profile.sm)
        sample.tensor_ratio = ratio(profile.tensor)
        sample.dram_ratio = ratio(profile.dram)
        sample.fp64_ratio = ratio(profile.fp64)
        sample.pcie_rx_bytes_per_second = float(round(pcie_bytes))
        sample.pcie_tx_bytes_per_second = float(round(pcie_bytes / 4))
    return sample
