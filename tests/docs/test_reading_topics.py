"""The examples of docs/topics.md, exactly as written, on the output of a real worker."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_schemas import FINDINGS, REJECTED, STATE, USAGE, encode
from tests.docs.pages import blocks, read
from tests.support.messages import MINUTE_MS, START_MS, gpu, pod, sample
from tests.support.processes import Process
from tests.support.programs import program
from tests.support.stack import Stack
from tools.docs import topics
from tools.docs.pages import DOCS, ROOT

OPEN_FINDINGS, IDLE_COST, REJECTIONS, PRODUCE = blocks(read("topics.md"), "sh")
(CONSUMER,) = blocks(read("topics.md"), "python")


def an_hour():
    """Two pods idle at $6 an hour each. One of them ends after 40 minutes."""
    for minute in range(61):
        holders = [[pod("hog")], [pod("quitter")] if minute < 40 else []]
        gpus = [gpu(0.0, *held, index=n, price_usd_per_hour=6) for n, held in enumerate(holders)]
        yield sample(START_MS + minute * MINUTE_MS, gpus, interval_ms=MINUTE_MS)


@pytest.fixture(scope="module")
def stack(kafka, tmp_path_factory):
    """The default topics, with the repeats and late records that crashes and pauses leave."""
    with Stack(kafka.bootstrap, tmp_path_factory.mktemp("topics")) as stack:
        stack.prefix = "gpuwarden"
        stack.set(kafka__prefix=stack.prefix, rules__silent_seconds=3600).up("stream", "serve")
        stack.publish(an_hour())
        stack.send([(b"default/n1", b"not JSON")])
        stack.wait_checkpointed()
        last = {finding.holder.name: finding for finding in stack.messages(FINDINGS)}
        late = replace(last["quitter"], resolved_at_ms=None, offset=last["quitter"].offset - 1)
        gone = replace(last["hog"], id="gone", offset=None)
        stack.send([(f.id.encode(), encode(f)) for f in (late, gone)], FINDINGS.role)
        stack.send([(b"gone", None)], FINDINGS.role)
        stack.send([(r.key, r.value) for r in stack.records(USAGE.role)], USAGE.role)
        yield stack
        for daemon in stack.daemons:
            daemon.kill()
        names = [topic.name() for topic in topics.TOPICS] + [
            stack.topic("checkpoints"),
            stack.topic("server"),
        ]
        stack.admin(lambda admin: admin.delete_topics(names))


def shell(stack, script):
    folders = [str(Path(program(name)).parent) for name in ("kcat", "jq")]
    env = {"KAFKA": stack.bootstrap, "PATH": os.pathsep.join([*folders, os.defpath])}
    command = ["bash", "-o", "pipefail", "-c", script]
    return subprocess.check_output(command, env=env, text=True, timeout=120)


def test_kcat_lists_the_open_findings_and_no_others(stack):
    (line,) = shell(stack, OPEN_FINDINGS).splitlines()
    assert line.startswith("warning\tidle\tGPU 0 (Tesla T4) on n1, held by Pod ml/hog")


def test_kcat_counts_repeated_usage_once(stack):
    idle_minutes = (60 - 15) + (40 - 15)
    assert float(shell(stack, IDLE_COST)) == pytest.approx(idle_minutes * 6 / 60)


def test_kcat_tells_why_a_message_was_rejected(stack):
    (rejection,) = stack.messages(REJECTED)
    assert shell(stack, REJECTIONS) == f"{rejection.reason}\n"


def test_kcat_feeds_the_engine_through_the_nodes_own_partition(stack):
    shell(stack, PRODUCE)
    (state, *_) = stack.wait(lambda: [s for s in stack.messages(STATE) if s.key == "lab/n1"])
    assert state.devices[0].holdings[0].holder.name == "42"
    stack.publish([sample(START_MS, [], cluster="lab")])
    assert len({r.partition for r in stack.records("telemetry") if r.key == b"lab/n1"}) == 1


def test_the_consumer_follows_findings_and_drops_the_past(stack):
    example = ROOT / "examples" / "follow_findings.py"
    assert example.read_text() == CONSUMER
    assert len(CONSUMER.splitlines()) < 30

    # A last record in each partition shows when all before it have been read.
    end = replace(stack.messages(FINDINGS)[0], id="end", resolved_at_ms=1, offset=None)
    partitions = {record.partition for record in stack.records(FINDINGS.role)}
    with Process([sys.executable, example, stack.bootstrap]) as consumer:
        for partition in partitions:
            stack.send([(b"end", encode(end))], FINDINGS.role, partition)
        consumer.wait_until(lambda: consumer.log.count("resolved end ") == len(partitions))
        lines = [line for line in consumer.log.splitlines() if " idle-" in line]
    assert [line for line in lines if "ml/hog" in line][-1].startswith("warning ")
    assert [line for line in lines if "ml/quitter" in line][-1].startswith("resolved ")


def test_what_is_in_kafka_fits_the_published_schemas(stack):
    for topic in (STATE, FINDINGS, USAGE, REJECTED):
        schema = json.loads((DOCS / topics.schema_file(topic)).read_text())
        validator = jsonschema.Draft202012Validator(schema)
        values = [record.value for record in stack.records(topic.role) if record.value]
        assert values
        for value in values:
            validator.validate(json.loads(value))


def test_running_daemons_offer_only_what_the_reference_lists(stack):
    worker, server = stack.daemons
    reference = read("metrics.md")
    for name, daemon in {"stream": worker, "serve": server}.items():
        listed = reference.partition(f"## `{name}`")[2].partition("## ")[0]
        families = text_string_to_metric_families(daemon.get("/metrics").text)
        series = {s.name for f in families for s in f.samples if s.name.startswith("gpuwarden")}
        assert series
        assert [name for name in series if f"`{name}`" not in listed] == []
