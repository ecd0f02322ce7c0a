import json

import pytest
from jsonschema import Draft202012Validator

import gpuwarden_schemas as schemas
from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_schemas import DEMAND, FINDINGS, INCIDENTS, REJECTED, STATE, TELEMETRY, USAGE, encode
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.server.store import Store
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import START_MS, gpu, sample
from tools.docs.pages import DOCS
from tools.docs.topics import TOPICS, schema_file

STEP_MS = 150_000


def validator(topic):
    return Draft202012Validator(json.loads((DOCS / schema_file(topic)).read_text()))


@pytest.fixture(scope="module")
def traffic():
    """By topic, the last message of each type and key after hours of the simulated fleet."""
    last = {topic: {} for topic in TOPICS}

    def keep(topic, message):
        last[topic][type(message), getattr(message, "key", None)] = message

    simulator, pipeline = Simulator(START_MS), Pipeline(Rules())
    pipeline.on_tick.append(Decider(pipeline.fleet, Store()).step)
    pipeline.fleet.on_incident.append(lambda incident: keep(INCIDENTS, incident))
    pipeline.on_usage.append(lambda record: keep(USAGE, record))
    pipeline.fleet.on_finding.append(lambda finding: keep(FINDINGS, finding))
    pipeline.fleet.on_node.append(lambda _, state: state and keep(STATE, state))
    for at_ms in range(START_MS - 80 * STEP_MS, START_MS, STEP_MS):
        for message in simulator.step(at_ms, STEP_MS):
            keep(DEMAND if isinstance(message, schemas.Demand) else TELEMETRY, message)
            pipeline.feed(message)
    keep(TELEMETRY, schemas.Tick(at_ms=START_MS))
    keep(TELEMETRY, schemas.Acknowledgement(cluster="a", node="b", at_ms=START_MS))
    keep(
        REJECTED, schemas.Rejection(reason="r", partition=0, offset=0, size_bytes=1, payload=b"\0")
    )
    return {topic: list(messages.values()) for topic, messages in last.items()}


@pytest.mark.parametrize("topic", TOPICS, ids=lambda topic: topic.role)
def test_real_messages_fit_their_json_schema_and_decode_unchanged(topic, traffic):
    published = validator(topic)
    published.check_schema(published.schema)
    assert traffic[topic]
    for message in traffic[topic]:
        published.validate(json.loads(encode(message)))
        assert topic.decode(encode(message)) == message


def a_sample(gpu_fields=(), **fields):
    message = json.loads(encode(sample(START_MS, [gpu(0.5)])))
    message["gpus"][0].update(gpu_fields)
    return message | fields


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (a_sample({"engine_ratio": 50}), "engine_ratio"),
        (a_sample({"memory_used_mib": "N/A"}), "memory_used_mib"),
        (a_sample({"holders": [{"kind": "vm", "name": "a"}]}), "kind"),
        (a_sample(at_ms=START_MS * 1000), "at_ms"),
        (a_sample(node=""), "node"),
        (a_sample(gpus=[{"uuid": "a"}] * 129), "gpus"),
        (a_sample(type="reading"), "type"),
    ],
)
def test_the_decoder_and_the_json_schema_refuse_the_same(message, named):
    assert not validator(TELEMETRY).is_valid(message)
    with pytest.raises(ValueError, match=named):
        TELEMETRY.decode(json.dumps(message).encode())


@pytest.mark.parametrize("value", [b"", b"null", b"[]", b'{"type":"sample"', b"\xff\xfe{"])
def test_what_is_no_message_is_a_value_error(value):
    with pytest.raises(ValueError, match=r"\w"):
        TELEMETRY.decode(value)


def test_fields_from_a_later_release_are_ignored():
    later = a_sample({"fan_ratio": 0.3}, rack="r1")
    assert validator(TELEMETRY).is_valid(later)
    assert TELEMETRY.decode(json.dumps(later).encode()) == sample(START_MS, [gpu(0.5)])


def test_missing_is_told_from_zero_and_from_none():
    assert encode(schemas.GpuSample(uuid="a")) == b'{"uuid":"a"}'
    free = schemas.GpuSample(uuid="a", engine_ratio=0.0, holders=())
    assert json.loads(encode(free)) == {"uuid": "a", "engine_ratio": 0.0, "holders": []}


def test_every_type_in_a_message_is_public():
    in_messages = {name for topic in TOPICS for name in topic.json_schema()["$defs"]}
    assert in_messages <= set(schemas.__all__)


def test_topic_names_carry_the_prefix_and_the_version():
    assert (FINDINGS.name(), STATE.name("trial")) == ("gpuwarden.findings.v1", "trial.state.v1")
