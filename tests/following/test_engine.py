"""What the engine makes of samples from Prometheus, and of its delays."""

from prometheus_client import CollectorRegistry

from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prometheus.follower import Follower
from gpuwarden_common.clock import now_ms
from gpuwarden_common.limits import PROMETHEUS_SOURCE
from gpuwarden_common.prometheus_settings import PrometheusSettings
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


def test_the_problem_ends_even_if_another_node_is_scraped_again_first():
    settings = PrometheusSettings(url="http://127.0.0.1:1")
    follower = Follower("c", settings, PriceSettings(), 180, CollectorRegistry())

    def problems(**last_ms):
        follower._last_ms |= {f"c/{node}": at_ms for node, at_ms in last_ms.items()}
        follower._read_to_ms = follower._available_ms = max(last_ms.values())
        return {each.node: bool(each.source_problem) for each in follower._keepalives()}

    now, ten_minutes = now_ms(), 600_000
    assert problems(a=now - 2 * ten_minutes, b=now - 2 * ten_minutes) == {"a": True, "b": False}
    assert problems(b=now - ten_minutes) == {"a": True, "b": False}
    assert problems(b=now) == {"a": False, "b": False}
