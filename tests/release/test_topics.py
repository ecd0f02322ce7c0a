"""We read what release 1.0 wrote to its six topics, and it can read what we write there."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.daemons.demo import Demo
from gpuwarden_schemas import DEMAND, FINDINGS, REJECTED, STATE, TELEMETRY, USAGE, Demand, encode
from tests.release.samples import V1, read_json
from tests.release.telemetry import faults_timeline
from tests.support.messages import START_MS, Timeline

each_topic = pytest.mark.parametrize(
    "topic", [TELEMETRY, DEMAND, STATE, FINDINGS, USAGE, REJECTED], ids=lambda topic: topic.role
)


def released_schema(topic):
    return read_json(f"schemas/{topic.role}.v1.json")


def assert_fit(topic, messages):
    """Validation is slow, so of messages that differ only in their digits one is checked."""
    by_shape = {re.sub(rb"\d+", b"", data): data for data in map(encode, messages)}
    assert by_shape
    validator = Draft202012Validator(released_schema(topic))
    for data in by_shape.values():
        validator.validate(json.loads(data))


def assert_only_optional_fields_are_new(today, released, place):
    if not isinstance(released, dict):
        assert today == released, place
        return
    for key in (today.keys() | released.keys()) - {"description", "title", "$schema"}:
        assert key in today and key in released, f"{place}/{key}"
        if key in ("$defs", "properties"):
            for name, inner in released[key].items():
                assert name in today[key], f"{place}/{name}"
                assert_only_optional_fields_are_new(today[key][name], inner, f"{place}/{name}")
        elif key in ("required", "enum"):
            assert set(today[key]) == set(released[key]), f"{place}/{key}"
        else:
            assert_only_optional_fields_are_new(today[key], released[key], f"{place}/{key}")


@each_topic
def test_a_stored_record_is_read_with_every_value(topic):
    assert topic.name() == f"gpuwarden.{topic.role}.v1"
    records = (V1 / "topics" / f"{topic.role}.jsonl").read_bytes().splitlines()
    assert records
    for record in records:
        assert json.loads(encode(topic.decode(record))) == json.loads(record)


@each_topic
def test_a_schema_has_gained_nothing_but_optional_fields(topic):
    today = json.loads(json.dumps(topic.json_schema()))
    assert_only_optional_fields_are_new(today, released_schema(topic), topic.role)


def test_what_the_simulator_and_the_engine_write_fits_the_released_schemas():
    simulator, timeline = Simulator(START_MS, gpus=84), Timeline()
    inputs, states = [], []
    for at_ms in range(START_MS - 2_700_000, START_MS + 1, 100_000):
        inputs += (messages := list(simulator.step(at_ms, 100_000)))
        timeline.feed(*messages)
    timeline.pipeline.finish()
    for each in (timeline, faults := faults_timeline()):
        states += each.fleet.nodes.values()

    assert_fit(TELEMETRY, [message for message in inputs if not isinstance(message, Demand)])
    assert_fit(DEMAND, [message for message in inputs if isinstance(message, Demand)])
    assert_fit(STATE, states)
    assert_fit(USAGE, timeline.usage + faults.usage)
    assert_fit(FINDINGS, timeline.records + faults.records)


async def test_the_findings_of_the_server_fit_the_released_schema(tmp_path):
    demo, findings = Demo(84, 0, tmp_path), []
    demo.server.context.fleet.on_finding.append(findings.append)
    await demo.report_past(as_json=True)

    assert {"stranded", "reclaim"} <= {finding.kind for finding in findings}
    assert_fit(FINDINGS, findings)
