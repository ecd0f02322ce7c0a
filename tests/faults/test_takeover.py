"""The leader is killed, paused or cut off, and the outcome is that of an undisturbed run."""

import itertools
import operator
import re
import time
from collections import Counter
from random import Random

import pytest

from gpuwarden_common.clock import now_ms
from tests.faults.servers import Servers, actions, enforcing, post
from tests.faults.story import Run
from tests.reclaim.conftest import objects  # noqa: F401
from tests.support.messages import gpu, pod, sample

pytestmark = pytest.mark.long
FAULTS = ("kill", "pause", "cut")


def check_takeovers(servers, pagerduty):
    """An open alert is sent again only as its incident grows, or if a fault hit its request."""
    updates, repeats, last = 0, 0, {}
    for request in pagerduty.requests:
        key = request.event["dedup_key"]
        earlier = last.pop(key, None)
        if request.event["event_action"] != "trigger":
            continue
        last[key] = request
        if earlier is None:
            continue
        if any(map(operator.gt, harm(request), harm(earlier))):
            updates += 1
        else:
            assert servers.was_under_way(earlier.at) or servers.was_under_way(request.at), request
            repeats += 1
    print(f"Takeovers: {servers.takeover_seconds}. Updates: {updates}. Repeats: {repeats}.")
    assert max(seconds for _, seconds in servers.takeover_seconds) < 30


def harm(request):
    """Return how many GPUs a trigger says are stopped, failing, and out of work."""
    payload = request.event["payload"]
    patterns = r"^(\d+) GPUs .* are failing", r"put ([\d.]+) GPUs? out of work"
    found = (re.search(pattern, payload["summary"]) for pattern in patterns)
    stopped = payload["custom_details"].get("stopped_gpus", 0)
    return stopped, *(float(each[1]) if each else 0 for each in found)


@pytest.mark.parametrize("seed", [2, 3])
def test_pages_ledger_and_both_histories_equal_an_undisturbed_run(stack, pagerduty, seed):
    run = Run(stack, pagerduty, seed, spare_nodes=60)
    stack.set(kafka__partitions=1).up("stream")
    servers = Servers(stack)
    both = [servers.start("a"), servers.start("b")]
    run.tell(20)
    assert len(run.expected.fleet.nodes) > 50
    for fault in run.random.sample(FAULTS, 3):
        leader = servers.leader()
        with run.telling(40):
            recover = servers.disturb(leader, fault)
        # The old leader comes back to a world that has moved on.
        recover(meanwhile=lambda: (run.tell(10), run.check_pages()))
    for server in both:
        run.finish(server)

    def answers(path):
        first, second = (sorted(server.get(path).text.splitlines()) for server in both)
        return first == second and first

    assert len(stack.wait(lambda: answers("/api/v1/export?table=incidents"))) > 1
    stack.wait(lambda: answers("/api/v1/export?table=usage"))

    def same_incidents():
        first, second = (server.get("/api/v1/incidents").json() for server in both)
        assert first == second
        return True

    stack.wait(same_incidents)
    check_takeovers(servers, pagerduty)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_reclaim_and_a_quarantine_are_each_done_once(
    stack, pagerduty, kubernetes, namespace, add_node, objects, fault  # noqa: F811
):  # fmt: skip
    random, node, broken = Random(fault), add_node(gpus=1), add_node(gpus=0)
    objects.deploy()
    stack.page(pagerduty, "critical").set(quarantine__cordon=True, quarantine__condition=True)
    enforcing(stack, kubernetes, namespace).up("stream", "cluster-agent")
    servers = Servers(stack)
    both = [servers.start("a"), servers.start("b")]
    cents = itertools.count(50)

    def report(xids=()):
        # Each new price makes the worker send state, which would otherwise take a minute.
        price = {"gpuwarden.io/price-usd-per-hour": str(next(cents) / 100)}
        kubernetes.request("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"annotations": price}})
        names = [each["metadata"]["name"] for each in objects.call("GET", "v1", "pods")["items"]]
        gpus = {f"spare-{n}": gpu(0.0, uuid=f"GPU-spare-{n}") for n in range(55)}
        gpus[node] = gpu(0.0, *(pod(name, namespace) for name in names))
        gpus[broken] = gpu(0.0, uuid="GPU-broken", xids=xids)
        stack.publish(sample(now_ms(), [each], name) for name, each in gpus.items())

    def report_until(check):
        stack.wait(lambda: report() or check(), timeout=180)

    def disturb_once_logged(words, most_seconds):
        leader.wait_until(lambda: words in leader.log)
        time.sleep(random.uniform(0, most_seconds))
        servers.disturb(leader, fault)(waiting=report_until)

    leader = servers.leader()
    report_until(lambda: "announced," in leader.log)
    disturb_once_logged("announced,", 0.5)
    report_until(lambda: objects.replicas() == 0)

    leader = servers.leader()
    report(xids=(79,))
    disturb_once_logged("quarantined,", 0.02)

    def is_quarantined():
        found = kubernetes.request("GET", f"/api/v1/nodes/{broken}").json()
        return found["spec"].get("unschedulable") and "GPU" in str(found["status"]["conditions"])

    report_until(lambda: is_quarantined() and any(broken in key for key in pagerduty.open_alerts))
    (standby,) = set(both) - {servers.leader()}
    undone = post(standby, "/api/v1/reclaims/undo", {"workload": f"{namespace}/hog", "by": "ada"})
    assert (undone.status, objects.replicas()) == (200, 1), undone.text

    def both_logs_are_right():
        for server in both:
            done = Counter(actions(server, "reclaims"))
            wanted = {"announced": 1, "reclaimed": 1, "breaker_tripped": 1, "undone": 1}
            assert done == wanted, server.get("/api/v1/reclaims").json()["log"]
            assert set(Counter(actions(server, "quarantine")).values()) == {1}
            assert "ada" in server.get("/api/v1/reclaims").text
        return True

    stack.wait(both_logs_are_right, timeout=20)
    assert sum(broken in alert.dedup_key for alert in pagerduty.alerts) == 1
    check_takeovers(servers, pagerduty)
