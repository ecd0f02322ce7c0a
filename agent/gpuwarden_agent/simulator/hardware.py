"""The simulated GPU models. Their prices are made up, and round so that they look it."""

from typing import NamedTuple


class Model(NamedTuple):
    """A model without `profiling` reports GPU util alone, as NVML does before Hopper."""

    name: str
    memory_mib: int
    power_limit_watts: int
    usd_per_hour: float
    source: str
    nvlink: bool = False
    profiling: bool = True

    @property
    def product(self) -> str:
        """The value of the node's `PRODUCT_LABEL`."""
        return self.name.replace(" ", "-")


PRODUCT_LABEL = "nvidia.com/gpu.product"

H100 = Model("NVIDIA H100 80GB HBM3", 81_559, 700, 4.0, "simulated nvml", nvlink=True)
A100 = Model("NVIDIA A100-SXM4-80GB", 81_920, 400, 2.0, "simulated dcgm", nvlink=True)
L40S = Model("NVIDIA L40S", 46_068, 350, 1.0, "simulated exporter")
L4 = Model("NVIDIA L4", 23_034, 72, 0.5, "simulated exporter")
T4 = Model("Tesla T4", 15_360, 70, 0.25, "simulated nvml", profiling=False)

MIG_MEMORY_MIB = {"3g.40gb": 40_192, "2g.20gb": 19_968, "1g.10gb": 9_728}
