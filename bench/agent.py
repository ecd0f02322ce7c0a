"""The node agent's footprint: 8 stand-in GPUs through NVML and the kubelet, into real Kafka."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.meters import cpu_seconds, metric, note, rss_bytes
from tests.support.gpus.node import Gpus
from tests.support.kafka import Kafka
from tests.support.pod_resources import PodResources
from tests.support.processes import Daemon

_SAMPLES = "gpuwarden_agent_samples_total"


def footprint(seconds):
    note(f"Watching an agent for {seconds} s")
    with (
        Kafka() as kafka,
        Gpus(8) as gpus,
        PodResources() as kubelet,
        TemporaryDirectory() as folder,
    ):
        # Deployed agents have a settings file, and reading one takes memory.
        (config := Path(folder) / "gpuwarden.toml").write_text('cluster = "bench"\n')
        for index, uuid in enumerate(gpus.uuids):
            gpus.set(index, engine_ratio=0.9, memory_used_mib=40_000)
            kubelet.give(f"team/trainer-{index}", uuid)
        env = gpus.env("nvml") | kubelet.env
        with (
            Daemon("stream", "--kafka", kafka.bootstrap),
            Daemon("agent", "--config", config, "--kafka", kafka.bootstrap, env=env) as agent,
        ):
            time.sleep(15)
            samples, cpu = metric(agent, _SAMPLES), cpu_seconds(agent)
            time.sleep(seconds)
            return {
                "cpu_percent": round((cpu_seconds(agent) - cpu) / seconds * 100, 3),
                "rss_mb": round(rss_bytes(agent) / 1e6, 1),
                "samples": metric(agent, _SAMPLES) - samples,
            }
