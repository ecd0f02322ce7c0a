"""From GPU samples, through Kafka and Faust, to a page, a Kubernetes Event and a metric."""

import json
import time

from lightkube.resources.core_v1 import Pod
from msgspec.structs import replace

from gpuwarden_common.text import rfc3339
from gpuwarden_schemas import Holder
from gpuwarden_sinks.events.objects import ANNOTATION
from gpuwarden_sinks.fleet import kinds
from tests.support.gpus.node import Gpus
from tests.support.manifests import gpu_pod
from tests.support.messages import MINUTE_MS, facts, gpu, pod, sample
from tests.support.prometheus import check_metrics
from tests.support.stack import metric

COLUMNS = (
    "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,temperature.gpu,"
    "power.draw"
)
KINDS = (
    "idle",
    "memory_held",
    "stalled",
    "health",
    "telemetry_fault",
    "node_silent",
    "node_unclaimed",
)


def reasons(kubernetes, namespace):
    """The reasons of our Events on this test's pods and nodes."""
    items = kubernetes.request("GET", "/apis/events.k8s.io/v1/events").json()["items"]
    return {
        event["reason"]
        for event in items
        if event.get("reportingController") == "gpuwarden.io/server"
        and namespace in json.dumps(event["regarding"])
    }


def annotation(kubernetes, namespace, name):
    found = kubernetes.client.get(Pod, name, namespace=namespace)
    return json.loads((found.metadata.annotations or {}).get(ANNOTATION, "{}"))


def test_a_real_log_gives_the_same_two_idle_findings_through_kafka(stack, recordings):
    log = recordings / "nvidia-smi" / "log_160min_5s_noheader_units.csv"
    stack.start("stream")
    direct = json.loads(stack.cli("replay", log, "--columns", COLUMNS, "--json").stdout)["findings"]
    stack.daemons[0].wait_ready()

    published = stack.cli("replay", log, "--columns", COLUMNS, "--kafka", stack.bootstrap)

    assert "Published 1,923 messages" in published.stdout, published.stderr
    stack.wait_checkpointed()
    fleet = stack.fleet()
    through_kafka = {
        f.id: (
            f.kind,
            f.summary,
            rfc3339(f.opened_at_ms),
            f.resolved_at_ms and rfc3339(f.resolved_at_ms),
        )
        for f in (fleet.open | fleet.resolved).values()
    }
    assert [finding["kind"] for finding in direct].count("idle") == 2
    assert through_kafka == {
        f["id"]: (f["kind"], f["summary"], f["opened_at"], f["resolved_at"]) for f in direct
    }


def test_a_live_agent_leads_to_a_page_an_event_and_a_metric(
    stack, pagerduty, kubernetes, namespace, add_node
):
    node = add_node(gpus=2)
    kubernetes.client.create(gpu_pod("hog", namespace))
    kubernetes.running_pods(namespace)
    stack.page(pagerduty).set(
        kubernetes__kubeconfig=kubernetes.kubeconfig,
        agent__node=node,
        rules__window_seconds=4,
        rules__observed_ratio_min=0.2,
        rules__idle_warn_after_seconds=1,
        rules__grace_seconds=10,
    )
    with Gpus(2) as gpus:
        gpus.set(0, pods=[f"{namespace}/hog"], memory_used_mib=1144)
        stack.env |= gpus.env("dcgm-exporter")
        daemons = stack.up("stream", "serve", "agent", "cluster-agent")
        server = daemons[1]

        (alert,) = stack.wait(lambda: list(pagerduty.open_alerts.values()))
        assert f"{namespace}/hog" in alert.payload["summary"]
        assert node in alert.payload["summary"]
        stack.wait(lambda: "GPUIdle" in reasons(kubernetes, namespace))
        stack.wait(lambda: "idle" in annotation(kubernetes, namespace, "hog"))
        stack.wait(lambda: metric(server, "gpuwarden_idle_ratio") == 1)
        assert metric(server, "gpuwarden_devices", verdict="free") == 1
        for daemon in daemons:
            assert daemon.get("/healthz").status == 200
            check_metrics(daemon.get("/metrics").text)

        gpus.set(0, engine_ratio=0.9, gpu_util_percent=95)
        stack.wait(lambda: not pagerduty.open_alerts)
        stack.wait(lambda: not annotation(kubernetes, namespace, "hog"))
        assert (len(pagerduty.alerts), pagerduty.rejected) == (1, [])

        for daemon in daemons:
            daemon.signal_stop()
        for daemon in daemons:
            assert daemon.wait() == 0
            assert "Traceback" not in daemon.log
            assert " ERROR " not in daemon.log


