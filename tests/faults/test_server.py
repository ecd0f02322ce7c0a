"""Whatever happens to the server or to what it writes to, each sink catches up by itself."""

import errno
import resource
import subprocess
from pathlib import Path

import pytest
from lightkube.resources.core_v1 import Pod

from gpuwarden_schemas import Holder
from gpuwarden_sinks.events.objects import ANNOTATION
from tests.faults.story import END_MS, Run
from tests.support.kubernetes import Kubernetes
from tests.support.manifests import gpu_pod
from tests.support.messages import MINUTE_MS, gpu, sample
from tests.support.pagerduty import DROP, HANG
from tests.support.stack import metric


def test_kill_9_pages_nobody_twice_and_not_for_the_past(run, seed):
    _, server = run.stack.up("stream", "serve")
    for _ in range(2 if seed == 1 else 5):
        with run.telling(30 if seed == 1 else 18):
            server.kill()
            server.start()
        server.wait_ready()
    with run.missing_the_past():
        server.kill()
        run.tell(70)
        run.stack.wait_checkpointed()
        server.start().wait_ready()
    run.finish(server)


def test_pagerduty_failing_in_every_way_loses_no_page_and_no_resolution(run, pagerduty):
    stack = run.stack
    _, server = stack.up("stream", "serve")
    run.tell(40)
    failures = [(429, False), (500, False), (HANG, False), (DROP, True), (500, True)]
    run.random.shuffle(failures)
    for answer, processed in failures:
        run.check_pages()
        seen = len(pagerduty.requests)
        pagerduty.fail(answer, processed=processed)
        before = run.expected.alerts
        while run.expected.alerts == before:
            run.tell(3)
        stack.wait(lambda seen=seen: len(pagerduty.requests) > seen)
        pagerduty.recover()
    assert {429, 500, HANG, DROP} <= {request.status for request in pagerduty.requests}
    run.finish(server)


def outlast_a_full_disk(run, server, fill, free):
    run.tell(40)
    run.check_pages()
    fill()
    run.tell(60)
    run.stack.wait(lambda: any(key.endswith("/critical") for key in run.pagerduty.open_alerts))
    run.stack.wait(lambda: metric(server, "gpuwarden_alerts_unrecorded"))
    run.stack.wait(lambda: metric(server, "gpuwarden_server_part_failures_total", part="history"))
    assert server.get("/api/v1/status").status == 200
    free()
    run.finish(server)
    assert metric(server, "gpuwarden_alerts_unrecorded") == 0


@pytest.mark.parametrize("restarted", [False, True])
def test_while_no_file_can_be_written_critical_pages_go_out_and_the_rest_follows(run, restarted):
    _, server = run.stack.up("stream", "serve")

    def limit(size):
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def fill():
        if restarted:
            server.stop()
            server.command[:0] = ["prlimit", "--fsize=0:unlimited"]
            server.start().wait_ready()
        limit(0)

    outlast_a_full_disk(run, server, fill, lambda: limit(resource.RLIM_INFINITY))


@pytest.mark.long
def test_the_same_holds_on_a_filesystem_that_is_really_full(stack, pagerduty):
    run = Run(stack, pagerduty, seed=2)
    stack.state_dir.mkdir()
    script = 'mount -t tmpfs -o size=64m small "$0" && exec "$@"'
    on_a_small_disk = ["unshare", "-Urm", "sh", "-c", script, str(stack.state_dir)]
    if subprocess.run([*on_a_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to mount a small filesystem")
    stack.up("stream")
    (server := stack.start("serve")).kill()
    server.command[:0] = on_a_small_disk
    server.start().wait_ready()
    ballast = Path(f"/proc/{server.pid}/root{stack.state_dir}/ballast")

    def fill():
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            ballast.write_bytes(bytes(65 << 20))

    outlast_a_full_disk(run, server, fill, ballast.unlink)


@pytest.mark.long
def test_events_follow_once_the_kubernetes_api_is_back(stack, pagerduty):
    with Kubernetes() as cluster:
        namespace = cluster.create_namespace()
        holders = {}
        for name in ("wakes", "sleeps", "naps"):
            uid = cluster.client.create(gpu_pod(name, namespace)).metadata.uid
            holders[name] = Holder(kind="pod", name=name, namespace=namespace, uid=uid)

        def tell(minutes, *idle):
            gpus = [
                gpu(0.0 if name in idle else 0.9, holder, index=index)
                for index, (name, holder) in enumerate(holders.items())
            ]
            stack.publish(
                sample(END_MS + minute * MINUTE_MS, gpus, interval_ms=120_000) for minute in minutes
            )

        def paged():
            return {key.rpartition("/")[2] for key in pagerduty.open_alerts}

        def annotated():
            pods = cluster.client.list(Pod, namespace=namespace)
            return {p.metadata.name for p in pods if ANNOTATION in (p.metadata.annotations or {})}

        def events():
            path = f"/apis/events.k8s.io/v1/namespaces/{namespace}/events"
            items = cluster.request("GET", path).json()["items"]
            return {(e["regarding"]["name"], e["reason"]) for e in items if "GPU" in e["reason"]}

        stack.set(kubernetes__kubeconfig=cluster.kubeconfig).page(pagerduty).up("stream", "serve")
        tell(range(-160, -120), "wakes")
        stack.wait(lambda: annotated() == paged() == {"wakes"})

        cluster.stop_api_server()
        tell(range(-120, -80), "sleeps", "naps")
        stack.wait(lambda: paged() == {"sleeps", "naps"})
        tell(range(-80, -60), "sleeps")
        stack.wait(lambda: paged() == {"sleeps"})

        cluster.start_api_server()
        stack.wait(lambda: annotated() == {"sleeps"})
        wanted = {("wakes", "GPUIdle"), ("wakes", "GPUIdleResolved"), ("sleeps", "GPUIdle")}
        stack.wait(lambda: events() == wanted)
