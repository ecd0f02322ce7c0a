"""DCGM's host engine, through one long-running `dcgmi dmon`."""

import asyncio
import logging
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from gpuwarden_agent.formats.dmon import parse_row, row_entity
from gpuwarden_agent.formats.fields import BY_ID, PROFILING_IDS, UNRESPONSIVE, Dropped, Readings
from gpuwarden_agent.formats.samples import gpu_sample, mig_sample
from gpuwarden_agent.sources.base import NodeReading, SourceContext
from gpuwarden_common.duplicates import tell_apart
from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_common.limits import GPUS_PER_NODE_MAX
from gpuwarden_common.shell import Child, ShellError
from gpuwarden_schemas import GpuSample

log = logging.getLogger(__name__)

Entity = tuple[str, int]

_TIMEOUT_SECONDS: Final = 10
_DISCOVER_EVERY_READS: Final = 30
_ROWS_KEPT: Final = 8
_REMEDY: Final = (
    "Start the host engine (systemctl start nvidia-dcgm), or check `dcgmi dmon -e 203`."
)

# One refused field fails the whole command, so each plan asks for less than the one before.
# The two lists are searched apart: a GPU decides the first, and DCGM's version the second.
_PROFILING_PLANS: Final[tuple[frozenset[int], ...]] = (
    PROFILING_IDS,
    PROFILING_IDS - {1016},
    PROFILING_IDS - {1016, 1007, 1008},
    frozenset((1001, 1002, 1004, 1005)),
    frozenset(),
)
_WITHOUT_PIPES: Final = 2
_WITHOUT_PROFILING: Final = len(_PROFILING_PLANS) - 1
_PLAIN: Final = frozenset(BY_ID) - PROFILING_IDS - {153, 160, 251}
_PLAIN_PLANS: Final = (
    _PLAIN,
    _PLAIN - {1523},
    _PLAIN - {1523, 100, 113, 236, 238, 253, 390, 391, 392},
    frozenset((203, 250, 252, 150, 155, 156, 230)),
)
# Too many passes, or one unsupported field: fewer profiling fields may do.
_TOO_MUCH_PROFILING: Final = (-38, -6)
_CONNECTION_LOST: Final = -21

# Rows come twice an interval, and a burst in either must show.
_AVERAGED: Final = frozenset(BY_ID[id].key for id in (*PROFILING_IDS, 203, 206, 207))

_GPU: Final = re.compile(
    r"^\| *(\d+) *\| *Name: *(.*?) *\|\n(?:\| +\|.*\n)*?\| +\| *Device UUID: *(GPU-[\w-]+)", re.M
)
_BUS: Final = re.compile(r"PCI Bus ID: *([\w:.]+).*\n.*Device UUID: *(GPU-[\w-]+)")
_NVLINKS: Final = re.compile(r"gpuId (\d+):\s+([UDX_ ]+)")
_PARENT: Final = re.compile(r"\| *GPU \d+ *\|.*\(EntityID: (\d+)\)")
_INSTANCE: Final = re.compile(r"\| *-> I \d+/(\d+) *\|.*\(EntityID: (\d+)\)")


@dataclass
class _DcgmGpu:
    """`id` is DCGM's, and `instances` gives DCGM's id for each of NVML's instance ids."""

    id: int
    model: str
    uuid: str
    instances: dict[int, int] = field(default_factory=dict)


class _Ended(SourceUnavailable):
    """dmon has exited. `code` is DCGM's result."""

    def __init__(self, error_text: str, code: int) -> None:
        super().__init__(f"dcgmi dmon ended: {error_text}. {_REMEDY}")
        self.code = code


