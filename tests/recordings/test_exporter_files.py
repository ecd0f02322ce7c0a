"""Series over time, in each way that they are saved."""

import json

import pytest

from tests.support.replay import (
    START,
    column,
    holder_names,
    labels,
    refusal,
    replay,
    replay_text,
    series,
    write,
)

MINUTES = range(41)


def hog_and_trainer(minute):
    for gpu, pod, util in ((0, "hog", 0), (1, "train", 80)):
        yield "DEV_GPU_UTIL", util, {"gpu": gpu, "pod": pod}
        yield "DEV_FB_USED", 1144, {"gpu": gpu, "pod": pod}


def points(scene):
    return [(START + 60 * minute, *point) for minute in MINUTES for point in scene(minute)]


def as_text(scene):
    return "".join(series(name, v, at * 1000, **more) for at, name, v, more in points(scene))


def as_openmetrics(scene, zero=0):
    by_metric = sorted(points(scene), key=lambda point: (point[1], str(point[3])))
    return "".join(series(n, v, at - zero, **more) for at, n, v, more in by_metric) + "# EOF\n"


def as_pages(scene):
    pages = ("".join(series(n, v, **more) for n, v, more in scene(minute)) for minute in MINUTES)
    return "# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).\n".join(pages)


def as_range_answer(scene, only="", indent=None):
    found = {}
    for at, name, value, more in points(scene):
        if only in name:
            metric = {"__name__": f"DCGM_FI_{name}"} | labels(**more)
            entry = found.setdefault(str(metric), {"metric": metric, "values": []})
            entry["values"].append([at, str(value)])
    data = {"resultType": "matrix", "result": list(found.values())}
    return json.dumps({"status": "success", "data": data}, indent=indent)


def test_text_with_timestamps_finds_the_hog_and_its_cost(tmp_path):
    report = replay(write(tmp_path, as_text(hog_and_trainer)), "--price", 0.526)
    assert column(report, "verdict") == ["idle", "busy"]
    assert column(report, "opened_at", "findings")[0] == "2026-03-14T08:15:00Z"
    assert column(report, "severity", "findings") == ["warning", "warning"]
    totals = report["totals"]
    assert (totals["idle_ratio"], totals["cost_usd_per_hour"]) == (0.5, 1.052)
    assert totals["idle_cost_usd"] == pytest.approx(25 / 60 * 0.526, abs=0.01)


@pytest.mark.parametrize("form", [as_openmetrics, as_range_answer])
def test_forms_that_are_grouped_by_metric_give_the_same_report(tmp_path, form):
    expected = replay(write(tmp_path, as_text(hog_and_trainer)))
    assert replay(write(tmp_path, form(hog_and_trainer))) == expected


def test_a_file_for_each_metric_gives_the_same_report(tmp_path):
    expected = replay(write(tmp_path, as_text(hog_and_trainer)))
    paths = [write(tmp_path, as_range_answer(hog_and_trainer, m, 1), m) for m in ("UTIL", "USED")]
    assert replay(*paths) == expected


def test_an_answer_longer_than_any_buffer_is_read_to_its_end(tmp_path):
    def fleet(minute):
        for gpu in range(400):
            yield "DEV_GPU_UTIL", 50, {"gpu": gpu, "Hostname": f"n{gpu // 8}"}

    answer = as_range_answer(fleet)
    assert len(answer) > 300_000
    assert column(replay(write(tmp_path, answer)), "samples") == [41] * 400


def test_pages_without_timestamps_need_the_interval(tmp_path):
    path = write(tmp_path, as_pages(lambda minute: [("DEV_GPU_UTIL", minute, {})]))
    assert "line 3" in refusal(path) and "--interval" in refusal(path)
    counted_from_zero = replay(write(tmp_path, as_openmetrics(hog_and_trainer, START), "om"))
    assert replay(write(tmp_path, as_pages(hog_and_trainer)), "--interval", 60) == counted_from_zero


def test_a_file_for_each_scrape_is_one_series(tmp_path):
    paths = [write(tmp_path, series("DEV_GPU_UTIL", n), f"{n}.prom") for n in range(5)]
    assert column(replay(*paths, "--interval", 30), "samples") == [5]


def test_labels_that_vanish_for_one_scrape_end_nothing(tmp_path):
    def flickering(minute):
        for name, value, more in hog_and_trainer(minute):
            yield name, value, {"gpu": more["gpu"]} if minute in (10, 25) else more

    steady = replay(write(tmp_path, as_text(hog_and_trainer)))
    report = replay(write(tmp_path, as_text(flickering)))
    assert (report["findings"], report["waste"]) == (steady["findings"], steady["waste"])


