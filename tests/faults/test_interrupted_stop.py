"""The leader fails after it has recorded its intent to stop a workload, and before the stop."""

import itertools

import pytest

from gpuwarden_common.clock import now_ms
from tests.faults.api_proxy import ApiProxy
from tests.faults.servers import Servers, actions, enforcing
from tests.reclaim.conftest import objects  # noqa: F401
from tests.support.messages import gpu, pod, sample

pytestmark = pytest.mark.long


@pytest.fixture
def proxies(kubernetes, tmp_path):
    with ApiProxy(kubernetes, tmp_path) as first, ApiProxy(kubernetes, tmp_path) as second:
        yield first, second


@pytest.mark.parametrize("arrival", ["before_takeover", "after_takeover"])
@pytest.mark.parametrize("fault", ["pause", "kill"])
def test_a_stop_under_way_is_done_once_or_not_at_all_and_the_log_says_which(
    stack, kubernetes, namespace, add_node, objects, proxies, fault, arrival  # noqa: F811
):  # fmt: skip
    node, cents = add_node(gpus=1), itertools.count(50)
    (name,) = objects.deploy()
    enforcing(stack, kubernetes, namespace).up("stream", "cluster-agent")
    servers, (old, new) = Servers(stack), proxies
    stack.set(kubernetes__kubeconfig=old.kubeconfig)
    servers.start("a")
    leader = servers.leader()
    stack.set(kubernetes__kubeconfig=new.kubeconfig)
    standby = servers.start("b")

    def report():
        # Each new price makes the worker send state, which would otherwise take a minute.
        price = {"gpuwarden.io/price-usd-per-hour": str(next(cents) / 100)}
        kubernetes.request("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"annotations": price}})
        held = [pod(name, namespace)] if objects.replicas() else []
        stack.publish([sample(now_ms(), [gpu(0.0, *held)], node)])

    def report_until(check):
        stack.wait(lambda: report() or check())

    def arrives(stop):
        stop.forward.set()
        return stack.wait(lambda: stop.status)

    report_until(lambda: old.stops)
    recover = servers.disturb(leader, fault)
    wanted = ["announced", "reclaimed", "breaker_tripped"]
    if arrival == "before_takeover":
        assert arrives(old.stops[0]) == 200
    else:
        wanted = ["announced", "cancelled", *wanted]

    def settle():
        report_until(lambda: actions(standby, "reclaims")[:2] == wanted[:2])
        old.writes.clear()
        if arrival == "after_takeover":
            assert "The stop was interrupted" in standby.get("/api/v1/reclaims").text
            assert (arrives(old.stops[0]), objects.replicas()) == (409, 1)
            # The old leader comes back to a new warning, which it must leave alone.
            report_until(lambda: actions(standby, "reclaims")[:3] == wanted[:3])

    recover(meanwhile=settle, waiting=report_until)
    if arrival == "after_takeover":
        report_until(lambda: new.stops)
        assert arrives(new.stops[0]) == 200

    def both_logs_say_so():
        assert actions(leader, "reclaims") == actions(standby, "reclaims") == wanted
        return True

    report_until(both_logs_say_so)
    assert [stop.status for stop in (*old.stops, *new.stops)] in ([200], [409, 200])
    assert (objects.replicas(), old.writes) == (0, [])
