"""Which GPU, node, holder and XID a series is about, in every form that series are saved in."""

import json

import pytest

from tests.recordings.test_exporter_files import as_openmetrics, as_pages, as_range_answer, as_text
from tests.support.prometheus import Prometheus
from tests.support.replay import START, column, holder_names, replay, series, stamp, write

UUID = "GPU-5d1e0c3a-0000-4000-8000-00000000000a"
GAUGE, COUNT, TOTAL = "DEV_XID_ERRORS", "EXP_XID_ERRORS_COUNT", "EXP_XID_ERRORS_TOTAL"


@pytest.fixture(params=[as_text, as_openmetrics, as_pages, as_range_answer])
def replay_scene(request, tmp_path):
    def run(scene, edit=lambda text: text):
        path = write(tmp_path, edit(request.param(scene).replace("DCGM_FI_EXP_", "DCGM_EXP_")))
        return replay(path, "--price", 3, *(("--interval", 60) * (request.param is as_pages)))

    return run


def hog(minute, **labels):
    labels = {"pod": "hog", "UUID": UUID} | labels
    yield "DEV_GPU_UTIL", 0, labels
    yield "DEV_FB_USED", 1144, labels
    yield "DEV_GPU_TEMP", 40, labels


def with_xid(metric, minutes, xid=79):
    def scene(minute):
        yield "DEV_GPU_UTIL", 90, {"pod": "train"}
        if minute in minutes:
            yield metric, 1, {"pod": "train", "xid": xid}
            yield metric, 2, {"pod": "train", "xid": 45}
        elif metric == COUNT:
            yield metric, 0, {"pod": "train"}

    return scene


def noted(report, words):
    return [note for note in report["notes"] if words in note]


@pytest.mark.parametrize(("metric", "minutes"), [(COUNT, range(10, 15)), (TOTAL, range(10, 41))])
def test_an_xid_that_only_a_count_shows_is_critical(replay_scene, metric, minutes):
    report = replay_scene(with_xid(metric, minutes))
    assert column(report, "health") == ["CRIT"]
    assert len(report["backtest"]["pages"]) == 1


def test_an_xid_that_was_counted_before_the_start_pages_nobody(replay_scene):
    report = replay_scene(with_xid(TOTAL, range(41)))
    assert column(report, "severity", "findings") == ["notice"]
    assert report["backtest"]["pages"] == []
    assert "unknown" in report["findings"][0]["summary"]


def test_counts_of_clock_events_show_a_lasting_power_brake_and_split_no_page(replay_scene):
    def scene(minute):
        for gpu, braked in enumerate((10, 1)):
            yield "DEV_GPU_UTIL", 90, {"gpu": gpu}
            for event, count in (("hw_power_brake", braked), ("power_cap", 10), ("gpu_idle", 2)):
                yield "EXP_CLOCK_EVENTS_COUNT", count, {"gpu": gpu, "clock_event": event}

    report = replay_scene(scene)
    assert (column(report, "health"), column(report, "samples")) == (["WARN", "OK"], [41, 41])


def test_lower_case_gives_the_same_report_but_for_the_models_name(replay_scene):
    def scene(minute):
        yield from hog(minute, modelName="tesla t4")
        mig = {"gpu": 1, "UUID": f"{UUID}b", "GPU_I_ID": 1, "GPU_I_PROFILE": "1g.5gb", "pod": "fit"}
        yield "PROF_GR_ENGINE_ACTIVE", 0.8, mig | {"modelName": "a100"}
        if minute > 30:
            yield COUNT, 1, mig | {"modelName": "a100", "xid": 79}

    report = replay_scene(scene, lambda text: text.lower().replace("# eof", "# EOF"))
    assert (column(report, "verdict"), column(report, "health")) == (
        ["idle", "busy"],
        ["OK", "CRIT"],
    )
    assert report == replay_scene(scene)


