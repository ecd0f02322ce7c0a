"""The real pynvml binding, against the stand-in library."""

import asyncio
import subprocess
import sys
import threading
from os import environ

import pytest

from gpuwarden_agent.sources.base import GpuProcess
from gpuwarden_agent.sources.merge import has_readings
from tests.sources.waiting import failure, until
from tests.support.processes import eventually_async


async def test_processes_and_minor_numbers_are_listed(gpus, watch):
    gpus.set(0, pids=[11, 12], minor=3)
    gpus.mig(1, {2: "3g.40gb", 9: "1g.10gb"})
    gpus.set(1, instance=9, pids=[13])
    whole, divided = gpus.uuids

    reading = await watch("nvml").read()

    assert reading.processes == [
        GpuProcess(11, whole),
        GpuProcess(12, whole),
        GpuProcess(13, divided, 9),
    ]
    assert reading.minors == {whole: 3, divided: 1}
    assert reading.gpus[0].process_count == 2
    instances = [(each.uuid, each.process_count) for each in reading.gpus[1].instances]
    assert instances == [(gpus.mig_uuid(1, 2), 0), (gpus.mig_uuid(1, 9), 1)]


async def test_a_gpu_without_gpm_has_no_profiling_readings(gpus, watch):
    gpus.configure(gpm=False)
    gpus.set(0, engine_ratio=0.5, gpu_util_percent=50)

    gpu = (await watch("nvml").read()).gpus[0]

    assert (gpu.engine_ratio, gpu.gpu_util_percent) == (None, 50)


async def test_each_xid_comes_once_and_has_the_slow_counters_read_next(gpus, watch):
    source = watch("nvml")
    gpus.xid(1, 48)
    first = await source.read()
    assert first.gpus[1].xids == ()

    gpus.xid(1, 31, 31, 64)
    gpus.set(1, row_remap_failed=1)

    told = await asyncio.wait_for(source.wait_for_xids(lambda: first.gpus), 60)
    assert [gpu.xids for gpu in told] == [(), (31, 31, 64)]
    after = (await source.read()).gpus[1]
    assert (after.xids, after.counters.row_remap_failed) == ((), True)


async def test_gpus_joined_by_nvlink_share_an_island(gpus, watch):
    gpus.resize(5)
    for index, island in enumerate([7, 8, 7, 8, 9]):
        gpus.set(index, island=island)

    reading = await watch("nvml").read()

    assert [gpu.nvlink_island for gpu in reading.gpus] == [0, 1, 0, 1, 4]


async def test_a_hung_gpu_is_listed_without_readings_and_threads_do_not_pile_up(gpus, watch):
    gpus.mig(0, {1: "3g.40gb"})
    source = watch("nvml", interval=7)
    await until(source)
    threads = set(threading.enumerate())
    gpus.hang(0)

    for watts in range(100, 110):
        gpus.set(1, power_watts=watts)
        reading = await until(source, lambda r, watts=watts: r.gpus[1].power_watts == watts)
        hung = reading.gpus[0]
        assert (hung.uuid, hung.lost, has_readings(hung)) == (gpus.uuids[0], False, False)
        assert [gpu.unresponsive for gpu in reading.gpus] == [True, False]
        assert [(each.id, each.profile) for each in hung.instances] == [(1, "3g.40gb")]

    assert set(threading.enumerate()) <= threads
    gpus.heal(0)
    await until(source, lambda reading: reading.gpus[0].power_watts == 70)


async def test_a_gpu_that_hangs_from_the_start_is_not_taken_for_gone(gpus, watch):
    gpus.hang(0)

    reading = await until(watch("nvml", interval=7))

    assert ([gpu.uuid for gpu in reading.gpus], reading.lists_all_gpus) == (gpus.uuids[1:], False)


@pytest.mark.parametrize("everyone", [False, True])
async def test_a_lost_gpu_keeps_its_uuid_and_brings_its_xid(gpus, watch, everyone):
    source = watch("nvml")
    await source.read()
    gpus.xid(1, 79)
    for index in range(0 if everyone else 1, 2):
        gpus.lose(index)

    first = await until(source, lambda reading: reading.gpus[1].xids)
    second = await source.read()

    assert [gpu.xids for gpu in (first.gpus[1], second.gpus[1])] == [(79,), ()]
    assert [(gpu.uuid, gpu.lost) for gpu in second.gpus] == [
        (gpus.uuids[0], everyone),
        (gpus.uuids[1], True),
    ]
    assert not has_readings(second.gpus[1])
    gpus.heal(1)
    assert not (await source.read()).gpus[1].lost


async def test_gpus_that_come_up_one_by_one_after_a_reboot_are_found_and_never_lost(gpus, watch):
    source, seen = watch("nvml"), []
    gpus.resize(0)
    await failure(source, "it finds none")

    for count in (1, 3):
        gpus.resize(count)
        await until(source, lambda reading, count=count: len(reading.gpus) == count, seen)

    assert not any(gpu.lost for reading in seen for gpu in reading.gpus)
    assert gpus.nvml.clients == 1


async def test_a_new_mig_layout_shows_at_once_and_frees_the_old_buffers(gpus, watch):
    source = watch("nvml")
    for layout in ({1: "3g.40gb", 2: "3g.40gb"}, {1: "7g.80gb"}, {}, None):
        gpus.mig(0, layout)

        gpu = (await source.read()).gpus[0]

        assert {each.id: each.profile for each in gpu.instances} == (layout or {})
        assert gpus.nvml.buffers == 2 * (2 if layout is None else len(layout) + 1)
    assert gpu.gpu_util_percent == 0


async def test_a_usual_read_asks_for_nothing_static_or_slow(gpus, watch):
    gpus.configure(gpm=False)
    source = watch("nvml")
    await source.read()
    gpus.set(0, power_limit_watts=300)
    calls = gpus.nvml.calls

    assert (await source.read()).gpus[0].power_limit_watts == 700

    assert gpus.nvml.calls - calls == 2 * 19
    await until(source, lambda reading: reading.gpus[0].power_limit_watts == 300)


@pytest.mark.parametrize(
    ("code", "words"), [(9, "not loaded"), (18, "Reboot"), (4, "/dev/nvidia"), (999, "Unknown")]
)
async def test_a_library_that_does_not_start_says_why(gpus, watch, code, words):
    gpus.configure(nvml_error=code)
    assert words in await failure(watch("nvml"), "")


async def test_closing_ends_the_threads(gpus, watch):
    before = set(threading.enumerate())
    source = watch("nvml")
    await source.read()

    await source.close()

    await eventually_async(lambda: set(threading.enumerate()) <= before)


def test_a_process_exits_although_a_call_hangs(gpus):
    gpus.hang(0)
    script = (
        "import asyncio\n"
        "from gpuwarden_agent.sources.choose import try_sources\n"
        "from gpuwarden_agent.sources.settings import SourceSettings\n"
        "from gpuwarden_common.shell import LocalShell\n"
        "(trial,) = asyncio.run(try_sources(SourceSettings(use=('nvml',)), 1, LocalShell()))\n"
        "print(*(gpu.uuid for gpu in trial.reading.gpus))"
    )
    env = environ | gpus.env("nvml")

    output = subprocess.check_output([sys.executable, "-c", script], env=env, timeout=120)

    assert output.decode().split() == gpus.uuids[1:]
