"""Reclaiming through real daemons: cluster agent, Kafka, worker and server, on the wall clock."""

import itertools
import time

from tests.support.messages import gpu, pod, sample
from tests.support.stack import metric


def test_an_idle_deployment_is_stopped_and_a_killed_server_still_undoes_it(
    stack, pagerduty, kubernetes, namespace, add_node, objects
):
    node = add_node(gpus=1)
    objects.deploy()
    stack.page(pagerduty).set(
        kubernetes__kubeconfig=kubernetes.kubeconfig,
        cluster_agent__debounce_seconds=0.2,
        rules__window_seconds=4,
        rules__idle_warn_after_seconds=1,
        reclaim__mode="enforce",
        reclaim__grace_seconds=2,
        reclaim__lease_namespace=namespace,
        alerts__pagerduty__oncall__kinds=["reclaim"],
    )
    _, server, _ = stack.up("stream", "serve", "cluster-agent")
    cents = itertools.count(50)

    def sample_until(check):
        def step():
            # Each new price makes the worker send state, which would otherwise take a minute.
            price = {"gpuwarden.io/price-usd-per-hour": str(next(cents) / 100)}
            annotations = {"metadata": {"annotations": price}}
            kubernetes.request("PATCH", f"/api/v1/nodes/{node}", annotations)
            names = [
                each["metadata"]["name"] for each in objects.call("GET", "v1", "pods")["items"]
            ]
            gpus = [gpu(0.0, *(pod(name, namespace) for name in names))]
            stack.publish([sample(time.time_ns() // 1_000_000, gpus, node)])
            return check()

        stack.wait(step, timeout=180)

    def told_to_the_owner(words):
        events = objects.call("GET", "events.k8s.io/v1", "events")["items"]
        owners = [event for event in events if event["regarding"]["kind"] == "Deployment"]
        return [event["reason"] for event in owners if words in event["note"]]

    sample_until(lambda: objects.replicas() == 0)
    sample_until(lambda: metric(server, "gpuwarden_reclaim_released_gpu_seconds_total"))
    stack.wait(lambda: told_to_the_owner("Stopped Deployment") and pagerduty.open_alerts)
    warnings = metric(server, "gpuwarden_reclaim_actions_total", action="announced")
    assert told_to_the_owner("will stop") == ["ReclaimAnnounced"] * int(warnings)

    server.kill()
    (server,) = stack.up("serve")
    undone = stack.cli("reclaim", "undo", f"{namespace}/hog")

    assert "spec.replicas is 1 again" in undone.stdout, undone.stderr
    objects.pods("hog", 1)
    stack.wait(lambda: told_to_the_owner("was undone"))
    (page,) = pagerduty.alerts
    assert "the breaker tripped after 1 reclaim" in page.payload["summary"]
    assert "Traceback" not in server.log