def as_version_1(text):
    for new, old in {
        "DCGM_FI_DEV_GPU_UTIL": "dcgm_gpu_utilization",
        "DCGM_FI_DEV_FB_USED": "dcgm_fb_used",
        "DCGM_FI_DEV_GPU_TEMP": "dcgm_gpu_temp",
        "UUID": "uuid",
        "namespace": "pod_namespace",
        "pod=": "pod_name=",
        '"pod"': '"pod_name"',
    }.items():
        text = text.replace(new, old)
    return text


def test_the_names_of_version_1_give_the_same_report(replay_scene):
    report = replay_scene(hog, as_version_1)
    assert (holder_names(report), column(report, "temperature_celsius")) == ([["hog"]], [40])
    assert report == replay_scene(hog)


def test_prometheus_is_asked_for_every_spelling_and_for_counts_of_xids():
    lines = []
    for second in range(0, 1500, 60):
        at = START + second
        lines += [
            series("DEV_GPU_UTIL", 0, at, gpu=0, pod="a").lower().replace("gpu-0", "GPU-0"),
            as_version_1(series("DEV_GPU_UTIL", 90, at, gpu=1, pod="b")),
            series(COUNT, int(second > 600), at, gpu=1, xid=79).replace("DCGM_FI_", "DCGM_"),
        ]
    with Prometheus(backfill="".join(sorted(lines))) as server:
        span = ("--since", "2026-03-14T07:59", "--until", "2026-03-14T08:24")
        for thinned in ((), ("--interval", 120)):
            report = replay("--prometheus", server.url, *span, *thinned)
            assert column(report, "verdict") == ["idle", "busy"]
            assert column(report, "health") == ["OK", "CRIT"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"Hostname": "nvidia-dcgm-exporter-x2k4p"}, {"Hostname": "nvidia-dcgm-exporter-q4jr6"}),
        ({"Hostname": "3f2a9c1be07d"}, {"Hostname": "a81c44d0e9b2"}),
        (
            {"Hostname": None, "instance": "10.0.0.7:9400"},
            {"Hostname": None, "instance": "10.0.0.9:9400"},
        ),
        (
            {"Hostname": "gpus-x2k4p", "pod": "gpus-x2k4p", "exported_pod": "hog"},
            {"Hostname": "gpus-q4jr6", "pod": "gpus-q4jr6", "exported_pod": "hog"},
        ),
    ],
)
def test_a_restarted_exporter_with_a_new_name_has_the_same_gpu(replay_scene, before, after):
    report = replay_scene(lambda minute: hog(minute, **(before if minute < 20 else after)))
    assert (report["totals"]["nodes_seen"], holder_names(report)) == (1, [["hog"]])
    assert report["totals"]["idle_gpu_hours"] == pytest.approx(25 / 60, abs=0.02)
    assert "node_silent" not in column(report, "kind", "findings")
    assert noted(report, "followed by UUID")


def test_a_gpu_that_returns_in_another_machine_is_on_another_node(tmp_path):
    report = replay(write(tmp_path, as_text(lambda m: hog(m, Hostname=f"vm{m // 21}"))))
    assert (report["totals"]["nodes_seen"], column(report, "node")) == (2, ["vm1"])


@pytest.mark.parametrize(
    "hosts",
    [
        [{"Hostname": "n1"}, {"Hostname": "n2"}],
        [{"Hostname": "localhost", "instance": f"n{n}:9400"} for n in (1, 2)],
    ],
)
def test_a_page_of_several_hosts_is_several_nodes(replay_scene, hosts):
    report = replay_scene(lambda m: (p for host in hosts for p in hog(m, UUID=None, **host)))
    assert column(report, "node") == ["n1", "n2"]
    assert not noted(report, "counted as one")