@pytest.mark.parametrize(("memory", "heir"), [(None, []), (0, []), (450, ["unknown"])])
def test_the_last_pod_of_a_node_is_not_blamed_after_it_ends(tmp_path, memory, heir):
    def ending(minute):
        more = {"pod": "job"} if minute < 5 else {}
        yield "DEV_GPU_UTIL", 90 if more else 0, more
        if memory is not None:
            yield "DEV_FB_USED", 9000 if more else memory, more

    report = replay(write(tmp_path, as_text(ending)))
    assert holder_names(report) == [heir]
    (job,) = (row for row in report["waste"]["by_workload"] if row["name"] == "Pod ml/job")
    assert job["idle_gpu_hours"] == 0 and job["held_gpu_hours"] <= 7 / 60 + 1e-6


@pytest.mark.parametrize(("form", "flags"), [(as_range_answer, ()), (as_pages, ("--interval", 60))])
def test_a_new_pod_on_the_same_uuid_is_one_device_with_a_new_holder(tmp_path, form, flags):
    def churn(minute):
        yield "DEV_GPU_UTIL", 0, {"pod": f"try{minute // 10}"}

    report = replay(write(tmp_path, form(churn)), *flags)
    assert (holder_names(report), column(report, "samples")) == ([["try4"]], [41])
    assert report["findings"] == []


@pytest.mark.parametrize(("form", "flags"), [(as_text, ()), (as_pages, ("--interval", 60))])
def test_time_sliced_pods_are_one_device_at_one_cost(tmp_path, form, flags):
    def sliced(minute):
        return [("DEV_GPU_UTIL", 3, {"pod": pod}) for pod in "abc"]

    report = replay(write(tmp_path, form(sliced)), "--price", 3, *flags)
    assert (holder_names(report), column(report, "activity_ratio")) == ([["a", "b", "c"]], [0.03])
    assert report["totals"]["cost_usd_per_hour"] == 3
    costs = column(report["waste"], "cost_usd", "by_workload")
    assert costs == pytest.approx([40 / 60] * 3, abs=0.001)


def test_a_gpu_that_vanishes_with_its_pod_is_not_lost(tmp_path):
    def only_allocated(minute):
        return [("DEV_GPU_UTIL", 70, {"gpu": n, "pod": f"p{n}"}) for n in range(1 + (minute < 9))]

    report = replay(write(tmp_path, as_text(only_allocated)))
    assert (column(report, "health"), report["findings"]) == (["OK"], [])


def test_an_xid_that_was_there_from_the_start_pages_nobody(tmp_path):
    report = replay(write(tmp_path, as_text(lambda minute: [("DEV_XID_ERRORS", 79, {})])))
    assert column(report, "severity", "findings") == ["notice"]
    assert report["backtest"]["pages"] == []


def test_an_outage_at_the_start_is_not_taken_for_the_interval(tmp_path):
    times = [START - 7200, *range(START, START + 600, 30)]
    path = write(tmp_path, "".join(series("DEV_GPU_UTIL", 0, at, pod="p") for at in times))
    assert replay(path)["totals"]["held_gpu_hours"] == pytest.approx(10 / 60, abs=0.02)


def test_two_jobs_that_scrape_one_exporter_count_its_time_once(tmp_path):
    def text(offset):
        return "".join(
            series("DEV_GPU_UTIL", 0, START + 30 * n + offset, pod="p") for n in range(61)
        )

    report = replay(write(tmp_path, text(0) + text(1)))
    assert column(report, "verdict") == ["idle"]
    assert report["totals"]["held_gpu_hours"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("lost", [2, 5, 14, 18, 60])
def test_a_last_line_that_is_cut_off_is_skipped(tmp_path, lost):
    report = replay(write(tmp_path, as_text(hog_and_trainer)[:-lost]))
    assert (report["started_at"], column(report, "samples")) == ("2026-03-14T08:00:00Z", [41, 41])
    assert column(report, "verdict") == ["idle", "busy"]
    assert column(report, "lines", "skipped") == [[164]]


def test_an_answer_that_is_cut_off_keeps_its_whole_series(tmp_path):
    report = replay(write(tmp_path, as_range_answer(hog_and_trainer)[:-40]))
    assert column(report, "verdict") == ["idle", "busy"]
    assert column(report, "reason", "skipped") == ["it is cut off"]


def test_impossible_values_are_reported(tmp_path):
    path = write(tmp_path, as_text(lambda m: [("DEV_GPU_UTIL", 200000 if m == 30 else 0, {})]))
    report = replay(path)
    assert column(report, "verdict") == ["idle"]
    assert report["dropped_values"] == {"gpu_util_percent": 1}
    assert "Dropped impossible values: 1 of gpu_util_percent." in replay_text(path)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ('{"status":"error","errorType":"bad_data","error":"parse error"}', "parse error"),
        ('{"data":{"resultType":"vector","result":[]}}', "no readings"),
        ('{"data":{"result":[{"metric":{"gpu":"0"},"value":[1,"0"]}]}}', "no __name__"),
        ('{"data":{"result":[\n{"metric":{"gpu":0 0}}]}}', "line 2: the JSON is broken"),
    ],
)
def test_an_answer_of_no_use_is_refused_with_its_cause(tmp_path, answer, cause):
    assert cause in refusal(write(tmp_path, answer))
