"""Choosing among sources, and switching between them without inventing anything."""

from itertools import pairwise

import psutil
import pytest

from gpuwarden_agent.node.sampler import Sampler
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.settings import AgentSettings
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_agent.sources.choose import try_sources
from gpuwarden_agent.sources.continuity import Continuity
from gpuwarden_agent.sources.merge import has_readings
from gpuwarden_agent.sources.settings import SOURCE_NAMES
from gpuwarden_common.shell import LocalShell
from gpuwarden_schemas import GpuSample
from tests.sources.waiting import failure, until
from tests.support.processes import eventually_async

EXPORTER = "dcgm-exporter"


def using(name):
    return lambda reading: reading.source == name


@pytest.fixture
def a100s(gpus):
    gpus.configure(gpm=False)
    return gpus


@pytest.fixture
async def pair(a100s, watch):
    return watch("nvml", EXPORTER)


async def test_no_program_runs_when_nvml_gives_everything(gpus, watch):
    gpus.switch(EXPORTER, works=False)
    source = watch(*SOURCE_NAMES, interval=60)

    assert [(await source.read()).source for _ in range(3)] == ["nvml"] * 3
    assert gpus.runs() == []


async def test_the_exporter_fills_in_profiling_and_holders(a100s, watch):
    a100s.exporter.overrides = {"power_watts": 1}
    a100s.set(0, engine_ratio=0.5, pods=["team/train"])
    a100s.mig(1, {1: "3g.40gb", 2: "3g.40gb"})
    a100s.set(1, instance=2, engine_ratio=0.25, pods=["team/serve"])

    reading = await watch(*SOURCE_NAMES, interval=60).read()

    whole, divided = reading.gpus
    assert (reading.source, reading.lists_all_gpus) == ("nvml+dcgm-exporter", True)
    assert (whole.engine_ratio, whole.power_watts, whole.holders[0].name) == (0.5, 70, "train")
    assert [(each.engine_ratio, len(each.holders)) for each in divided.instances] == [
        (0, 0),
        (0.25, 1),
    ]
    assert a100s.runs() == []


async def test_dcgmi_gives_profiling_until_the_exporter_does(a100s, watch):
    a100s.switch(EXPORTER, works=False)
    source = watch()
    await until(source, using("nvml+dcgmi"))

    a100s.switch(EXPORTER, works=True)

    await until(source, lambda _: not any(map(psutil.pid_exists, a100s.runs("dmon"))))
    assert a100s.runs("nvidia-smi") == []


async def test_dcgmi_is_stopped_where_it_adds_nothing_to_nvml(a100s, watch):
    a100s.configure(dcgm_refuses={1001: -36})
    source = watch("nvml", "dcgmi")
    await until(source, lambda _: len(a100s.runs("dmon")) >= 2)

    reading = await until(source, lambda _: not any(map(psutil.pid_exists, a100s.runs("dmon"))))

    assert reading.source == "nvml"


async def test_falling_back_to_the_last_source_and_climbing_back_invents_nothing(gpus, watch):
    gpus.mig(1, {1: "3g.40gb", 5: "1g.10gb"})
    gpus.set(0, pcie_replays=4, ecc_uncorrected_lifetime=2, xid_gauge=79, minor=6)
    source, seen = watch(), []
    await until(source, using("nvml"), seen)

    for name, better in zip(SOURCE_NAMES[1:], SOURCE_NAMES, strict=False):
        gpus.switch(better, works=False)
        await until(source, lambda reading, name=name: reading.source.startswith(name), seen)
    for name in reversed(SOURCE_NAMES[:-1]):
        gpus.switch(name, works=True)
        await until(source, lambda reading, name=name: reading.source.startswith(name), seen)

    layout = [(1, "3g.40gb", gpus.mig_uuid(1, 1)), (5, "1g.10gb", gpus.mig_uuid(1, 5))]
    for reading in seen[next(n for n, one in enumerate(seen) if one.source == "nvml") :]:
        whole, divided = reading.gpus
        assert [(each.id, each.profile, each.uuid) for each in divided.instances] == layout
        assert (whole.lost, whole.xids, whole.xid_gauge) == (False, (), None)
        assert whole.counters.pcie_replays in (4, None)
        assert whole.counters.ecc_uncorrected_lifetime in (2, None)
        assert (whole.nvlink_island, reading.minors[whole.uuid]) == (0, 6)


@pytest.mark.parametrize("theirs", [0, 3, 90])
async def test_sources_that_disagree_on_a_counter_never_show_a_rise(a100s, pair, theirs):
    a100s.set(0, pcie_replays=7)
    a100s.exporter.overrides = {"pcie_replays": theirs}
    seen = []

    for works, reads in [(True, 2), (False, 2), (True, 8), (False, 20), (True, 8)]:
        a100s.switch("nvml", works)
        seen += [(await pair.read()).gpus[0].counters.pcie_replays for _ in range(reads)]
        await until(pair, lambda reading, works=works: ("nvml" in reading.source) == works)

    known = [value for value in seen if value is not None]
    assert all(later <= earlier for earlier, later in pairwise(known))
    a100s.set(0, pcie_replays=9)
    assert (await pair.read()).gpus[0].counters.pcie_replays == known[-1] + 2


