"""Whatever comes in, what goes out is within the schemas, or is refused in one line."""

import json
from collections import Counter
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuwarden_agent.formats import dmon, smi
from gpuwarden_agent.formats.exporter import LineParser, read_page
from gpuwarden_agent.formats.fields import BY_NAME, FIELDS
from gpuwarden_agent.formats.samples import gpu_sample
from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.files import read_files
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import TELEMETRY, encode
from tests.support.messages import gpu, sample
from tests.support.replay import START, labels, series, stamp, write

fuzz = settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
numbers = st.one_of(
    st.floats().map(repr),
    st.integers(-5, 2**64).map(str),
    st.floats(0, 3).map(repr),
    st.sampled_from(["N/A", "[N/A]", "0x40", "0x" + "f" * 400, "1e999", "Yes", "²", "9" * 5000]),
)
words = st.one_of(st.text(max_size=8), numbers, st.just("x" * 600))
label_names = st.sampled_from(
    "gpu UUID modelName GPU_I_ID GPU_I_PROFILE device pod pod_uid exported_pod hpc_job".split()  # noqa: SIM905
)
SEEDS = [
    "".join(series("DEV_GPU_UTIL", 5, START + n, gpu=n % 2, pod="p") for n in range(4)),
    series("DEV_FB_USED", 5, GPU_I_ID=1) * 3,
    "timestamp, uuid, memory.used\n" + "".join(f"{stamp(n)}, GPU-0, 5 MiB\n" for n in range(4)),
    "timestamp;power.draw\n" + "".join(f"{stamp(n // 2)};5,5\n" for n in range(8)),
    "#Entity GRACT TOTEC\nID mJ\nGPU 0 0.5 7\nGPU-I 1 0.5 7\nGPU 0 0.5 8\n",
    json.dumps(
        {"result": [{"metric": labels(__name__="DCGM_FI_DEV_GPU_UTIL"), "values": [[1, "5"]]}]}
    ),
    encode(sample(START * 1000, [gpu(0.5)])).decode() + "\n",
]


def assert_valid(message):
    assert TELEMETRY.decode(encode(message)) == message


@fuzz
@given(
    st.lists(st.tuples(st.sampled_from([*BY_NAME]), numbers, st.dictionaries(label_names, words)))
)
def test_exporter_pages(lines):
    page = "".join(series(name.removeprefix("DCGM_FI_"), v, **more) for name, v, more in lines)
    assert_valid(sample(0, read_page(page, LineParser(), Counter()).gpus()))


def test_a_page_past_every_limit():
    page = [series("DEV_GPU_UTIL", 1, gpu=n) for n in range(200)]
    page += [series("DEV_FB_USED", 1, GPU_I_ID=n) for n in range(40)]
    page += [series("DEV_GPU_UTIL", 1, gpu=1, pod=f"p{n}") for n in range(300)]
    assert_valid(sample(0, read_page("".join(page), LineParser(), Counter()).gpus()))


@fuzz
@given(st.dictionaries(st.sampled_from([*smi.COLUMNS, *smi.IDENTITY_COLUMNS]), words, max_size=4))
def test_nvidia_smi_rows(cells):
    try:
        row = smi.RowParser([*cells]).parse([*cells.values()], Counter())
    except ValueError as error:
        assert "is no value for" in str(error)
    else:
        assert_valid(sample(0, [row.sample("GPU-0")]))


@fuzz
@given(st.dictionaries(st.sampled_from(FIELDS), numbers, min_size=1, max_size=4))
def test_dmon_rows(cells):
    try:
        row = dmon.parse_row(f"GPU 0 {' '.join(cells.values())}", [*cells], Counter())
    except ValueError as error:
        assert "is not a number" in str(error)
    else:
        assert_valid(sample(0, [gpu_sample("GPU-0", row.readings)]))


@fuzz
@given(st.lists(st.floats() | st.floats(0, 1), min_size=1), st.sampled_from(FIELDS))
def test_the_quick_way_to_store_a_column_agrees_with_the_careful_one(values, field):
    quick, careful = ([{} for _ in values] for _ in range(2))
    field.store_each(values, quick, Counter())
    for value, row in zip(values, careful, strict=True):
        field.store(value, row, Counter())
    assert quick == careful


edits = st.tuples(st.floats(0, 1), st.integers(0, 12), words | st.sampled_from([*'{}[]",;\n ']))


@settings(fuzz, max_examples=600)
@given(st.sampled_from(SEEDS), st.lists(edits, max_size=3), st.sampled_from([None, 1000]))
def test_damaged_files(tmp_path, text, damage, interval_ms):
    for share, removed, inserted in damage:
        place = int(share * len(text))
        text = text[:place] + inserted + text[place + removed :]
    with suppress(UserError):
        for message, _ in read_files(
            [str(write(tmp_path, text))], ReadContext(interval_ms=interval_ms)
        ):
            assert_valid(message)
