"""dcgm-exporter pages for the simulated fleet: `python -m bench.exporters GPUS PORT`."""

import sys
import time
from collections import defaultdict

from aiohttp import web

from bench.readings import INTERVAL_MS, RealisticFleet
from gpuwarden_common.clock import now_ms
from gpuwarden_schemas import Counters, NodeSample

ACTIVITY = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
_STEPS = 4

# The exporter's default list: first what gpuwarden reads too, then the rest.
READ = {
    "PROF_GR_ENGINE_ACTIVE": lambda gpu, load: load.engine_ratio,
    "PROF_PIPE_TENSOR_ACTIVE": lambda gpu, load: load.tensor_ratio,
    "PROF_DRAM_ACTIVE": lambda gpu, load: load.dram_ratio,
    "PROF_PCIE_TX_BYTES": lambda gpu, load: load.pcie_tx_bytes_per_second,
    "PROF_PCIE_RX_BYTES": lambda gpu, load: load.pcie_rx_bytes_per_second,
    "DEV_GPU_UTIL": lambda gpu, load: load.gpu_util_percent,
    "DEV_ENC_UTIL": lambda gpu, load: load.encoder_percent,
    "DEV_DEC_UTIL": lambda gpu, load: load.decoder_percent,
    "DEV_FB_USED": lambda gpu, load: load.memory_used_mib,
    "DEV_FB_FREE": lambda gpu, load: (load.memory_total_mib or 0) - (load.memory_used_mib or 0),
    "DEV_FB_RESERVED": lambda gpu, load: 479,
    "DEV_GPU_TEMP": lambda gpu, load: gpu.temperature_celsius,
    "DEV_POWER_USAGE": lambda gpu, load: gpu.power_watts,
    "DEV_TOTAL_ENERGY_CONSUMPTION": lambda gpu, load: gpu.energy_millijoules,
    "DEV_PCIE_REPLAY_COUNTER": lambda gpu, load: (gpu.counters or Counters()).pcie_replays,
    "DEV_XID_ERRORS": lambda gpu, load: gpu.xid_gauge,
    "DEV_UNCORRECTABLE_REMAPPED_ROWS": lambda gpu, load: 0,
    "DEV_CORRECTABLE_REMAPPED_ROWS": lambda gpu, load: 0,
    "DEV_SM_CLOCK": lambda gpu, load: gpu.sm_clock_mhz,
    "DEV_ROW_REMAP_FAILURE": lambda gpu, load: 0,
}
UNREAD = {
    "DEV_MEM_CLOCK": lambda gpu, load: 1593,
    "DEV_MEMORY_TEMP": lambda gpu, load: gpu.temperature_celsius,
    "DEV_MEM_COPY_UTIL": lambda gpu, load: round((load.dram_ratio or 0) * 100),
    "DEV_NVLINK_BANDWIDTH_TOTAL": lambda gpu, load: 0,
    "DEV_VGPU_LICENSE_STATUS": lambda gpu, load: 0,
}


def samples(gpus, steps=1):
    """Yield each node's sample for so many steps, from the same seed as the feed."""
    fleet = RealisticFleet(start_ms := now_ms(), gpus)
    for step in range(steps):
        for message in fleet.step(start_ms + step * INTERVAL_MS, INTERVAL_MS):
            if isinstance(message, NodeSample):
                yield message


def series(sample):
    """Yield the labels, the GPU and the load of each of a node's devices."""
    for gpu in sample.gpus:
        for load in gpu.instances or [gpu]:
            labels = (
                f'gpu="{gpu.index}",UUID="{gpu.uuid}",pci_bus_id="00000000:{gpu.index:02X}:00.0",'
                f'device="nvidia{gpu.index}",modelName="{gpu.model}",Hostname="{sample.node}",'
                'DCGM_FI_DRIVER_VERSION="580.65.06"'
            )
            if gpu.instances:
                labels += f',GPU_I_ID="{load.id}",GPU_I_PROFILE="{load.profile}"'
            for holder in (load.holders or ())[:1]:
                labels += f',container="main",namespace="{holder.namespace}",pod="{holder.name}"'
            yield labels, gpu, load


def _page(sample):
    devices, lines = list(series(sample)), ["gpu_price_usd_per_hour 2"]
    for name, read in (READ | UNREAD).items():
        lines += [f"# HELP DCGM_FI_{name} A reading.", f"# TYPE DCGM_FI_{name} gauge"]
        lines += [f"DCGM_FI_{name}{{{one}}} {read(gpu, load) or 0}" for one, gpu, load in devices]
    return ("\n".join(lines) + "\n").encode()


def serve(gpus, port):
    pages = defaultdict(list)
    for sample in samples(gpus, _STEPS):
        pages[sample.node].append(_page(sample))

    async def page(request):
        turns = pages[request.match_info["node"]]
        turn = int(time.time() * 1000 / INTERVAL_MS) % len(turns)
        return web.Response(body=turns[turn], content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/{node}", page)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, backlog=4096)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