class _Monitor:
    """One run of dmon. Its rows are read as they come, so that each one's age is known."""

    def __init__(self, child: Child, fields: tuple[int, ...], entities: list[Entity]) -> None:
        self.child = child
        self.dropped = Dropped()
        self._columns = [BY_ID[id] for id in fields]
        self._rows: dict[Entity, deque[tuple[float, Readings]]] = {
            entity: deque(maxlen=_ROWS_KEPT) for entity in entities
        }
        self._arrived = asyncio.Event()
        self._last_message = ""
        self.ending = asyncio.create_task(self._follow())
        self.ending.add_done_callback(lambda _: self._arrived.set())

    async def take(self, period_seconds: float) -> dict[Entity, Readings]:
        """Return what has come since the last call, waiting if nothing has. No row counts twice."""
        oldest = time.monotonic() - 3 * period_seconds
        for rows in self._rows.values():
            while rows and rows[0][0] < oldest:
                rows.popleft()
        try:
            async with asyncio.timeout(period_seconds + _TIMEOUT_SECONDS):
                while not any(self._rows.values()):
                    await self._more()
        except TimeoutError:
            raise SourceUnavailable(f"dcgmi dmon prints no rows. {_REMEDY}") from None
        with suppress(TimeoutError):  # The rest of a tick may be on its way.
            async with asyncio.timeout(min(period_seconds, 0.5)):
                while not all(self._rows.values()):
                    await self._more()
        taken = {entity: _combine([row for _, row in rows]) for entity, rows in self._rows.items()}
        for rows in self._rows.values():
            rows.clear()
        return taken

    async def _more(self) -> None:
        if self.ending.done():
            raise self.ending.result()
        self._arrived.clear()
        await self._arrived.wait()

    async def _follow(self) -> SourceUnavailable:
        try:
            while (line := await self.child.stdout.readline()).endswith(b"\n"):
                self._add(line.decode(errors="replace").rstrip())
            done = await self.child.finish()
        except ShellError as error:
            return error
        except ValueError:
            return SourceUnavailable(f"dcgmi dmon prints an endless line. {_REMEDY}")
        error_text = (
            done.error_text if done.stderr.strip() else self._last_message or done.error_text
        )
        code = re.search(r"(?:Result:|Return:?) (-\d+)", error_text)
        # The exit status is DCGM's result modulo 256. A killed dmon did not refuse a field.
        by_status = done.status - 256 if done.status > 160 else _CONNECTION_LOST
        return _Ended(error_text, int(code[1]) if code else by_status)

    def _add(self, line: str) -> None:
        entity = row_entity(line)
        if entity not in self._rows:
            if "Error" in line:
                self._last_message = line[:300].rstrip(".")
            return
        try:
            row = parse_row(line, self._columns, self.dropped)
        except ValueError as error:
            log.debug("Skipped a row of dcgmi dmon: %s.", error)
            self.dropped["lines"] += 1
            row = None
        self._rows[entity].append((time.monotonic(), row.readings if row else {}))
        self._arrived.set()


