"""What the operating system and a daemon's own metrics say about a process."""

import sys
import time
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import loopback

_STARTED = time.monotonic()


def note(text):
    print(f"[{time.monotonic() - _STARTED:5.0f} s] {text}", file=sys.stderr, flush=True)


def cpu_seconds(process):
    """User and system time of all threads, and of children that have ended."""
    return sum(psutil.Process(process.pid).cpu_times()[:4])


def rss_bytes(process):
    return psutil.Process(process.pid).memory_info().rss


def peak_rss_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def metric(process, name):
    """Return the sum of a metric's series."""
    lines = loopback.request("GET", f"{process.url}/metrics").text.splitlines()
    text = "".join(f"{line}\n" for line in lines if line.startswith(name))
    families = text_string_to_metric_families(text)
    return sum(s.value for family in families for s in family.samples if s.name == name)


def percentile(values, percent):
    """The nearest rank, so always a value that was measured."""
    ordered = sorted(values)
    return ordered[-(-len(ordered) * percent // 100) - 1]


def spread(delays_ms):
    figures = {f"p{percent}_ms": round(percentile(delays_ms, percent)) for percent in (50, 99)}
    return figures | {"max_ms": round(max(delays_ms)), "count": len(delays_ms)}


def machine():
    info = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in info if line.startswith("model name")), "")
    return {"cpu": model, "cores": psutil.cpu_count(), "python": sys.version.split()[0]}
