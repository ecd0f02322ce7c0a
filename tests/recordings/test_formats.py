"""What the parsers make of odd values and labels."""

from collections import Counter

import pytest

from gpuwarden_agent.formats import dmon, smi
from gpuwarden_agent.formats.exporter import LineParser, read_page
from gpuwarden_agent.formats.fields import BY_ID, FIELDS
from gpuwarden_schemas import Holder
from tests.support.replay import series

EXPORTER = {"pod": "nvidia-dcgm-exporter-hblfm", "namespace": "gpu-operator"}


def gpus(*lines, dropped=None):
    return read_page("".join(lines), LineParser(), Counter() if dropped is None else dropped).gpus()


def names(gpu):
    return None if gpu.holders is None else [holder.name for holder in gpu.holders]


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.key)
def test_sentinels_are_missing_however_rounded(field):
    readings, dropped = {}, Counter()
    for text in (
        *("9223372036854775794", "9.223372036854776e+18", "9.22E+18", "NaN", "+Inf"),
        *("2147483634", "2.147483634e+09", "2147483648", "140737488355328", "1.40737e+14"),
    ):
        field.store(float(text), readings, dropped)
    assert (readings, dropped) == ({}, {})


def test_a_sentinel_costs_the_gpu_no_other_field():
    (gpu,) = gpus(series("DEV_GPU_TEMP", 2147483634), series("DEV_POWER_USAGE", 70.5))
    assert (gpu.temperature_celsius, gpu.power_watts) == (None, 70.5)


def test_energy_and_byte_rates_may_pass_the_int32_blank():
    (gpu,) = gpus(
        series("DEV_TOTAL_ENERGY_CONSUMPTION", 259358853005), series("PROF_PCIE_RX_BYTES", 2.15e9)
    )
    assert (gpu.energy_millijoules, gpu.pcie_rx_bytes_per_second) == (259358853005, 2.15e9)


@pytest.mark.parametrize("value", [4294967295, 200000, 101, -1])
def test_impossible_utilization_is_dropped_and_counted(value):
    dropped = Counter()
    (gpu,) = gpus(series("DEV_GPU_UTIL", value), dropped=dropped)
    assert (gpu.gpu_util_percent, dropped) == (None, {"gpu_util_percent": 1})


def test_a_ratio_a_little_over_one_is_one_and_rescales_nothing():
    (gpu,) = gpus(
        series("PROF_GR_ENGINE_ACTIVE", 1.04, GPU_I_ID=1),
        series("PROF_GR_ENGINE_ACTIVE", 0.5, GPU_I_ID=2),
    )
    assert [instance.engine_ratio for instance in gpu.instances] == [1, 0.5]


def test_a_limit_of_zero_is_no_limit():
    (gpu,) = gpus(series("DEV_SLOWDOWN_TEMP", 0), series("DEV_POWER_MGMT_LIMIT", 0))
    assert gpu.slowdown_celsius is gpu.power_limit_watts is None


def test_board_power_that_instances_repeat_counts_once():
    (gpu,) = gpus(*(series("DEV_POWER_USAGE", 100 + n / 10, GPU_I_ID=n) for n in range(3)))
    assert (gpu.power_watts, len(gpu.instances)) == (100.2, 3)


def test_memory_total_is_used_free_and_reserved():
    parts = {"DEV_FB_USED": 1144, "DEV_FB_FREE": 13500, "DEV_FB_RESERVED": 450}
    (gpu,) = gpus(*(series(name, value) for name, value in parts.items()))
    assert (gpu.memory_used_mib, gpu.memory_total_mib) == (1144, 15094)


def test_every_generation_of_names_gives_the_same_sample():
    old = {
        "PROF_GR_ENGINE_ACTIVE": 0.5,
        "DEV_GPU_UTIL": 100,
        "DEV_POWER_USAGE": 70,
        "DEV_CLOCK_THROTTLE_REASONS": 64,
        "DEV_XID_ERRORS": 79,
        "DEV_FB_USED": 1024,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 5000,
    }
    renamed = "PROF_GR_ENGINE_UTIL_RATIO DEV_GPU_UTIL_RATIO DEV_BOARD_POWER_WATTS "
    renamed += "DEV_CLOCKS_EVENT_REASONS DEV_XID_ERROR"
    in_4_6 = dict(zip([*renamed.split(), *list(old)[5:]], old.values(), strict=True))
    rescaled = dict(list(in_4_6.items())[:5]) | {
        "DEV_GPU_UTIL_RATIO": 1,
        "DEV_FB_USED_BYTES": 2**30,
        "DEV_GPU_ENERGY_JOULES_TOTAL": 5,
    }
    first, *others = (gpus(*map(series, p, p.values())) for p in (old, in_4_6, rescaled))
    assert first[0].gpu_util_percent == 100 and first[0].throttle_reasons == 64
    assert others == [first, first]


@pytest.mark.parametrize(("value", "percent"), [(0.87, 87), (87, 87), (0, 0), (1, 100), (1.3, 100)])
def test_a_util_ratio_on_its_own_never_makes_a_full_gpu_idle(value, percent):
    assert gpus(series("DEV_GPU_UTIL_RATIO", value))[0].gpu_util_percent == percent