async def test_an_uncorrectable_error_during_a_switch_is_not_hidden(a100s, pair):
    a100s.exporter.all_fields = True
    await pair.read()

    a100s.set(0, ecc_uncorrected_volatile=1)
    a100s.switch("nvml", works=False)

    assert (await pair.read()).gpus[0].counters.ecc_uncorrected_volatile == 1


async def test_an_xid_is_never_reported_twice_nor_missed_after_a_switch(a100s, pair):
    seen = [await pair.read()]
    a100s.exporter.overrides = {"xid_gauge": 0}
    a100s.xid(0, 48)
    seen.append(await pair.read())
    a100s.switch("nvml", works=False)
    seen.append(await pair.read())
    a100s.exporter.overrides = {}  # The gauge catches up only now.
    seen.append(await pair.read())

    a100s.xid(0, 79)
    seen += [await pair.read(), await pair.read()]

    assert [code for reading in seen for code in reading.gpus[0].xids] == [48, 79]
    assert {reading.gpus[0].xid_gauge for reading in seen} == {None}


def events(*codes):
    gpu = GpuSample(uuid="GPU-a", power_watts=70, xids=codes)
    return NodeReading("nvml", [gpu], lists_all_gpus=True, xids_watched=frozenset({"GPU-a"}))


def gauge(code, source=EXPORTER):
    return NodeReading(source, [GpuSample(uuid="GPU-a", power_watts=70, xid_gauge=code)], False)


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ([[events(), gauge(0)], [gauge(79)], [events(79), gauge(79)]], [79]),
        ([[events(48, 63), gauge(0)], [gauge(48)], [gauge(63)], [gauge(48)]], [48, 63, 48]),
        ([[gauge(0)], [gauge(79, "dcgmi")], [gauge(0)]], []),
        ([[events(), gauge(None)], [gauge(79)]], [79]),
    ],
    ids=["nvml is late", "the gauge lags", "two gauges differ", "the series appears"],
)
def test_events_and_gauges_together_count_each_xid_once(rounds, expected):
    continuity = Continuity()

    joined = [continuity.join(readings, frozen=()).gpus[0] for readings in rounds]

    assert [code for gpu in joined for code in gpu.xids] == expected
    assert {gpu.xid_gauge for gpu in joined} <= {None, 0}


def test_the_xids_of_a_reading_that_came_too_late_are_kept():
    continuity = Continuity()

    continuity.keep_xids(events(48))

    assert continuity.join([events(63)], frozen=()).gpus[0].xids == (48, 63)


async def test_instances_that_nvml_may_not_see_come_from_the_exporter(a100s, pair):
    a100s.mig(0, {})
    labels = f'{{gpu="0",UUID="{a100s.uuids[0]}",GPU_I_ID="3",GPU_I_PROFILE="2g.20gb"}}'
    a100s.exporter.page = f"DCGM_FI_PROF_GR_ENGINE_ACTIVE{labels} 0.5\n"

    for works, engine in [(True, 0.5), (False, None)]:
        a100s.switch(EXPORTER, works)
        (instance,) = (await pair.read()).gpus[0].instances
        assert (instance.id, instance.profile, instance.engine_ratio) == (3, "2g.20gb", engine)


async def test_instances_that_the_exporter_leaves_out_are_not_a_new_layout(a100s, pair):
    a100s.mig(0, {1: "3g.40gb", 2: "3g.40gb"})
    a100s.set(0, instance=2, pods=["team/serve"])
    a100s.exporter.only_allocated = True
    await pair.read()
    a100s.switch("nvml", works=False)

    for _ in range(2):
        reading = await pair.read()
        (gpu,) = reading.gpus
        assert [(each.id, each.memory_used_mib) for each in gpu.instances] == [(1, None), (2, 0)]
        assert not reading.lists_all_gpus


async def test_an_exporter_that_lags_behind_a_new_layout_fills_in_nothing(a100s, pair):
    a100s.mig(0, {1: "3g.40gb"})
    a100s.set(0, instance=1, pods=["team/old"])
    a100s.exporter.freeze()
    a100s.mig(0, {1: "7g.80gb"})

    (instance,) = (await pair.read()).gpus[0].instances

    assert (instance.profile, instance.engine_ratio, instance.holders) == ("7g.80gb", None, None)


async def test_a_source_that_never_saw_a_gpu_cannot_lose_it(a100s, watch):
    source = watch("nvml", "nvidia-smi")
    await source.read()
    a100s.switch("nvml", works=False)
    a100s.resize(1)

    reading = await until(source, using("nvidia-smi"))

    assert (len(reading.gpus), reading.lists_all_gpus) == (1, False)


