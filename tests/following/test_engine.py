"""What the engine makes of samples from Prometheus, and of its delays."""

from gpuwarden_common.limits import PROMETHEUS_SOURCE
from gpuwarden_sinks.actions.freshness import is_fresh
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Engine
from gpuwarden_stream.engine.settings import Rules
from tests.support.messages import Timeline, gpu, pod, sample

FOLLOWED = {"source": PROMETHEUS_SOURCE}
IDLE = [gpu(0.0, pod("hog"))]


def test_a_node_that_is_kept_alive_is_not_silent_but_too_old_to_act_on():
    timeline = Timeline().run(40, IDLE, **FOLLOWED)
    (node,), last_ms = timeline.fleet.nodes.values(), timeline.now_ms
    assert is_fresh(node, last_ms + 100_000)

    for _ in range(90):
        timeline.wait(1).feed(sample(last_ms, [], source_problem="It is down.", **FOLLOWED))

    assert timeline.open() == [("idle", "warning"), ("telemetry_fault", "warning")]
    assert timeline.found("telemetry_fault")[0].node is None
    (node,) = timeline.fleet.nodes.values()
    assert not node.silent
    assert not is_fresh(node, last_ms + 120_000)

    timeline.wait(4)  # Whatever followed Prometheus has stopped too.
    assert timeline.open() == [("node_silent", "notice")]


def test_a_node_agent_takes_over_and_ends_the_finding_about_prometheus():
    timeline = Timeline().run(1, IDLE, **FOLLOWED)
    late = sample(timeline.now_ms, [], source_problem="It is down.", **FOLLOWED)
    assert timeline.feed(late).open() == [("telemetry_fault", "warning")]
    assert timeline.run(1, IDLE).feed(late).open() == []


def test_open_findings_wait_until_the_node_has_caught_up_even_across_a_restart():
    timeline = Timeline().run(40, IDLE, catching_up=True, **FOLLOWED)
    assert timeline.records == []
    snapshot = snapshots.dump(timeline.pipeline.driver.engine.memory)
    restarted = Engine(Rules(), snapshots.restore(snapshot, "", ""))
    restarted.republish()
    assert restarted.drain().findings == []

    assert timeline.step(IDLE, **FOLLOWED).open() == [("idle", "warning")]
