"""A node's GPUs, as NVML, dcgm-exporter, dcgmi and nvidia-smi would show them.

from tests.support.gpus.node import Gpus

with Gpus(8) as gpus:  # Free H100s. For an A100, add `gpm=False, model=...`.
    gpus.set(0, engine_ratio=0.9, memory_used_mib=4000, pids=[os.getpid()])
    gpus.set(1, pods=["team/notebook"])  # The exporter's labels.
    gpus.mig(2, {1: "3g.40gb", 2: "3g.40gb"}); gpus.set(2, instance=1, engine_ratio=0.5)
    gpus.xid(3, 79); gpus.lose(3); gpus.hang(4); gpus.heal(3)
    daemon("agent", ..., env=gpus.env("nvml"))  # Or any others of the four; the rest are off.

In this process, `gpus.install(monkeypatch)` and `gpus.settings("nvml")` do the same. Changes show
at once in all four. A reading of None is one that the GPU does not support.
"""
