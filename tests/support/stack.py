"""gpuwarden's daemons on one set of topics, and ways to feed them and to see what they did.

    def test_something(stack, pagerduty):  # Or `with Stack(bootstrap, folder) as stack`.
        stack.set(rules__window_seconds=60).page(pagerduty)  # For daemons started from now on.
        worker, server = stack.up("stream", "serve")
        stack.publish(messages)
        stack.wait(lambda: stack.open_findings())
        assert metric(server, "gpuwarden_devices", verdict="idle") == 1

A failed wait shows every daemon's log.
"""

import asyncio
import json
import threading
import uuid
from contextlib import suppress

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_schemas import FINDINGS, STATE, TELEMETRY, KafkaSettings, encode
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_stream.settings import StreamSettings
from gpuwarden_stream.worker.topics import create_topics
from tests.support.kafka import read_topic
from tests.support.processes import Daemon, eventually, run_cli

PARTITIONS = 3
_QUICK = {
    "kafka__partitions": PARTITIONS,
    "stream__checkpoint_seconds": 1,
    "stream__tick_seconds": 0.5,
    "stream__session_seconds": 4,
    "agent__interval_seconds": 0.5,
    "alerts__settle_seconds": 0.2,
}


def metric(daemon, name, **labels):
    """Return the sum of the series that have these labels, or None if there is none."""
    families = text_string_to_metric_families(daemon.get("/metrics").text)
    values = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


class Stack:
    def __init__(self, bootstrap, folder):
        self.bootstrap = bootstrap
        self.prefix = f"test-{uuid.uuid4().hex[:12]}"
        self.state_dir = folder / "state"
        self.env = {}
        self.daemons = []
        self.set(kafka__bootstrap=bootstrap, kafka__prefix=self.prefix, state_dir=self.state_dir)
        self.set(agent__kubelet_socket=folder / "no-kubelet", agent__node="n1", **_QUICK)
        self._producer = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self.daemons:
            daemon.kill()
            print(f"----- {daemon}\n{daemon.log[-3000:]}")  # pytest shows it after a failure.
        self.reconnect()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def reconnect(self):
        """Publish through a new producer from now on, which sees the topics as they are."""
        if self._producer is not None:
            with suppress(TimeoutError):
                self._run(asyncio.wait_for(self._producer.stop(), 5))
        self._producer = None

    def set(self, **settings):
        for name, value in settings.items():
            text = json.dumps(value) if isinstance(value, bool | list) else str(value)
            self.env[f"GPUWARDEN_{name.upper()}"] = text
        return self

    def page(self, pagerduty, min_severity="warning"):
        return self.set(
            alerts__pagerduty__oncall__url=pagerduty.url,
            alerts__pagerduty__oncall__routing_key=pagerduty.routing_key,
            alerts__pagerduty__oncall__min_severity=min_severity,
        )

    def start(self, command, env=None):
        """`command` may have flags, separated by spaces."""
        self.daemons.append(daemon := Daemon(*command.split(), env=self.env | (env or {})).start())
        return daemon

    def up(self, *commands):
        """Start daemons side by side, and return them once all are ready."""
        return [daemon.wait_ready() for daemon in [self.start(command) for command in commands]]

    def cli(self, *args):
        return run_cli(*args, env=self.env)

    def wait(self, check, timeout=120):
        return eventually(check, timeout, interval=0.3)

    def topic(self, role):
        return f"{self.prefix}.{role}.v1"

    def create_topics(self):
        """Create them as a worker would, for a test that publishes before one runs."""
        kafka = KafkaSettings(prefix=self.prefix, partitions=PARTITIONS)
        self.admin(lambda admin: create_topics(admin, kafka, StreamSettings()))

    def configure(self, role, configs):
        """Replace all of a topic's own settings."""
        resource = ConfigResource(ConfigResourceType.TOPIC, self.topic(role), configs=configs)
        (answer,) = self.admin(lambda admin: admin.alter_configs([resource]))
        assert answer.resources[0][0] == 0, answer

    def admin(self, action):
        async def act():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.bootstrap)
            try:
                await admin.start()
                return await action(admin)
            finally:
                await admin.close()

        return self._run(act())

    def publish(self, messages):
        self.send((message.key.encode(), encode(message)) for message in messages)

    def send(self, records, role=TELEMETRY.role, partition=None):
        """Store (key, value) pairs, once each and in order, however long Kafka takes."""

        async def store():
            if self._producer is None:
                self._producer = AIOKafkaProducer(
                    bootstrap_servers=self.bootstrap,
                    enable_idempotence=True,
                    max_batch_size=1 << 18,
                    max_request_size=2 << 20,
                    request_timeout_ms=600_000,
                )
                await self._producer.start()
            topic = self.topic(role)
            sends = [await self._producer.send(topic, v, key, partition) for key, v in records]
            await asyncio.gather(*sends)

        self._run(store())

    def records(self, role):
        return read_topic(self.bootstrap, self.topic(role))

    def messages(self, topic):
        return [topic.decode(record.value) for record in self.records(topic.role) if record.value]

    def fleet(self):
        """Return what a server that started now would see."""
        fleet = Fleet(lambda: 0)
        for message in (*self.messages(FINDINGS), *self.messages(STATE)):
            fleet.apply(message)
        return fleet

    def open_findings(self):
        return list(self.fleet().open.values())

    def wait_checkpointed(self):
        """Wait until checkpoints cover all that was published, and so all its output is out."""
        ends = {r.partition: r.offset for r in self.records("telemetry") if r.key is not None}

        def covered():
            chunks = self.records("checkpoints")
            saved = {r.partition: json.loads(r.key)["next_offset"] for r in chunks}
            return all(saved.get(partition, 0) > end for partition, end in ends.items())

        self.wait(covered)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(900)
