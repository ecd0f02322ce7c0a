"""nvidia-smi, which every node with a driver has."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from gpuwarden_agent.formats.fields import UNRESPONSIVE, Dropped, Readings
from gpuwarden_agent.formats.samples import gpu_sample, whole_number
from gpuwarden_agent.formats.smi import LOST_LINE, RowParser, SmiRow
from gpuwarden_agent.formats.smi_columns import COLUMNS, IDENTITY_COLUMNS
from gpuwarden_agent.sources.base import GpuProcess, NodeReading, SourceContext
from gpuwarden_agent.sources.smi_details import (
    Details,
    MigNames,
    parse_listing,
    parse_nvlinks,
    parse_report,
)
from gpuwarden_common.duplicates import tell_apart
from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_common.limits import GPUS_PER_NODE_MAX
from gpuwarden_common.shell import CommandTimedOut, Completed, ShellError
from gpuwarden_schemas import GpuSample

_CSV: Final = "--format=csv,noheader,nounits"
_TIMEOUT_SECONDS_MIN: Final = 4
_TIMEOUT_SECONDS_MAX: Final = 30
_SLOW_EVERY_READS: Final = 6
_BAD_ARGUMENT: Final = 2
# A corrupt infoROM (14) still leaves the whole answer.
_USABLE_STATUSES: Final = (0, 14)
_OLDER_NAMES: Final = {"clocks_event_reasons.active": "clocks_throttle_reasons.active"}
_REMAPPED_ROWS: Final = ["gpu_uuid", *(name for name in COLUMNS if name.startswith("remapped_"))]


@dataclass
class _QueryResult:
    """The rows of one query, by UUID. `complete` is whether it ended well and all could be read."""

    rows: dict[str, SmiRow] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    complete: bool = False
    hung: bool = False
    error_text: str = ""


class SmiSource:
    """One faulty GPU stalls or fails a query of all, so it is then queried separately."""

    name = "nvidia-smi"

    def __init__(self, context: SourceContext) -> None:
        self._shell = context.shell
        self._columns: list[str] = []
        self._timeout_seconds: float = _TIMEOUT_SECONDS_MAX
        self._known: dict[str, SmiRow] = {}
        self._suspects: dict[str, asyncio.Task[_QueryResult]] = {}
        self._lost: set[str] = set()
        self._details: dict[str, Details] = {}
        self._tried: set[str] = set()
        self._mig_names: MigNames = {}
        self._remapped: dict[str, Readings] = {}
        self._nvlinks: dict[str, int] = {}
        self._reads = 0
        self._dropped = Dropped()

    async def read(self) -> NodeReading:
        self._dropped = Dropped()
        if not self._columns:
            self._columns = await self._supported_columns()
        result = await self._query_healthy()
        self._known = result.rows if result.complete else self._known | result.rows
        rows = {uuid: row for uuid, row in result.rows.items() if not row.lost}
        only = [] if result.complete else list(rows)
        processes = None
        described: dict[str, Details] = {}
        if rows:
            processes, described, _ = await asyncio.gather(
                self._list_processes(only), self._describe(rows, only), self._read_slow(only)
            )
        self._reads += 1
        reading = NodeReading(
            self.name,
            [],
            # An SSH login can land in a Slurm job's cgroup, and see only that job's GPUs.
            lists_all_gpus=result.complete and self._shell.host is None,
            lists_all_instances=all(uuid in described for uuid in rows if rows[uuid].mig_enabled),
            dropped=self._dropped,
            buses={uuid: row.bus_id for uuid, row in self._known.items() if row.bus_id},
        )
        for uuid in sorted(self._known, key=lambda uuid: self._known[uuid].index or 0):
            self._add_gpu(reading, uuid, rows.get(uuid), described.get(uuid), processes)
        return reading

    async def close(self) -> None:
        tasks, self._suspects = self._suspects.values(), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _add_gpu(
        self,
        reading: NodeReading,
        uuid: str,
        row: SmiRow | None,
        details: Details | None,
        apps: list[GpuProcess] | None,
    ) -> None:
        known = self._known[uuid]
        lost = row is None and (known.lost or uuid in self._lost)
        readings: Readings = {UNRESPONSIVE: lost or uuid in self._suspects}
        if row:
            readings = self._remapped.get(uuid, {}) | row.readings
        elif known.lost and "recovery_action" in known.readings:
            readings["recovery_action"] = known.readings["recovery_action"]
        gpu = gpu_sample(
            uuid, readings, index=known.index, model=known.model, serial=known.serial, lost=lost
        )
        gpu.nvlinks_up = self._nvlinks.get(uuid) if row else None
        reading.gpus.append(gpu)
        if uuid in self._details and (minor := self._details[uuid].minor) is not None:
            reading.minors[uuid] = minor
        if row and row.mig_enabled and details:
            gpu.instances = details.instances
            reading.processes = [*(reading.processes or ()), *details.processes]
        elif row and not row.mig_enabled and apps is not None:
            own = [process for process in apps if process.uuid == uuid]
            gpu.process_count = len(own)
            reading.processes = [*(reading.processes or ()), *own]

    async def _supported_columns(self) -> list[str]:
        """An older driver refuses the whole query if it names one newer field."""
        done = await self._run(["--help-query-gpu"])
        offered = set(re.findall(r'"([\w.]+)"', done.stdout))
        if "uuid" not in offered:
            raise _failure(done.error_text)
        wanted = (*IDENTITY_COLUMNS, *COLUMNS)
        names = (name if name in offered else _OLDER_NAMES.get(name, "") for name in wanted)
        return [name for name in names if name in offered]

    async def _query_healthy(self) -> _QueryResult:
        self._review_suspects()
        healthy = [uuid for uuid in self._known if uuid not in self._suspects]
        if not self._suspects:
            result = await self._query([])
        else:
            result = (
                await self._query(healthy) if healthy else _QueryResult(error_text="no GPU answers")
            )
            result.complete = False
        self._lost = (self._lost | result.lost) - result.rows.keys()
        missing = [uuid for uuid in healthy if uuid not in result.rows]
        if missing and (result.hung or result.lost):
            self._suspects |= {uuid: asyncio.create_task(self._query([uuid])) for uuid in missing}
            await asyncio.wait([self._suspects[uuid] for uuid in missing])
            result.rows |= self._review_suspects()
        if not result.rows and not self._lost:
            await self.close()
            raise _failure(result.error_text)
        return result

    def _review_suspects(self) -> dict[str, SmiRow]:
        """Query the lost or hung GPUs again, and return the rows of those that recovered."""
        rows: dict[str, SmiRow] = {}
        for uuid, task in list(self._suspects.items()):
            if not task.done():
                continue
            result = _QueryResult() if isinstance(task.exception(), ShellError) else task.result()
            if result.hung or uuid in result.lost:
                self._lost |= result.lost
                self._suspects[uuid] = asyncio.create_task(self._query([uuid]))
            else:
                del self._suspects[uuid]
                self._lost.discard(uuid)
                rows |= result.rows
        return rows

    async def _query(self, only: Sequence[str]) -> _QueryResult:
        started, parser = time.monotonic(), RowParser(self._columns)
        try:
            done = await self._run([f"--query-gpu={','.join(self._columns)}", _CSV], only)
        except CommandTimedOut as error:
            if not self._known:
                raise
            if not only:  # It may be slow, not hung.
                self._set_timeout(self._timeout_seconds * 1.25)
            return _QueryResult(hung=True, error_text=str(error).partition(". ")[0])
        if done.status == _BAD_ARGUMENT and not only:
            self._columns = []
            raise _failure(done.error_text)
        result = _QueryResult(complete=done.status in _USABLE_STATUSES, error_text=done.error_text)
        by_bus = {_bus(row.bus_id): uuid for uuid, row in self._known.items() if row.bus_id}
        for bus in LOST_LINE.findall(done.stdout + done.stderr):
            result.complete = False
            result.lost.update([by_bus[_bus(bus)]] if _bus(bus) in by_bus else [])
        rows = self._parse(done.stdout, parser, result)[:GPUS_PER_NODE_MAX]
        samples = [GpuSample(uuid=row.uuid, index=row.index) for row in rows]
        tell_apart(samples)
        for row, sample in zip(rows, samples, strict=True):
            uuid = sample.uuid if row.uuid else by_bus.get(_bus(row.bus_id))
            if not uuid:
                result.complete = False
            elif row.lost and uuid in self._known:
                result.rows[uuid] = self._known[uuid]._replace(lost=True, readings=row.readings)
            else:
                result.rows[uuid] = row
        if result.complete and not only:
            # Without persistence mode, a healthy nvidia-smi takes seconds.
            self._set_timeout(3 * (time.monotonic() - started))
        return result

    def _set_timeout(self, seconds: float) -> None:
        self._timeout_seconds = round(min(max(seconds, _TIMEOUT_SECONDS_MIN), _TIMEOUT_SECONDS_MAX))

    def _parse(self, text: str, parser: RowParser, result: _QueryResult) -> list[SmiRow]:
        rows = []
        for line in text.splitlines():
            if "," in line:  # The rest are warnings, such as that of a corrupt infoROM.
                try:
                    rows.append(parser.parse(line.split(","), self._dropped))
                except ValueError:
                    self._dropped["lines"] += 1
                    result.complete = False
        return rows

    async def _list_processes(self, only: Sequence[str]) -> list[GpuProcess] | None:
        text = await self._try(["--query-compute-apps=gpu_uuid,pid", _CSV], only)
        if text is None:
            return None
        cells = (line.partition(",") for line in text.splitlines())
        found = ((uuid.strip(), whole_number(pid.strip())) for uuid, _, pid in cells)
        return list(dict.fromkeys(GpuProcess(pid, uuid) for uuid, pid in found if pid is not None))

    async def _describe(self, rows: dict[str, SmiRow], only: Sequence[str]) -> dict[str, Details]:
        """The full report is slow, so without MIG it is read only for a new GPU's minor number."""
        mig = [uuid for uuid, row in rows.items() if row.mig_enabled]
        again = self._reads % _SLOW_EVERY_READS == 0  # What failed once must not stay unknown.
        new = rows.keys() - (self._details.keys() if again else self._tried)
        self._tried = set(rows)
        if not mig and not new:
            return {}
        text = await self._try(["-q", "-x"], only if new else mig) or ""
        described = parse_report(text, self._mig_names, self._dropped)
        reshaped = (_shape(self._details.get(u)) != _shape(described[u]) for u in described)
        if (mig and again) or any(reshaped):
            self._mig_names = parse_listing(await self._try(["-L"], []) or "")
            described = parse_report(text, self._mig_names, Dropped())
        kept = {uuid: details for uuid, details in self._details.items() if uuid in self._known}
        self._details = kept | described
        return described

    async def _read_slow(self, only: Sequence[str]) -> None:
        """NVLinks need a run of their own, and on older drivers so do remapped rows."""
        if self._reads % _SLOW_EVERY_READS:
            return
        # This command takes no list of GPUs, and a faulty one would stall it.
        self._nvlinks = {} if only else parse_nvlinks(await self._try(["nvlink", "-s"], []) or "")
        if _REMAPPED_ROWS[1] not in self._columns:
            query = f"--query-remapped-rows={','.join(_REMAPPED_ROWS)}"
            text = await self._try([query, _CSV], only) or ""
            rows = self._parse(text, RowParser(_REMAPPED_ROWS), _QueryResult())
            self._remapped = {row.uuid: row.readings for row in rows}

    async def _try(self, arguments: list[str], only: Sequence[str]) -> str | None:
        with suppress(ShellError):
            done = await self._run(arguments, only)
            if done.status in _USABLE_STATUSES:
                return done.stdout
        return None

    async def _run(self, arguments: list[str], only: Sequence[str] = ()) -> Completed:
        choice = ["-i", ",".join(only)] if only else []
        return await self._shell.run(["nvidia-smi", *arguments, *choice], self._timeout_seconds)


def _bus(bus_id: str) -> str:
    """The domain has eight digits in a row, and four in an error."""
    return bus_id.upper()[-12:]


def _shape(details: Details | None) -> list[tuple[int, float | None]]:
    return [(each.id, each.memory_total_mib) for each in details.instances] if details else []


def _failure(error_text: str) -> SourceUnavailable:
    return SourceUnavailable(f"nvidia-smi failed: {error_text}. Run it on the node to see why.")
