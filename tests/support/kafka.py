"""Real Apache Kafka in KRaft mode: one broker or several, optionally with TLS and SCRAM.

    def test_publishes(kafka, topic_prefix):  # The shared broker; topics are never auto-created.
        publish(kafka.bootstrap, topic_prefix)
        records = eventually(lambda: read_topic(kafka.bootstrap, f"{topic_prefix}.telemetry.v1"))

A test that disturbs a broker, or needs TLS, takes a cluster of its own (about 10 s):

    with Kafka(brokers=3) as cluster:
        cluster.brokers[0].kill()  # Or stop(), pause(), resume().
        cluster.start()  # Brings back those that are down, with their data.
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from tests.support.certificates import Authority
from tests.support.processes import Process, free_port
from tests.support.programs import kafka_jars, program

QUICK_JVM = ("-Xmx384m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
"""Starts fast and stays small. A benchmark should pass a server's options instead."""

SCRAM_USER = "gpuwarden"
SCRAM_PASSWORD = "test-only-password"
_SCRAM_MECHANISMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")

_CLUSTER_ID = "Z3B1d2FyZGVuLXRlc3RzMA"
_IMAGE = "confluentinc/cp-kafka:7.9.0"
_LOGGING = (
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)
_PROPERTIES = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": (
        "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL"
    ),
    # As on most real clusters; a test must not pass thanks to a topic that appeared by itself.
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.min.isr": 1,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 6000,
    "log.initial.task.delay.ms": 500,
    "log.retention.check.interval.ms": 1000,
    "log.cleaner.backoff.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.segment.delete.delay.ms": 1000,
}


class Broker(Process):
    """One node. It keeps its ports and data when it is stopped or killed and started again."""

    def __init__(self, folder: Path, listeners: Sequence[str], jvm_options: Sequence[str]) -> None:
        folder.mkdir()
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in listeners}
        self._data = folder / "data"
        self._config = folder / "server.properties"
        # A later -cp replaces an earlier one, so `jvm_options` can add plug-ins.
        self._java = [program("java"), "-cp", f"{kafka_jars()}/*", *jvm_options, *_LOGGING]
        super().__init__([*self._java, "kafka.Kafka", self._config])

    def format(self, properties: Mapping[str, object], storage_options: Sequence[str]) -> None:
        listeners = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        properties = {"listeners": listeners, "log.dirs": self._data, **properties}
        self._config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        tool = [*self._java, "kafka.tools.StorageTool", "format", *storage_options]
        done = subprocess.run(
            [*tool, "-t", _CLUSTER_ID, "-c", self._config], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"Cannot format {self._data}:\n{done.stdout}{done.stderr}")

    def stored_bytes(self, topic: str) -> int:
        return sum(segment.stat().st_size for segment in self._data.glob(f"{topic}-*/*.log"))

    def wait_ready(self) -> Self:
        self.wait_until(lambda: "Kafka Server started" in self.log, timeout=180)
        return self

    def __str__(self) -> str:
        return f"Kafka at {self.addresses['PLAINTEXT']}"


