"""Fills the fleet view from Kafka, and writes the server's own records back."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any

from aiokafka import AIOKafkaProducer
from prometheus_client import CollectorRegistry, Counter

from gpuwarden_common.errors import UserError
from gpuwarden_common.kafka import KAFKA_ERRORS, addresses
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.text import counted
from gpuwarden_schemas import (
    DEMAND,
    FINDINGS,
    INCIDENTS,
    STATE,
    TELEMETRY,
    Acknowledgement,
    Finding,
    KafkaSettings,
    Topic,
    encode,
)
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.server import topic_reader
from gpuwarden_sinks.server.service import Service
from gpuwarden_sinks.server.store import Store

log = logging.getLogger(__name__)

_SEND_SECONDS = 20
_TOMBSTONE_CHECK_SECONDS = 60


class KafkaWriter(Service):
    """Publishes the server's own findings and operators' commands, and tombstones old findings."""

    name = "kafka-writer"
    leader_only = True

    def __init__(self, kafka: KafkaSettings, fleet: Fleet) -> None:
        addresses(kafka.bootstrap)
        kafka.client_options()  # A missing certificate or secret stops the start.
        self._kafka = kafka
        self._fleet = fleet
        self._unsent: dict[str, Finding | None] = {}
        self._has_unsent = asyncio.Event()
        self._store = Store()
        fleet.on_declared.append(self._enqueue)

    def follow(self, store: Store) -> None:
        """Publish findings only while this store's server leads."""
        self._store = store
        store.on_role.append(self._unsent.clear)

    async def acknowledge(self, command: Acknowledgement) -> None:
        await self._send(TELEMETRY.name(self._kafka.prefix), [(command.key, encode(command))])

    async def send_incidents(self, records: list[tuple[str, bytes | None]]) -> None:
        await self._send(INCIDENTS.name(self._kafka.prefix), records)

    async def run(self) -> None:
        while True:
            if self._fleet.caught_up:
                self._unsent |= {finding.id: None for finding in self._fleet.forget_resolved()}
            self._has_unsent.clear()
            if batch := dict(self._unsent):
                records = [(id_, encode(f) if f else None) for id_, f in batch.items()]
                await self._store.confirm()
                await self._send(FINDINGS.name(self._kafka.prefix), records)
                for id_, finding in batch.items():
                    if self._unsent.get(id_) is finding:
                        self._unsent.pop(id_, None)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_unsent.wait(), _TOMBSTONE_CHECK_SECONDS)

    def _enqueue(self, finding: Finding) -> None:
        self._unsent[finding.id] = finding
        self._has_unsent.set()

    async def _send(self, topic: str, records: Iterable[tuple[str, bytes | None]]) -> None:
        # Writes are rare, and a new connection for each cannot be left broken by an outage.
        producer = AIOKafkaProducer(**self._kafka.client_options(), acks="all")
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                await producer.start()
                # Writing to a missing topic could make the broker create it, uncompacted.
                if topic not in (await producer.client.fetch_all_metadata()).topics():
                    raise UserError(
                        f"Cannot write to {topic}: it is missing, or hidden from this user. "
                        "Start a worker of this release, which creates it, and check the ACLs."
                    )
                sends = [await producer.send(topic, value, key.encode()) for key, value in records]
                await asyncio.gather(*sends)
        except KAFKA_ERRORS as error:
            raise UserError(
                f"Cannot write to {topic}: {str(error) or 'no answer'}. "
                f"Check Kafka at {self._kafka.bootstrap}."
            ) from None
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(producer.stop(), 2)


class KafkaReader(Service):
    """Keeps the fleet view in step with the state, findings and demand topics."""

    name = "kafka-reader"

    def __init__(self, kafka: KafkaSettings, fleet: Fleet, registry: CollectorRegistry) -> None:
        self._kafka = kafka
        self._fleet = fleet
        self._positions: topic_reader.Positions = {}
        self._rereading = False
        self._problem: str | None = None
        self._bad_record = ProblemLog(log, level=logging.ERROR, repeat_seconds=60)
        self._skipped = Counter(
            "gpuwarden_server_skipped_records",
            "Records that the server could not use, such as those of a newer worker.",
            registry=registry,
        )

    def not_ready(self) -> str | None:
        if self._fleet.caught_up:
            return None
        return self._problem or f"Catching up with Kafka at {self._kafka.bootstrap}"

    async def run(self) -> None:
        fleet = self._fleet
        reader = topic_reader.follow(self._kafka, (FINDINGS, STATE, DEMAND), self._positions)
        try:
            async with aclosing(reader) as batches:
                async for batch in batches:
                    self._apply(batch)
                    if batch.caught_up and not fleet.caught_up:
                        nodes, findings = len(fleet.nodes), len(fleet.open)
                        log.info(
                            "Caught up: %s, %s",
                            counted(nodes, "node"),
                            counted(findings, "open finding"),
                        )
                    fleet.set_caught_up(batch.caught_up)
        finally:
            fleet.set_caught_up(False)

    def _apply(self, batch: topic_reader.Batch) -> None:
        self._positions, self._problem = batch.positions, batch.problem
        self._skipped.inc(batch.undecodable)
        if batch.rewound:
            self._fleet.mark_unconfirmed()
            self._rereading = True
        for topic, key, record in batch.records:
            try:
                self._apply_record(topic, key, record)
            except Exception:
                # The rest of the batch is not read again, and may hold a finding that pages.
                self._bad_record.report(f"Skipped the record of {key}", key="skip", exc_info=True)
                self._skipped.inc()
        if self._rereading and batch.caught_up:
            self._rereading = False
            self._fleet.forget_unconfirmed()

    def _apply_record(self, topic: Topic[Any], key: str, record: Any) -> None:
        if record is not None:
            self._fleet.apply(record)
        elif topic is STATE:
            self._fleet.forget_node(key)
        elif topic is FINDINGS:
            self._fleet.forget_finding(key)
        else:
            self._fleet.forget_demand(key)