async def test_a_stale_exporter_does_not_hide_a_gpu_that_has_gone(a100s, pair):
    await pair.read()
    a100s.exporter.freeze()
    a100s.resize(1)

    reading = await pair.read()

    assert (len(reading.gpus), reading.lists_all_gpus) == (1, True)


async def test_a_frozen_exporters_zeroes_do_not_make_a_busy_gpu_idle(a100s, pair):
    a100s.set(0, pods=["team/train"])
    a100s.exporter.freeze()
    a100s.set(0, engine_ratio=0.9, gpu_util_percent=95)

    gpu = [await pair.read() for _ in range(3)][-1].gpus[0]

    assert (gpu.engine_ratio, gpu.gpu_util_percent, gpu.holders[0].name) == (None, 95, "train")
    a100s.exporter.page = None
    assert (await pair.read()).gpus[0].engine_ratio == 0.9


async def test_a_quiet_gpu_whose_energy_rises_is_not_frozen(pair):
    assert [(await pair.read()).gpus[0].engine_ratio for _ in range(5)] == [0] * 5


async def test_a_gpu_that_does_not_answer_gets_no_readings_from_a_cache(a100s, pair):
    a100s.set(0, pods=["team/train"])
    await pair.read()
    a100s.set(0, error=999)

    gpu = (await pair.read()).gpus[0]

    assert (has_readings(gpu), gpu.counters, gpu.holders[0].name) == (False, None, "train")


async def test_an_exporter_without_labels_does_not_call_a_used_gpu_free(a100s, pair):
    a100s.exporter.freeze()
    a100s.set(0, pids=[11])

    assert [gpu.holders for gpu in (await pair.read()).gpus] == [None, ()]


async def test_a_hung_exporter_holds_up_no_sample(a100s, watch):
    a100s.exporter.answering.clear()
    source = watch("nvml", EXPORTER, interval=0.5)

    await until(source, using("nvml"))

    a100s.exporter.answering.set()
    await until(source, using("nvml+dcgm-exporter"))


async def test_the_first_read_waits_for_a_slow_start(gpus, watch):
    gpus.switch("nvml", works=False)

    reading = await watch("nvml", "nvidia-smi", interval=0.1).read()

    assert [gpu.uuid for gpu in reading.gpus] == gpus.uuids


async def test_dropped_values_are_counted_in_the_log_without_flooding_it(gpus, watch, caplog):
    gpus.set(0, gpu_util_percent=200_000)
    source = watch(EXPORTER)

    for _ in range(12):
        await source.read()

    assert [line for line in caplog.messages if "dropped" in line] == [
        f"Unusable gpu_util_percent dropped so far: {count}." for count in (1, 10)
    ]


async def test_with_nothing_working_each_source_says_why(gpus, watch):
    for name in SOURCE_NAMES:
        gpus.switch(name, works=False)

    reason = await failure(watch(*SOURCE_NAMES, interval=60), "No GPU source works.")

    assert all(f" {name}: " in reason for name in SOURCE_NAMES)


async def test_each_source_can_be_tried_alone(gpus):
    gpus.switch("nvidia-smi", works=False)

    *working, failing = await try_sources(gpus.settings(), 10, LocalShell())

    assert [(trial.name, trial.reading.gpus[0].engine_ratio) for trial in working] == [
        (name, 0) for name in SOURCE_NAMES[:3]
    ]
    assert (failing.reading, "couldn't communicate" in failing.reason) == (None, True)
    await eventually_async(lambda: not any(map(psutil.pid_exists, gpus.runs())))


async def test_pcie_traffic_comes_from_profiling_or_else_from_nvml(a100s, pair):
    a100s.set(0, pcie_rx_bytes_per_second=2**30)
    a100s.exporter.overrides = {"pcie_rx_bytes_per_second": 5}
    assert (await pair.read()).gpus[0].pcie_rx_bytes_per_second == 5

    a100s.switch(EXPORTER, works=False)
    assert (await pair.read()).gpus[0].pcie_rx_bytes_per_second == 2**30


async def test_a_slow_exporter_sets_the_pace_and_the_log_says_so(gpus, caplog, tmp_path):
    settings = AgentSettings(interval_seconds=0.1, kubelet_socket=str(tmp_path / "absent"))
    prices = PriceFile(PriceSettings())
    sampler = Sampler("c", LocalShell(), settings, gpus.settings(EXPORTER), prices)
    gpus.exporter.delay_seconds = 0.4

    samples = [await sampler.sample() for _ in range(3)]
    await sampler.close()

    assert all(sample.interval_ms >= 400 and sample.gpus[0].power_watts for sample in samples[1:])
    assert sum("samples come less often" in line for line in caplog.messages) == 1