class Kafka:
    """A cluster; `with Kafka() as kafka` starts it and removes it afterwards.

    `secure` adds two listeners beside the plain one: `ssl_bootstrap` demands a client certificate
    (`client.cert_file`, `client.key_file`), and `sasl_bootstrap` demands SCRAM_USER and
    SCRAM_PASSWORD. Both present a certificate signed by `ca_file`.
    """

    def __init__(
        self,
        brokers: int = 1,
        *,
        properties: Mapping[str, object] | None = None,
        secure: bool = False,
        jvm_options: Sequence[str] = QUICK_JVM,
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gpuwarden-kafka-"))
        listeners = ["PLAINTEXT", "CONTROLLER", *(["SSL", "SASL_SSL"] if secure else [])]
        self.brokers = [
            Broker(self._folder / str(node), listeners, jvm_options) for node in range(brokers)
        ]
        shared = {
            **_PROPERTIES,
            "controller.quorum.voters": ",".join(
                f"{node}@{broker.addresses['CONTROLLER']}"
                for node, broker in enumerate(self.brokers)
            ),
            "default.replication.factor": min(brokers, 3),
            "offsets.topic.replication.factor": min(brokers, 3),
            "transaction.state.log.replication.factor": min(brokers, 3),
            **(self._secure_listeners() if secure else {}),
            **(properties or {}),
        }
        users = [
            f"--add-scram={mechanism}=[name={SCRAM_USER},password={SCRAM_PASSWORD}]"
            for mechanism in (_SCRAM_MECHANISMS if secure else ())
        ]
        for node, broker in enumerate(self.brokers):
            broker.format({"node.id": node, **shared}, users)

    def _secure_listeners(self) -> dict[str, object]:
        authority = Authority(self._folder / "tls")
        self.ca_file = authority.ca_file
        self.client = authority.issue("client")
        server = authority.issue("broker")
        keystore = self._folder / "keystore.pem"
        keystore.write_text(server.key_file.read_text() + server.cert_file.read_text())
        login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(_SCRAM_MECHANISMS),
            **{
                f"listener.name.sasl_ssl.{mechanism.lower()}.sasl.jaas.config": login
                for mechanism in _SCRAM_MECHANISMS
            },
        }

    @property
    def bootstrap(self) -> str:
        return self._addresses("PLAINTEXT")

    @property
    def ssl_bootstrap(self) -> str:
        return self._addresses("SSL")

    @property
    def sasl_bootstrap(self) -> str:
        return self._addresses("SASL_SSL")

    def _addresses(self, listener: str) -> str:
        return ",".join(broker.addresses[listener] for broker in self.brokers)

    @property
    def pid(self) -> int:
        """The first broker's process id."""
        return self.brokers[0].pid

    def start(self) -> Self:
        """Start every broker that is not running, and wait until all serve."""
        for broker in self.brokers:
            if not broker.running:
                broker.start()
        for broker in self.brokers:
            broker.wait_ready()
        return self

    def stop(self) -> None:
        # Together, because a broker cannot shut down cleanly once the quorum is gone.
        with ThreadPoolExecutor() as threads:
            list(threads.map(Broker.stop, self.brokers))

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()


class ContainerKafka:
    """One plain broker in Docker. It offers `bootstrap` and nothing else."""

    def __enter__(self) -> Self:
        from testcontainers.kafka import KafkaContainer

        self._container = KafkaContainer(_IMAGE).with_kraft()
        for key, value in _PROPERTIES.items():
            if key.startswith(("auto.", "group.", "log.", "offsets.")):
                self._container.with_env("KAFKA_" + key.upper().replace(".", "_"), str(value))
        self._container.with_bind_ports(self._container.port, ("127.0.0.1", free_port()))
        self._container.start(timeout=180)
        self.bootstrap: str = self._container.get_bootstrap_server()
        return self

    def __exit__(self, *_: object) -> None:
        self._container.stop()


def docker_answers() -> bool:
    """Whether an engine on this machine can run containers."""
    if not shutil.which("docker") or not os.environ.get("DOCKER_HOST", "unix:").startswith("unix:"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


async def read_topic_async(bootstrap: str, topic: str, **client: Any) -> list[ConsumerRecord]:
    """Return all that a topic holds now, by partition and offset; nothing if it does not exist."""
    admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap, **client)
    consumer = AIOKafkaConsumer(
        bootstrap_servers=bootstrap, auto_offset_reset="earliest", fetch_max_wait_ms=50, **client
    )
    try:
        await admin.start()
        (description,) = await admin.describe_topics([topic])
        partitions = [TopicPartition(topic, p["partition"]) for p in description["partitions"]]
        if not partitions:
            return []
        await consumer.start()
        consumer.assign(partitions)
        records = []
        for partition, end in sorted((await consumer.end_offsets(partitions)).items()):
            while await consumer.position(partition) < end:
                fetched = await consumer.getmany(partition, timeout_ms=200)
                records += fetched.get(partition, [])
        return records
    finally:
        await consumer.stop()
        await admin.close()


def read_topic(bootstrap: str, topic: str, **client: Any) -> list[ConsumerRecord]:
    """The blocking form of `read_topic_async`."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, read_topic_async(bootstrap, topic, **client)).result()
