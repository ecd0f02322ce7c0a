"""Captures from real GPUs, each through the whole command."""

from collections import Counter

import pytest

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.files import read_files
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_stream.engine.settings import Rules
from tests.support.replay import column, holder_names, replay, write

LONG_LOG = (
    "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,"
    "temperature.gpu,power.draw"
)


def samples(path, **hints):
    return [delivery.message for delivery in read_files([str(path)], ReadContext(**hints))]


def test_a_free_l4(recordings):
    path = recordings / "exporter/l4_driver580_kops_idle.prom"
    (device,) = replay(path)["devices"]
    assert (device["model"], device["verdict"], device["health"]) == ("NVIDIA L4", "free", "OK")
    assert samples(path)[0].gpus[0].xid_gauge is None


@pytest.mark.parametrize(
    ("name", "pod"),
    [
        ("exporter/h100x8_vllm_pod_labels_sampled.prom", "s65j5"),
        ("prometheus/instant_h100x8_exported_pod_gpu_util.json", "5fljt"),
    ],
)
def test_one_of_eight_is_held_by_a_vllm_pod(recordings, name, pod):
    report = replay(recordings / name)
    assert (report["totals"]["devices"], report["totals"]["allocated"]) == (8, 1)
    ((holder,),) = filter(None, column(report, "holders"))
    assert holder["namespace"] == "dynamo-workload"
    assert holder["name"] == f"vllm-agg-0-vllmdecodeworker-{pod}"


def test_four_mig_instances_share_one_board(recordings):
    path = recordings / "exporter/a100_mig_4_instances_one_busy.prom"
    report = replay(path, "--price", 7)
    assert column(report, "instance") == [5, 7, 8, 9]
    assert holder_names(report) == [[], [], ["unknown"], []]
    assert report["devices"][2]["activity_ratio"] == pytest.approx(0.408, abs=0.001)
    assert column(report, "price_usd_per_hour") == pytest.approx([2, 1, 1, 1])
    (board,) = samples(path)[0].gpus
    assert board.power_watts == pytest.approx(112, abs=1)


def test_mig_with_no_instances_is_one_gpu_without_util_or_memory(recordings):
    (device,) = replay(recordings / "exporter/a100_mig_enabled_no_instances.prom")["devices"]
    assert device["instance"] is device["gpu_util_percent"] is device["memory_used_mib"] is None


def test_the_same_scrape_twice_is_one_device(recordings):
    report = replay(recordings / "exporter/a100_idle_two_scrapes_in_one_file.prom")
    assert column(report, "verdict") == ["free"]


def test_a_sentinel_memory_temperature_leaves_health_alone(recordings):
    report = replay(recordings / "exporter/exporter2.0_int64_sentinel_memory_temp.prom")
    assert column(report, "health") == ["OK"]
    assert report["findings"] == []


def test_a_vgpu_guest_has_only_gpu_util(recordings):
    (device,) = replay(recordings / "exporter/grid_a100_10c_vgpu_no_profiling.prom")["devices"]
    assert (device["activity_from"], device["activity_ratio"]) == ("gpu_util", 0)
    assert device["real_util_percent"] is device["workload_class"] is None


def test_a_160_minute_log_is_idle_twice(recordings):
    path = recordings / "nvidia-smi/log_160min_5s_noheader_units.csv"
    report = replay(path, "--columns", LONG_LOG, "--price", 2)
    assert column(report, "samples") == [1923]
    assert column(report, "kind", "findings") == ["idle", "idle"]
    first, second = (at[11:19] for at in column(report, "opened_at", "findings"))
    assert "16:57:00" <= first <= "16:59:00" and "17:33:00" <= second <= "17:35:00"
    assert report["totals"]["idle_gpu_hours"] * 60 == pytest.approx(29.5, abs=0.5)
    assert report["totals"]["idle_cost_usd"] == pytest.approx(29.5 / 60 * 2, abs=0.02)


def test_a_nearly_idle_a100_is_still_idle_at_the_end(recordings):
    report = replay(recordings / "nvidia-smi/log_a100_26min_lstm_near_idle_nounits.csv")
    assert column(report, "samples") == [1562]
    (finding,) = report["findings"]
    assert (finding["kind"], finding["resolved_at"]) == ("idle", None)
    assert "02:23:00" <= finding["opened_at"][11:19] <= "02:25:00"


def test_four_gpus_are_told_apart_by_the_order_of_rows(recordings):
    path = recordings / "nvidia-smi/log_4gpu_llamacpp_noheader_nounits_noindex.csv"
    report = replay(path, "--columns", "timestamp,utilization.gpu,memory.used")
    assert column(report, "samples") == [97] * 4
    assert column(report, "memory_used_mib")[2:] == [10911, 13325]


def test_a_header_before_every_sample(recordings):
    report = replay(recordings / "nvidia-smi/log_header_repeated_every_sample.csv", "--interval", 1)
    assert column(report, "samples") == [271]
    assert report["skipped"] == []


def test_utilization_that_is_not_available_under_mig_is_null(recordings):
    (device,) = replay(recordings / "nvidia-smi/h100_mig_under_load_all_fields.csv")["devices"]
    assert (device["power_watts"], device["activity_ratio"]) == (433.78, None)


def test_video_encoding_is_read(recordings):
    path = recordings / "nvidia-smi/rtx4080super_nvenc_load_all_fields.csv"
    assert column(replay(path), "activity_ratio") == [0.07]
    assert samples(path)[0].gpus[0].encoder_percent == 72


def test_three_gpus_with_only_uuids(recordings):
    report = replay(recordings / "nvidia-smi/consumer_x3_busy_uuid_only.csv")
    assert column(report, "activity_ratio") == [1, 1, 1]
    assert column(report, "index") == column(report, "model") == [None] * 3


def test_a_tensor_burst(recordings):
    path = recordings / "dcgmi/tensor_burst_3_fields.txt"
    assert column(replay(path, "--interval", 1), "samples") == [15]
    assert max(s.gpus[0].tensor_ratio for s in samples(path, interval_ms=1000)) == 0.885


def test_the_old_dmon_layout_is_mostly_busy_with_low_sm(recordings):
    path = recordings / "dcgmi/v100_lstm_high_gract_low_smact.txt"
    assert column(replay(path, "--interval", 0.05), "samples") == [616]
    pipeline, usage = Pipeline(Rules()), []
    pipeline.on_usage.append(usage.append)
    for sample in samples(path, interval_ms=50):
        pipeline.feed(sample)
    pipeline.finish()
    classes = sum((Counter(h.class_ms) for u in usage for h in u.holdings), Counter())
    assert classes["busy_low_sm"] > classes.total() / 2


def test_real_inference_with_a_dead_engine_counter_is_not_idle(recordings, tmp_path):
    path = recordings / "dcgmi/h100_stable_diffusion_inference_na_rows.txt"
    settings = write(tmp_path, "rules.window_seconds = 60")
    report = replay(path, "--interval", 0.05, "--config", settings)
    assert column(report, "verdict")[0] in ("busy", "unknown")
    assert "idle" not in column(report, "kind", "findings")
