"""What each source gives on a node, whom the GPUs belong to, and what they cost."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuwarden_agent.node.agent import shells
from gpuwarden_agent.node.sampler import Sampler
from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_agent.sources.choose import Trial, try_sources
from gpuwarden_agent.sources.kernel_log import KernelLog
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check
from gpuwarden_cli.doctor.readings import lacking, reading_checks
from gpuwarden_common.caveats import CAVEATS, GUESSED_HOLDER
from gpuwarden_common.duplicates import SAME_UUID, was_told_apart
from gpuwarden_common.errors import SourceUnavailable, UserError
from gpuwarden_common.shell import Shell
from gpuwarden_common.text import counted, dollars
from gpuwarden_schemas import NodeSample

_NODES_AT_ONCE = 32


async def check_nodes(settings: Settings) -> list[Check]:
    try:
        prices = PriceFile(settings.prices)
        checks = []
    except UserError as error:
        prices = PriceFile(PriceSettings())
        checks = [Check("prices", "file", "problem", str(error))]
    places = asyncio.Semaphore(_NODES_AT_ONCE)
    owners: dict[str, str] = {}

    async def one(shell: Shell) -> list[Check]:
        async with places:
            sampler = Sampler(settings.cluster, shell, settings.agent, settings.sources, prices)
            try:
                return await _check_node(settings, shell, sampler, owners)
            finally:
                await sampler.close()

    for found in await asyncio.gather(*map(one, shells(settings.agent))):
        checks += found
    return checks


async def _check_node(
    settings: Settings, shell: Shell, sampler: Sampler, owners: dict[str, str]
) -> list[Check]:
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
    checks += reading_checks(area, readings)
    if not shell.host:
        checks.append(_kernel_log_check(area, settings.sources.kernel_log, readings))
    try:
        sample = await sampler.sample()
    except SourceUnavailable as error:
        return [*checks, Check(area, "GPUs", "problem", str(error))]
    checks += _gpu_checks(area, sample, owners)
    return [*checks, *_holder_checks(area, sampler, sample), _price_check(area, settings, sample)]


def _source_check(area: str, trial: Trial) -> Check:
    if trial.reading is None:
        return Check(area, trial.name, "note", trial.reason)
    gpus = trial.reading.gpus
    models = ", ".join(sorted({gpu.model for gpu in gpus if gpu.model}))
    lacks = ", ".join(need.reading for need in lacking([trial.reading]))
    detail = counted(len(gpus), "GPU") + (f" ({models})." if models else ".")
    return Check(area, trial.name, "ok", detail + (f" It lacks {lacks}." if lacks else ""))


def _gpu_checks(area: str, sample: NodeSample, owners: dict[str, str]) -> Iterator[Check]:
    """`owners` has the node of each UUID that has been seen so far."""
    for gpu in sample.gpus:
        if gpu.lost:
            detail = "The driver has lost this GPU. Reset it, or reboot."
            yield Check(area, gpu.uuid, "problem", detail)
        elif gpu.unresponsive:
            detail = "This GPU hangs, or answers only errors. Look in the kernel log."
            yield Check(area, gpu.uuid, "problem", detail)
        if was_told_apart(gpu.uuid):
            yield Check(area, gpu.uuid, "warning", SAME_UUID)
        elif (other := owners.setdefault(gpu.uuid, sample.node)) != sample.node:
            detail = f"{other} reports this UUID too. Check that the names are not of one machine."
            yield Check(area, gpu.uuid, "warning", detail)


def _kernel_log_check(area: str, path: str, readings: Sequence[NodeReading]) -> Check:
    log = KernelLog(path)
    buses = {uuid: bus for reading in readings for uuid, bus in reading.buses.items()}
    log.read(buses)
    log.close()
    if problem := log.problem or ("" if buses else "No source gives the GPUs' PCI addresses."):
        detail = f"{problem} XIDs come only from the other sources; see docs/sources.md."
        return Check(area, "kernel log", "note", detail)
    return Check(area, "kernel log", "ok", f"XIDs are also read from {path}.")


def _holder_checks(area: str, sampler: Sampler, sample: NodeSample) -> Iterator[Check]:
    for problem in sampler.holders.problems:
        yield Check(area, "holders", "warning", problem)
    holders = [load.holders for gpu in sample.gpus for load in gpu.instances or (gpu,)]
    if not sampler.holders.methods:
        detail = (
            f"{CAVEATS[GUESSED_HOLDER]} Allow NVML or nvidia-smi, "
            "mount the kubelet's socket, or run dcgm-exporter with pod labels."
        )
        yield Check(area, "holders", "warning", detail)
        return
    unmapped = holders.count(None)
    detail = (
        f"From {', '.join(sampler.holders.methods)}: {sum(map(bool, holders))} held, "
        f"{holders.count(())} free, {unmapped} unavailable."
    )
    if unmapped:
        detail += f" For those in use: {CAVEATS[GUESSED_HOLDER]}"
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
