"""A broker, a worker and a server under a simulated fleet."""

import asyncio
import gc
import re
import tempfile
import time
from contextlib import ExitStack

from bench.feed import Feed
from bench.meters import cpu_seconds, metric, note, spread
from bench.readings import INTERVAL_MS
from bench.warm_up import make_topics, warm_up
from gpuwarden_agent.simulator.nodes import CLUSTER
from gpuwarden_common.clock import now_ms
from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import FINDINGS, STATE, TELEMETRY, USAGE, KafkaSettings
from tests.support.kafka import Kafka, read_topic_async
from tests.support.pagerduty import PagerDuty
from tests.support.processes import Daemon, eventually_async

WINDOW_MS = 900_000
SAMPLES = "gpuwarden_stream_gpu_samples_total"

_SERVER_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")
# The tests' broker cleans and checks its logs every second. These are Kafka's own defaults.
_DEFAULTS = {
    "log.retention.check.interval.ms": 300_000,
    "log.cleaner.backoff.ms": 15_000,
    "broker.heartbeat.interval.ms": 2000,
    "broker.session.timeout.ms": 9000,
}
_SECONDS_BETWEEN_ALARMS = 1.37


class Stack(ExitStack):
    """Leaving the `with` block stops all that it started."""

    async def start(self, gpus, backlog_ms, warm=False, noise=True):
        self.broker = self.enter_context(Kafka(jvm_options=_SERVER_JVM, properties=_DEFAULTS))
        if warm:
            await warm_up(self.broker.bootstrap)
        self.pagerduty = self.enter_context(PagerDuty())
        self.state_dir = self.enter_context(tempfile.TemporaryDirectory(prefix="gpuwarden-bench-"))
        self.kafka = KafkaSettings(bootstrap=self.broker.bootstrap)
        await make_topics(self.kafka)
        self.feed = Feed(self.kafka, gpus, now_ms() - backlog_ms, noise)
        self.callback(self.feed.close)
        # Collecting the simulator's objects would pause the PagerDuty stand-in, which is timed.
        gc.freeze()
        gc.set_threshold(700, 10, 2**31 - 1)

    def start_worker(self):
        worker = Daemon("stream", "--kafka", self.broker.bootstrap).start()
        self.callback(worker.kill)
        worker.wait_until(lambda: worker.get("/healthz"))
        return worker

    def start_server(self):
        env = {
            "GPUWARDEN_STATE_DIR": self.state_dir,
            "GPUWARDEN_CLUSTER": CLUSTER,
            "GPUWARDEN_ALERTS__PAGERDUTY__BENCH__URL": self.pagerduty.url,
            "GPUWARDEN_ALERTS__PAGERDUTY__BENCH__ROUTING_KEY": self.pagerduty.routing_key,
            "GPUWARDEN_FRAGMENTATION__EXTENDER__ENABLED": "true",
        }
        return self.enter_context(Daemon("serve", "--kafka", self.broker.bootstrap, env=env))

    async def drained(self, worker):
        await eventually_async(lambda: metric(worker, SAMPLES) >= self.feed.gpu_samples, 900, 0.5)

    async def backlog_cost(self, worker, full_from_samples):
        """Return CPU-µs a GPU-sample, from when the windows are full until all is read."""
        await eventually_async(lambda: metric(worker, SAMPLES) >= full_from_samples, 900, 0.2)
        samples, cpu = metric(worker, SAMPLES), cpu_seconds(worker)
        await self.drained(worker)
        return (cpu_seconds(worker) - cpu) * 1e6 / (metric(worker, SAMPLES) - samples)

    async def live_costs(self, seconds, processes, alarms=True):
        """Return each process's CPU-µs a GPU-sample, the bytes stored, and the times to a page."""
        note(f"Live for {seconds} s")
        raised = self._raised = {}
        feed, server = self.feed, processes["server"]
        logged = len(server.log)
        before = {name: cpu_seconds(process) for name, process in processes.items()}
        samples, requests = feed.gpu_samples, feed.requests
        stored = {topic: self._stored_bytes(topic) for topic in (TELEMETRY, USAGE)}
        chores = [self._scrape(server), *([self._raise_alarms(raised)] if alarms else [])]
        tasks = [asyncio.create_task(chore) for chore in chores]
        late_ms = await feed.live(seconds)
        for task in tasks:
            task.cancel()
        samples = feed.gpu_samples - samples
        costs = {
            name: round((cpu_seconds(process) - before[name]) * 1e6 / samples, 2)
            for name, process in processes.items()
        }
        gpu_days = samples * INTERVAL_MS / DAY_MS
        daily = {t: round((self._stored_bytes(t) - size) / gpu_days) for t, size in stored.items()}
        collections = re.findall(r"Collected all garbage in (\d+) ms", server.log[logged:])
        delays = await eventually_async(lambda: self._page_delays(raised), 120) if alarms else []
        if slow := {number: round(ms) for number, ms in enumerate(delays) if ms > 500}:
            note(f"Alarms that took over 500 ms to page, by number: {slow}")
        return {
            "cpu_us_per_gpu_sample": costs,
            "kafka_bytes_per_gpu_day": daily[TELEMETRY],
            "usage_bytes_per_gpu_day": daily[USAGE],
            "state_topic_mb": round(self._stored_bytes(STATE) / 1e6),
            "feed_requests_per_second": round((feed.requests - requests) / seconds, 1),
            "pages": spread(delays) if alarms else None,
            "to_finding": spread(await self._finding_delays()) if alarms else None,
            "full_collections_ms": list(map(int, collections)),
            # A feed that is late by much could not keep its pace, and the load was too light.
            "feed_late_ms": late_ms,
        }

    async def _finding_delays(self):
        """Return the part of each alarm's time that ends when the worker sends its finding."""
        delays = {}
        for record in await read_topic_async(self.broker.bootstrap, FINDINGS.name()):
            if record.value and (finding := FINDINGS.decode(record.value)).node in self._raised:
                delays.setdefault(finding.node, record.timestamp - finding.opened_at_ms)
        return list(delays.values())

    def _stored_bytes(self, topic):
        return self.broker.brokers[0].stored_bytes(topic.name(self.kafka.prefix))

    async def _raise_alarms(self, raised):
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_ALARMS)
            node = f"alarm-{len(raised):04}"
            raised[node] = time.monotonic()
            await asyncio.shield(self.feed.raise_alarm(node))

    async def _scrape(self, server):
        while True:
            await asyncio.to_thread(server.get, "/metrics")
            await asyncio.sleep(30)

    def _page_delays(self, raised):
        paged = {}
        for request in self.pagerduty.requests:
            summary = request.event.get("payload", {}).get("summary", "")
            if "alarm-" in summary and request.status == 202:
                start = summary.index("alarm-")
                paged.setdefault(summary[start : start + len("alarm-0000")], request.at)
        assert raised.keys() <= paged.keys(), "not every alarm has paged"
        return [(paged[node] - at) * 1000 for node, at in raised.items()]
