"""The readings that health rules use, in each spelling of each format."""

from collections import Counter

import pytest

from gpuwarden_agent.formats import dmon
from gpuwarden_agent.formats.exporter import LineParser, read_page
from gpuwarden_agent.formats.samples import gpu_sample, mig_sample
from gpuwarden_agent.formats.smi import RowParser
from tests.support.replay import series

SENSORS = "utilization.gpu, memory.used, temperature.gpu, power.draw"


def csv(header, row):
    return RowParser(header.split(",")).parse(row.split(","), Counter()).sample("gpu-0")


def page(**values):
    text = "".join(series(name, value) for name, value in values.items())
    return read_page(text, LineParser(), Counter()).gpus()[0]


def table(header, row):
    parsed = dmon.parse_row(f"GPU 0 {row}", dmon.parse_header(f"#Entity {header}"), Counter())
    return gpu_sample("gpu-0", parsed.readings)


@pytest.mark.parametrize(
    ("value", "word", "action"),
    [
        (0, "None", "none"),
        (1, "Reset", "reset"),
        (2, "Reboot", "reboot"),
        (3, "Drain P2P", "drain_p2p"),
        (4, "Drain and Reset", "drain_and_reset"),
        (6, "Bus Reset", "reset"),
        (7, "system reboot", "reboot"),
        (99, "Something New", ""),
        (2147483634, "[N/A]", ""),
    ],
)
def test_the_recovery_action(value, word, action):
    logged = csv("gpu_recovery_action, utilization.gpu", f"{word}, 5 %")

    assert (logged.recovery_action, logged.gpu_util_percent) == (action, 5)
    assert page(DEV_GET_GPU_RECOVERY_ACTION=value).recovery_action == action
    assert page(DEV_GPU_RECOVERY_ACTION=value).recovery_action == action
    assert table("GPURECOV", value).recovery_action == action


def test_retired_pages():
    short = "retired_pages.sbe, retired_pages.dbe, retired_pages.pending"
    long = "retired_pages.single_bit_ecc.count,retired_pages.double_bit.count,retired_pages.pending"
    for gpu in (
        csv(short, "60, 5, Yes"),
        csv(long, "60, 5, Yes"),
        table("RPSBE RPDBE RPPEN", "60 5 1"),
        page(DEV_RETIRED_SBE=60, DEV_RETIRED_DBE=5, DEV_RETIRED_PENDING=2),
        page(
            DEV_PAGE_RETIRED_SBE_TOTAL=60, DEV_PAGE_RETIRED_DBE_TOTAL=5, DEV_PAGE_RETIRED_PENDING=1
        ),
    ):
        counters = gpu.counters
        assert (counters.pages_retired_corrected, counters.pages_retired_uncorrected) == (60, 5)
        assert counters.page_retirement_pending is True


def test_links_and_clocks():
    links = "pcie.link.width.current, pcie.link.width.max"
    for gpu in (
        csv(f"{links}, clocks.current.sm [MHz], clocks.max.sm [MHz]", "8, 16, 345 MHz, 1980 MHz"),
        csv(f"{links}, clocks.gr, clocks.max.gr", "8, 16, 345, 1980"),
        table("PCILW PCIMW SMCLK SMMAX", "8 16 345 1980"),
    ):
        assert (gpu.pcie_link_width, gpu.pcie_link_width_max) == (8, 16)
        assert (gpu.sm_clock_mhz, gpu.sm_clock_max_mhz) == (345, 1980)
    assert csv(links, "0, 63").pcie_link_width is None


def test_pipes_and_old_pcie_rates():
    for gpu in (
        table("FP32A FP16A INTAC", "0.1 0.2 0.3"),
        page(PROF_FP32_UTIL_RATIO=0.1, PROF_FP16_UTIL_RATIO=0.2, PROF_INT_UTIL_RATIO=0.3),
    ):
        assert (gpu.fp32_ratio, gpu.fp16_ratio, gpu.integer_ratio) == (0.1, 0.2, 0.3)
    old = page(DEV_PCIE_RX_THROUGHPUT=2048, DEV_GPU_UTIL_RATIO=40)
    assert (old.pcie_rx_bytes_per_second, old.gpu_util_percent) == (2**21, 40)


@pytest.mark.parametrize("prefix", ["clocks_event_reasons", "clocks_throttle_reasons"])
def test_separate_clock_reasons_become_one_mask(prefix):
    names = ("sw_power_cap", "hw_slowdown", "hw_power_brake_slowdown")
    header = ",".join(f"{prefix}.{name}" for name in names)

    assert csv(header, "Not Active, Active, Active").throttle_reasons == 0x88
    assert csv(header, "Not Active, Not Active, [N/A]").throttle_reasons == 0
    assert csv(header, "[N/A], [N/A], [N/A]").throttle_reasons is None
    assert csv(f"{prefix}.active, {header}", "0x0C, Active, Active, [N/A]").throttle_reasons == 12