def test_two_gibibytes_are_no_sentinel():
    (gpu,) = gpus(series("DEV_FB_USED_BYTES", 2**31), series("DEV_FB_CAPACITY_BYTES", 2**31))
    assert (gpu.memory_used_mib, gpu.memory_total_mib) == (2048, 2048)


def test_empty_memory_in_bytes_shows_that_nobody_holds_a_gpu():
    assert names(gpus(series("DEV_FB_USED_BYTES", 2**20))[0]) == []


def test_a_rate_that_is_typed_as_a_counter_is_still_a_rate():
    (gpu,) = gpus(
        "# TYPE DCGM_FI_PROF_PCIE_TX_BYTES counter\n", series("PROF_PCIE_TX_BYTES_total", 5000)
    )
    assert gpu.pcie_tx_bytes_per_second == 5000


@pytest.mark.parametrize(
    "labels",
    [
        {"pod": "train"},
        {"pod_name": "train", "pod_namespace": "ml"},
        EXPORTER | {"exported_pod": "train", "exported_namespace": "ml"},
        EXPORTER | {"pod_name": "train", "pod_namespace": "ml"},
    ],
)
def test_every_spelling_of_the_pod(labels):
    (gpu,) = gpus(series("DEV_GPU_UTIL", 0, pod_uid="u1", **labels))
    assert gpu.holders == (Holder(kind="pod", name="train", namespace="ml", uid="u1"),)


@pytest.mark.parametrize(
    "labels",
    [
        EXPORTER,
        {"pod": "gpu-x7k2p", "container": "nvidia-dcgm-exporter"},
        {"pod": "gpu-metrics-x7k2p", "service": "gpu-metrics"},
    ],
)
def test_the_exporter_is_never_a_holder(labels):
    assert names(gpus(series("DEV_FB_USED", 0, **labels))[0]) == []


def test_an_exporter_of_any_name_is_known_by_the_pod_that_it_displaced():
    held, free = gpus(
        series("DEV_GPU_UTIL", 0, pod="watcher", exported_pod="train"),
        series("DEV_GPU_UTIL", 0, gpu=1, pod="watcher"),
    )
    assert (names(held), names(free)) == (["train"], [])


def test_a_slurm_job_is_a_holder():
    assert gpus(series("DEV_GPU_UTIL", 0, hpc_job=42))[0].holders == (
        Holder(kind="job", name="42"),
    )


def test_with_no_labels_at_all_only_empty_memory_shows_that_nobody_holds_a_gpu():
    page = gpus(
        series("DEV_FB_USED", 99),
        series("DEV_FB_USED", 100, gpu=1),
        series("DEV_GPU_UTIL", 0, gpu=2),
    )
    assert [names(gpu) for gpu in page] == [[], None, None]


def test_with_virtual_gpus_the_devices_own_value_stands():
    (gpu,) = gpus(
        series("DEV_GPU_UTIL", 20, pod="a", vgpu=0),
        series("DEV_GPU_UTIL", 55),
        series("DEV_GPU_UTIL", 30, pod="b", vgpu=1),
    )
    assert (gpu.gpu_util_percent, names(gpu)) == (55, ["a", "b"])


@pytest.mark.parametrize(
    "labels",
    [
        {"Hostname": "n7"},
        {"Hostname": None, "hostname": "n7"},
        {"Hostname": "nvidia-dcgm-exporter-drqwq", "kubernetes_node": "n7"},
        {"Hostname": None, "instance": "n7:9400"},
    ],
)
def test_every_spelling_of_the_node(labels):
    assert LineParser().parse(series("DEV_GPU_UTIL", 0, **labels)).series.node == "n7"


def test_a_broken_line_costs_no_other():
    dropped = Counter()
    (gpu,) = gpus(
        'DCGM_FI_DEV_GPU_TEMP{gpu="0\n', series("DEV_GPU_UTIL", 5, pod='a}"b'), dropped=dropped
    )
    assert (gpu.gpu_util_percent, names(gpu), dropped) == (5, ['a}"b'], {"lines": 1})


def test_dmon_cells_that_are_blank_or_shortened_are_missing():
    columns = dmon.parse_header("#Entity   GRACT   MMCLK   TOTEC   POWER")
    assert columns == [BY_ID[1001], None, BY_ID[156], BY_ID[155]]
    row = dmon.parse_row("GPU-I 3   N/A   1410   2593...   41.470", columns, Counter())
    assert row == ("GPU-I", 3, {"power_watts": 41.47})


@pytest.mark.parametrize("blank", ["[N/A]", "N/A", "[Not Supported]", "[Unknown Error]", ""])
def test_a_blank_nvidia_smi_cell_is_unknown_and_not_zero(blank):
    parser = smi.RowParser(["utilization.gpu [%]", "memory.used [MiB]"])
    gpu = parser.parse(["35 %", blank], Counter()).sample("GPU-0")
    assert (gpu.gpu_util_percent, gpu.memory_used_mib, gpu.lost) == (35, None, False)


@pytest.mark.parametrize("name", ["clocks_throttle_reasons.active", "clocks_event_reasons.active"])
def test_nvidia_smi_masks_flags_and_faults(name):
    parser = smi.RowParser([name, "remapped_rows.failure", "power.draw"])
    gpu = parser.parse(["0x0000000000000040", "Yes", "[GPU is lost]"], Counter()).sample("GPU-0")
    assert (gpu.throttle_reasons, gpu.counters.row_remap_failed, gpu.lost) == (0x40, True, True)
