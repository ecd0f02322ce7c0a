"""Reads a node through the best sources that it has."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Final

from gpuwarden_agent.sources.base import NodeReading, Source, SourceContext
from gpuwarden_agent.sources.candidate import SourceCandidate
from gpuwarden_agent.sources.continuity import Continuity
from gpuwarden_agent.sources.kernel_log import KernelLog
from gpuwarden_agent.sources.merge import devices, has_readings
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_agent.sources.table import SOURCES
from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_common.shell import Shell
from gpuwarden_schemas import GpuSample

log = logging.getLogger(__name__)

_USELESS_ROUNDS_MAX: Final = 6
_REST_ROUNDS: Final = 60
_XID_PAUSE_SECONDS: Final = 0.05


@dataclass(frozen=True)
class Trial:
    """What one source gave when tried alone: a reading, or else the reason why not."""

    name: str
    reading: NodeReading | None
    reason: str = ""


async def try_sources(
    settings: SourceSettings, interval_seconds: float, shell: Shell
) -> list[Trial]:
    """Try each allowed source alone, best first."""

    async def attempt(source: Source) -> Trial:
        try:
            reading = await source.read()
            for _ in range(reading.traits.warm_up_reads):
                reading = reading if _profiled([reading], set()) else await source.read()
            return Trial(source.name, reading)
        except SourceUnavailable as error:
            return Trial(source.name, None, str(error))
        finally:
            await source.close()

    context = SourceContext(settings, min(interval_seconds, 1), shell)
    return await asyncio.gather(*map(attempt, _allowed_sources(context)))


def _allowed_sources(context: SourceContext) -> list[Source]:
    return [
        resolve_name(f"{__package__}.{row.class_path}")(context)
        for name, row in SOURCES.items()
        if name in context.settings.use and (context.shell.host is None or row.runs_program)
    ]


class SourceChooser:
    """A source that reads through the best that the node has. Nothing runs until `read`.

    Over SSH, only sources that run a program are used. The caller closes the shell.
    """

    name = "auto"

    def __init__(self, settings: SourceSettings, interval: float, shell: Shell) -> None:
        self._interval_seconds = interval
        self._on_host = f" on {shell.host}" if shell.host else ""
        sources = _allowed_sources(SourceContext(settings, interval, shell, self._add_xids))
        self._candidates = [SourceCandidate(source, interval) for source in sources]
        self._kernel_log = KernelLog("" if shell.host else settings.kernel_log)
        self._continuity = Continuity(self._kernel_log)
        self._working: set[str] = set()
        self._first = True
        self._dropped: Counter[str] = Counter()
        self._look_for_xids = asyncio.Event()

    async def read(self) -> NodeReading:
        candidates = self._candidates
        await self._read_round(candidates)
        # A slow start, login or source must not look like a node without GPUs.
        while _undecided(candidates, self._first):
            await self._read_round(candidates)
        self._first = False
        # The first reading opens the kernel log, which can be waited for only from then on.
        self._look_for_xids.set()
        return self._join(candidates)

    async def wait_for_xids(self, last: Callable[[], Sequence[GpuSample]]) -> tuple[GpuSample, ...]:
        """Return the GPUs that `last` gives, as soon as any has a new XID. No source is read."""
        while True:
            await asyncio.sleep(_XID_PAUSE_SECONDS)  # A storm is taken in batches.
            with self._kernel_log.calling(self._look_for_xids.set):
                await self._look_for_xids.wait()
            self._look_for_xids.clear()
            if gpus := self._continuity.with_new_xids(last()):
                return gpus

    async def close(self) -> None:
        await asyncio.gather(*(candidate.close() for candidate in self._candidates))
        self._kernel_log.close()

    def _add_xids(self, source: str, xids: dict[str, list[int]]) -> None:
        self._continuity.add_xids(source, xids)
        self._look_for_xids.set()

    async def _read_round(self, candidates: list[SourceCandidate]) -> None:
        started = asyncio.get_running_loop().time()
        direct = [each for each in candidates if not each.traits.runs_program]
        programs = [each for each in candidates if each.traits.runs_program]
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
        await _wait(_expected(candidates), deadline)
        if not any(each.reading for each in candidates):
            await _wait(candidates, deadline)

    def _begin(self, candidate: SourceCandidate) -> None:
        """A source that failed is retried with backoff, unless nothing else works."""
        if candidate.rounds_to_skip and any(each.works for each in self._candidates):
            candidate.rounds_to_skip -= 1
        else:
            candidate.rounds_to_skip = 0
            candidate.begin()

    def _needed(self, program: SourceCandidate, direct: list[SourceCandidate]) -> bool:
        has_driver = any(each.traits.calls_driver and each.works is not False for each in direct)
        if program.traits.driver_fallback:
            return not has_driver
        if any(each.reading_now for each in _expected(direct)):
            return bool(program.works) or not has_driver  # It is too early to tell.
        frozen = {pair for each in direct for pair in each.frozen}
        if _profiled([each.reading for each in direct if each.reading], frozen):
            return False
        # Beside the driver, a program is there only for profiling, which many GPUs do not have.
        if not has_driver or program.useless_rounds >= _USELESS_ROUNDS_MAX + _REST_ROUNDS:
            program.useless_rounds = 0
        return program.useless_rounds < _USELESS_ROUNDS_MAX

    def _join(self, candidates: list[SourceCandidate]) -> NodeReading:
        readings = [reading for each in candidates if (reading := each.take())]
        for candidate in candidates:
            _count_useless_round(candidate, readings)
            while candidate.replaced:
                self._continuity.keep_xids(candidate.replaced.pop(0))
        self._log_changes(candidates, falls_back=bool(readings))
        if not readings:
            raise SourceUnavailable(_explain(candidates))
        frozen = {pair for each in candidates for pair in each.frozen}
        joined = self._continuity.join(readings, frozen)
        self._count_dropped(joined)
        return joined

    def _count_dropped(self, reading: NodeReading) -> None:
        """Log the first of each kind, and then each time that its count gains a digit."""
        for kind, count in reading.dropped.items():
            before = self._dropped[kind]
            total = self._dropped[kind] = before + count
            if not before or len(str(total)) > len(str(before)):
                log.warning("Unusable %s dropped so far%s: %d.", kind, self._on_host, total)

    def _log_changes(self, candidates: list[SourceCandidate], falls_back: bool) -> None:
        place = self._on_host
        for candidate in candidates:
            if candidate.works and candidate.name not in self._working:
                self._working.add(candidate.name)
                log.info("The source %s works%s.", candidate.name, place)
            elif candidate.works is False and candidate.name in self._working:
                self._working.remove(candidate.name)
                if falls_back:
                    log.warning(
                        "Going on without %s%s. %s", candidate.name, place, candidate.reason
                    )


def _count_useless_round(candidate: SourceCandidate, readings: list[NodeReading]) -> None:
    """Count the rounds in a row without profiling from this source, and those that it rests."""
    own = [reading for reading in readings if reading.source == candidate.name]
    loads = [device for reading in own for gpu in reading.gpus for device in devices(gpu)]
    if any(device.engine_ratio is not None for device in loads):
        candidate.useless_rounds = 0
    elif own or candidate.useless_rounds >= _USELESS_ROUNDS_MAX:
        candidate.useless_rounds += 1


def _undecided(candidates: list[SourceCandidate], is_first: bool) -> bool:
    untried = is_first and any(each.works is None for each in candidates)
    slow = any(each.works and each.reading_now for each in candidates)
    return (untried or slow) and not any(each.reading for each in candidates)


def _expected(candidates: list[SourceCandidate]) -> list[SourceCandidate]:
    """A source that failed last time is tried in the background, and not waited for."""
    return [each for each in candidates if each.works is not False]


async def _wait(candidates: list[SourceCandidate], deadline: float) -> None:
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


def _explain(candidates: list[SourceCandidate]) -> str:
    if not candidates:
        programs = " and ".join(name for name, row in SOURCES.items() if row.runs_program)
        return f"Over SSH only {programs} work. Add one of them to sources.use."
    tried = [each for each in candidates if each.task] or candidates
    if len({each.reason for each in tried}) == 1 and tried[0].works is False:
        return tried[0].reason
    return " ".join(["No GPU source works.", *(f"{each.name}: {each.reason}" for each in tried)])
