import asyncio
import json
import time
from contextlib import suppress
from typing import get_args

import pytest

from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_schemas import FindingKind, Holder, Workload
from gpuwarden_sinks.events.objects import ANNOTATION
from gpuwarden_sinks.events.reporter import Reporter
from gpuwarden_sinks.events.settings import EventSettings
from tests.support.chart import chart_account
from tests.support.incident_records import incident
from tests.support.manifests import gpu_deployment, gpu_pod
from tests.support.processes import eventually_async as until
from tests.support.processes import free_port
from tests.support.sinks import Server, finding


class Cluster:
    """The server has the rights that the chart gives it under `settings`."""

    def __init__(self, kubernetes, namespace, folder, **settings):
        self.api, self.namespace, self.folder = kubernetes, namespace, folder
        self.kubeconfig = chart_account(kubernetes, "server", **settings)

    def serve(self, *findings, folder=None, **options):
        reach = KubernetesSettings(kubeconfig=str(self.kubeconfig))
        return Server(
            folder or self.folder,
            lambda c: [Reporter(c, EventSettings(), reach)],
            findings,
            **options,
        )

    def pod(self, name):
        self.api.request("DELETE", f"{self._pods}/{name}?gracePeriodSeconds=0")
        uid = self.api.client.create(gpu_pod(name, self.namespace)).metadata.uid
        return Holder(kind="pod", name=name, namespace=self.namespace, uid=uid)

    def annotation(self, pod):
        metadata = self.api.request("GET", f"{self._pods}/{pod.name}").json()["metadata"]
        return json.loads(metadata.get("annotations", {}).get(ANNOTATION, "null"))

    def events(self, uid):
        """Ask as `kubectl describe` does."""
        selector = f"involvedObject.uid={uid},reportingComponent=gpuwarden.io/server"
        return self.api.request("GET", f"/api/v1/events?fieldSelector={selector}").json()["items"]

    def reasons(self, uid):
        return sorted(f"{event['type']} {event['reason']}" for event in self.events(uid))

    @property
    def _pods(self):
        return f"/api/v1/namespaces/{self.namespace}/pods"


@pytest.fixture
def cluster(kubernetes, namespace, tmp_path):
    return Cluster(kubernetes, namespace, tmp_path)


async def drained(server):
    last = None

    def quiet():
        nonlocal last
        before, last = last, server.metric("gpuwarden_event_requests_total", result="delivered")
        return before == last and server.metric("gpuwarden_event_backlog_objects") == 0

    await until(quiet)


def unconfirmed(pod):
    return Holder(kind="pod", name=pod.name, namespace=pod.namespace)


async def test_a_pod_hears_of_opening_escalation_and_resolution(cluster):
    pod = cluster.pod("train")
    idle = finding("idle", "notice", holder=pod, summary="é😀\x1b" * 500)
    async with cluster.serve(idle, held := finding("memory_held", holder=pod)) as server:
        await until(lambda: cluster.annotation(pod))
        server.change(idle, severity="warning")
        server.resolve(held)
        expected = {"idle": {"severity": "warning", "since": "2023-11-14T22:13:20Z", "count": 1}}
        await until(lambda: cluster.annotation(pod) == expected)
        server.resolve(idle)
        await until(lambda: cluster.annotation(pod) is None)
        await until(lambda: not server.store.execute("SELECT key, value FROM entries"))
    assert cluster.reasons(pod.uid) == [
        "Normal GPUIdle",
        "Normal GPUIdleResolved",
        "Normal GPUMemoryHeldResolved",
        "Warning GPUIdle",
        "Warning GPUMemoryHeld",
    ]


async def test_a_victim_and_its_owner_hear_once_that_hardware_stopped_them(cluster):
    pod = cluster.pod("rank-1")
    uid = cluster.api.client.create(
        gpu_deployment("llm", cluster.namespace, replicas=0)
    ).metadata.uid
    owner = Workload(
        kind="Deployment", name="llm", namespace=pod.namespace, api_version="apps/v1", uid=uid
    )
    fault = finding("health", "critical", node="sick")
    stopped = [finding("stalled", gpu=n, holder=pod, workload=owner) for n in range(2)]
    for _restart in range(2):
        server = cluster.serve()
        server.fleet.put_incident(incident(fault, stopped=stopped))
        async with server:
            await until(lambda: cluster.annotation(pod))
            await drained(server)
            await until(
                lambda s=server: len(s.store.execute("SELECT key, value FROM entries")) == 2
            )
    assert list(cluster.annotation(pod)) == ["hardware"]
    (told,) = cluster.events(pod.uid)
    assert "A hardware fault on sick stopped this workload" in told["message"]
    async with cluster.serve():
        await until(lambda: cluster.annotation(pod) is None and len(cluster.events(uid)) == 2)
    both = ["Normal GPUHardwareFaultResolved", "Warning GPUHardwareFault"]
    assert cluster.reasons(pod.uid) == cluster.reasons(uid) == both


async def test_every_kind_reaches_its_object(cluster, add_node):
    node, pod = add_node(), cluster.pod("train")
    node_uid = cluster.api.request("GET", f"/api/v1/nodes/{node}").json()["metadata"]["uid"]
    made = cluster.api.client.create(gpu_deployment("serve", cluster.namespace, replicas=0))
    owner = Workload(
        kind="Deployment",
        name="serve",
        namespace=cluster.namespace,
        api_version="apps/v1",
        uid=made.metadata.uid,
    )
    found = [finding(k, node=node, holder=pod, workload=owner) for k in get_args(FindingKind)]

    def counts():
        return [len(cluster.events(uid)) for uid in (pod.uid, node_uid, owner.uid)]

    async with cluster.serve(*found) as server:
        await until(lambda: counts() == [5, 4, 1])
        await drained(server)
        server.resolve(*found)
        await until(lambda: counts() == [10, 8, 2])


