"""Prometheus doing the same job: once with the exporter's whole list, once with what is read."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path

from bench import exporters
from tests.support import loopback
from tests.support.processes import Process, free_port
from tests.support.prometheus import Prometheus

_WINDOW_SECONDS = 900


@contextmanager
def prometheuses(gpus):
    """Yield both by name, scraping, and with a full window of the series that the rules average."""
    port = free_port()
    fleet = list(exporters.samples(gpus))
    kept = "|".join(["gpu_price.*", *(f"DCGM_FI_{name}" for name in exporters.READ)])
    trim = [{"source_labels": ["__name__"], "regex": kept, "action": "keep"}]
    with Process([sys.executable, "-m", "bench.exporters", gpus, port]) as server:
        server.wait_until(lambda: loopback.request("GET", f"http://127.0.0.1:{port}/"))
        history = _history(fleet)
        whole, trimmed = (_prometheus(fleet, port, history, relabel) for relabel in ([], trim))
        del history
        with whole, trimmed:
            yield {"prometheus": whole, "prometheus_trimmed": trimmed}


def _prometheus(fleet, port, history, relabel):
    targets = [
        {
            "targets": [f"127.0.0.1:{port}"],
            "labels": {"__metrics_path__": f"/{sample.node}", "instance": sample.node},
        }
        for sample in fleet
    ]
    job = {"job_name": "dcgm", "static_configs": targets, "metric_relabel_configs": relabel}
    return Prometheus(
        rule_files=[Path(__file__).with_name("rules.yml")],
        backfill=history,
        interval="10s",
        config={"scrape_configs": [job]},
    )


def _history(fleet):
    now = int(time.time())
    lines = [
        f'{exporters.ACTIVITY}{{{labels},instance="{sample.node}",job="dcgm"}} '
        f"{load.engine_ratio or 0} {at}"
        for sample in fleet
        for labels, _, load in exporters.series(sample)
        for at in range(now - _WINDOW_SECONDS, now, 10)
    ]
    return "\n".join(lines)
