"""Logs of nvidia-smi and dcgmi, and what editors, shells and spreadsheets do to files."""

import gzip
import re
import tracemalloc

import pytest

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.files import read_files
from tests.support.replay import column, refusal, replay, replay_text, stamp, write

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB], power.draw [W]\n"
ROWS = [
    f"{stamp(60 * minute + gpu / 100)}, {gpu}, {gpu * 80} %, {1144 + gpu} MiB, 27.{minute:02} W\n"
    for minute in range(31)
    for gpu in range(2)
]
BODY = "".join(ROWS)
CLEAN = HEADER + BODY
SEMICOLONS = re.sub(r"(\d)\.(\d)", r"\1,\2", CLEAN.replace(", ", ";"))

SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "a title": "GPU log, March\n\n" + CLEAN,
    "a title in Latin-1": "Température\n".encode("latin-1") + CLEAN.encode(),
    "repeated headers": "".join(HEADER + row for row in ROWS),
    "blank rows": CLEAN.replace("W\n", "W\n\n,,,,\n"),
    "semicolons and decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace(";114", ";1.14"),
    "tabs": CLEAN.replace(", ", "\t"),
    "quotes": "".join(
        f'"{row.replace(", ", chr(34) + "," + chr(34))}"\n' for row in CLEAN.splitlines()
    ),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in parts": gzip.compress(HEADER.encode()) + gzip.compress(BODY.encode()),
    "gzipped UTF-16": gzip.compress(CLEAN.encode("utf-16")),
    "no last line end": CLEAN.rstrip(),
    "newest first": HEADER + "".join(reversed(ROWS)),
    "sorted by GPU": HEADER + "".join(ROWS[::2] + ROWS[1::2]),
    "twice over": CLEAN + CLEAN,
    "ISO times": CLEAN.replace("2026/03/14 ", "2026-03-14T"),
    "a zone": re.sub(r" 08(:\S+),", r" 09\1+01:00,", CLEAN),
    "day first": CLEAN.replace("2026/03/14", "14.03.2026"),
    "month first": re.sub(r"2026/03/14 0(\S+),", r"3/14/2026 \1 AM,", CLEAN),
    "days as a spreadsheet counts them": HEADER
    + "".join(
        f"{46095 + (28_800 + n // 2 * 60) / 86_400:.10f}{r[23:]}" for n, r in enumerate(ROWS)
    ),
    "other headings": "Timestamp,Index,utilization_gpu,Memory Used (MiB),power.draw\n" + BODY,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return replay(write(tmp_path_factory.mktemp("clean"), CLEAN))


def test_the_clean_file(clean):
    assert column(clean, "verdict") == ["idle", "busy"]
    assert column(clean, "samples") == [31, 31]
    assert column(clean, "power_watts") == [27.3, 27.3]
    assert column(clean, "memory_used_mib") == [1144, 1145]


@pytest.mark.parametrize("how", SAVED)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, clean, how):
    assert replay(write(tmp_path, SAVED[how])) == clean


def test_columns_name_a_file_with_no_header(tmp_path, clean):
    path = write(tmp_path, "My log\n" + BODY)
    assert "--columns" in refusal(path)
    names = "timestamp,index,utilization.gpu,memory.used,power.draw"
    assert replay(path, "--columns", names) == clean
    assert "Did you mean utilization.gpu?" in refusal(path, "--columns", names.replace("z", "s"))
    assert "line 2: it has 5 cells for 2 columns" in refusal(path, "--columns", "index,memory.used")
    swapped = "timestamp,index,memory.used,utilization.gpu,power.draw"
    assert "is no value for" in refusal(path, "--columns", swapped)


@pytest.mark.parametrize("kept", [3, 12, 30, 39, 45, 47])
def test_a_last_line_that_is_cut_off_changes_nothing(tmp_path, clean, kept):
    row = ROWS[-2].replace("08:30", "08:31")
    report = replay(write(tmp_path, CLEAN + row[:kept]))
    assert column(report, "lines", "skipped") == [[64]]
    assert report | {"skipped": []} == clean


def test_a_round_that_is_cut_off_loses_no_gpu(tmp_path):
    assert column(replay(write(tmp_path, CLEAN[:-20])), "verdict") == ["idle", "busy"]


