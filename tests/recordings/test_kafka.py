"""Publishing recordings, and replaying the telemetry that Kafka has kept."""

import asyncio
import json

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from gpuwarden_schemas import TELEMETRY, Acknowledgement, HolderFacts, Tick, Workload, encode
from tests.support.kafka import read_topic
from tests.support.messages import MINUTE_MS, START_MS, facts, gpu, pod, sample
from tests.support.processes import free_port
from tests.support.replay import column, refusal, replay, stamp, write

HOG = pod("hog-1", uid="u1")
OWNER = Workload(kind="Deployment", api_version="apps/v1", namespace="ml", name="hog", uid="u2")


@pytest.fixture
def topic(kafka, topic_prefix, monkeypatch):
    async def create(name):
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
        await admin.start()
        await admin.create_topics([NewTopic(name, 3, 1, topic_configs={"retention.ms": "-1"})])
        await admin.close()

    monkeypatch.setenv("GPUWARDEN_KAFKA__PREFIX", topic_prefix)
    asyncio.run(create(TELEMETRY.name(topic_prefix)))
    return TELEMETRY.name(topic_prefix)


def kept():
    """An hour of two partitions. n1's clock is a day ahead, and n2 dies after ten minutes."""
    for at_ms in range(START_MS, START_MS + 60 * MINUTE_MS, 10_000):
        ahead_ms = at_ms + 1440 * MINUTE_MS
        if at_ms % (5 * MINUTE_MS) == 0:
            owner = HolderFacts(holder=HOG, workload=OWNER, team="vision", reapable=True)
            yield 0, at_ms, facts(owner, at_ms=at_ms, price_usd_per_hour=2.0)
        yield 0, at_ms, sample(ahead_ms, [gpu(0.0, HOG)], sent_at_ms=ahead_ms)
        if at_ms < START_MS + 10 * MINUTE_MS:
            yield 1, at_ms + 1, sample(at_ms, [gpu(0.9, pod("train"), index=1)], node="n2")
        for partition in range(2):
            yield partition, at_ms + 2 + partition, Tick(at_ms=at_ms, interval_ms=10_000)


def assert_is_the_kept_hour(report):
    opened = {finding["kind"]: finding["opened_at"][:16] for finding in report["findings"]}
    assert opened["idle"] == "2026-01-01T00:15"
    assert opened["node_silent"] in ("2026-01-01T00:12", "2026-01-01T00:13")
    worst = report["waste"]["by_workload"][0]
    assert worst["name"] == "Deployment ml/hog"
    assert worst["idle_cost_usd"] == pytest.approx(1.5, abs=0.02)
    assert report["waste"]["by_team"][0]["name"] == "vision"
    (reclaim,) = report["backtest"]["reclaims"]
    assert (reclaim["opted_in"], reclaim["worked_at"]) == (True, None)
    assert "2026-01-01T00:45" <= reclaim["reclaimed_at"] < "2026-01-01T00:47"


def test_kept_telemetry_is_replayed_by_the_brokers_time_and_left_as_it_was(kafka, topic):
    async def fill():
        async with AIOKafkaProducer(bootstrap_servers=kafka.bootstrap) as producer:
            for partition, at_ms, message in kept():
                await producer.send(topic, encode(message), partition=partition, timestamp_ms=at_ms)
            await producer.send(topic, b"junk", partition=2, timestamp_ms=START_MS)

    async def groups():
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
        await admin.start()
        try:
            return {group for group, *_ in await admin.list_consumer_groups()}
        finally:
            await admin.close()

    asyncio.run(fill())
    stored, known = len(read_topic(kafka.bootstrap, topic)), asyncio.run(groups())
    report = replay("--from-kafka", kafka.bootstrap, "--since", "2025-12-31")
    assert_is_the_kept_hour(report)
    assert column(report, "count", "skipped") == [1]
    assert len(read_topic(kafka.bootstrap, topic)) == stored and asyncio.run(groups()) <= known
    span = ("--since", "2026-01-01T00:20", "--until", "2026-01-01T00:30")
    assert column(replay("--from-kafka", kafka.bootstrap, *span), "samples") == [61]


def test_a_dump_by_kcat_gives_the_same_though_it_is_grouped_by_partition(tmp_path):
    lines = (
        json.dumps({"partition": partition, "ts": at_ms, "payload": encode(message).decode()})
        for partition, at_ms, message in sorted(kept(), key=lambda record: record[0])
    )
    assert_is_the_kept_hour(replay(write(tmp_path, "\n".join(lines))))


def test_a_published_log_comes_back_as_the_same_findings(kafka, topic, tmp_path):
    rows = "".join(f"{stamp(10 * n)}, 0, 900\n" for n in range(200))
    path = write(tmp_path, "timestamp, utilization.gpu, memory.used\n" + rows)
    assert replay(path, "--kafka", kafka.bootstrap, "--price", 2)["published"] == 200
    assert {r.key for r in read_topic(kafka.bootstrap, topic)} == {b"default/recorded-host"}
    direct, back = replay(path, "--price", 2), replay("--from-kafka", kafka.bootstrap)
    assert column(direct, "kind", "findings") == ["idle", "memory_held"]
    assert (back["findings"], back["totals"]) == (direct["findings"], direct["totals"])


def test_publishing_an_earlier_range_says_that_it_adds_nothing(kafka, topic, tmp_path):
    def publish(first):
        rows = "".join(f"{stamp(first + 10 * n)}, 0\n" for n in range(3))
        path = write(tmp_path, "timestamp, utilization.gpu\n" + rows)
        return replay(path, "--kafka", kafka.bootstrap)["notes"]

    assert publish(3600) == publish(7200) == []
    [note] = publish(0)
    assert note.startswith("3 samples of 1 node will add no time or cost")
    assert "default/recorded-host has samples up to 2026-03-14T10:00:20Z" in note


def test_ticks_acknowledgements_and_sending_times_are_not_published_again(kafka, topic, tmp_path):
    old = sample(START_MS, [gpu(0.5)], sent_at_ms=START_MS)
    others = Tick(at_ms=START_MS), Acknowledgement(cluster="default", node="n1", at_ms=START_MS)
    dump = b"".join(b"default/n1\t" + encode(message) + b"\n" for message in (old, *others))
    replay(write(tmp_path, dump), "--kafka", kafka.bootstrap)
    (record,) = read_topic(kafka.bootstrap, topic)
    assert TELEMETRY.decode(record.value) == sample(START_MS, [gpu(0.5)], replayed=True)


def test_nothing_is_published_unless_every_file_can_be_read(kafka, topic, tmp_path):
    good = write(tmp_path, "utilization.gpu\n5\n")
    assert "absent" in refusal(good, tmp_path / "absent", "--kafka", kafka.bootstrap)
    assert "has no samples" in refusal("--from-kafka", kafka.bootstrap)


def test_a_missing_topic_or_broker_gets_one_line(kafka, topic_prefix, monkeypatch):
    monkeypatch.setenv("GPUWARDEN_KAFKA__PREFIX", topic_prefix)
    assert "shows no topic" in refusal("--from-kafka", kafka.bootstrap)
    assert "Cannot read" in refusal("--from-kafka", f"127.0.0.1:{free_port()}")
