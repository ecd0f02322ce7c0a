"""The local driver as a service of the server, for `run`."""

import asyncio
import logging
import time
from contextlib import suppress

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.replay.pipeline import apply_outputs
from gpuwarden_common.errors import UserError
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import Demand, NodeSample, Telemetry, Tick
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.history.service import HistoryService
from gpuwarden_sinks.server.service import Service
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Memory
from gpuwarden_stream.local import CheckpointFile, LocalDriver

log = logging.getLogger(__name__)


class EmbeddedEngine(Service):
    """Applies each message at once, and saves checkpoints.

    It ticks by the fleet view's clock, unless a Prometheus is followed: then `Following` does.
    """

    name = "engine"

    def __init__(self, settings: Settings, fleet: Fleet, history: HistoryService) -> None:
        self._settings = settings.stream
        self._fleet = fleet
        self._is_local = not settings.prometheus.url
        self._history = history
        self._checkpoint = CheckpointFile(settings.state_path)
        self._driver = LocalDriver(settings.rules, self._checkpoint.load())
        # The view may count as caught up before any message, and open faults must be in it by then.
        apply_outputs(self._driver.drain(), fleet)
        self._findings_unsaved = False
        self._save_now = asyncio.Event()
        self._save_problem = ProblemLog(
            log, "The checkpoint can be saved again", level=logging.ERROR
        )

    @property
    def memory(self) -> Memory:
        return self._driver.engine.memory

    def publish(self, message: Telemetry | Demand) -> None:
        if isinstance(message, Demand):
            self._fleet.apply(message)
            return
        self._driver.feed(message)
        outputs = self._driver.drain()
        apply_outputs(outputs, self._fleet)
        for record in outputs.usage:
            self._history.add(record)
        self._findings_unsaved |= bool(outputs.findings)
        # There is no input to replay after a crash, and an XID is reported only once.
        if any(finding.peak_severity == "critical" for finding in outputs.findings):
            self._save_now.set()
        if isinstance(message, NodeSample) and self._is_local:
            self._fleet.set_caught_up(True)

    async def run(self) -> None:
        interval, saved_at = self._settings.tick_seconds, time.monotonic()
        while True:
            if self._is_local:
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
        snapshot = snapshots.dump(self.memory)
        self._findings_unsaved = False
        self._save_now.clear()
        # History logs its own errors. They must not block the checkpoint, which has latched faults.
        with suppress(UserError):
            await self._history.flush()
        try:
            await self._checkpoint.save(snapshot)
        except OSError as error:
            self._findings_unsaved = True
            self._save_problem.report(
                f"Cannot save {self._checkpoint.path}: {error.strerror}. "
                "Check the free space and permissions of state_dir."
            )
        else:
            self._save_problem.clear()
