import asyncio
import os
import signal

import pytest

from gpuwarden_agent.sources import dcgmi
from gpuwarden_agent.sources.base import SourceContext
from gpuwarden_agent.sources.merge import has_readings
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_common.shell import LocalShell
from tests.sources.waiting import failure, until


@pytest.fixture
async def source(gpus):
    """Alone, so that each read waits for its rows however slow the machine is."""
    shell = LocalShell()
    yield (source := dcgmi.DcgmiSource(SourceContext(SourceSettings(), 0.2, shell)))
    await source.close()
    await shell.close()


def profiled(reading):
    return reading.gpus[0].engine_ratio is not None


async def test_one_dmon_serves_every_read_and_no_row_serves_twice(gpus, source):
    energies = [(await source.read()).gpus[0].energy_millijoules for _ in range(5)]

    assert energies == sorted(set(energies))
    assert len(gpus.runs("dmon")) == 1


async def test_a_silent_dmon_is_replaced_and_its_last_rows_are_not_served(
    gpus, source, monkeypatch
):
    await source.read()
    gpus.configure(dcgm_silent=True)
    with monkeypatch.context() as patch:
        patch.setattr(dcgmi, "_TIMEOUT_SECONDS", 1)
        await failure(source, "")

    gpus.set(0, power_watts=333)
    gpus.configure(dcgm_silent=False)

    assert (await source.read()).gpus[0].power_watts == 333
    assert len(gpus.runs("dmon")) == 2


async def test_a_dmon_that_dies_starts_again_with_profiling(gpus, source):
    await source.read()

    os.kill(gpus.runs("dmon")[0], signal.SIGKILL)

    await until(source, lambda reading: len(gpus.runs("dmon")) == 2 and profiled(reading))


@pytest.mark.parametrize("code", [-36, -33, -34, -37, -29, -38, -6])
async def test_refused_profiling_leaves_the_other_fields(gpus, source, code):
    gpus.configure(dcgm_refuses={1001: code})

    gpu = (await source.read()).gpus[0]

    assert (gpu.engine_ratio, gpu.power_watts, gpu.counters.ecc_corrected_volatile) == (None, 70, 0)


async def test_a_gpu_that_needs_several_passes_keeps_the_main_profiling_fields(gpus, source):
    gpus.configure(dcgm_refuses={1006: -38})

    gpu = (await until(source, profiled)).gpus[0]

    assert (gpu.tensor_ratio, gpu.fp64_ratio) == (0, None)


async def test_an_old_dcgm_gets_only_the_basic_fields(gpus, source):
    gpus.configure(dcgm_refuses={396: -6})
    assert (await source.read()).gpus[0].power_watts == 70


async def test_a_refusal_of_everything_is_reported(gpus, source):
    gpus.configure(dcgm_refuses={203: -6})
    assert "Result: -6" in await failure(source, "dmon ended")


async def test_freed_profiling_and_a_new_layout_are_noticed(gpus, source):
    gpus.configure(dcgm_refuses={1001: -34})
    await source.read()

    gpus.configure(dcgm_refuses={})
    gpus.mig(1, {3: "3g.40gb"})

    reading = await until(source, profiled)
    assert [instance.id for instance in reading.gpus[1].instances] == [3]


async def test_a_row_with_an_empty_cell_is_skipped_and_counted(gpus, source):
    gpus.configure(dcgm_garbles=["GPU 0"])

    reading = await source.read()

    assert [has_readings(gpu) for gpu in reading.gpus] == [False, True]
    assert reading.dropped["lines"] >= 1


async def test_a_burst_between_two_samples_shows_in_the_mean(gpus):
    script = "printf 'GPU 0 0.800 300 100\\nGPU 0 0.000 70 0\\n'"
    shell = LocalShell()
    monitor = dcgmi._Monitor(
        await shell.start(["sh", "-c", script]), (1001, 155, 203), [("GPU", 0)]
    )
    await asyncio.wait([monitor.ending])

    rows = await monitor.take(period_seconds=60)

    assert rows == {("GPU", 0): {"engine_ratio": 0.4, "power_watts": 70, "gpu_util_percent": 50}}


@pytest.mark.parametrize(
    ("refused", "kept"),
    [
        ({1523: -1}, ("integer_ratio", "pcie_link_width")),
        ({1016: -6}, ("fp32_ratio", "recovery_action")),
        ({1007: -36, 238: -1}, ("fp64_ratio", "throttle_reasons")),
    ],
)
async def test_a_refused_new_field_costs_no_older_one(gpus, source, refused, kept):
    gpus.configure(dcgm_refuses=refused)

    gpu = (await until(source, profiled)).gpus[0]

    assert not {None, ""} & {getattr(gpu, key) for key in (*kept, "slowdown_celsius")}