async def test_a_new_pod_with_the_old_name_is_left_alone(cluster):
    old, marker = cluster.pod("train"), cluster.pod("marker")
    new = cluster.pod("train")
    found = [finding("idle", holder=old), finding("stalled", holder=unconfirmed(old))]
    now_ms = int(time.time() * 1000)
    found.append(finding("idle", holder=unconfirmed(marker), at=now_ms))
    async with cluster.serve(*found) as server:
        await until(lambda: cluster.annotation(marker))
        assert cluster.annotation(new) is None
        assert cluster.events(new.uid) == []

        server.open(finding("memory_held", holder=new))
        await until(lambda: cluster.annotation(new))
        server.resolve(*found)
        await until(lambda: cluster.annotation(marker) is None)
        await drained(server)
        assert list(cluster.annotation(new)) == ["memory_held"]
        assert server.metric("gpuwarden_event_requests_total", result="failed") == 0


async def test_what_is_not_in_this_cluster_causes_no_write(cluster):
    pod, marker = cluster.pod("train"), cluster.pod("marker")
    async with cluster.serve(
        finding("idle", holder=pod, cluster="elsewhere"),
        finding(
            "idle", gpu=1, holder=Holder(kind="pod", name="x/../train", namespace=pod.namespace)
        ),
        finding("idle", gpu=2, holder=Holder(kind="pod", name="a", namespace="absent", uid="u")),
        finding("health", node="a-slurm-node"),
        finding("reclaim", node=None),
        finding("idle", gpu=3, holder=marker),
    ) as server:
        await until(lambda: cluster.annotation(marker))
        assert server.metric("gpuwarden_event_requests_total", result="failed") == 0
    assert (cluster.annotation(pod), cluster.events(pod.uid)) == (None, [])


async def test_a_restart_repeats_nothing_and_cleans_up(cluster, tmp_path_factory):
    stays, ends = cluster.pod("stays"), cluster.pod("ends")
    idle = finding("idle", holder=stays)
    async with cluster.serve(idle, finding("idle", gpu=1, holder=ends)):
        await until(lambda: cluster.annotation(ends))
    async with cluster.serve(caught_up=False) as server:
        await asyncio.sleep(0.3)
        assert server.metric("gpuwarden_event_requests_total", result="delivered") == 0
        server.open(idle)
        server.fleet.set_caught_up(True)
        await until(lambda: cluster.annotation(ends) is None)
    async with cluster.serve(idle, folder=tmp_path_factory.mktemp("lost-state")) as server:
        await until(
            lambda: server.metric("gpuwarden_event_requests_total", result="delivered") == 2
        )
    assert cluster.annotation(stays)
    assert cluster.reasons(stays.uid) == ["Warning GPUIdle"]
    assert cluster.reasons(ends.uid) == ["Normal GPUIdleResolved", "Warning GPUIdle"]


async def test_it_catches_up_after_the_api_was_away(cluster, tmp_path):
    async def relay(reader, writer):
        async def copy(source, sink):
            with suppress(OSError):
                while data := await source.read(65536):
                    sink.write(data)
            sink.close()

        api_port = int(cluster.api.url.rpartition(":")[2])
        from_api, to_api = await asyncio.open_connection("127.0.0.1", api_port)
        await asyncio.gather(copy(reader, to_api), copy(from_api, writer))

    port, direct = free_port(), cluster.kubeconfig.read_text()
    cluster.kubeconfig = tmp_path / "kubeconfig"
    cluster.kubeconfig.write_text(direct.replace(cluster.api.url, f"https://127.0.0.1:{port}"))
    pod = cluster.pod("train")
    brief = finding("stalled", holder=pod)
    async with cluster.serve(brief, finding("idle", holder=pod)) as server:
        await until(lambda: server.metric("gpuwarden_event_requests_total", result="failed"))
        server.resolve(brief)
        listener = await asyncio.start_server(relay, "127.0.0.1", port)
        await until(lambda: cluster.annotation(pod))
    listener.close()
    assert cluster.reasons(pod.uid) == ["Warning GPUIdle"]


async def test_a_missing_right_is_named_and_stops_nothing_else(
    kubernetes, namespace, tmp_path, caplog
):
    cluster = Cluster(kubernetes, namespace, tmp_path, events={"annotate_pods": False})
    pods = [cluster.pod("a"), cluster.pod("b")]
    async with cluster.serve(*(finding("idle", gpu=n, holder=p) for n, p in enumerate(pods))):
        await until(lambda: all(cluster.events(pod.uid) for pod in pods))
    assert "Grant the server `patch` on pods" in caplog.text


async def test_with_a_full_disk_events_go_on_and_annotations_wait(cluster):
    pod = cluster.pod("train")
    async with cluster.serve() as server:
        server.refuse_writes()
        idle = server.open(finding("idle", "notice", holder=pod))
        await until(lambda: cluster.events(pod.uid))
        server.change(idle, severity="warning")
        await until(lambda: len(cluster.events(pod.uid)) == 2)
        assert cluster.annotation(pod) is None
        server.refuse_writes(False)
        server.change(idle, summary="later")
        await until(lambda: cluster.annotation(pod))