def test_the_slowdown_temperature_is_read_or_follows_from_the_margin():
    margin = "temperature.gpu, temperature.gpu.tlimit"

    assert page(DEV_GPU_TEMP_SLOWDOWN_CELSIUS=89).slowdown_celsius == 89
    assert page(DEV_GPU_TEMP=30, DEV_GPU_TEMP_LIMIT=57).slowdown_celsius == 89
    assert csv(margin, "90, -3").slowdown_celsius == 89
    assert [csv(margin, row).slowdown_celsius for row in ("80, 0", "40, 87")] == [None, None]


@pytest.mark.parametrize(
    ("row", "unresponsive"),
    [
        ("[Unknown Error], [Unknown Error], [Unknown Error], [Unknown Error]", True),
        ("[unknown error], [N/A], [N/A], [N/A]", True),
        ("[N/A], 20000 MiB, ERR!, ERR!", True),
        ("0 %, 20000 MiB, ERR!, ERR!", True),
        ("90 %, 20000 MiB, ERR!, ERR!", False),
        ("[Timeout], [Timeout], [Timeout], [Timeout]", True),
        ("90 %, 20000 MiB, 60, [Unknown Error]", False),
        ("[N/A], [Not Supported], [Insufficient Permissions], [N/A]", False),
    ],
)
def test_errors_are_not_the_same_as_unsupported_readings(row, unresponsive):
    gpu = csv(SENSORS, row)
    assert (gpu.unresponsive, gpu.lost) == (unresponsive, False)


def test_a_gpu_that_requires_a_reset_says_so():
    gpu = csv(SENSORS, ",".join(["[GPU requires reset]"] * 4))
    assert (gpu.unresponsive, gpu.lost, gpu.recovery_action) == (True, True, "reset")


def test_a_blank_row_of_dmon_is_unresponsive_unless_the_gpu_may_lack_every_field():
    assert table("TMPTR GPUTL", "N/A N/A").unresponsive
    assert not table("GRACT SMACT", "N/A N/A").unresponsive


def test_a_zero_that_mig_cannot_measure_is_missing():
    assert mig_sample(1, {"gpu_util_percent": 0, "engine_ratio": 0}).gpu_util_percent is None
    assert csv("mig.mode.current, utilization.gpu", "Enabled, 0 %").gpu_util_percent is None


@pytest.mark.parametrize(
    "header",
    [
        "gpu_id, gpu_utilization, memory_used, gpu_temperature, power_usage",
        "GPU Index, GPU Util (%), Mem Used (MiB), Temp (C), Power (W)",
        "idx, util_pct, vram_used_mb, temp_c, power_draw_w",
    ],
)
def test_headings_of_somebodys_own(header):
    gpu = csv(header, "3, 40, 1070, 61, 70.5")

    assert (gpu.index, gpu.gpu_util_percent, gpu.memory_used_mib) == (3, 40, 1070)
    assert (gpu.temperature_celsius, gpu.power_watts) == (61, 70.5)


def test_a_heading_that_may_mean_something_else_is_not_read():
    doubtful = "id, usage, cpu_util, gpu_load, mem_util, mem_used (%), memory_used (GB), power (mW)"

    assert not RowParser(doubtful.split(",")).readings
    assert csv("utilization.gpu, utilization", "5, 90").gpu_util_percent == 5
    assert csv("gpu_util", "0.9").gpu_util_percent is None
    assert csv("utilization.gpu, power", "5, on").gpu_util_percent == 5


@pytest.mark.parametrize(
    ("util", "sensors", "unresponsive"),
    [(0, [1], True), (90, [1], False), (0, [0, 1], False), (0, [], False)],
)
def test_an_exporters_gpu_that_lacks_its_siblings_sensors_and_does_nothing(
    util, sensors, unresponsive
):
    def line(name, value, index):
        return series(name, value, gpu=str(index), UUID=f"GPU-{index}")

    text = line("DEV_GPU_UTIL", util, 0) + line("DEV_GPU_UTIL", 0, 1)
    text += "".join(line(n, 60, i) for i in sensors for n in ("DEV_GPU_TEMP", "DEV_POWER_USAGE"))
    gpus = read_page(text, LineParser(), Counter()).gpus()
    assert [gpu.unresponsive for gpu in gpus] == [unresponsive, False]
