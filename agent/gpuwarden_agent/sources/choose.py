"""Reads a node through the best sources that it has."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Final

from gpuwarden_agent.sources.base import NodeReading, Source
from gpuwarden_agent.sources.candidate import Candidate
from gpuwarden_agent.sources.continuity import Continuity
from gpuwarden_agent.sources.merge import devices, has_readings
from gpuwarden_agent.sources.settings import SOURCE_NAMES, SourceName, SourceSettings
from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_common.shell import LocalShell, Shell

log = logging.getLogger(__name__)

# These two run programs. So they work over SSH, and they are used only for what the others lack.
_PROGRAMS: Final = ("dcgmi", "nvidia-smi")
_USELESS_ROUNDS_MAX: Final = 6
_REST_ROUNDS: Final = 60


@dataclass(frozen=True)
class Trial:
    """What one source gave when tried alone: a reading, or else the reason why not."""

    name: SourceName
    reading: NodeReading | None
    reason: str = ""


def open_source(
    settings: SourceSettings, interval_seconds: float, shell: Shell | None = None
) -> Source:
    """Return a source that reads through the best that the node has. Nothing runs until `read`.

    With an SSH shell, only dcgmi and nvidia-smi are used. The caller closes a shell that it gives.
    """
    return _Chooser(settings, interval_seconds, shell)


async def try_sources(
    settings: SourceSettings, interval_seconds: float, shell: Shell | None = None
) -> list[Trial]:
    """Try each allowed source alone, best first."""
    place = shell or LocalShell()

    async def attempt(name: SourceName) -> Trial:
        source = _open(name, settings, min(interval_seconds, 1), place)
        try:
            reading = await source.read()
            # DCGM's profiling fields are blank in its first rows.
            for _ in range(2 if name == "dcgmi" else 0):
                reading = reading if _profiled([reading], set()) else await source.read()
            return Trial(name, reading)
        except SourceUnavailable as error:
            return Trial(name, None, str(error))
        finally:
            await source.close()

    try:
        return await asyncio.gather(*map(attempt, _allowed(settings, place)))
    finally:
        if shell is None:
            await place.close()


def _allowed(settings: SourceSettings, shell: Shell) -> list[SourceName]:
    names = [name for name in SOURCE_NAMES if name in settings.use]
    return [name for name in names if shell.host is None or name in _PROGRAMS]


def _open(name: SourceName, settings: SourceSettings, interval: float, shell: Shell) -> Source:
    """Each is imported only if it is used, because the agent's memory is tight."""
    if name == "nvml":
        from gpuwarden_agent.sources.nvml import NvmlSource

        return NvmlSource(interval)
    if name == "dcgm-exporter":
        from gpuwarden_agent.sources.exporter import ExporterSource

        return ExporterSource(settings.exporter_url)
    if name == "dcgmi":
        from gpuwarden_agent.sources.dcgmi import DcgmiSource

        return DcgmiSource(shell, interval)
    from gpuwarden_agent.sources.smi import SmiSource

    return SmiSource(shell)


