"""The checkpoints of release 1.0 open whole, and their faults clear as they should."""

import base64

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import Acknowledgement, Counters, KafkaSettings
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.worker.broker import Broker
from gpuwarden_stream.worker.checkpoints import Checkpoints
from tests.release.samples import V1, read_json
from tests.release.telemetry import (
    CAUSES,
    FAULTY_NODE,
    RESET_XIDS,
    STORED_AT_MINUTE,
    faults_timeline,
    faulty_gpus,
    quiet_gpus,
    run_faulty,
    windows_timeline,
    working_gpus,
)
from tests.support.messages import MINUTE_MS, START_MS, Timeline
from tests.support.stack import PARTITIONS

STORED_HEALTH = {cause: health for cause, (health, _) in CAUSES.items()}
MENDED_BY_A_RESET = {"lifetime-ecc", *(f"reset-xid-{code}" for code in RESET_XIDS)}
STILL_LISTED = CAUSES.keys() - {"gone"}


def resume(memory):
    timeline = Timeline()
    timeline.now_ms = timeline.pipeline.driver.now_ms = START_MS + STORED_AT_MINUTE * MINUTE_MS
    timeline.pipeline.advance(timeline.now_ms - 1)
    timeline.pipeline.driver.engine = Engine(Rules(), memory)
    timeline.pipeline.driver.engine.republish()
    return timeline.feed()


def restore(name="engine.checkpoint"):
    return resume(snapshots.restore((V1 / name).read_bytes(), "", ""))


def health(timeline):
    return {device.uuid: device.health for device in timeline.devices()}


def having(timeline, level):
    return {cause for cause, found in health(timeline).items() if found == level}


def without_words(findings):
    return {finding.id: replace(finding, summary="") for finding in findings}


def assert_whole(timeline):
    assert health(timeline) == STORED_HEALTH
    assert {d.uuid for d in timeline.devices() if d.row_remap_failed} == {"remap-failed", "several"}
    reasons = {device.uuid: device.health_reasons for device in timeline.devices()}
    assert (len(reasons.pop("well")), len(reasons.pop("several"))) == (0, 6)
    assert {len(each) for each in reasons.values()} == {1}
    assert len(set(reasons.values())) == len(reasons)
    assert read_json("open-findings.json") == {
        f.uuid or f.kind: {"id": f.id, "severity": f.severity, "since_ms": f.since_ms}
        for f in timeline.fleet.open.values()
    }


def test_the_file_of_run_has_every_fault_and_open_finding():
    assert_whole(restore())


async def test_the_checkpoints_topic_has_every_fault_and_open_finding(stack):
    stack.create_topics()
    records = read_json("checkpoint-records.json")
    pairs = [(r["key"].encode(), base64.b64decode(r["value_base64"])) for r in records]
    stack.send(pairs, role="checkpoints", partition=0)
    broker = Broker(KafkaSettings(bootstrap=stack.bootstrap, prefix=stack.prefix))
    try:
        await broker.start()
        memory = await Checkpoints(broker, 0, PARTITIONS).load()
    finally:
        await broker.close()
    assert_whole(resume(memory))


def test_a_stored_cause_is_the_same_cause_when_it_is_seen_again():
    kept, restored = faults_timeline(), restore()
    for timeline in (kept, restored):
        run_faulty(timeline, 2, faulty_gpus)
    assert restored.devices() == kept.devices()
    assert without_words(restored.fleet.open.values()) == without_words(kept.fleet.open.values())


def test_time_clears_heat_warnings_and_gpus_that_answer_again_but_no_other_fault():
    timeline = run_faulty(restore(), 20, lambda _: quiet_gpus())
    latched = MENDED_BY_A_RESET | {"remap-failed", "volatile-ecc", "several"}
    assert health(timeline) == {cause: "CRIT" if cause in latched else "OK" for cause in CAUSES}
    assert {f.uuid for f in timeline.fleet.open.values() if f.kind == "health"} == latched


def test_an_acknowledgement_clears_all_but_a_failed_row_remap():
    timeline = restore()
    timeline.feed(Acknowledgement(cluster="default", node=FAULTY_NODE, at_ms=timeline.now_ms))
    assert having(timeline, "CRIT") == {"remap-failed", "several"}
    assert health(timeline).keys() == STILL_LISTED


def test_a_reset_clears_all_but_the_faults_that_counters_show():
    timeline = run_faulty(restore(), 1, lambda _: quiet_gpus(STILL_LISTED, energy_millijoules=1))
    assert having(timeline, "CRIT") == {"gone", "remap-failed", "volatile-ecc", "several"}


@pytest.mark.parametrize(
    ("counters", "cleared"),
    [
        (Counters(row_remap_failed=False), "remap-failed"),
        (Counters(ecc_uncorrected_volatile=0), "volatile-ecc"),
    ],
)
def test_a_counter_clears_its_own_fault(counters, cleared):
    timeline = run_faulty(restore(), 1, lambda _: quiet_gpus(STILL_LISTED, counters=counters))
    critical = {cause for cause, level in STORED_HEALTH.items() if level == "CRIT"}
    assert having(timeline, "CRIT") == critical - {cleared}


def test_without_a_temperature_throttling_ends_but_a_high_temperature_does_not():
    timeline = run_faulty(restore(), 7, lambda _: quiet_gpus(temperature_celsius=None))
    assert having(timeline, "HOT") == {"hot"}


def test_windows_holders_and_costs_go_on_as_if_they_had_never_been_stored():
    kept, restored = windows_timeline(), restore("windows.checkpoint")
    for timeline in (kept, restored):
        timeline.records.clear()
        timeline.usage.clear()
        timeline.run(15, working_gpus, agent_id="one")

    assert {("health", "critical"), ("idle", "warning")} <= set(restored.open())
    assert without_words(restored.records) == without_words(kept.records)
    assert restored.fleet.nodes == kept.fleet.nodes
    assert restored.rows() == kept.rows()
