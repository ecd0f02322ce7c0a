"""Situations that have misled GPU monitors, each from a file to the report of `replay`."""

import json

import pytest

from gpuwarden_schemas import Holder, JobOutcome, Tick, Workload, encode
from tests.recordings.test_exporter_files import as_range_answer, as_text
from tests.support.messages import MINUTE_MS, START_MS, facts, gpu, pod, sample
from tests.support.replay import column, holder_names, replay, stamp, write

A100, H100 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"
JOB = Holder(kind="job", name="5", namespace="lab")
TRAINING = {"tensor_ratio": 0.5, "dram_ratio": 0.3, "power_watts": 600, "model": H100}
SPINNING = {"tensor_ratio": 0, "dram_ratio": 0, "power_watts": 120, "model": H100}


@pytest.fixture(params=[as_text, as_range_answer])
def of_series(request, tmp_path):
    """Replay 40 minutes of a function that gives labels and readings for each minute."""

    def run(devices):
        def scene(minute):
            return ((n, v, labels) for labels, held in devices(minute) for n, v in held.items())

        return replay(write(tmp_path, request.param(scene)), "--price", 3)

    return run


def of_messages(folder, messages, *flags):
    return replay(write(folder, b"\n".join(map(encode, messages))), *flags)


def each_minute(minute, gpus, node="n1"):
    at_ms = START_MS + minute * MINUTE_MS
    return sample(at_ms, gpus, node, interval_ms=MINUTE_MS, lists_all_gpus=True)


def pages(report):
    return column(report["backtest"], "severity", "pages")


def wasted_hours(report, cause):
    return report["totals"]["waste_by_cause"][cause]["gpu_hours"]


def noted(report, words):
    return any(words in note for note in report["notes"])


@pytest.mark.parametrize(("watts", "limit", "idle"), [(330, 350, False), (600, 160, True)])
def test_working_power_outweighs_a_util_of_zero_unless_it_is_impossible(
    of_series, watts, limit, idle
):
    held = {"DEV_GPU_UTIL": 0, "DEV_POWER_USAGE": watts, "DEV_POWER_MGMT_LIMIT": limit}
    report = of_series(lambda _: [({"pod": "fit", "modelName": "GeForce"}, held)])
    assert (report["totals"]["idle_gpu_hours"] > 0) == idle


@pytest.mark.parametrize(
    ("pipes", "verdict"), [({}, "stalled"), ({"PROF_PIPE_FP32_ACTIVE": 0.1}, "busy")]
)
def test_default_metrics_find_a_hang_and_arithmetic_is_never_one(of_series, pipes, verdict):
    held = {"PROF_GR_ENGINE_ACTIVE": 1, "PROF_PIPE_TENSOR_ACTIVE": 0, "PROF_DRAM_ACTIVE": 0}
    held |= {"DEV_POWER_USAGE": 75} | pipes
    report = of_series(lambda _: [({"pod": "fit", "modelName": A100}, held)])
    assert column(report, "verdict") == [verdict]
    assert wasted_hours(report, "stalled") == pytest.approx(0 if pipes else 25 / 60, abs=0.02)
    assert noted(report, "can look stalled") and not noted(report, "hung job cannot be found")


def test_brief_pods_that_never_work_are_waste_and_page_nobody(of_series):
    def devices(minute):
        return [({"pod": f"try-{minute // 12}"}, {"DEV_GPU_UTIL": 90 * (minute >= 36)})]

    report = of_series(devices)
    assert wasted_hours(report, "never_used") == pytest.approx(0.6, abs=0.02)
    assert pages(report) == []


def test_sharers_that_are_named_in_turn_hold_one_idle_gpu(of_series):
    report = of_series(lambda minute: [({"pod": "abc"[minute % 3]}, {"DEV_GPU_UTIL": 0})])
    assert (column(report, "verdict"), sorted(*holder_names(report))) == (["idle"], list("abc"))
    assert 0.3 < report["totals"]["idle_gpu_hours"] < 0.42


def test_heat_is_judged_by_the_model_where_the_data_has_no_limit(of_series):
    heat = enumerate([(H100, 93), ("NVIDIA L40S", 91), (H100, 81)])
    devices = [({"gpu": n, "modelName": model}, {"DEV_GPU_TEMP": c}) for n, (model, c) in heat]
    assert column(of_series(lambda _: devices), "health") == ["HOT", "HOT", "OK"]


def test_a_working_mig_instance_with_no_label_or_memory_is_busy(of_series):
    working = {"PROF_GR_ENGINE_ACTIVE": 0.7}
    mig = {"GPU_I_ID": 2, "GPU_I_PROFILE": "3g.40gb", "modelName": A100}
    report = of_series(lambda _: [(mig, working), ({"gpu": 1, "pod": "fit"}, working)])
    assert column(report, "verdict") == ["busy", "busy"]


