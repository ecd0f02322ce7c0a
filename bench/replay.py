"""What `replay --prometheus` costs, thinned and point by point, and what it costs Prometheus."""

import json
import resource
import subprocess
import sys
from pathlib import Path

from bench import exporters
from bench.meters import cpu_seconds, note
from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_common.text import rfc3339
from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import NodeSample
from tests.support.prometheus import Prometheus

GPUS, HOURS = 128, 17
START_MS = 1_773_475_200_000
SCRAPE_MS = 30_000


def store_fleet(prometheus, gpus, hours, seed=1):
    """Store the simulated fleet's scrapes, and return how many GPU-samples those are."""
    simulator, count = Simulator(START_MS, gpus=gpus, seed=seed), 0
    end_ms = START_MS + hours * HOUR_MS
    for from_ms in range(START_MS, end_ms, 2 * HOUR_MS):
        lines = []
        for at_ms in range(from_ms, min(from_ms + 2 * HOUR_MS, end_ms), SCRAPE_MS):
            for sample in simulator.step(at_ms, SCRAPE_MS):
                if isinstance(sample, NodeSample):
                    count += len(sample.gpus)
                    lines += _lines(sample, at_ms)
        prometheus.backfill("".join(lines))
    return count


def _lines(sample, at_ms):
    # Prometheus spreads its targets over the interval.
    at = (at_ms + sum(sample.node.encode()) * 997 % SCRAPE_MS) / 1000
    return [
        f"DCGM_FI_{name}{{{labels}}} {value} {at}\n"
        for labels, gpu, load in exporters.series(sample)
        for name, read in exporters.READ.items()
        if (value := read(gpu, load)) is not None
    ]


def costs():
    prometheus = Prometheus()
    note("Storing the fleet's past in Prometheus")
    stored = store_fleet(prometheus, GPUS, HOURS)
    with prometheus:
        return {
            "gpu_samples": stored,
            "thinned": _replay(prometheus, stored),
            "every_point": _replay(prometheus, stored, "--every-point"),
        }


def _replay(prometheus, stored, *flags):
    span = ("--since", rfc3339(START_MS), "--until", rfc3339(START_MS + HOURS * HOUR_MS))
    command = [Path(sys.executable).with_name("gpuwarden"), "replay", "--price", "2", "--json"]
    before = _children_cpu_seconds(), cpu_seconds(prometheus)
    output = subprocess.check_output([*command, "--prometheus", prometheus.url, *span, *flags])
    ours, theirs = _children_cpu_seconds() - before[0], cpu_seconds(prometheus) - before[1]
    return {
        "cpu_us_per_gpu_sample": round(ours * 1e6 / stored, 1),
        "prometheus_cpu_us_per_gpu_sample": round(theirs * 1e6 / stored, 1),
        "waste_gpu_hours": json.loads(output)["totals"]["waste_gpu_hours"],
    }


def _children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
