"""Reads each new scrape from Prometheus, and says so when there is none.

follower = Follower(cluster, settings.prometheus, settings.prices, rules.silent_seconds, registry)
async for page in follower.pages(follower.first_start_ms(), {}):
    ...
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from functools import partial
from typing import Final, NamedTuple

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Gauge

from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.prometheus import PrometheusReader
from gpuwarden_agent.sources.call_thread import CallThread
from gpuwarden_common.clock import now_ms
from gpuwarden_common.errors import UserError
from gpuwarden_common.limits import PROMETHEUS_SOURCE
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.prometheus import PrometheusClient, seconds
from gpuwarden_common.prometheus_settings import PrometheusSettings
from gpuwarden_common.text import bounded, moment
from gpuwarden_common.times import HOUR_MS, MINUTE_MS
from gpuwarden_schemas import NodeSample

log = logging.getLogger(__name__)

NO_METRICS: Final = (
    "has no dcgm-exporter metrics, such as DCGM_FI_DEV_GPU_UTIL. "
    "Check that it scrapes dcgm-exporter."
)
# With no GPU left to scrape, `up` still shows that Prometheus itself is current.
_NEWEST: Final = " or ".join(
    f"max(timestamp({name}))" for name in ("DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_FB_USED", "up")
)
_WARM_UP_MS: Final = 10 * MINUTE_MS
"""This much is read again after a start, for what the reader learns from earlier samples."""
_POLL_SECONDS: Final = 5
_READ_SECONDS_MAX: Final = 600
_NODES_KEPT_MS: Final = 24 * HOUR_MS


class Page(NamedTuple):
    """Samples in order of time. `to_ms` is the watermark: no earlier reading will follow.

    With `catching_up`, Prometheus has more that can be read at once.
    """

    samples: list[NodeSample]
    to_ms: int
    catching_up: bool = False


class Follower:
    """It never gives up: a failure is logged, and read again at the next poll."""

    def __init__(
        self,
        cluster: str,
        settings: PrometheusSettings,
        prices: PriceSettings,
        silent_seconds: float,
        registry: CollectorRegistry,
    ) -> None:
        self._settings = settings
        self._silent_ms = round(silent_seconds * 1000)
        self._prices = PriceFile(prices)
        self._notes = ProblemLog(log, repeat_seconds=24 * 3600)
        self._client = PrometheusClient.from_settings(settings, on_warning=self._notes.report)
        self._context = ReadContext(cluster=cluster)
        self._problem = ProblemLog(log, f"{self._client.name} has current GPU metrics")
        self._last_ms: dict[str, int] = {}
        self._interval_ms = 1000
        self._read_to_ms = self._available_ms = 0
        self._catching_up = True
        # An earlier process may have left a problem open.
        self._was_late = True
        self._carrier = ""
        Gauge(
            "gpuwarden_prometheus_read_timestamp_seconds",
            "The time up to which Prometheus has been read, when following one.",
            registry=registry,
        ).set_function(lambda: self._read_to_ms / 1000)

    def not_ready(self) -> str | None:
        reading = f"Catching up on {self._client.name}." if self._catching_up else None
        return self._problem.reason or reading

    def first_start_ms(self) -> int:
        return now_ms() - round(self._settings.past_hours * HOUR_MS)

    async def pages(self, after_ms: int, last_ms: Mapping[str, int]) -> AsyncGenerator[Page, None]:
        """Yield what is later than `after_ms`, and than each node's time in `last_ms`, for ever."""
        log.info("Reading %s from %s on", self._client.name, moment(after_ms))
        self._last_ms = dict(last_ms)
        self._available_ms = max(last_ms.values(), default=after_ms)
        self._read_to_ms = after_ms - _WARM_UP_MS
        reader = PrometheusReader(self._client, self._context)
        thread, beat_seconds = CallThread("prometheus"), self._silent_ms / 6000
        beat_at = time.monotonic()
        try:
            while True:
                reading = asyncio.create_task(self._next_samples(reader, thread, after_ms))
                done = False
                while not done:
                    done = bool((await asyncio.wait([reading], timeout=beat_seconds))[0])
                    if done:
                        yield Page(reading.result(), self._read_to_ms, self._catching_up)
                    if time.monotonic() >= beat_at:
                        beat_at = time.monotonic() + beat_seconds
                        yield Page(list(self._keepalives()), self._read_to_ms, self._catching_up)
                if not self._catching_up:
                    await asyncio.sleep(min(_POLL_SECONDS, beat_seconds))
        finally:
            reading.cancel()
            thread.stop()

    async def _next_samples(
        self, reader: PrometheusReader, thread: CallThread, after_ms: int
    ) -> list[NodeSample]:
        read = partial(self._read, reader, self._read_to_ms)
        try:
            page, available_ms = await thread.call(read, _READ_SECONDS_MAX)
        except (UserError, TimeoutError) as error:
            self._problem.report(str(error) or f"{self._client.name} does not answer in time.")
            self._catching_up = False
            return []
        self._read_to_ms, self._catching_up = page.to_ms, page.catching_up
        self._available_ms = max(self._available_ms, available_ms)
        if self._is_overdue():
            self._problem.report(
                f"{self._client.name} has nothing newer than {moment(self._available_ms)}. "
                "Check its scrapes and remote write, and this machine's clock."
            )
        else:
            self._problem.clear()
        while self._context.notes:
            self._notes.report(self._context.notes.pop())
        new = (s for s in page.samples if s.at_ms > max(after_ms, self._last_ms.get(s.key, 0)))
        return [self._followed(sample) for sample in new]

    def _read(self, reader: PrometheusReader, after_ms: int) -> tuple[Page, int]:
        """Return the next page, and the time up to which Prometheus is complete. It blocks."""
        at_ms, delay_ms = now_ms(), round(self._settings.delay_seconds * 1000)
        found = self._client.query("query", query=_NEWEST, time=seconds(at_ms))
        if not (found and found[0].value):
            stale = "has no sample from the last 5 minutes. Check its scrapes and remote write."
            raise UserError(f"{self._client.name} {stale if self._last_ms else NO_METRICS}")
        newest_ms = round(float(found[0].value[1]) * 1000)
        # A scrape is stored when it ends, and a late store takes in its series out of order.
        is_timely = at_ms - newest_ms <= self._interval_ms + delay_ms
        to_ms = min(at_ms - delay_ms, newest_ms) if is_timely else newest_ms - delay_ms
        if to_ms <= after_ms:
            return Page([], after_ms), to_ms
        samples = next(reader.pages(after_ms, to_ms), None)
        if samples is not None:
            return Page(samples, reader.read_to_ms, reader.read_to_ms < to_ms), to_ms
        if not self._last_ms:
            raise UserError(f"{self._client.name} {NO_METRICS}")
        return Page([], to_ms), to_ms

    def _followed(self, sample: NodeSample) -> NodeSample:
        if sample.key not in self._last_ms and sample.cluster != self._context.cluster:
            self._notes.report(
                f"Metrics have the label cluster={sample.cluster}, but the setting cluster is "
                f"{self._context.cluster}. Only nodes of that name get owners and are acted on."
            )
        self._last_ms[sample.key], self._interval_ms = sample.at_ms, sample.interval_ms
        return replace(
            self._prices.priced(sample),
            source=PROMETHEUS_SOURCE,
            catching_up=sample.at_ms < self._available_ms - 2 * sample.interval_ms,
        )

    def _is_overdue(self) -> bool:
        return self._lateness_ms(self._available_ms) > self._silent_ms

    def _lateness_ms(self, at_ms: int) -> float:
        return now_ms() - at_ms - self._interval_ms - self._settings.delay_seconds * 1000

    def _keepalives(self) -> Iterator[NodeSample]:
        """While samples are late, keep their nodes from going silent. One carries the problem."""
        kept_from_ms = self._read_to_ms - _NODES_KEPT_MS
        self._last_ms = {key: at_ms for key, at_ms in self._last_ms.items() if at_ms > kept_from_ms}
        is_late = self._lateness_ms(self._read_to_ms) > self._silent_ms / 3
        was_late, self._was_late = self._was_late, is_late
        if not (is_late or was_late):
            return
        alive_from_ms = max(self._last_ms.values(), default=0)
        alive_from_ms -= max(self._silent_ms, 3 * self._interval_ms)
        problem = ""
        if self._is_overdue():
            reason = self._problem.reason or f"{self._client.name} does not answer."
            problem = bounded(reason)
        keys = sorted(key for key, at_ms in self._last_ms.items() if at_ms >= alive_from_ms)
        # Only its carrier can end the problem, even if other nodes are scraped again before it.
        if self._carrier in self._last_ms:
            keys = list(dict.fromkeys([self._carrier, *keys]))
        self._carrier = keys[0] if keys and problem else ""
        for key in keys:
            cluster, node = key.split("/", 1)
            yield NodeSample(
                cluster=cluster,
                node=node,
                at_ms=self._last_ms[key],
                interval_ms=self._interval_ms,
                source=PROMETHEUS_SOURCE,
                gpus=(),
                source_problem=problem if key == self._carrier else "",
            )
