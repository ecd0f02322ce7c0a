"""What holds for every source, here and over SSH, and for all of them together."""

import psutil
import pytest

from gpuwarden_agent.sources.settings import SOURCE_NAMES
from tests.sources.waiting import failure, until
from tests.support.processes import eventually_async

BUSY = {
    "gpu_util_percent": 87,
    "encoder_percent": 12,
    "decoder_percent": 3,
    "memory_used_mib": 40_000,
    "memory_total_mib": 81_559,
    "power_watts": 512.5,
    "power_limit_watts": 650,
    "temperature_celsius": 71,
    "throttle_reasons": 0x44,
    "memory_reserved_mib": 479,
    "sm_clock_mhz": 1410,
    "sm_clock_max_mhz": 1755,
    "pcie_link_width": 4,
    "pcie_link_width_max": 8,
}
COUNTERS = {
    "ecc_corrected_volatile": 1,
    "ecc_uncorrected_volatile": 2,
    "ecc_corrected_lifetime": 3,
    "ecc_uncorrected_lifetime": 4,
    "rows_remapped_corrected": 5,
    "rows_remapped_uncorrected": 6,
    "row_remap_pending": 1,
    "row_remap_failed": 0,
    "pages_retired_corrected": 8,
    "pages_retired_uncorrected": 9,
    "page_retirement_pending": 1,
}
PROFILE = {
    "engine_ratio": 0.875,
    "sm_ratio": 0.75,
    "tensor_ratio": 0.5,
    "dram_ratio": 0.25,
    "fp64_ratio": 0.125,
    "fp32_ratio": 0.375,
    "fp16_ratio": 0.625,
    "integer_ratio": 0.04,
    "pcie_tx_bytes_per_second": 3 * 2**30,
    "pcie_rx_bytes_per_second": 2**20,
}


@pytest.fixture(params=[*SOURCE_NAMES, "dcgmi over ssh", "nvidia-smi over ssh", "all"])
def way(request):
    return request.param


@pytest.fixture
def names(way):
    return SOURCE_NAMES if way == "all" else way.split()[:1]


@pytest.fixture
def shell(request, way):
    return request.getfixturevalue("connect")() if "ssh" in way else None


@pytest.fixture
async def source(gpus, shell, watch, names):
    gpus.exporter.all_fields = True
    return watch(*names, shell=shell)


def values(record, keys):
    return {key: getattr(record, key) for key in keys}


async def test_each_gpu_comes_with_its_own_readings_in_our_units(gpus, source, names):
    gpus.set(1, **BUSY, **COUNTERS, **PROFILE, pcie_replays=7, recovery_action=4, nvlinks_up=17)
    profiles = names[0] != "nvidia-smi"

    reading = await until(
        source, lambda r: r.source == names[0] and (r.gpus[1].engine_ratio or not profiles)
    )

    free, busy = reading.gpus
    assert [(gpu.index, gpu.uuid) for gpu in reading.gpus] == list(enumerate(gpus.uuids))
    assert busy.model == "NVIDIA H100 80GB HBM3"
    assert values(busy, BUSY) == BUSY
    assert values(busy.counters, COUNTERS) == COUNTERS
    assert (free.gpu_util_percent, free.memory_used_mib, free.lost) == (0, 0, False)
    assert (free.recovery_action, busy.recovery_action) == ("none", "drain_and_reset")
    assert not free.unresponsive
    if names[0] != "dcgm-exporter":
        assert (free.nvlinks_up, busy.nvlinks_up) == (18, 17)
    if names[0] in ("nvml", "nvidia-smi"):
        assert busy.serial == "0165242300001"
    if profiles:
        assert values(busy, PROFILE) == pytest.approx(PROFILE)
        assert (busy.counters.pcie_replays, busy.slowdown_celsius) == (7, 95)
        assert busy.energy_millijoules >= 5_000_000_000
    else:
        assert set(values(busy, PROFILE).values()) == {None}
    gpus.set(1, gpu_util_percent=5)
    await until(source, lambda reading: reading.gpus[1].gpu_util_percent == 5)


# The exporter leaves errors out, as it does unsupported readings.
@pytest.mark.parametrize("way", ["nvml", "dcgmi", "nvidia-smi", "all"])
async def test_a_gpu_that_answers_only_errors_is_unresponsive_until_it_answers(gpus, source):
    await until(source)

    gpus.set(1, error=999)
    reading = await until(source, lambda reading: reading.gpus[1].unresponsive)

    assert [(gpu.unresponsive, gpu.lost) for gpu in reading.gpus] == [(False, False), (True, False)]
    assert reading.gpus[1].power_watts is None
    gpus.heal(1)
    await until(source, lambda r: r.gpus[1].power_watts and not r.gpus[1].unresponsive)


async def test_two_gpus_with_one_uuid_stay_two(gpus, source):
    uuid = gpus.uuids[0]
    gpus.set(1, uuid=uuid, power_watts=300)

    reading = await until(source)

    assert [(gpu.uuid, gpu.power_watts) for gpu in reading.gpus] == [(uuid, 70), (f"{uuid}#1", 300)]


async def test_missing_and_impossible_values_are_unknown_and_the_rest_stay(gpus, source):
    gpus.set(0, memory_used_mib=None, memory_total_mib=None, gpu_util_percent=4294967295)
    gpus.set(1, gpu_util_percent=200_000, temperature_celsius=2147483634, engine_ratio=None)

    reading = await until(source)

    unified, odd = reading.gpus
    assert (unified.memory_used_mib, unified.memory_total_mib) == (None, None)
    assert (odd.temperature_celsius, odd.engine_ratio) == (None, None)
    assert [gpu.gpu_util_percent for gpu in reading.gpus] == [None, None]
    assert reading.dropped["gpu_util_percent"] >= 2
    assert [gpu.power_watts for gpu in reading.gpus] == [70, 70]


async def test_mig_instances_are_devices_of_one_board(gpus, source, names):
    gpus.mig(0, {5: "1g.10gb", 1: "3g.40gb"})
    gpus.set(0, instance=5, memory_used_mib=900, engine_ratio=1.02)
    gpus.mig(1, {})
    engine = None if names[0] == "nvidia-smi" else 1

    reading = await until(source, lambda r: r.gpus[0].instances[1].engine_ratio == engine)

    divided, empty = reading.gpus
    memory = [(each.id, each.memory_used_mib, each.memory_total_mib) for each in divided.instances]
    assert memory == [(1, 0, 40_000), (5, 900, 10_000)]
    assert (divided.power_watts, divided.gpu_util_percent) == (70, None)
    assert (empty.instances, empty.gpu_util_percent, empty.memory_used_mib) == ((), None, None)
    if names[0] != "dcgmi":
        assert [each.profile for each in divided.instances] == ["3g.40gb", "1g.10gb"]


async def test_a_failure_is_one_line_and_the_source_comes_back(gpus, source, names):
    await until(source)
    for name in names:
        gpus.switch(name, works=False)

    reason = await failure(source, {"nvml": "NVML", "dcgm-exporter": "503"}.get(names[0], names[0]))

    assert "\n" not in reason
    assert reason.endswith(".")
    for name in names:
        gpus.switch(name, works=True)
    assert [gpu.uuid for gpu in (await until(source)).gpus] == gpus.uuids


async def test_closing_leaves_no_program_and_no_library_open(gpus, source):
    await until(source)

    await source.close()

    await eventually_async(lambda: not any(map(psutil.pid_exists, gpus.runs())))
    assert (gpus.nvml.clients, gpus.nvml.buffers) == (0, 0)
