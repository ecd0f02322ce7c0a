"""What each source gives on a node, whom the GPUs belong to, and what they cost."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuwarden_agent.node.agent import shells
from gpuwarden_agent.node.sampler import Sampler
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_agent.sources.choose import Trial, try_sources
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check, Status
from gpuwarden_common.errors import SourceUnavailable, UserError
from gpuwarden_common.shell import Shell
from gpuwarden_common.text import counted, dollars
from gpuwarden_schemas import GpuSample, NodeSample

_NODES_AT_ONCE = 32


class _Need(NamedTuple):
    reading: str
    given: Callable[[GpuSample, NodeReading], bool]
    without: str
    remedy: str


def _load(field: str) -> Callable[[GpuSample, NodeReading], bool]:
    return lambda gpu, _: all(getattr(load, field) is not None for load in gpu.instances or (gpu,))


def _whole_gpu(field: str) -> Callable[[GpuSample, NodeReading], bool]:
    return lambda gpu, _: getattr(gpu, field) is not None


def _counter(field: str) -> Callable[[GpuSample, NodeReading], bool]:
    return lambda gpu, _: gpu.counters is not None and getattr(gpu.counters, field) is not None


def _xids(gpu: GpuSample, reading: NodeReading) -> bool:
    return gpu.xid_gauge is not None or gpu.uuid in reading.xids_watched


def _field(number: int) -> str:
    return f"Let the agent use NVML, or add field {number} to dcgm-exporter's list."


_PROFILING = "It needs DCGM on a data-centre GPU, or NVML on Hopper or later."
_NEEDS = (
    _Need("engine activity", _load("engine_ratio"), "GPU util stands in for it", _PROFILING),
    _Need(
        "SM activity",
        _load("sm_ratio"),
        "Real Util is estimated or absent",
        f"{_PROFILING} dcgm-exporter needs field 1002 in its list.",
    ),
    _Need("tensor activity", _load("tensor_ratio"), "there is no `stalled` or class", _PROFILING),
    _Need("DRAM activity", _load("dram_ratio"), "there is no `stalled` or class", _PROFILING),
    _Need("memory", _load("memory_used_mib"), "there is no `memory_held`", _field(252)),
    _Need("processes", _load("process_count"), "only schedulers name holders", "Allow NVML."),
    _Need("power", _whole_gpu("power_watts"), "there is no `stalled`", _field(155)),
    _Need("power limit", _whole_gpu("power_limit_watts"), "there is no `stalled`", _field(164)),
    _Need("energy", _whole_gpu("energy_millijoules"), "frozen readings go unseen", _field(156)),
    _Need("temperature", _whole_gpu("temperature_celsius"), "no GPU turns HOT", _field(150)),
    _Need("throttling", _whole_gpu("throttle_reasons"), "only degrees tell HOT", _field(112)),
    _Need("PCIe replays", _counter("pcie_replays"), "a bad link goes unseen", _field(202)),
    _Need("ECC", _counter("ecc_uncorrected_volatile"), "memory errors go unseen", _field(311)),
    _Need("row remaps", _counter("row_remap_failed"), "worn memory goes unseen", _field(395)),
    _Need("XIDs", _xids, "driver faults may go unseen", _field(230)),
)


async def check_nodes(settings: Settings) -> list[Check]:
    try:
        prices = PriceFile(settings.prices)
        checks = []
    except UserError as error:
        prices = PriceFile(PriceSettings())
        checks = [Check("prices", "file", "problem", str(error))]
    places = asyncio.Semaphore(_NODES_AT_ONCE)

    async def one(shell: Shell) -> list[Check]:
        async with places:
            sampler = Sampler(settings.cluster, shell, settings.agent, settings.sources, prices)
            try:
                return await _check_node(settings, shell, sampler)
            finally:
                await sampler.close()

    for found in await asyncio.gather(*map(one, shells(settings.agent))):
        checks += found
    return checks


async def _check_node(settings: Settings, shell: Shell, sampler: Sampler) -> list[Check]:
    area = f"node {sampler.node}"
    trials = await try_sources(settings.sources, settings.agent.interval_seconds, shell)
    readings = [trial.reading for trial in trials if trial.reading and trial.reading.gpus]
    checks = [_source_check(area, trial) for trial in trials]
    if not readings:
        # This is normal on a machine that runs only the server or the commands.
        wanted = (
            shell.host or settings.sources != SourceSettings() or Path("/dev/nvidiactl").exists()
        )
        detail = "No source shows a GPU. Fix one above, or try `gpuwarden demo`, which needs none."
        return [*checks, Check(area, "GPUs", "problem" if wanted else "warning", detail)]
    checks += _reading_checks(area, readings)
    try:
        sample = await sampler.sample()
    except SourceUnavailable as error:
        return [*checks, Check(area, "GPUs", "problem", str(error))]
    return [*checks, *_holder_checks(area, sampler, sample), _price_check(area, settings, sample)]


def _source_check(area: str, trial: Trial) -> Check:
    if trial.reading is None:
        return Check(area, trial.name, "note", trial.reason)
    gpus = trial.reading.gpus
    models = ", ".join(sorted({gpu.model for gpu in gpus if gpu.model}))
    lacking = ", ".join(need.reading for need in _lacking([trial.reading]))
    detail = counted(len(gpus), "GPU") + (f" ({models})." if models else ".")
    return Check(area, trial.name, "ok", detail + (f" It lacks {lacking}." if lacking else ""))


def _lacking(readings: Sequence[NodeReading]) -> list[_Need]:
    """Return the readings that at least one GPU lacks from every source."""
    pairs = [(gpu, reading) for reading in readings for gpu in reading.gpus if not gpu.lost]
    everyone = {gpu.uuid for gpu, _ in pairs}
    return [
        need
        for need in _NEEDS
        if everyone - {gpu.uuid for gpu, reading in pairs if need.given(gpu, reading)}
    ]


def _reading_checks(area: str, readings: Sequence[NodeReading]) -> Iterator[Check]:
    for uuid in sorted({gpu.uuid for reading in readings for gpu in reading.gpus if gpu.lost}):
        yield Check(area, uuid, "problem", "The driver has lost this GPU. Reset it, or reboot.")
    lacking = _lacking(readings)
    by_nvml = any(reading.traits.calls_driver for reading in readings)
    for need in lacking:
        unsupported = by_nvml and _PROFILING not in need.remedy
        remedy = (
            "NVML does not give it for this GPU, or to this user." if unsupported else need.remedy
        )
        status: Status = "note" if unsupported else "warning"
        yield Check(area, need.reading, status, f"Missing, so {need.without}. {remedy}")
    if not lacking:
        yield Check(area, "readings", "ok", "Every reading that the rules use is there.")


def _holder_checks(area: str, sampler: Sampler, sample: NodeSample) -> Iterator[Check]:
    for problem in sampler.holders.problems:
        yield Check(area, "holders", "warning", problem)
    holders = [load.holders for gpu in sample.gpus for load in gpu.instances or (gpu,)]
    if not sampler.holders.methods:
        detail = (
            "Nothing here names holders, so a GPU in use is held by `unknown`. Allow NVML or "
            "nvidia-smi, mount the kubelet's socket, or run dcgm-exporter with pod labels."
        )
        yield Check(area, "holders", "warning", detail)
        return
    unmapped = holders.count(None)
    detail = (
        f"From {', '.join(sampler.holders.methods)}: {sum(map(bool, holders))} held, "
        f"{holders.count(())} free, {unmapped} unavailable."
    )
    yield Check(area, "holders", "warning" if unmapped else "ok", detail)


def _price_check(area: str, settings: Settings, sample: NodeSample) -> Check:
    prices = [gpu.price_usd_per_hour for gpu in sample.gpus if gpu.price_usd_per_hour]
    if len(prices) == len(sample.gpus):
        return Check(area, "prices", "ok", f"{dollars(sum(prices))} an hour for all its GPUs.")
    detail = (
        f"prices.file has no price for {counted(len(sample.gpus) - len(prices), 'GPU')}. Add one, "
        "unless the cluster agent prices this node; otherwise costs show as unpriced."
    )
    return Check(area, "prices", "warning" if settings.prices.file else "note", detail)