def test_two_gpus_with_one_uuid_stay_two_and_the_report_says_so(replay_scene):
    def scene(minute):
        yield "DEV_GPU_UTIL", 90, {"gpu": 1, "UUID": UUID, "pod": "train"}
        yield from hog(minute)

    report = replay_scene(scene)
    assert column(report, "uuid") == [UUID, f"{UUID}#1"]
    assert column(report, "verdict") == ["idle", "busy"]
    assert noted(report, "same UUID")[0].startswith("On n1:1")
    assert not noted(replay_scene(hog), "same UUID")


def test_two_gpus_with_one_uuid_stay_two_in_a_log_and_in_telemetry(tmp_path):
    rows = [f"{stamp(60 * m)}, {g}, {UUID}, {90 * g}, 900\n" for m in range(20) for g in (0, 1)]
    log = "timestamp, index, uuid, utilization.gpu, memory.used\n" + "".join(rows)
    gpus = [{"uuid": UUID, "gpu_util_percent": util, "memory_used_mib": 900} for util in (0, 90)]
    sample = {"type": "sample", "cluster": "c", "node": "n", "source": "nvml", "gpus": gpus}
    times = ({"at_ms": (START + 60 * m) * 1000, "interval_ms": 60_000} for m in range(20))
    for text in (log, "\n".join(json.dumps(sample | time) for time in times)):
        report = replay(write(tmp_path, text))
        assert column(report, "verdict") == ["idle", "busy"]
        assert noted(report, "same UUID")


@pytest.mark.parametrize("form", [as_text, as_range_answer])
def test_gpus_that_nothing_tells_apart_get_a_note(tmp_path, form):
    def scene(minute):
        for rack, util in (("a", 0), ("b", 90)):
            yield "DEV_GPU_UTIL", util, {"UUID": None, "Hostname": None, "rack": rack}

    assert noted(replay(write(tmp_path, form(scene))), "counted as one")


def test_a_column_is_read_or_a_note_names_it(tmp_path):
    rows = "".join(f"{stamp(60 * m)}, 0, 900, 7, P0\n" for m in range(20))
    text = "timestamp, gpu_utilization, memory_used, sm busy, pstate\n" + rows
    report = replay(write(tmp_path, text))
    assert (column(report, "verdict"), report["dropped_values"]) == (["idle"], {})
    assert noted(report, "gpu_utilization")[0].endswith("was read as utilization.gpu.")
    assert noted(report, "Did not read 2 columns")[0].endswith(": sm busy, pstate.")
    dmon = write(tmp_path, "#Entity GPUTL SMOCC\nID\nGPU 0 5 0.2\n")
    assert noted(replay(dmon), "Did not read 1 column")[0].endswith(": SMOCC.")


@pytest.mark.parametrize(("gpus", "health"), [(1, ["CRIT"]), (2, ["OK", "CRIT"])])
def test_the_line_that_stands_for_a_lost_gpu_makes_it_critical(tmp_path, gpus, health):
    lines = ["timestamp, pci.bus_id, utilization.gpu"]
    lost = f"Unable to determine the device handle for GPU0000:0B:0{gpus - 1}.0: Unknown Error"
    for minute in range(6):
        lines += [f"{stamp(60 * minute)}, 00000000:0B:0{gpu}.0, 90" for gpu in range(gpus)]
        lines[-1] = lost if minute >= 4 else lines[-1]
    assert column(replay(write(tmp_path, "\n".join(lines) + "\n")), "health") == health


@pytest.mark.parametrize(
    ("pods", "health"),
    [
        ([None, None], ["OK", "CRIT"]),
        ([None, "train"], ["OK", "CRIT"]),
        (["serve", "train"], ["OK"]),
    ],
)
def test_a_gpu_that_vanishes_is_lost_only_if_free_gpus_are_listed(replay_scene, pods, health):
    def scene(minute):
        for gpu, pod in enumerate(pods[: 2 if minute < 20 else 1]):
            yield "DEV_GPU_TEMP", 50, {"gpu": gpu, "pod": pod}

    assert column(replay_scene(scene), "health") == health
