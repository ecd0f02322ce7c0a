"""Real Utilization and the twelve workload classes, as KempnerPulse defines them."""

from gpuwarden_schemas import Load, WorkloadClass

Weights = tuple[float, float, float, float]
"""Of SM, tensor, DRAM and engine activity."""

_PRESETS: dict[str, Weights] = {
    "ai": (0.35, 0.35, 0.20, 0.10),
    "hpc": (0.45, 0.15, 0.25, 0.15),
    "memory": (0.35, 0.10, 0.40, 0.15),
}
_TRANSFER_BYTES_PER_SECOND = 1e9


def weights_of(setting: str | Weights) -> Weights:
    sm, tensor, dram, engine = _PRESETS[setting] if isinstance(setting, str) else setting
    total = sm + tensor + dram + engine
    return sm / total, tensor / total, dram / total, engine / total


def classify(load: Load, weights: Weights) -> tuple[float, WorkloadClass] | None:
    """Return Real Util as a ratio, and the class; or None without profiling counters.

    Where only one of SM and engine activity is known, it stands in for the other.
    """
    tensor, dram = load.tensor_ratio, load.dram_ratio
    sm = load.engine_ratio if load.sm_ratio is None else load.sm_ratio
    if sm is None or tensor is None or dram is None:
        return None
    engine = sm if load.engine_ratio is None else load.engine_ratio
    real = weights[0] * sm + weights[1] * tensor + weights[2] * dram + weights[3] * engine

    if real < 0.05 and engine < 0.05 and dram < 0.05 and not _transferring(load):
        return real, "idle"
    if tensor >= 0.5 and sm >= 0.6:
        return real, "tensor_heavy"
    if tensor >= 0.15 and sm >= 0.4:
        return real, "tensor"
    if sm >= 0.5 and load.fp64_ratio is not None and load.fp64_ratio >= 0.2:
        return real, "fp64"
    if sm < 0.3 and _transferring(load):
        return real, "io"
    if dram >= 0.5 and sm < 0.5:
        return real, "memory_bound"
    if sm >= 0.8:
        return real, "compute_heavy"
    if sm >= 0.5:
        return real, "compute_active"
    if dram >= 0.4:
        return real, "memory_active"
    if engine >= 0.4 and sm < 0.25:
        return real, "busy_low_sm"
    if engine < 0.15 and sm < 0.15 and dram < 0.15:
        return real, "low_utilization"
    return real, "mixed"


def _transferring(load: Load) -> bool:
    sent, received = load.pcie_tx_bytes_per_second, load.pcie_rx_bytes_per_second
    return (sent is not None and sent >= _TRANSFER_BYTES_PER_SECOND) or (
        received is not None and received >= _TRANSFER_BYTES_PER_SECOND
    )
