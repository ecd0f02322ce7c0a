"""The engine inside the server, with its checkpoint in a file."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.replay.pipeline import show
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import Acknowledgement, Demand, NodeSample, Telemetry, Tick, Usage
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server.service import Service
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine, Memory

log = logging.getLogger(__name__)

FILE_NAME = "engine.checkpoint"


class EmbeddedEngine(Service):
    """Set `keep_usage` and `flush_usage` before it runs."""

    name = "engine"
    keep_usage: Callable[[Usage], None]
    flush_usage: Callable[[], Awaitable[None]]

    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._settings = settings.stream
        self._fleet = fleet
        self._path = settings.state_path / FILE_NAME
        self._engine = Engine(settings.rules, self._load())
        self._engine.republish()
        self._findings_unsaved = False
        self._save_now = asyncio.Event()
        # One thread, so that the last save cannot overtake one that was cancelled in mid-write.
        self._writing = ThreadPoolExecutor(1, "checkpoint")

    @property
    def knows_nodes(self) -> bool:
        return bool(self._engine.memory.nodes)

    def publish(self, message: Telemetry | Demand) -> None:
        if isinstance(message, Demand):
            self._fleet.apply(message)
            return
        self._engine.feed(message, self._engine.memory.next_offset)
        outputs = self._engine.drain()
        show(outputs, self._fleet)
        for record in outputs.usage:
            self.keep_usage(record)
        self._findings_unsaved |= bool(outputs.findings)
        # There is no input to replay after a crash, and an XID is told only once.
        if any(finding.peak_severity == "critical" for finding in outputs.findings):
            self._save_now.set()
        self._fleet.caught_up |= isinstance(message, NodeSample)

    async def acknowledge(self, command: Acknowledgement) -> None:
        self.publish(command)

    async def run(self) -> None:
        interval, saved_at = self._settings.tick_seconds, time.monotonic()
        while True:
            self.publish(Tick(at_ms=self._fleet.now_ms(), interval_ms=round(interval * 1000)))
            self._fleet.forget_resolved()
            overdue = time.monotonic() - saved_at >= self._settings.checkpoint_seconds
            if overdue or self._findings_unsaved:
                saved_at = time.monotonic()
                await self.save()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._save_now.wait(), interval)

    async def save(self) -> None:
        """Store the usage so far, and then the checkpoint that covers it."""
        data = snapshots.dump(self._engine.memory)
        self._findings_unsaved = False
        self._save_now.clear()
        # History reports its own faults, and they must not cost a latched fault too.
        with suppress(UserError):
            await self.flush_usage()
        try:
            await asyncio.wrap_future(self._writing.submit(_replace, self._path, data))
        except OSError as error:
            self._findings_unsaved = True
            log.error(
                "Cannot save %s: %s. Check the free space and rights of state_dir.",
                self._path,
                error.strerror,
                extra={"once_a_minute": True},
            )

    def _load(self) -> Memory | None:
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(
                f"Cannot read {self._path}: {error.strerror}. Check its rights."
            ) from None
        way_out = "Move it away. History is kept, and windows fill again."
        return snapshots.restore(data, str(self._path), way_out)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
