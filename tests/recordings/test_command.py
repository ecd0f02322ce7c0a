"""The command as a person meets it, and its report."""

import gzip
import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from gpuwarden_sinks.backtest.waste import name_stem
from tests.support.processes import GPUWARDEN, run_cli
from tests.support.replay import START, column, refusal, replay, replay_text, series, write

COMMAND = [GPUWARDEN, "replay"]


def idle_hour(**labels):
    return "".join(series("DEV_GPU_UTIL", 0, START + 60 * n, **labels) for n in range(61))


def test_standard_input_may_be_gzip_and_only_the_report_is_printed():
    packed = gzip.compress(idle_hour(pod="hog").encode())
    done = subprocess.run([*COMMAND, "-", "--json"], input=packed, capture_output=True, check=True)
    report = json.loads(done.stdout)
    assert done.stderr == b""
    assert report["devices"][0].keys() >= {
        *("node", "uuid", "index", "instance", "model", "samples", "holders", "verdict"),
        *("health", "activity_ratio", "real_util_percent", "workload_class"),
    }
    assert report["findings"][0].keys() >= {
        *("id", "kind", "severity", "node", "uuid", "summary", "opened_at", "resolved_at")
    }
    assert report["totals"].items() >= {
        *{"devices": 1, "allocated": 1, "idle": 1, "idle_ratio": 1, "idle_gpu_hours": 0.75}.items(),
        *dict.fromkeys(("idle_cost_usd", "idle_cost_usd_per_hour", "cost_usd_per_hour")).items(),
    }


def test_a_bad_file_is_one_line_and_a_failure(tmp_path):
    done = subprocess.run([*COMMAND, write(tmp_path, "hello")], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_an_output_that_is_not_utf8_still_gets_the_report(tmp_path, flags):
    path = write(tmp_path, idle_hour(pod="zoE").replace("zoE", "zoë"))
    done = run_cli("replay", path, *flags, env={"PYTHONIOENCODING": "ascii"})
    assert ("zo\\u00eb" if flags else "zo\\xeb") in done.stdout


def test_progress_goes_to_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, write(tmp_path, idle_hour()), "--json"]
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # That is how a terminal ends.
            while data := os.read(ours, 4096):
                shown += data
        os.close(ours)
        assert json.load(process.stdout)["totals"]["idle"] == 1
    assert b"Replaying" in shown


def test_the_price_file_applies_unless_a_price_is_given(tmp_path):
    path = write(tmp_path, idle_hour(pod="a") + idle_hour(pod="b", gpu=1, modelName="NVIDIA L4"))
    prices = write(tmp_path, '[[gpu]]\nmodel = "T4"\nusd_per_hour = 0.4', "prices.toml")
    config = write(tmp_path, f'prices.file = "{prices}"', "settings.toml")
    report = replay(path, "--config", config)
    assert column(report["waste"], "idle_cost_usd", "by_workload") == [0.3, None]
    assert "leave out 1.0 GPU-hours with no price" in replay_text(path, "--config", config)
    assert replay(path, "--config", config, "--price", 2)["totals"]["idle_cost_usd"] == 3
    assert replay(path, "--config", config, "--price", 0)["totals"]["idle_cost_usd"] is None


def test_candidate_settings_change_the_backtest_and_no_state_is_kept(tmp_path):
    path = write(tmp_path, idle_hour(pod="hog"))
    live = f'state_dir = "{tmp_path}/state"\nreclaim.mode = "enforce"\n'
    config = write(tmp_path, live, "live.toml")
    totals = replay(path, "--config", config)["backtest"]["totals"]
    assert (totals["pages"], totals["reclaims"], totals["regrets"]) == (1, 1, 0)
    patient = write(tmp_path, "rules.idle_warn_after_seconds = 7200", "patient.toml")
    assert "Nobody would have been paged" in replay_text(path, "--config", patient)
    assert not (tmp_path / "state").exists()


def test_names_cannot_drive_the_terminal(tmp_path):
    text = idle_hour(pod="[red]xESC").replace("ESC", "\x1b[2J")
    printed = replay_text(write(tmp_path, text))
    assert "\x1b" not in printed and "[red]x\\x1b[2J" in printed


@pytest.mark.parametrize(
    ("pod", "stem"),
    [
        ("embed-7d9f8c6b5d-x2k4p", "embed"),
        ("nightly-29012345-b7kq2", "nightly"),
        ("sweep-12-b7kq2", "sweep"),
        ("job-b7kq2", "job"),
        ("llama-worker-3", "llama-worker"),
        ("jupyter-alice", "jupyter-alice"),
        ("model-train", "model-train"),
    ],
)
def test_only_generated_suffixes_group_pods(pod, stem):
    assert name_stem(pod) == stem


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("f --price -1", "--price is -1"),
        ("f --price nan", "--price is nan"),
        ("f --interval 0", "--interval is 0"),
        ("f --since 7d", "not files"),
        ("f --prometheus 127.0.0.1:1", "Give one input"),
        ("--prometheus 127.0.0.1:1 --since week", "such as 7d"),
        ("--prometheus 127.0.0.1:1 --since 1h --until 2h", "not before"),
        ("--prometheus file:///data", "not a URL"),
        ("--kafka 127.0.0.1:1 --from-kafka 127.0.0.1:1", "Give one of them"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, cause):
    assert cause in refusal(*flags.split())
