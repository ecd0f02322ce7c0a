import pytest

from gpuwarden_agent.sources.base import GpuProcess
from gpuwarden_agent.sources.merge import has_readings
from tests.sources.waiting import failure, until


@pytest.fixture
async def source(watch):
    return watch("nvidia-smi")


async def test_processes_minor_numbers_and_mig_names(gpus, source):
    gpus.set(0, pids=[11], minor=3)
    gpus.mig(1, {2: "3g.40gb", 9: "1g.10gb"})
    gpus.set(1, instance=9, pids=[13])
    whole, divided = gpus.uuids

    reading = await source.read()

    assert reading.processes == [GpuProcess(11, whole), GpuProcess(13, divided, 9)]
    assert reading.minors == {whole: 3, divided: 1}
    instances = [(each.uuid, each.process_count) for each in reading.gpus[1].instances]
    assert instances == [(gpus.mig_uuid(1, 2), 0), (gpus.mig_uuid(1, 9), 1)]


async def test_minor_numbers_come_although_the_first_report_failed(gpus, source):
    gpus.configure(smi_refuses="-q")
    assert (await source.read()).minors == {}
    gpus.configure(smi_refuses=None)

    await until(source, lambda reading: reading.minors.keys() == set(gpus.uuids))


async def test_mig_names_come_although_the_first_listing_failed(gpus, source):
    gpus.mig(0, {2: "3g.40gb"})
    gpus.configure(smi_refuses="-L")
    assert (await source.read()).gpus[0].instances[0].uuid == ""
    gpus.configure(smi_refuses=None)

    await until(source, lambda reading: reading.gpus[0].instances[0].uuid == gpus.mig_uuid(0, 2))


async def test_a_usual_read_runs_it_twice(gpus, source):
    await source.read()
    runs = len(gpus.runs())

    await source.read()

    assert len(gpus.runs()) - runs == 2


async def test_an_older_driver_is_asked_only_for_what_it_has(gpus, source):
    gpus.configure(old=True)
    gpus.set(0, throttle_reasons=0x40, row_remap_failed=1)

    gpu = (await source.read()).gpus[0]

    assert (gpu.throttle_reasons, gpu.counters.row_remap_failed) == (0x40, True)
    assert gpu.encoder_percent is None


async def test_fields_are_probed_again_after_a_change_of_driver(gpus, source):
    await source.read()
    gpus.configure(old=True)

    await failure(source, "not a valid field")

    assert (await source.read()).gpus[0].power_watts == 70


@pytest.mark.parametrize("old", [False, True], ids=["prints the others", "prints nothing else"])
async def test_a_lost_gpu_keeps_its_uuid_and_the_others_go_on(gpus, source, old):
    gpus.configure(old=old)
    gpus.set(1, pids=[7])
    await source.read()
    gpus.lose(0)

    for _ in range(3):
        reading = await source.read()
        states = [(gpu.uuid, gpu.lost, has_readings(gpu)) for gpu in reading.gpus]
        assert states == [(gpus.uuids[0], True, False), (gpus.uuids[1], False, True)]
        assert reading.processes == [GpuProcess(7, gpus.uuids[1])]

    gpus.heal(0)
    await until(source, lambda reading: not reading.gpus[0].lost and reading.lists_all_gpus)


async def test_a_gpu_that_was_lost_before_the_start_makes_the_list_incomplete(gpus, source):
    gpus.lose(0)

    reading = await source.read()

    assert ([gpu.uuid for gpu in reading.gpus], reading.lists_all_gpus) == (gpus.uuids[1:], False)


async def test_a_gpu_that_vanishes_is_absent_from_a_whole_list(gpus, source):
    await source.read()
    gpus.resize(1)

    reading = await source.read()

    assert (len(reading.gpus), reading.lists_all_gpus) == (1, True)


async def test_a_hung_gpu_is_set_aside_so_that_the_others_report(gpus, source):
    await source.read()
    gpus.hang(0)

    reading = await until(source)

    assert [(gpu.lost, has_readings(gpu)) for gpu in reading.gpus] == [
        (False, False),
        (False, True),
    ]
    assert [gpu.unresponsive for gpu in reading.gpus] == [True, False]
    queries_of_all = set(gpus.runs("--query-gpu")) - set(gpus.runs("--query-gpu", " -i "))
    assert has_readings((await source.read()).gpus[1])
    assert set(gpus.runs("--query-gpu")) - set(gpus.runs("--query-gpu", " -i ")) == queries_of_all
    gpus.heal(0)
    await until(source, lambda reading: has_readings(reading.gpus[0]))