class _Chooser:
    name = "auto"

    def __init__(self, settings: SourceSettings, interval: float, shell: Shell | None) -> None:
        self._interval_seconds = interval
        self._shell = shell or LocalShell()
        self._owns_shell = shell is None
        self._place = f" on {self._shell.host}" if self._shell.host else ""
        self._candidates = {
            name: Candidate(_open(name, settings, interval, self._shell), interval)
            for name in _allowed(settings, self._shell)
        }
        self._continuity = Continuity()
        self._working: set[str] = set()
        self._dcgmi_useless_rounds = 0
        self._first = True
        self._dropped: Counter[str] = Counter()

    async def read(self) -> NodeReading:
        everyone = list(self._candidates.values())
        await self._ask(everyone)
        # A slow start or login must not pass for a node without GPUs.
        while self._first and _undecided(everyone):
            await self._ask(everyone)
        self._first = False
        return self._join(everyone)

    async def close(self) -> None:
        await asyncio.gather(*(candidate.close() for candidate in self._candidates.values()))
        if self._owns_shell:
            await self._shell.close()

    async def _ask(self, everyone: list[Candidate]) -> None:
        started = asyncio.get_running_loop().time()
        direct = [each for each in everyone if each.name not in _PROGRAMS]
        programs = [each for each in everyone if each.name in _PROGRAMS]
        running = [each for each in programs if each.works]
        for candidate in (*direct, *running):
            self._begin(candidate)
        await _wait(_expected(direct), started + 0.4 * self._interval_seconds)
        for candidate in programs:
            if not self._needed(candidate, direct):
                await candidate.close()
            elif candidate not in running:
                self._begin(candidate)
        deadline = started + 0.8 * self._interval_seconds
        await _wait(_expected(everyone), deadline)
        if not any(each.reading for each in everyone):
            await _wait(everyone, deadline)

    def _begin(self, candidate: Candidate) -> None:
        """One that failed is tried ever more rarely, unless nothing else works."""
        if candidate.rounds_to_skip and any(each.works for each in self._candidates.values()):
            candidate.rounds_to_skip -= 1
        else:
            candidate.rounds_to_skip = 0
            candidate.begin()

    def _needed(self, program: Candidate, direct: list[Candidate]) -> bool:
        nvml = self._candidates.get("nvml")
        nvml_serves = nvml is not None and nvml.works is not False
        if program.name == "nvidia-smi":
            return not nvml_serves  # It reads the same library.
        if any(each.reading_now for each in _expected(direct)):
            return bool(program.works) or not nvml_serves  # It is too early to tell.
        frozen = {pair for each in direct for pair in each.frozen}
        if _profiled([each.reading for each in direct if each.reading], frozen):
            return False
        # Beside NVML, dcgmi is there only for profiling, which many GPUs do not have.
        if not nvml_serves or self._dcgmi_useless_rounds >= _USELESS_ROUNDS_MAX + _REST_ROUNDS:
            self._dcgmi_useless_rounds = 0
        return self._dcgmi_useless_rounds < _USELESS_ROUNDS_MAX

    def _join(self, everyone: list[Candidate]) -> NodeReading:
        readings = [reading for each in everyone if (reading := each.take())]
        for candidate in everyone:
            while candidate.replaced:
                self._continuity.keep_xids(candidate.replaced.pop(0))
        self._judge_dcgmi(readings)
        self._log_changes(everyone, falls_back=bool(readings))
        if not readings:
            raise SourceUnavailable(_explain(everyone))
        frozen = {pair for each in everyone for pair in each.frozen}
        joined = self._continuity.join(readings, frozen)
        self._count_dropped(joined)
        return joined

    def _count_dropped(self, reading: NodeReading) -> None:
        """Log the first of each kind, and then each time that its count gains a digit."""
        for kind, count in reading.dropped.items():
            before = self._dropped[kind]
            total = self._dropped[kind] = before + count
            if not before or len(str(total)) > len(str(before)):
                log.warning("Unusable %s dropped so far%s: %d.", kind, self._place, total)

    def _judge_dcgmi(self, readings: list[NodeReading]) -> None:
        own = next((reading for reading in readings if reading.source == "dcgmi"), None)
        loads = [device for gpu in (own.gpus if own else ()) for device in devices(gpu)]
        if any(device.engine_ratio is not None for device in loads):
            self._dcgmi_useless_rounds = 0
        elif own or self._dcgmi_useless_rounds >= _USELESS_ROUNDS_MAX:
            self._dcgmi_useless_rounds += 1

    def _log_changes(self, everyone: list[Candidate], falls_back: bool) -> None:
        place = self._place
        for candidate in everyone:
            if candidate.works and candidate.name not in self._working:
                self._working.add(candidate.name)
                log.info("The source %s works%s.", candidate.name, place)
            elif candidate.works is False and candidate.name in self._working:
                self._working.remove(candidate.name)
                if falls_back:
                    log.warning(
                        "Going on without %s%s. %s", candidate.name, place, candidate.reason
                    )


def _undecided(candidates: list[Candidate]) -> bool:
    untried = any(each.works is None for each in candidates)
    return untried and not any(each.reading for each in candidates)


def _expected(candidates: list[Candidate]) -> list[Candidate]:
    """A source that failed last time is tried in the background, and not waited for."""
    return [each for each in candidates if each.works is not False]


async def _wait(candidates: list[Candidate], deadline: float) -> None:
    if tasks := [each.task for each in candidates if each.task and each.reading_now]:
        await asyncio.wait(tasks, timeout=max(0, deadline - asyncio.get_running_loop().time()))


def _profiled(readings: list[NodeReading], frozen: set[tuple[str, str]]) -> bool:
    """Tell whether some source gives live engine activity for each GPU that answers."""
    gpus = [(each.source, gpu) for each in readings for gpu in each.gpus if has_readings(gpu)]
    profiled = {
        gpu.uuid
        for source, gpu in gpus
        if (source, gpu.uuid) not in frozen
        and any(device.engine_ratio is not None for device in devices(gpu))
    }
    return bool(gpus) and all(gpu.uuid in profiled for _, gpu in gpus)


def _explain(candidates: list[Candidate]) -> str:
    if not candidates:
        return "Over SSH only dcgmi and nvidia-smi work. Add one of them to sources.use."
    tried = [each for each in candidates if each.task] or candidates
    if len({each.reason for each in tried}) == 1 and tried[0].works is False:
        return tried[0].reason
    return " ".join(["No GPU source works.", *(f"{each.name}: {each.reason}" for each in tried)])
