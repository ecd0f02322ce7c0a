"""Recordings of the tests' own making, and `gpuwarden replay` run inside the test process.

path = write(tmp_path, series("DEV_GPU_UTIL", 0, pod="hog", at=START))
report = replay(path, "--price", 2)
"""

import io
import json
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpuwarden_cli.main import build_app
from gpuwarden_common.errors import UserError

RECORDINGS = Path(__file__).parents[3] / "shared" / "recordings"
"""Captures from real GPUs. They are other people's, so they lie beside the project."""

START = 1_773_475_200
"""2026-03-14 08:00 UTC, in seconds."""


def replay_text(*args):
    with redirect_stdout(io.StringIO()) as output:
        build_app("replay")(["replay", *map(str, args)], standalone_mode=False)
    return output.getvalue()


def replay(*args):
    return json.loads(replay_text(*args, "--json"))


def refusal(*args):
    """Return the one line with which replay refuses."""
    with pytest.raises(UserError) as refused:
        replay(*args)
    assert "\n" not in str(refused.value)
    return str(refused.value)


def write(folder, content, name="recording"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def labels(gpu=0, **more):
    usual = {"gpu": gpu, "UUID": f"GPU-{gpu}", "modelName": "Tesla T4", "Hostname": "n1"}
    usual |= {"namespace": "ml"} if "pod" in more else {}
    return {name: str(value) for name, value in (usual | more).items() if value is not None}


def series(name, value, at=None, **more):
    """One line of an exporter page. A label given as None is left out."""
    pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in labels(**more).items())
    return f"DCGM_FI_{name}{{{pairs}}} {value}{'' if at is None else f' {at}'}\n"


def stamp(seconds):
    """A time after START, as nvidia-smi writes it."""
    return datetime.fromtimestamp(START + seconds, UTC).strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]


def column(report, key, of="devices"):
    return [row[key] for row in report[of]]


def holder_names(report):
    return [[holder["name"] for holder in holders] for holders in column(report, "holders")]