def test_every_kind_fires_and_resolves_at_every_sink(
    stack, pagerduty, kubernetes, namespace, add_node
):
    busy, empty, quiet = add_node(), add_node(), add_node()
    hog, hung, stuck = (
        Holder(
            kind="pod",
            name=name,
            namespace=namespace,
            uid=kubernetes.client.create(gpu_pod(name, namespace)).metadata.uid,
        )
        for name in ("hog", "hung", "stuck")
    )
    stack.page(pagerduty, "notice").set(
        kubernetes__kubeconfig=kubernetes.kubeconfig, rules__silent_seconds=1
    )
    _, server = stack.up("stream", "serve")
    start_ms = time.time_ns() // 1_000_000 - 120 * MINUTE_MS

    def tell(minutes, **nodes):
        # A node that samples so seldom is not taken for silent while the test lasts.
        stack.publish(
            sample(start_ms + minute * MINUTE_MS, gpus, node, interval_ms=600_000)
            for minute in minutes
            for node, gpus in nodes.items()
        )

    def open_kinds():
        return {kind for kind in KINDS if metric(server, "gpuwarden_findings", kind=kind)}

    def paged_kinds():
        alerts = pagerduty.open_alerts.values()
        return {kind for alert in alerts for kind in alert.payload["custom_details"]["kinds"]}

    no_work = {"tensor_ratio": 0.0, "dram_ratio": 0.0, "power_watts": 20, "power_limit_watts": 70}
    troubled = [
        gpu(0.0, hog, memory_used_mib=1144),
        gpu(1.0, hung, index=1, **no_work),
        gpu(0.0, stuck, index=2, gpu_util_percent=90, sm_ratio=0.6),
        gpu(0.0, index=3, temperature_celsius=99),
    ]
    stack.publish([facts(node=empty), facts(node=quiet)])
    stack.publish([sample(start_ms, [gpu(0.9, pod("train"))], quiet, interval_ms=100)])
    tell(range(0, 80, 2), **{busy: troubled, empty: [gpu(0.0)]})

    stack.wait(lambda: open_kinds() == set(KINDS))
    check_metrics(server.get("/metrics").text)
    stack.wait(
        lambda: {kinds.KINDS[kind].event_reason for kind in KINDS} <= reasons(kubernetes, namespace)
    )
    stack.wait(lambda: annotation(kubernetes, namespace, "hog").keys() == {"idle", "memory_held"})
    stack.wait(lambda: paged_kinds() >= set(KINDS) - {"memory_held"})

    mended = [
        replace(g, engine_ratio=0.7, tensor_ratio=0.4, temperature_celsius=50) for g in troubled
    ]
    working = [gpu(0.9, pod("train"))]
    tell(range(80, 110, 2), **{busy: mended, empty: working, quiet: working})

    stack.wait(lambda: not open_kinds())
    stack.wait(lambda: not pagerduty.open_alerts)
    resolved = {f"{kinds.KINDS[kind].event_reason}Resolved" for kind in KINDS}
    stack.wait(lambda: resolved <= reasons(kubernetes, namespace))
    stack.wait(lambda: not annotation(kubernetes, namespace, "hog"))
    assert not pagerduty.rejected
    assert metric(server, "gpuwarden_server_part_failures_total") == 0


def test_ack_clears_a_latched_fault_through_the_server(stack, pagerduty):
    _, server = stack.page(pagerduty).up("stream", "serve")
    now_ms = time.time_ns() // 1_000_000
    stack.publish([sample(now_ms, [gpu(0.5, xids=(79,))]), sample(now_ms + 1000, [gpu(0.5)])])
    (alert,) = stack.wait(lambda: list(pagerduty.open_alerts.values()))
    assert alert.payload["severity"] == "critical"

    done = stack.cli("ack", "n1:0", "--server", server.address)

    assert done.returncode == 0, done.stderr
    assert "Cleared" in done.stdout
    stack.wait(lambda: not pagerduty.open_alerts)