def test_memory_that_nothing_explains_is_a_guess_that_pages_nobody(of_series, tmp_path):
    rows = "".join(f"{stamp(60 * minute)}, 0 %, 700 MiB\n" for minute in range(60))
    desktop = write(tmp_path, "timestamp, utilization.gpu, memory.used\n" + rows, "desktop.csv")
    held = {"DEV_GPU_UTIL": 0, "DEV_FB_USED": 900}
    for report in (replay(desktop), of_series(lambda _: [({}, held)])):
        assert noted(report, "only a guess") and pages(report) == []
    assert not noted(of_series(lambda _: [({"pod": "hog"}, held)]), "only a guess")


def test_a_finished_pod_that_is_still_listed_is_not_idle(tmp_path):
    fit, job = pod("fit-1"), Workload(kind="Job", name="fit", namespace="ml")
    ended = {"ended_at_ms": START_MS + 10 * MINUTE_MS, "result": "succeeded"}
    messages = [each_minute(minute, [gpu(0.9 * (minute < 10), fit)]) for minute in range(60)]
    messages.append(JobOutcome(cluster="default", node="n1", holder=fit, workload=job, **ended))
    report = of_messages(tmp_path, messages)
    assert (report["totals"]["idle_gpu_hours"], pages(report)) == (0, [])


def test_a_node_that_returns_with_fewer_other_gpus_is_healthy(tmp_path):
    messages = []
    for minute in (*range(10), *range(20, 40)):
        count = 8 if minute < 10 else 4
        at_ms = START_MS + minute * MINUTE_MS
        messages.append(facts(at_ms=at_ms, price_usd_per_hour=count, physical_gpus=count))
        gpus = [gpu(0.9, JOB, index=n, uuid=f"GPU-{count}-{n}") for n in range(count)]
        messages.append(each_minute(minute, gpus))
    report = of_messages(tmp_path, messages)
    assert (report["totals"]["devices"], report["totals"]["cost_usd_per_hour"]) == (4, 4)
    assert "health" not in column(report, "kind", "findings")


def test_a_first_sample_from_a_fast_clock_hides_nothing(tmp_path):
    lines = []
    for step in range(180):
        now_ms = START_MS + step * 10_000
        gpus = [gpu(0.9, JOB, xids=(79,) * (step == 100))]
        taken = sample(now_ms + 480 * MINUTE_MS * (step == 0), gpus, sent_at_ms=now_ms)
        for message in (Tick(at_ms=now_ms), taken):
            lines.append(json.dumps({"ts": now_ms, "payload": encode(message).decode()}))
    report = replay(write(tmp_path, "\n".join(lines)))
    assert pages(report) == ["critical"]
    assert "node_silent" not in column(report, "kind", "findings")
    assert report["totals"]["held_gpu_hours"] == pytest.approx(0.5, abs=0.02)


def test_one_fault_that_hangs_a_job_is_one_page_and_one_incident(tmp_path):
    messages = []
    for minute in range(80):
        for node in ("n0", "n1"):
            load = TRAINING if minute < 20 else SPINNING
            gpus = [gpu(1.0, JOB, index=n, uuid=f"GPU-{node}-{n}", **load) for n in range(8)]
            if node == "n1" and minute >= 20:
                gpus[5] = gpu(None, JOB, index=5, uuid="GPU-n1-5", lost=True, memory_used_mib=None)
            messages.append(each_minute(minute, gpus, node))
    report = of_messages(tmp_path, messages, "--price", 3)
    assert pages(report) == ["critical"]
    assert column(report, "node", "incidents") == ["n1"]
    assert 15 <= wasted_hours(report, "hardware") <= 16
    [incident] = report["incidents"]
    assert (incident["gpus"], incident["cost_usd_per_hour"]) == (16, 48)
    assert 45 <= incident["cost_usd"] <= 48


@pytest.mark.parametrize(
    ("failing", "sound", "health"),
    [
        ({"DEV_CLOCK_THROTTLE_REASONS": 0x88}, {"DEV_CLOCK_THROTTLE_REASONS": 0x4}, "WARN"),
        ({"DEV_RETIRED_SBE": 64, "DEV_RETIRED_PENDING": 1}, {"DEV_RETIRED_SBE": 2}, "CRIT"),
    ],
)
def test_a_power_brake_or_many_retired_pages_are_faults(of_series, failing, sound, health):
    devices = [({"gpu": n}, {"DEV_GPU_UTIL": 95} | each) for n, each in enumerate((failing, sound))]
    assert column(of_series(lambda _: devices), "health") == [health, "OK"]


@pytest.mark.parametrize("failing", ["90, 55, Reset", ", ".join(["[Unknown Error]"] * 3)])
def test_a_gpu_that_asks_for_a_reset_or_answers_only_errors_is_critical(tmp_path, failing):
    lines = ["timestamp, index, utilization.gpu, temperature.gpu, gpu_recovery_action"]
    for minute in range(15):
        lines.append(f"{stamp(60 * minute)}, 0, {failing if minute > 5 else '90, 55, None'}")
        lines.append(f"{stamp(60 * minute)}, 1, 90, 55, None")
    assert column(replay(write(tmp_path, "\n".join(lines) + "\n")), "health") == ["CRIT", "OK"]
