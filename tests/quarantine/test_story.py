"""One GPU fails under a 64-GPU job: real Kafka, daemons, control plane and scheduler."""

import time

import pytest

from gpuwarden_schemas import INCIDENTS, STATE, encode
from tests.quarantine.conftest import LEASE
from tests.support.manifests import gpu_job
from tests.support.messages import gpu, pod, sample
from tests.support.stack import metric

PRICE = {"gpuwarden.io/price-usd-per-hour": "24"}


class Agents:
    """The node agents. A job works only while it is whole and has no GPU in `dead`.

    Their clock starts in the past and catches up, so that a minute's stop takes seconds.
    """

    def __init__(self, stack, kubernetes, namespace, nodes):
        self._stack, self._kubernetes, self._namespace = stack, kubernetes, namespace
        self._nodes = nodes
        self._at_ms = time.time_ns() // 1_000_000 - 100_000
        self._xids = {}
        self.dead = set()

    def pods(self):
        """Return the running pods' names by node."""
        listed = self._kubernetes.request("GET", f"/api/v1/namespaces/{self._namespace}/pods")
        return {
            each["spec"]["nodeName"]: each["metadata"]["name"]
            for each in listed.json()["items"]
            if each["status"]["phase"] == "Running" and "deletionTimestamp" not in each["metadata"]
        }

    def fail(self, node):
        self.dead.add(node)
        self._xids[node, 3] = (79,)

    def sample(self):
        self._at_ms = min(self._at_ms + 5000, time.time_ns() // 1_000_000)
        pods = self.pods()
        works = len(pods) == 8 and not self.dead & pods.keys()
        self._stack.publish(self._sample(node, pods.get(node), works) for node in self._nodes)

    def _sample(self, node, name, works):
        holders = [pod(name, self._namespace)] if name else []
        gpus = [
            gpu(
                0.9 if works and name else 0.0,
                *holders,
                index=index,
                uuid=f"GPU-{node}-{index}",
                xids=self._xids.pop((node, index), ()),
            )
            for index in range(8)
        ]
        return sample(self._at_ms, gpus, node)


@pytest.mark.parametrize("killing", [False, pytest.param(True, marks=pytest.mark.long)])
def test_one_fault_is_one_page_and_the_job_goes_on_elsewhere(
    stack,
    pagerduty,
    kubernetes,
    namespace,
    add_node,
    admin,
    quarantine_kubeconfig,
    request,
    killing,
):
    request.addfinalizer(lambda: kubernetes.request("DELETE", LEASE))
    nodes = [add_node(annotations=PRICE) for _ in range(9)]
    kubernetes.client.create(gpu_job("train", namespace, parallelism=8, gpus=8))
    kubernetes.running_pods(namespace, 8)
    stack.page(pagerduty).set(
        kubernetes__kubeconfig=kubernetes.kubeconfig, cluster_agent__debounce_seconds=0.2
    )
    stack.start("stream"), stack.start("cluster-agent")
    stack.set(kubernetes__kubeconfig=quarantine_kubeconfig, quarantine__healthy_seconds=2)
    steps = {f"quarantine__{step}": True for step in ("condition", "cordon", "drain")}
    (server,) = stack.set(**{} if killing else steps).up("serve")
    stack.wait(lambda: {s.node for s in stack.messages(STATE) if s.facts} >= set(nodes))
    agents = Agents(stack, kubernetes, namespace, nodes)

    def reach(check):
        nonlocal server
        found = stack.wait(lambda: agents.sample() or check(), timeout=180)
        if killing:
            server.kill()
            server = stack.set(**steps).start("serve")
            stack.wait(lambda: agents.sample() or server.get("/readyz").status == 200)
        return found

    def incident():
        published = stack.messages(INCIDENTS)
        assert published, "The topic may be later than the page"
        (latest,) = {each.id: each for each in published}.values()
        return latest

    for _ in range(4):
        agents.sample()
    stack.wait(lambda: server.get("/api/v1/status").json()["totals"]["allocated"] == 64)
    faulty, (spare,) = min(agents.pods()), set(nodes) - agents.pods().keys()
    others = {node: name for node, name in agents.pods().items() if node != faulty}
    agents.fail(faulty)
    if killing:  # Its first server has the default settings.
        stack.wait(lambda: agents.sample() or (pagerduty.alerts and incident().gpus == 64))
        assert not admin.marks(faulty)
    (page,) = reach(lambda: pagerduty.alerts)
    assert f"{namespace}/train" in page.payload["summary"]
    assert "64 GPUs" in page.payload["summary"]

    reach(lambda: admin.marks(faulty) == {"cordoned", "annotated", "condition"})
    reach(lambda: faulty not in agents.pods())
    reach(lambda: spare in agents.pods())
    assert others.items() <= agents.pods().items()
    reach(lambda: (incident().gpus, incident().cost_usd_per_hour) == (64, 192))
    assert "is CRIT" in stack.cli("quarantine", "release", faulty).stderr
    assert faulty in stack.cli("quarantine", "list").stdout

    agents.dead.clear()
    acknowledged = stack.cli("ack", faulty)
    assert "Cleared" in acknowledged.stdout, acknowledged.stderr
    reach(lambda: not metric(server, "gpuwarden_gpus", health="CRIT"))
    reach(lambda: not admin.marks(faulty))
    reach(lambda: not pagerduty.open_alerts and "returned" in [e.kind for e in incident().timeline])

    assert len(pagerduty.alerts) == 1
    assert incident().resolved_at_ms
    story = ["quarantined", "cordoned", "condition_set", "evicted", "returned"]
    assert [entry.kind for entry in incident().timeline if entry.kind in story] == story
    assert "Traceback" not in server.log


@pytest.mark.long
def test_a_replay_and_a_storm_through_real_daemons(
    stack, kubernetes, namespace, add_node, admin, tmp_path
):
    replayed, *live = [add_node() for _ in range(4)]
    stack.set(
        kubernetes__kubeconfig=kubernetes.kubeconfig,
        reclaim__lease_namespace=namespace,
        quarantine__cordon=True,
    )
    _, server = stack.up("stream", "serve")

    def failing(node):
        now_ms = time.time_ns() // 1_000_000
        for at_ms, xids in ((now_ms - 1000, ()), (now_ms, (79,))):
            yield sample(at_ms, [gpu(0.0, uuid=f"GPU-{node}", xids=xids)], node)

    def reasons():
        return " ".join(entry["reason"] for entry in server.get("/api/v1/quarantine").json()["log"])

    (recording := tmp_path / "fault.jsonl").write_bytes(b"\n".join(map(encode, failing(replayed))))
    stack.cli("replay", recording, "--kafka", stack.bootstrap)
    stack.wait(lambda: "came from a replay" in reasons())
    stack.publish(message for node in live for message in failing(node))
    stack.wait(lambda: reasons().count("breaker has tripped") == 2)

    assert not admin.marks(replayed)
    assert sum(bool(admin.marks(node)) for node in live) == 1
    assert "is reset" in stack.cli("quarantine", "reset-breaker").stdout
    stack.wait(lambda: sum(bool(admin.marks(node)) for node in live) == 2)
