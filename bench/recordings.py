"""How well real recordings compress in an agent's batches."""

from uuid import uuid4

from msgspec.structs import replace

from bench.readings import INTERVAL_MS
from gpuwarden_agent.kafka.connections import record_batch
from gpuwarden_agent.kafka.publisher import outgoing
from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.files import read_files
from gpuwarden_cli.commands.agent import new_batcher
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.clock import now_ms
from gpuwarden_common.times import DAY_MS
from tests.support.replay import RECORDINGS

# Those with more than a few samples, and what each needs to be read.
_LOGS = {
    "dcgmi/h100_stable_diffusion_inference_na_rows.txt": {"interval_ms": 50},
    "dcgmi/v100_lstm_high_gract_low_smact.txt": {"interval_ms": 50},
    "nvidia-smi/log_a100_26min_lstm_near_idle_nounits.csv": {},
    "nvidia-smi/log_160min_5s_noheader_units.csv": {
        "columns": (
            *("timestamp", "utilization.gpu", "utilization.memory", "memory.used"),
            *("memory.free", "temperature.gpu", "power.draw"),
        )
    },
}


def compression():
    """Return each recording's sizes, or nothing where the recordings are absent."""
    sizes = {}
    for name, hints in _LOGS.items():
        if (path := RECORDINGS / name).exists():
            samples = [each.message for each in read_files([str(path)], ReadContext(**hints))]
            sizes[path.name] = {f"{gpus}_gpus": _sizes(_node(samples, gpus)) for gpus in (1, 8)}
    return sizes


def _node(samples, gpus):
    """Make a node of one GPU's recording. Each of its GPUs gets a stretch of its own.

    The samples are sent 10 s apart but were taken closer, so only every fourth is used.
    """
    start_ms, length = now_ms(), len(samples) // gpus
    uuids = [f"GPU-{uuid4()}" for _ in range(gpus)]
    for turn, place in enumerate(range(0, length, 4)):
        readings = (samples[index * length + place].gpus[0] for index in range(gpus))
        yield replace(
            samples[0],
            at_ms=start_ms + turn * INTERVAL_MS,
            interval_ms=INTERVAL_MS,
            gpus=tuple(replace(gpu, uuid=uuids[n], index=n) for n, gpu in enumerate(readings)),
        )


def _sizes(samples):
    batches = list(filter(None, map(new_batcher(Settings()).add, samples)))
    requests = [[outgoing(each, "bench", stamped=True) for each in batch] for batch in batches]
    plain = sum(len(record_batch([each], codec=0)) for records in requests for each in records)
    stored = sum(map(len, map(record_batch, requests)))
    gpu_samples = sum(len(sample.gpus) for batch in batches for sample in batch)
    return {
        "samples_per_request": round(sum(map(len, batches)) / len(batches), 1),
        "compression_ratio": round(plain / stored, 1),
        "bytes_per_gpu_day": round(stored / gpu_samples * DAY_MS / INTERVAL_MS),
    }
