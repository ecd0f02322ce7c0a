"""Kafka restarts, loses a broker, stays away, or comes back empty."""

import time

import pytest

from gpuwarden_schemas import FINDINGS, TELEMETRY, NodeSample
from tests.faults.story import END_MS, Run
from tests.support.gpus.node import Gpus
from tests.support.messages import gpu, sample
from tests.support.pagerduty import PagerDuty
from tests.support.stack import Stack, metric


def unready(daemon):
    answer = daemon.get("/readyz")
    return answer.status == 503 and "Kafka" in answer.text


@pytest.mark.parametrize(
    ("away_seconds", "silent_seconds"), [(20, 20), pytest.param(300, 180, marks=pytest.mark.long)]
)
def test_an_outage_loses_nothing_and_makes_no_node_silent(
    own_kafka, own_stack, pagerduty, tmp_path, away_seconds, silent_seconds
):
    run = Run(own_stack, pagerduty, seed=1)
    with (
        Stack(own_kafka.bootstrap, tmp_path / "live") as live,
        PagerDuty() as pager,
        Gpus() as gpus,
    ):
        live.set(rules__silent_seconds=silent_seconds).page(pager, "info")
        live.env |= gpus.env("dcgm-exporter")
        worker, server = own_stack.up("stream", "serve")
        daemons = [*live.up("stream", "serve", "agent"), worker, server]
        agent = daemons[2]
        live.wait(lambda: live.fleet().nodes)

        with run.telling(90):
            own_kafka.kill()
            left_at = time.time()
            live.wait(lambda: all(map(unready, daemons)))
            time.sleep(max(left_at + away_seconds - time.time(), 0))
            assert all(daemon.get("/healthz").status == 200 for daemon in daemons)
            buffered = metric(agent, "gpuwarden_buffered_messages")
            back_at = time.time()
            own_kafka.start()
        for daemon in daemons:
            daemon.wait_ready()
        run.finish(server)

        live.wait_checkpointed()
        samples = [m for m in live.messages(TELEMETRY) if isinstance(m, NodeSample)]
        # The buffer also has the samples that the agent was holding when Kafka left.
        waited = [s for s in samples if s.at_ms < back_at * 1000 < s.sent_at_ms]
        assert len(waited) >= buffered - 2 > 5
        assert metric(agent, "gpuwarden_dropped_messages_total") == 0
        assert not live.messages(FINDINGS)
        assert not pager.requests

        own_kafka.kill()
        for daemon in daemons:
            daemon.signal_stop()
        for daemon in daemons:
            assert daemon.wait(60) == 0
            assert "Stopped" in daemon.log


@pytest.mark.long
def test_a_clean_restart_and_a_broker_that_hangs_change_nothing(own_kafka, own_stack, pagerduty):
    run = Run(own_stack, pagerduty, seed=3)
    worker, server = own_stack.up("stream", "serve")
    with run.telling(60):
        own_kafka.stop()
        own_kafka.start()
    run.check_pages()
    with run.telling(60):
        own_kafka.brokers[0].pause()
        own_stack.wait(lambda: unready(worker) and unready(server))
        own_kafka.brokers[0].resume()
    run.finish(server)


@pytest.mark.long
@pytest.mark.parametrize("own_kafka", [3], indirect=True)
def test_the_loss_of_each_broker_of_three_changes_nothing(own_kafka, own_stack, pagerduty):
    run = Run(own_stack, pagerduty, seed=4)
    worker, server = own_stack.up("stream", "serve")
    for broker in own_kafka.brokers:
        own_kafka.start()
        own_stack.wait(lambda: all_in_sync(own_stack))
        with run.telling(50):
            broker.kill()
        run.check_pages()
    run.finish(server)
    assert worker.running


def all_in_sync(stack):
    topics = stack.admin(lambda admin: admin.describe_topics())
    return all(len(partition["isr"]) == 3 for topic in topics for partition in topic["partitions"])


def test_topics_that_are_made_again_are_followed_from_their_start(stack, pagerduty):
    def tell(count, node, **readings):
        gpus = [gpu(0.5, **readings)]
        stack.publish(
            sample(END_MS + n * 1000, gpus, node, interval_ms=600_000) for n in range(count)
        )

    worker, server = stack.page(pagerduty).up("stream", "serve")
    for node in ("stays", "goes"):
        tell(100, node)
        stack.publish([sample(END_MS + 200_000, [gpu(0.5, xids=(79,))], node, interval_ms=600_000)])
    stack.wait(lambda: len(pagerduty.open_alerts) == 2)

    names = [name for name in stack.admin(lambda a: a.list_topics()) if stack.prefix in name]
    stack.admin(lambda admin: admin.delete_topics(names))
    assert worker.wait(120) == 1
    assert "is gone. Start the worker again" in worker.log

    stack.reconnect()
    worker.start().wait_ready()
    tell(1, "stays", uuid="GPU-0", temperature_celsius=99)
    stack.wait(lambda: metric(server, "gpuwarden_findings", severity="critical") == 0)
    stack.wait(lambda: metric(server, "gpuwarden_gpus", health="HOT") == 1)
    assert metric(server, "gpuwarden_nodes") == 1
    stack.wait(lambda: not any("goes" in key for key in pagerduty.open_alerts))