def test_gzip_that_is_cut_off_gives_what_it_has(tmp_path):
    report = replay(write(tmp_path, gzip.compress(CLEAN.encode())[:-30]))
    assert column(report, "verdict") == ["idle", "busy"]
    assert "cut off" in report["notes"][0]


def test_a_broken_row_is_reported_and_ends_no_holding(tmp_path, clean):
    broken = "Unable to determine the device handle for GPU0: Unknown Error\n"
    path = write(tmp_path, CLEAN.replace(ROWS[20], broken))
    report = replay(path)
    assert column(report, "kind", "findings") == column(clean, "kind", "findings")
    assert f"Skipped 1 row of {path} (line 22)" in replay_text(path)


def test_a_gpu_that_the_driver_calls_lost_is_critical(tmp_path):
    path = write(tmp_path, CLEAN + f"{stamp(1860)}, 1, [GPU is lost], [GPU is lost], [N/A]\n")
    assert column(replay(path), "health") == ["OK", "CRIT"]


def test_a_gpu_that_vanishes_while_the_others_report_is_critical(tmp_path):
    report = replay(write(tmp_path, HEADER + "".join(ROWS[:42] + ROWS[42::2])))
    assert column(report, "health") == ["OK", "CRIT"]


NOT_VANISHED = {
    "a logger for each GPU": ["".join(ROWS[1:42:2] + ROWS[::2])],
    "a later job with fewer GPUs": ["".join(ROWS[:20] + ROWS[42::2])],
    "the next job's file": ["".join(ROWS[:42]), "".join(ROWS[42::2])],
    "broken rows": ["".join(ROWS[:42]) + "".join(ROWS[42:]).replace("80 %", "8O %")],
}


@pytest.mark.parametrize("logs", NOT_VANISHED.values(), ids=NOT_VANISHED)
def test_a_gpu_that_was_only_left_out_of_a_log_is_not_critical(tmp_path, logs):
    texts = [HEADER.replace("index", "uuid") + re.sub(r", (\d),", r", GPU-\1,", t) for t in logs]
    report = replay(*(write(tmp_path, text, f"log{n}") for n, text in enumerate(texts)))
    assert "health" not in column(report, "kind", "findings")


def test_a_node_price_is_not_divided_among_the_gpus_that_happen_to_be_logged(tmp_path):
    prices = write(tmp_path, '[[node]]\nname = "recorded-host"\nusd_per_hour = 80', "prices.toml")
    config = write(tmp_path, f'prices.file = "{prices}"', "settings.toml")
    log = write(tmp_path, HEADER + "".join(ROWS[:42] + ROWS[42::2]))
    assert replay(log, "--config", config)["totals"]["idle_cost_usd"] is None


def test_unified_memory_is_judged_by_utilization(tmp_path):
    report = replay(write(tmp_path, re.sub(r"\d+ MiB", "[N/A]", CLEAN)))
    assert column(report, "verdict") == ["idle", "busy"]
    assert column(report, "memory_used_mib") == [None, None]


@pytest.mark.parametrize(
    "mangled", [CLEAN.replace("2026/03/14", "03/04/2026"), CLEAN.replace("2026/03/14 08:", "")]
)
def test_times_that_are_ambiguous_are_refused_with_the_flag_that_settles_it(tmp_path, mangled):
    path = write(tmp_path, mangled)
    assert re.search(r"line \d+: .*--interval", refusal(path))
    assert column(replay(path, "--interval", 60), "verdict") == ["idle", "busy"]


def unindexed(gpus, rounds, apart, without=()):
    return "timestamp, utilization.gpu\n" + "".join(
        f"{stamp(n + gpu * apart)}, {gpu * 10}\n"
        for n in range(rounds)
        for gpu in range(gpus)
        if (n, gpu) not in without
    )


@pytest.mark.parametrize("rounds", [2, 40])
@pytest.mark.parametrize(("gpus", "apart"), [(1, 0), (2, 0), (3, 0.001), (8, 0.02)])
def test_gpus_are_counted_from_the_bursts_of_rows(tmp_path, gpus, rounds, apart):
    report = replay(write(tmp_path, unindexed(gpus, rounds, apart)))
    assert column(report, "activity_ratio") == [gpu / 10 for gpu in range(gpus)]
    assert column(report, "samples") == [rounds] * gpus


