import pytest

from gpuwarden_agent.sources.base import SourceContext
from gpuwarden_agent.sources.choose import try_sources
from gpuwarden_agent.sources.exporter import ExporterSource
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_common.shell import LocalShell
from tests.sources.waiting import failure
from tests.support.processes import free_port
from tests.support.replay import series


def names(device):
    return None if device.holders is None else [holder.name for holder in device.holders]


@pytest.fixture
async def source(watch):
    return watch("dcgm-exporter")


async def test_a_new_pod_is_a_new_holder_of_the_same_device(gpus, source):
    for pod in ("first", "second"):
        gpus.set(0, pods=[f"team/{pod}"])
        assert [names(gpu) for gpu in (await source.read()).gpus] == [[pod], []]


async def test_a_counted_xid_is_new_unless_the_first_page_had_it(gpus):
    settings = SourceSettings(exporter_url=gpus.exporter.url)
    source = ExporterSource(SourceContext(settings, 1, LocalShell()))

    def page(*xids):
        counts = (series("EXP_XID_ERRORS_TOTAL", 1, xid=xid).replace("_FI_", "_") for xid in xids)
        return (series("DEV_GPU_UTIL", 90) + "".join(counts)).lower()

    seen = []
    for xids in ([48], [48, 79], [48, 79]):
        gpus.exporter.page = page(*xids)
        seen += [(gpu.old_xids, gpu.xids) for gpu in (await source.read()).gpus]
    await source.close()
    assert seen == [((48,), ()), ((), (79,)), ((), ())]


async def test_a_page_of_several_hosts_is_refused(gpus, source):
    gpus.exporter.page = "".join(series("DEV_GPU_UTIL", 0, Hostname=host) for host in "ab")
    assert "such as 'a' and 'b'" in await failure(source, "the GPUs of 2 hosts")


async def test_time_sliced_pods_share_one_device(gpus, source):
    gpus.set(0, pods=["a/one", "a/two", "b/three"], gpu_util_percent=40)

    shared, _ = (await source.read()).gpus

    assert (names(shared), shared.gpu_util_percent) == (["one", "two", "three"], 40)


async def test_labels_that_vanish_leave_the_mapping_unavailable(gpus, source):
    gpus.set(0, memory_used_mib=1144)
    assert names((await source.read()).gpus[0]) is None


async def test_gpus_that_vanish_with_their_pods_are_not_lost_nor_is_the_node(gpus, source):
    gpus.exporter.only_allocated = True
    gpus.set(1, pods=["team/train"])
    assert [gpu.index for gpu in (await source.read()).gpus] == [1]

    gpus.set(1, pods=[])

    reading = await source.read()
    assert (reading.gpus, reading.lists_all_gpus) == ([], False)


async def test_the_xid_gauge_passes_as_it_is_and_absent_means_not_checked(gpus, source):
    gpus.xid(0, 79)
    gpus.set(1, xid_gauge=None)

    reading = await source.read()

    assert [(gpu.xid_gauge, gpu.xids) for gpu in reading.gpus] == [(79, ()), (None, ())]


async def test_a_frozen_exporter_alone_is_passed_on_for_the_engine_to_report(gpus, source):
    gpus.exporter.freeze()

    energies = {(await source.read()).gpus[0].energy_millijoules for _ in range(5)}

    assert len(energies) == 1
    assert None not in energies


async def test_other_spellings_sentinels_and_broken_lines(gpus, source):
    labels = '{gpu="0",uuid="GPU-a",hostname="n",pod_name="train",pod_namespace="team"}'
    gpus.exporter.page = (
        f"DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO{labels} 0.5\n"
        f"DCGM_FI_DEV_GPU_TEMP{labels} 9.223372036854776e+18\n"
        f"DCGM_FI_DEV_POWER_USAGE{labels} 140737488355328\n"
        "# TYPE DCGM_FI_PROF_PCIE_TX_BYTES counter\n"
        f"DCGM_FI_PROF_PCIE_TX_BYTES{labels} 1234\n"
        'DCGM_FI_DEV_GPU_UTIL{gpu="0",uu'
    )

    reading = await source.read()

    (gpu,) = reading.gpus
    assert (gpu.engine_ratio, gpu.pcie_tx_bytes_per_second, names(gpu)) == (0.5, 1234, ["train"])
    assert (gpu.temperature_celsius, gpu.power_watts) == (None, None)
    assert reading.dropped == {"lines": 1}


@pytest.mark.parametrize(
    ("page", "words"),
    [("<html>Hello</html>", "no readable DCGM"), ("#" * 9_000_000, "8 MiB")],
    ids=["another service", "endless"],
)
async def test_a_page_that_is_not_an_exporters_is_refused(gpus, source, page, words):
    gpus.exporter.page = page
    assert "sources.exporter_url" in await failure(source, words)


async def test_a_password_in_the_url_never_shows():
    url = f"http://ops:hunter2@127.0.0.1:{free_port()}/metrics?token=hunter2"

    (trial,) = await try_sources(
        SourceSettings(use=("dcgm-exporter",), exporter_url=url), 10, LocalShell()
    )

    assert "nothing answers" in trial.reason
    assert "hunter2" not in trial.reason


@pytest.mark.parametrize("url", ["", "localhost:9400", "ftp://host/", "http://host:port/"])
def test_an_address_that_is_no_url_is_refused(url):
    with pytest.raises(ValueError, match="exporter_url"):
        SourceSettings(exporter_url=url)


@pytest.mark.parametrize(
    ("pods", "only_allocated", "lists_all"),
    [([], False, True), (["team/train"], False, True), (["team/train"], True, False)],
)
async def test_an_exporter_that_keeps_listing_free_gpus_can_lose_one(
    gpus, source, pods, only_allocated, lists_all
):
    gpus.exporter.only_allocated = only_allocated
    gpus.set(1, pods=pods)
    readings = [await source.read() for _ in range(12)]
    assert (readings[0].lists_all_gpus, readings[-1].lists_all_gpus) == (False, lists_all)
