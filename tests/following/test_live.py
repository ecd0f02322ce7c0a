"""`run` and `agent` follow a real Prometheus that scrapes the exporter's stand-in."""

import json
import time
from urllib.parse import urlsplit

import pytest
from lightkube.resources.apps_v1 import Deployment

from tests.pipeline.test_main_job import reasons
from tests.support.manifests import gpu_deployment
from tests.support.processes import free_port
from tests.support.prometheus import Prometheus, check_metrics
from tests.support.stack import metric


def scraping(gpus, *nodes, **options):
    """Each node is one more scrape of the same exporter."""
    jobs = [
        {
            "job_name": node,
            "static_configs": [{"targets": [urlsplit(gpus.exporter.url).netloc]}],
            "metric_relabel_configs": [{"target_label": "Hostname", "replacement": node}],
        }
        for node in nodes
    ]
    return Prometheus(config={"scrape_configs": jobs}, **options)


def summaries(alerts):
    return sorted(alert.payload["summary"] for alert in alerts)


def test_an_idle_pod_and_a_failing_gpu_reach_every_sink_with_no_kafka(
    alone, gpus, pagerduty, kubernetes, namespace, add_node
):
    node = add_node(gpus=2)
    reapable = {"gpuwarden.io/reapable": "true"}
    kubernetes.client.create(gpu_deployment("hog", namespace, labels=reapable))
    (pod,) = kubernetes.running_pods(namespace)
    gpus.set(0, pods=[f"{namespace}/{pod.metadata.name}"], memory_used_mib=1144)
    with scraping(gpus, node) as prometheus:
        alone.page(pagerduty).set(
            prometheus__url=prometheus.url,
            prometheus__delay_seconds=1,
            kubernetes__kubeconfig=kubernetes.kubeconfig,
            rules__window_seconds=4,
            rules__observed_ratio_min=0.2,
            rules__idle_warn_after_seconds=1,
            rules__silent_seconds=15,
        )
        (daemon,) = alone.up("run")
        (alert,) = alone.wait(lambda: list(pagerduty.open_alerts.values()))
        assert f"Deployment {namespace}/hog" in alert.payload["summary"]

        gpus.xid(1, 79)
        alone.wait(lambda: len(pagerduty.open_alerts) == 2)
        assert pagerduty.alerts[1].payload["severity"] == "critical"
        alone.wait(lambda: {"GPUIdle", "GPUUnhealthy"} <= reasons(kubernetes, namespace))
        assert metric(daemon, "gpuwarden_idle_ratio") == 1
        assert metric(daemon, "gpuwarden_gpus", health="CRIT") == 1
        assert node in daemon.get("/api/v1/incidents").text
        check_metrics(daemon.get("/metrics").text)

        daemon.kill()
        alone.set(reclaim__mode="enforce", reclaim__grace_seconds=2, quarantine__cordon=True)
        alone.set(reclaim__lease_namespace=namespace)
        (daemon,) = alone.up("run")
        alone.wait(
            lambda: (
                kubernetes.request("GET", f"/api/v1/nodes/{node}")
                .json()["spec"]
                .get("unschedulable")
            )
        )
        alone.wait(
            lambda: not kubernetes.client.get(Deployment, "hog", namespace=namespace).spec.replicas
        )
        kinds = [alert.payload["custom_details"]["kinds"] for alert in pagerduty.alerts]
        assert [each for each in kinds if each != ["reclaim"]] == [["idle"], ["health"]]
        assert daemon.stop() == 0
        assert "Traceback" not in daemon.log