def test_a_missing_row_shifts_no_later_round(tmp_path):
    report = replay(write(tmp_path, unindexed(4, 40, 0.001, without={(9, 1)})))
    assert column(report, "activity_ratio") == [0, 0.1, 0.2, 0.3]
    assert column(report, "count", "skipped") == [3]


def test_uneven_bursts_are_refused_with_the_flag_that_settles_it(tmp_path):
    uneven = unindexed(4, 40, 0.001, without={(n, 0) for n in range(0, 40, 2)})
    assert "--gpus" in refusal(write(tmp_path, uneven))
    path = write(tmp_path, "utilization.gpu\n0\n90\n" * 10)
    assert "--gpus" in refusal(path, "--interval", 1)
    assert column(replay(path, "--interval", 1, "--gpus", 2), "activity_ratio") == [0, 0.9]


def test_several_logs_are_several_nodes_unless_their_uuids_are_the_same(tmp_path):
    report = replay(write(tmp_path, CLEAN, "a.csv"), write(tmp_path, CLEAN, "b.csv"))
    assert column(report, "node") == ["a", "a", "b", "b"]
    header, rows = HEADER.replace("index", "uuid"), [r.replace(", ", ", GPU-", 1) for r in ROWS]
    later = write(tmp_path, header + "".join(rows[30:]), "gpu.csv")
    earlier = write(tmp_path, header + "".join(rows[:30]), "old.csv")
    assert column(replay(later, earlier), "samples") == [31, 31]


DMON = "#Entity  GRACT  SMACT  POWER\nID                     W\n"


def test_dmon_rows_that_are_broken_are_skipped_and_still_take_their_time(tmp_path):
    rows = ["GPU 0  0.900  0.800  70.000\n", "GPU 1  0.000  0.000  20.000\n"] * 10
    rows[4], rows[7] = "GPU 0  0.9000.800  70.000\n", "GPU 1  0.000         20.000\n"
    path = write(tmp_path, DMON + "".join(rows[:10]) + DMON + "".join(rows[10:]))
    assert "line 5" in refusal(path) and "--interval" in refusal(path)
    report = replay(path, "--interval", 1)
    assert (column(report, "activity_ratio"), report["span_seconds"]) == ([0.9, 0], 9)
    assert [(rows["count"], rows["lines"]) for rows in report["skipped"]] == [(2, [7, 10])]


def test_dmon_instances_need_a_certain_parent(tmp_path):
    rows = "GPU 0  N/A  N/A  70.000\nGPU-I 3  0.500  0.400  N/A\nGPU-I 4  0.000  0.000  N/A\n"
    assert column(replay(write(tmp_path, DMON + rows)), "instance") == [3, 4]
    report = replay(write(tmp_path, DMON + rows + "GPU 1  N/A  N/A  70.000\n"))
    assert (column(report, "instance"), column(report, "count", "skipped")) == ([None, None], [2])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (HEADER, "no readings"),
        (DMON, "no readings"),
        ("Dear all,\nthe GPUs are fine.\n", "format is unknown"),
        (bytes(range(128, 256)) * 50, "format is unknown"),
        ("| NVIDIA-SMI 580.105.08   Driver Version |\n", "--query-gpu"),
        ("# HELP up Whether it is.\nup 1\n", "no readings"),
        (b"PK\x03\x04....", "save it as CSV"),
        (b"\x1f\x8b" + b"\xff" * 50, "gzip data is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_gets_one_line(tmp_path, content, cause):
    path = write(tmp_path, content)
    assert str(path) in refusal(path) and cause in refusal(path)


def test_a_path_that_is_no_file_gets_one_line(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent")
    assert "Name the files in it" in refusal(tmp_path)


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "long.gz"
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write("timestamp, utilization.gpu, index, remark\n")
        file.writelines(f"{stamp(n)}, 5, 0, {'x' * 10_000}\n" for n in range(4000, 0, -1))
    tracemalloc.start()
    try:
        times = [delivery.message.at_ms for delivery in read_files([str(path)], ReadContext())]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(times) == 4000 and times == sorted(times)
    assert peak_bytes < 40e6 / 4