class DcgmiSource:
    name = "dcgmi"

    def __init__(self, context: SourceContext) -> None:
        self._shell = context.shell
        # At the interval itself, dmon's drift would now and then leave a sample with no row.
        self._period_seconds = max(context.interval_seconds / 2, 0.1)
        self._gpus: list[_DcgmGpu] = []
        self._knows_instances = False
        self._buses: dict[str, str] = {}
        self._nvlinks: dict[int, int] = {}
        self._reads_until_discovery = 0
        self._profiling_plan = 0
        self._plain_plan = 0
        self._command: list[str] = []
        self._monitor: _Monitor | None = None

    async def read(self) -> NodeReading:
        try:
            if self._monitor and self._monitor.ending.done():
                await self.close()
            if self._monitor is None or self._reads_until_discovery <= 0:
                await self._discover()
            self._reads_until_discovery -= 1
            rows, dropped = await self._take()
        except SourceUnavailable:
            await self.close()
            raise
        if not any(row.keys() - {UNRESPONSIVE} for row in rows.values()):
            raise SourceUnavailable(f"dcgmi dmon prints no readable value. {_REMEDY}")
        samples = [_sample(gpu, rows, self._nvlinks.get(gpu.id)) for gpu in self._gpus]
        tell_apart(samples)
        return NodeReading(
            self.name,
            samples,
            lists_all_gpus=True,
            lists_all_instances=self._knows_instances,
            dropped=dropped,
            buses=self._buses,
        )

    async def close(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            self._shell.abandon(self._command, monitor.child)
            monitor.ending.cancel()
            await asyncio.wait([monitor.ending])

    async def _discover(self) -> None:
        done = await self._shell.run(["dcgmi", "discovery", "-l"], _TIMEOUT_SECONDS)
        if done.status:
            raise SourceUnavailable(f"dcgmi failed: {done.error_text}. {_REMEDY}")
        found = _GPU.findall(done.stdout)[:GPUS_PER_NODE_MAX]
        gpus = [_DcgmGpu(int(id), model, uuid) for id, model, uuid in found]
        if not gpus:
            raise SourceUnavailable("dcgmi finds no GPU. Check `dcgmi discovery -l` on the node.")
        self._buses = {uuid: bus for bus, uuid in _BUS.findall(done.stdout)}
        self._nvlinks = {}
        with suppress(ShellError):
            done = await self._shell.run(["dcgmi", "nvlink", "-s"], _TIMEOUT_SECONDS)
            self._nvlinks = {int(id): row.count("U") for id, row in _NVLINKS.findall(done.stdout)}
        done = await self._shell.run(["dcgmi", "discovery", "-c"], _TIMEOUT_SECONDS)
        self._knows_instances = done.status == 0
        _add_instances(gpus, done.stdout)
        # Profiling may have been refused only because another program had the counters.
        if gpus != self._gpus or self._profiling_plan == _WITHOUT_PROFILING:
            await self.close()
            self._profiling_plan = self._plain_plan = 0
        self._gpus = gpus
        self._reads_until_discovery = _DISCOVER_EVERY_READS

    async def _take(self) -> tuple[dict[Entity, Readings], Dropped]:
        while True:
            fresh = self._monitor is None
            monitor = self._monitor = self._monitor or await self._start()
            try:
                rows = await monitor.take(self._period_seconds)
            except _Ended as ended:
                if (
                    not fresh
                    or ended.code == _CONNECTION_LOST
                    or not self._ask_for_less(ended.code)
                ):
                    raise
                log.debug("Asking dcgmi for fewer fields, after result %d.", ended.code)
                await self.close()
            else:
                dropped, monitor.dropped = monitor.dropped, Dropped()
                return rows, dropped

    def _ask_for_less(self, code: int) -> bool:
        """Move on to the next plan after DCGM's result `code`, and return whether there is one."""
        if self._profiling_plan < _WITHOUT_PROFILING:
            fewer_may_do = code in _TOO_MUCH_PROFILING or self._profiling_plan < _WITHOUT_PIPES
            self._profiling_plan = self._profiling_plan + 1 if fewer_may_do else _WITHOUT_PROFILING
        elif self._plain_plan < len(_PLAIN_PLANS) - 1:
            self._profiling_plan, self._plain_plan = 0, self._plain_plan + 1
        else:
            return False
        return True

    async def _start(self) -> _Monitor:
        profiling, plain = _PROFILING_PLANS[self._profiling_plan], _PLAIN_PLANS[self._plain_plan]
        fields = (*sorted(profiling), *sorted(plain))
        instances = [id for gpu in self._gpus for id in gpu.instances.values()]
        command = ["dcgmi", "dmon", "-e", ",".join(map(str, fields))]
        command += ["-d", str(round(self._period_seconds * 1000))]
        if instances:
            names = [*(str(gpu.id) for gpu in self._gpus), *(f"i:{id}" for id in instances)]
            command += ["-i", ",".join(names)]
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                child = await self._shell.start(command)
        except TimeoutError:
            raise SourceUnavailable(f"dcgmi dmon does not start. {_REMEDY}") from None
        self._command = command
        entities = [*(("GPU", gpu.id) for gpu in self._gpus), *(("GPU-I", id) for id in instances)]
        return _Monitor(child, fields, entities)


def _add_instances(gpus: list[_DcgmGpu], hierarchy: str) -> None:
    by_id = {gpu.id: gpu for gpu in gpus}
    parent = None
    for line in hierarchy.splitlines():
        if match := _PARENT.match(line):
            parent = by_id.get(int(match[1]))
        elif parent and (match := _INSTANCE.match(line)):
            parent.instances[int(match[1])] = int(match[2])


def _combine(rows: list[Readings]) -> Readings:
    latest = {key: value for row in rows for key, value in row.items()}
    if len(latest) > 1:
        latest.pop(UNRESPONSIVE, None)
    for key in _AVERAGED & latest.keys():
        values = [row[key] for row in rows if key in row]
        latest[key] = sum(values) / len(values)
    return latest


def _sample(gpu: _DcgmGpu, rows: dict[Entity, Readings], nvlinks_up: int | None) -> GpuSample:
    instances = [mig_sample(id, rows["GPU-I", gpu.instances[id]]) for id in sorted(gpu.instances)]
    readings = rows["GPU", gpu.id]
    sample = gpu_sample(gpu.uuid, readings, index=gpu.id, model=gpu.model, instances=instances)
    sample.nvlinks_up = nvlinks_up
    return sample
