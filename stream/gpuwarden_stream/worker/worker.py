"""The stream worker: partition assignment, ticks, checkpoints and a watchdog."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry

from gpuwarden_common.clock import now_ms
from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS, addresses, why_unreachable
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.text import counted
from gpuwarden_schemas import TELEMETRY, KafkaSettings, Tick, encode
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.settings import StreamSettings
from gpuwarden_stream.worker import heap
from gpuwarden_stream.worker.app import Fetched, StreamApp
from gpuwarden_stream.worker.broker import REQUEST_TIMEOUT_SECONDS, Broker
from gpuwarden_stream.worker.metrics import WorkerMetrics
from gpuwarden_stream.worker.shard import Shard
from gpuwarden_stream.worker.topics import (
    check_partitions,
    check_present,
    create_topics,
    topic_truncated,
)

log = logging.getLogger(__name__)

STUCK_SECONDS = 180
_WATCH_SECONDS = 5
_HANDOVER_SECONDS = 8
_ROUTINE_SECONDS = 2
"""Output that is no news is gathered for this long, because each request costs the broker CPU."""


def next_turn(due: float, now: float, period: float) -> float:
    """A late checkpoint keeps its turn, or all those that a backlog delayed would stay together."""
    return now + period - (now - due) % period


class Worker:
    """Waits while Kafka is down. Any other failure ends `run`, and a restart loses nothing."""

    def __init__(
        self,
        kafka: KafkaSettings,
        settings: StreamSettings,
        rules: Rules,
        registry: CollectorRegistry,
    ) -> None:
        addresses(kafka.bootstrap)
        self._kafka, self._settings, self._rules = kafka, settings, rules
        self._topic = TELEMETRY.name(kafka.prefix)
        self._metrics = WorkerMetrics(registry)
        self._owned: set[int] | None = None
        self._partitions: int | None = None
        self._shards: dict[int, Shard] = {}
        self._tickers: list[asyncio.Task[None]] = []
        self._saving: dict[int, asyncio.Task[None]] = {}
        self._save_due: dict[int, float] = {}
        self._lock = asyncio.Lock()
        self._has_read = asyncio.Event()
        self._unavailable: str | None = "Connecting to Kafka"
        self._outage = ProblemLog(log, "Kafka is reachable again", repeat_seconds=60)
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def not_ready(self) -> str | None:
        if self._unavailable:
            return self._unavailable
        if self._owned is None:
            return "Waiting for partitions"
        behind = [p for p in self._owned if p not in self._shards or self._shards[p].behind]
        return f"Catching up on {counted(len(behind), 'partition')}" if behind else None

    async def run(self) -> None:
        heap.fix_thresholds()
        self._broker = await self._connect()
        self._app = StreamApp(self._kafka, self._settings, self)
        gc.freeze()
        jobs = self._run_app, self._publish_routine, self._watchdog
        tasks = [asyncio.create_task(job()) for job in jobs]
        try:
            done, _ = await asyncio.wait([*tasks, self._failure], return_when="FIRST_COMPLETED")
            done.pop().result()
        finally:
            if not self._failure.done():
                await self.revoked()
            for task in tasks + self._tickers:
                task.cancel()
            await asyncio.wait([asyncio.create_task(self._app.leave())], timeout=_HANDOVER_SECONDS)
            await self._broker.close()

    async def assigned(self, partitions: set[int]) -> None:
        log.info("Assigned partitions %s", sorted(partitions))
        self._drop_partitions()
        self._owned = partitions
        self._metrics.partitions.set(len(partitions))
        self._tickers = [asyncio.create_task(self._tick(partition)) for partition in partitions]

    async def revoked(self) -> None:
        """Checkpoint if that is quick, so that the next owner has little to redo."""
        with suppress(*KAFKA_ERRORS):
            async with asyncio.timeout(_HANDOVER_SECONDS), self._lock:
                self._owned = None
                if self._saving:
                    await asyncio.wait(self._saving.values())
                for partition, shard in list(self._shards.items()):
                    if not shard.holding_back:
                        await self._checkpoint(partition, shard)
                if self._saving:
                    await asyncio.wait(self._saving.values())
        self._drop_partitions()

    async def process(self, fetch: list[Fetched]) -> None:
        for fetched in fetch:
            async with self._lock:
                if self._owns(fetched.partition):
                    with self._handling_errors(fetched.partition):
                        await self._process(fetched)
        self._has_read.set()

    async def _publish_routine(self) -> None:
        while await self._has_read.wait():
            self._has_read.clear()
            async with self._lock:
                for partition, shard in list(self._shards.items()):
                    if self._owns(partition) and not shard.holding_back:
                        with self._handling_errors(partition):
                            await shard.publish()
            await asyncio.sleep(min(_ROUTINE_SECONDS, self._settings.tick_seconds))

    def _owns(self, partition: int) -> bool:
        return partition in (self._owned or ()) and not self._failure.done()

    async def _process(self, fetched: Fetched) -> None:
        partition, shards = fetched.partition, self._shards
        period = self._settings.checkpoint_seconds
        if (shard := shards.get(partition)) is None:
            if self._partitions is None:
                async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                    self._partitions = await check_partitions(
                        self._broker.admin, self._kafka.prefix
                    )
            count = self._partitions
            shard = await Shard.recover(partition, count, self._rules, self._broker, self._metrics)
            shards[partition] = shard
            # Partitions take turns, so that no pause is longer than one snapshot.
            self._save_due[partition] = time.monotonic() + period * (partition + 1) / count
        await shard.process(fetched.records, fetched.end_offset)
        due, now = self._save_due[partition], time.monotonic()
        if now >= due and partition not in self._saving and not shard.holding_back:
            self._save_due[partition] = next_turn(due, now, period)
            await self._checkpoint(partition, shard)

    async def _checkpoint(self, partition: int, shard: Shard) -> None:
        async def finish(storing: "asyncio.Task[int]") -> None:
            try:
                with self._handling_errors(partition):
                    await self._app.commit_offset(partition, await storing)
            finally:
                del self._saving[partition]
                heap.trim()

        if storing := await shard.snapshot():
            self._saving[partition] = asyncio.create_task(finish(storing))

    @contextmanager
    def _handling_errors(self, partition: int) -> Iterator[None]:
        try:
            yield
        except KAFKA_ERRORS as error:
            log.warning("Partition %d restarts from its checkpoint after %r", partition, error)
            self._shards.pop(partition, None)
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)

    def _drop_partitions(self) -> None:
        for ticker in self._tickers:
            ticker.cancel()
        self._owned, self._partitions, self._shards = None, None, {}
        self._metrics.partitions.set(0)

    async def _tick(self, partition: int) -> None:
        """Write ticks one at a time, so that none pile up while Kafka is down."""
        interval = self._settings.tick_seconds
        while True:
            tick = Tick(at_ms=now_ms(), interval_ms=round(interval * 1000))
            with suppress(*KAFKA_ERRORS):
                await self._broker.producer.send_and_wait(
                    self._topic, encode(tick), None, partition
                )
            # A partition that is not loaded yet is loaded by its next message.
            await asyncio.sleep(interval if partition in self._shards else min(interval, 1))

    async def _connect(self) -> Broker:
        while True:
            broker = Broker(self._kafka)
            try:
                await broker.start()
                await create_topics(broker.admin, self._kafka, self._settings)
                await check_partitions(broker.admin, self._kafka.prefix)
            except BaseException as error:
                await broker.close()
                if not isinstance(error, KAFKA_ERRORS):
                    raise
                await self._report_failure(error)
                await asyncio.sleep(1)
            else:
                self._unavailable = None
                self._outage.clear()
                return broker

    async def _run_app(self) -> None:
        await self._app.start()
        await self._app.wait_until_stopped()
        raise UserError(f"Faust stopped: {self._app.crash_reason!r}. Start the worker again.")

    async def _watchdog(self) -> None:
        """Exit if Kafka is reachable but the worker makes no progress.

        Faust can silently drop out of its group, and only a restart reads a rotated secret.
        """
        before, progressed_at = None, time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            offsets = {p: shard.next_offset for p, shard in self._shards.items()}
            if not await self._expects_progress(offsets) or offsets != before:
                before, progressed_at = offsets, time.monotonic()
            if time.monotonic() - progressed_at >= STUCK_SECONDS and not self._lock.locked():
                raise UserError(
                    f"The worker has read nothing for {STUCK_SECONDS} s, though Kafka is up. "
                    "Start it again; it resumes from its checkpoints."
                )

    async def _expects_progress(self, offsets: dict[int, int]) -> bool:
        owned = self._owned
        try:
            ends = await self._broker.end_offsets(self._topic, owned or [0])
        except KAFKA_ERRORS as error:
            if reachable := await self._report_failure(error):
                await check_present(self._broker.admin, self._kafka.prefix)
            return reachable
        self._outage.clear()
        self._unavailable = None
        if any(end < offsets.get(partition, 0) for partition, end in ends.items()):
            raise topic_truncated(self._topic, "Start the worker again.")
        lag = sum(end - offsets.get(p, 0) for p, end in ends.items()) if owned else 0
        self._metrics.lag.set(lag)
        return owned is None or lag > 0

    async def _report_failure(self, error: BaseException) -> bool:
        """Log why a request failed. Return whether Kafka still accepts a new connection."""
        self._unavailable = self._unavailable or f"Waiting for Kafka at {self._kafka.bootstrap}"
        reason = await why_unreachable(self._kafka)
        self._unavailable = reason or (
            f"Waiting for Kafka at {self._kafka.bootstrap}: {str(error) or 'no answer'}"
        )
        self._outage.report(self._unavailable)
        return reason is None
