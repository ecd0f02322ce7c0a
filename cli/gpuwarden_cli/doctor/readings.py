"""Which rules cannot be judged on a node, for lack of which reading."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_cli.doctor.check import Check, Status
from gpuwarden_common import caveats
from gpuwarden_common.caveats import CAVEATS
from gpuwarden_schemas import GpuSample

_Given = Callable[[GpuSample, NodeReading], bool]


class _Need(NamedTuple):
    reading: str
    given: _Given
    without: str
    fields: tuple[int, ...]
    """The DCGM fields that give it."""
    remedy: str = ""


def _load(*fields: str) -> _Given:
    """Any of the fields will do, here and below."""
    return lambda gpu, _: all(
        any(getattr(load, field) is not None for field in fields)
        for load in gpu.instances or (gpu,)
    )


def _whole_gpu(field: str) -> _Given:
    return lambda gpu, _: getattr(gpu, field) not in (None, "")


def _counter(*fields: str) -> _Given:
    return lambda gpu, _: any(getattr(gpu.counters, field, None) is not None for field in fields)


def _xids(gpu: GpuSample, reading: NodeReading) -> bool:
    return gpu.xid_gauge is not None or bool(gpu.old_xids) or gpu.uuid in reading.xids_watched


def _so(consequence: str) -> str:
    return f"Missing, so {consequence}."


_PROFILING = "It needs DCGM on a data-centre GPU, or NVML on Hopper or later."
_NEEDS = (
    _Need(
        "activity", _load("engine_ratio", "gpu_util_percent"), CAVEATS[caveats.NO_ACTIVITY],
        (203,), _PROFILING,
    ),
    _Need(
        "engine activity", _load("engine_ratio"), _so("GPU util stands in for it"), (1001,),
        _PROFILING,
    ),
    _Need(
        "SM activity", _load("sm_ratio"), _so("Real Util is estimated or absent"), (1002,),
        f"{_PROFILING} dcgm-exporter needs field 1002 in its list.",
    ),
    _Need(
        "tensor activity", _load("tensor_ratio"), CAVEATS[caveats.NO_PROFILING], (1004,), _PROFILING
    ),
    _Need("DRAM activity", _load("dram_ratio"), CAVEATS[caveats.NO_PROFILING], (1005,), _PROFILING),
    _Need(
        "arithmetic pipes", _load("fp32_ratio"), CAVEATS[caveats.NO_PIPES], (1007, 1008, 1016),
        f"{_PROFILING} dcgm-exporter needs fields 1007, 1008 and 1016 in its list.",
    ),
    _Need(
        "PCIe traffic", _load("pcie_rx_bytes_per_second"), CAVEATS[caveats.NO_TRANSFERS],
        (1009, 1010),
        "Let the agent use NVML, or add fields 1009 and 1010 to dcgm-exporter's list.",
    ),
    _Need("memory", _load("memory_used_mib"), _so("there is no `memory_held`"), (252,)),
    _Need(
        "processes", _load("process_count"), _so("only schedulers name holders"), (), "Allow NVML."
    ),
    _Need("power", _whole_gpu("power_watts"), CAVEATS[caveats.NO_POWER], (155,)),
    _Need(
        "power limit", _whole_gpu("power_limit_watts"),
        _so("the model's default stands in, and an unknown model has no `stalled`"), (164,),
    ),
    _Need(
        "energy", _whole_gpu("energy_millijoules"), _so("frozen readings go unseen"), (156,)
    ),
    _Need(
        "temperature", _whole_gpu("temperature_celsius"), CAVEATS[caveats.NO_TEMPERATURE],
        (150,),
    ),
    _Need(
        "slowdown temperature", _whole_gpu("slowdown_celsius"),
        _so("the model's usual one stands in"), (158,),
    ),
    _Need(
        "throttling", _whole_gpu("throttle_reasons"),
        _so("a power brake or hardware slowdown goes unseen, and only degrees tell HOT"),
        (112,),
    ),
    _Need("SM clock", _whole_gpu("sm_clock_mhz"), _so("a slow GPU may go unseen"), (100,)),
    _Need(
        "recovery action", _whole_gpu("recovery_action"),
        _so("the driver's own call for a reset or a reboot may go unseen"), (1523,),
    ),
    _Need(
        "PCIe width", _whole_gpu("pcie_link_width"), _so("a narrow link goes unseen"), (238,)
    ),
    _Need("PCIe replays", _counter("pcie_replays"), _so("a bad link goes unseen"), (202,)),
    _Need(
        "NVLinks", _whole_gpu("nvlinks_up"), _so("an NVLink that goes down is unseen"), (),
        "If the GPUs have NVLink, let the agent use NVML.",
    ),
    _Need("ECC", _counter("ecc_uncorrected_volatile"), CAVEATS[caveats.NO_ECC], (311,)),
    _Need(
        "row remaps", _counter("row_remap_failed", "page_retirement_pending"),
        _so("worn memory goes unseen"), (395,),
        "Let the agent use NVML, or add field 395 to dcgm-exporter's list. "
        "Before Ampere, add 390 to 392 instead.",
    ),
    _Need("XIDs", _xids, _so("driver faults may go unseen"), (230,)),
)  # fmt: skip


def lacking(readings: Sequence[NodeReading]) -> list[_Need]:
    """Return the readings that at least one answering GPU lacks from every source."""
    pairs = [(gpu, each) for each in readings for gpu in each.gpus]
    pairs = [(gpu, each) for gpu, each in pairs if not (gpu.lost or gpu.unresponsive)]
    everyone = {gpu.uuid for gpu, _ in pairs}
    return [
        need
        for need in _NEEDS
        if everyone - {gpu.uuid for gpu, reading in pairs if need.given(gpu, reading)}
    ]


def reading_checks(area: str, readings: Sequence[NodeReading]) -> Iterator[Check]:
    needs = lacking(readings)
    by_nvml = any(reading.traits.calls_driver for reading in readings)
    for need in needs:
        unsupported = by_nvml and _PROFILING not in need.remedy
        remedy = need.remedy or (
            f"Let the agent use NVML, or add field {need.fields[0]} to dcgm-exporter's list."
        )
        if unsupported:
            remedy = "NVML does not give it for this GPU, or to this user."
        status: Status = "note" if unsupported else "warning"
        yield Check(area, need.reading, status, f"{need.without} {remedy}")
    if not needs:
        yield Check(area, "readings", "ok", "Every reading that the rules use is there.")