@pytest.mark.parametrize(
    ("commands", "silent_seconds", "outage_seconds"),
    [
        (["run"], 8, 0),
        pytest.param(["serve", "stream", "agent"], 8, 0, marks=pytest.mark.long),
        pytest.param(["run"], 180, 600, marks=[pytest.mark.long, pytest.mark.timeout(1200)]),
        pytest.param(
            ["serve", "stream", "agent"],
            180,
            600,
            marks=[pytest.mark.long, pytest.mark.timeout(1200)],
        ),
    ],
    ids=["run", "kafka", "run-ten-minutes", "kafka-ten-minutes"],
)
def test_an_outage_is_one_page_about_prometheus(
    request, gpus, pagerduty, following, commands, silent_seconds, outage_seconds
):
    stack = request.getfixturevalue("stack" if "agent" in commands else "alone")
    with scraping(gpus, "n1", "n2", "n3") as prometheus:
        stack.page(pagerduty, "notice").set(
            prometheus__url=prometheus.url,
            prometheus__delay_seconds=1,
            rules__silent_seconds=silent_seconds,
            # `run` ticks once in a poll, and a tick counts for at most two of these.
            stream__tick_seconds=5 if outage_seconds else 0.5,
        )
        server, *_ = stack.up(*following(commands, prometheus.url))
        stack.wait(lambda: metric(server, "gpuwarden_nodes", state="reporting") == 3)

        prometheus.kill()
        until = time.monotonic() + outage_seconds
        stack.wait(lambda: pagerduty.open_alerts and time.monotonic() > until, timeout=720)
        assert metric(server, "gpuwarden_findings") == 1
        prometheus.start().wait_ready()
        stack.wait(lambda: not pagerduty.open_alerts)

        (summary,) = summaries(pagerduty.alerts)
        assert summary.startswith("Prometheus gives no current GPU metrics")
        assert f"{prometheus.url} cannot be reached" in summary
        assert "node_silent" not in server.get("/api/v1/findings").text
        assert metric(server, "gpuwarden_nodes", state="reporting") == 3

        # While Prometheus itself is current, it is the nodes that are silent.
        gpus.exporter.status = 500
        stack.wait(lambda: metric(server, "gpuwarden_nodes", state="silent") == 3, 300)
        assert not metric(server, "gpuwarden_findings", kind="telemetry_fault")


def test_an_agent_follows_only_with_the_flag_so_that_nodes_can_share_the_settings(alone, gpus):
    url = f"http://127.0.0.1:{free_port()}"
    alone.set(prometheus__url=url)
    on_node = alone.start("agent", gpus.env("nvml"))
    follower = alone.start(f"agent --prometheus {url}")
    for daemon, follows in ((on_node, False), (follower, True)):
        daemon.wait_until(lambda: daemon.get("/metrics").status == 200, 120)  # noqa: B023
        assert ("gpuwarden_prometheus_read" in daemon.get("/metrics").text) == follows


def test_a_wrong_url_token_or_empty_store_is_one_line_and_it_keeps_trying(alone, gpus, tmp_path):
    # This server wants a password, and so refuses every token.
    web = tmp_path / "web.yml"
    web.write_text(json.dumps({"basic_auth_users": {"me": "$2a$04$" + "a" * 53}}))
    guarded = Prometheus(flags=[f"--web.config.file={web}"]).start()
    gpus.exporter.status = 500
    with scraping(gpus, "n1") as empty:
        lines = {
            f"http://127.0.0.1:{free_port()}": "cannot be reached: Connection refused. Check the",
            guarded.url: "answered 401. Check the credentials.",
            empty.url: "has no dcgm-exporter metrics",
        }
        alone.set(prometheus__token="wrong", prometheus__delay_seconds=1, rules__silent_seconds=6)
        try:
            for number, url in enumerate(lines):
                alone.set(prometheus__url=url, state_dir=tmp_path / str(number)).start("run")
            for daemon, (url, line) in zip(alone.daemons, lines.items(), strict=True):
                alone.wait(lambda: f"{url} {line}" in daemon.get("/readyz").text)  # noqa: B023
            gpus.exporter.status = 200
            alone.wait(lambda: metric(alone.daemons[-1], "gpuwarden_nodes", state="reporting"))
        finally:
            guarded.__exit__()
        for daemon, line in zip(alone.daemons, lines.values(), strict=True):
            assert daemon.running
            assert daemon.log.count(line) == 1
            assert "Traceback" not in daemon.log

        report = alone.cli("doctor").stdout
    words = " ".join(report.split())
    assert "has 2 GPUs on 1 node" in words
    assert "Real Util is estimated" in words
    assert "\nDCGM_FI_PROF_SM_ACTIVE, gauge, SM activity\n" in report
    assert "\nDCGM_FI_DEV_ECC_DBE_VOL_TOTAL, counter, ECC\n" in report
    assert "DCGM_FI_DEV_GPU_TEMP," not in report
