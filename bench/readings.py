"""The simulated fleet with readings that vary as real ones do, and every field that NVML gives.

The simulator copies a few dozen readings again and again, which would compress far too well.
"""

import zlib
from random import Random

from msgspec.structs import replace

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_schemas import NodeSample

INTERVAL_MS = 10_000


class RealisticFleet:
    """Each reading gets noise of its own, with all the digits that an agent sends."""

    def __init__(self, now_ms, gpus, noise=True):
        self._noise = noise
        self._simulator = Simulator(now_ms, gpus=gpus, seed=1)
        self._random = Random(1).random
        self.node_names = [node.name for node in self._simulator.nodes]

    def step(self, at_ms, interval_ms):
        """Yield the messages of one interval, with the nodes spread over its last ten seconds."""
        done = 0
        for message in self._simulator.step(at_ms, interval_ms):
            if isinstance(message, NodeSample):
                done += 1
                early_ms = INTERVAL_MS - INTERVAL_MS * done // len(self.node_names)
                message = replace(message, at_ms=at_ms - early_ms - int(self._random() * 20))
                for gpu in message.gpus:
                    _complete(gpu)
                    if self._noise:
                        self._vary_gpu(gpu)
            yield message

    def _vary_gpu(self, gpu):
        random = self._random
        for load in (gpu, *gpu.instances):
            self._vary_ratios(load)
        if gpu.engine_ratio is not None:
            # Even an idle GPU moves a few megabytes a second.
            sent, received = gpu.pcie_tx_bytes_per_second, gpu.pcie_rx_bytes_per_second
            gpu.pcie_tx_bytes_per_second = round((sent + 2e6) * (0.5 + random()), 0)
            gpu.pcie_rx_bytes_per_second = round((received + 2e6) * (0.5 + random()), 0)
            if gpu.fp32_ratio is not None:
                gpu.fp32_ratio = round(gpu.tensor_ratio * (0.2 + random() / 50), 6)
                gpu.fp16_ratio = round(gpu.tensor_ratio * (0.02 + random() / 500), 6)
                gpu.integer_ratio = round(gpu.tensor_ratio * (0.1 + random() / 100), 6)
        gpu.power_watts = int(gpu.power_watts * (985 + 30 * random())) / 1000
        gpu.energy_millijoules += int(random() * 10_000)
        loaded = gpu.power_watts > gpu.power_limit_watts / 2
        gpu.sm_clock_mhz = 1980.0 - (15 * int(random() * 6) if loaded else 0)

    def _vary_ratios(self, load):
        if load.engine_ratio is not None:
            random = self._random
            load.engine_ratio = round(load.engine_ratio * (1 - random() / 25), 6)
            load.sm_ratio = round(load.sm_ratio * (1 - random() / 25), 6)
            load.tensor_ratio = round(load.tensor_ratio * (1 - random() / 25), 6)
            load.dram_ratio = round(load.dram_ratio * (1 - random() / 25), 6)
            load.fp64_ratio = round(load.fp64_ratio * (1 - random() / 25), 6)


def _complete(gpu):
    """Add the fields that a real agent sends and the simulator leaves out."""
    gpu.sm_clock_mhz = gpu.sm_clock_max_mhz = 1980.0
    gpu.memory_reserved_mib, gpu.recovery_action = 479.0, "none"
    gpu.pcie_link_width = gpu.pcie_link_width_max = 16
    gpu.nvlinks_up = None if gpu.nvlink_island is None else 18
    gpu.serial = f"165{zlib.crc32(gpu.uuid.encode()):010}"
    if "H100" in gpu.model and gpu.engine_ratio is not None:
        gpu.fp32_ratio = gpu.fp16_ratio = gpu.integer_ratio = gpu.tensor_ratio
