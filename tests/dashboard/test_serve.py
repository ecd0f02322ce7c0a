"""The browser against `serve` on real Kafka, and on a real control plane."""

import itertools
import time

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpuwarden_schemas import STATE, Counters, encode
from gpuwarden_sinks.reclaim.kubernetes.annotations import SNOOZE
from tests.dashboard.browsing import act, button, refresh, region, sign_in
from tests.quarantine.conftest import Admin
from tests.reclaim.conftest import Objects
from tests.support.messages import gpu, pod, sample

TOKEN = "a-token-for-tests"


def now_ms():
    return time.time_ns() // 1_000_000


def test_an_acknowledgement_and_a_silence_outlast_a_restart_behind_a_backlog(
    stack, pagerduty, page
):
    _, server = stack.page(pagerduty).set(http__token=TOKEN).up("stream", "serve")
    stack.publish([sample(now_ms(), [gpu(0.0, xids=(79,))], "n1")])
    stack.wait(lambda: pagerduty.open_alerts)
    (incident,) = server.get("/api/v1/incidents").json()["incidents"]
    link = f"/#/incident?id={incident['id']}"
    main = page.get_by_role("main")

    page.goto(server.url + link)
    sign_in(page, TOKEN)
    act(page, main, "Silence", "Silenced node n1", Reason="Reseating the GPU")
    stack.wait(lambda: not pagerduty.open_alerts)
    act(page, main, "End silence", "has ended")
    stack.wait(lambda: pagerduty.open_alerts)
    act(page, main, "Acknowledge", "The fault of GPU 0 on n1 is cleared.")
    stack.wait(lambda: not pagerduty.open_alerts)
    page.goto(f"{server.url}/#/node?node=n1")
    act(page, main, "Silence", "Silenced node n1", Reason="Burn-in")

    server.kill()
    state = stack.messages(STATE)[-1]
    other = replace(state, node="n2", devices=state.devices * 8)
    stack.send([(other.key.encode(), encode(other))] * 20_000, STATE.role)
    server.start().wait_until(lambda: server.get("/healthz").status == 200)
    refresh(page)
    banners = page.get_by_role("status")
    expect(banners).to_contain_text("The server is catching up.")
    server.wait_ready()
    refresh(page)
    expect(banners).not_to_contain_text("catching up")

    expect(main).to_contain_text("silenced by ana")
    expect(region(page, "Devices")).not_to_contain_text("CRIT")
    page.goto(server.url + link)
    expect(region(page, "Timeline").get_by_role("row", name="acknowledged")).to_contain_text("ana")
    page.goto(f"{server.url}/#/silences")
    expect(region(page, "Ended in the last 30 days")).to_contain_text("Reseating the GPU")


@pytest.mark.long
def test_what_changes_the_cluster_does_so_and_outlasts_a_restart(
    stack, kubernetes, namespace, add_node, page
):
    objects, admin = Objects(kubernetes, namespace), Admin(kubernetes)
    node = add_node(gpus=1)
    objects.deploy()
    repaired, second = add_node(gpus=1), add_node(gpus=1)
    stack.set(
        http__token=TOKEN,
        kubernetes__kubeconfig=kubernetes.kubeconfig,
        cluster_agent__debounce_seconds=0.2,
        rules__window_seconds=4,
        rules__idle_warn_after_seconds=1,
        reclaim__mode="enforce",
        reclaim__grace_seconds=2,
        reclaim__lease_namespace=namespace,
        quarantine__cordon=True,
    )
    _, server, _ = stack.up("stream", "serve", "cluster-agent")
    cents, errors = itertools.count(50), {repaired: 0, second: 0}
    main = page.get_by_role("main")

    def sample_until(check):
        def step():
            # Each new price makes the worker send state, which would otherwise take a minute.
            price = {"gpuwarden.io/price-usd-per-hour": str(next(cents) / 100)}
            admin.patch(node, {"metadata": {"annotations": price}})
            pods = objects.call("GET", "v1", "pods")["items"]
            held = gpu(0.0, *(pod(each["metadata"]["name"], namespace) for each in pods))
            stack.publish([sample(now_ms(), [held], node)])
            for name, count in errors.items():
                counters = Counters(ecc_uncorrected_volatile=count)
                faulty = gpu(0.0, uuid=f"GPU-{name}", counters=counters)
                stack.publish([sample(now_ms(), [faulty], name)])
            return check()

        stack.wait(step, timeout=180)

    def quarantine():
        return server.get("/api/v1/quarantine").json()

    def restart():
        server.kill()
        server.start().wait_ready()
        page.reload()

    sample_until(lambda: objects.replicas() == 0)
    page.goto(f"{server.url}/#/reclaims")
    sign_in(page, TOKEN)
    act(page, main, "Undo", "spec.replicas is 1 again")
    assert objects.replicas() == 1
    undo_snooze = objects.annotations()[SNOOZE]
    page.goto(f"{server.url}/#/workload?namespace={namespace}&kind=Deployment&name=hog")
    act(page, main, "End snooze", "no longer snoozed")
    assert SNOOZE not in objects.annotations()
    act(page, main, "Snooze", "is snoozed until")
    assert objects.annotations()[SNOOZE] != undo_snooze
    page.goto(f"{server.url}/#/reclaims")
    act(page, main, "Reset breaker", "The breaker is reset")
    restart()
    expect(region(page, "Snoozed")).to_contain_text(f"{namespace}/hog")
    expect(region(page, "Started again")).to_contain_text("by ana")
    expect(main).to_contain_text("Breakerarmed")
    expect(button(main, "Undo")).to_have_count(0)

    errors[repaired] = 2
    sample_until(lambda: "cordoned" in admin.marks(repaired))
    errors[second] = 2
    sample_until(lambda: quarantine()["breaker_tripped_at_ms"])
    page.goto(f"{server.url}/#/quarantine")
    expect(region(page, "Nodes in quarantine")).to_contain_text("is CRIT")
    expect(button(main, "Return to service")).to_have_count(0)
    errors[repaired] = 0
    sample_until(lambda: not quarantine()["nodes"][0]["release_refusal"])
    act(page, main, "Return to service", "has left quarantine")
    assert not admin.marks(repaired)
    act(page, main, "Reset breaker", "The breaker is reset")
    sample_until(lambda: "cordoned" in admin.marks(second))
    restart()
    expect(region(page, "Nodes in quarantine")).to_contain_text(second)
    expect(region(page, "Nodes in quarantine")).not_to_contain_text(repaired)
    expect(main).to_contain_text("Breakerarmed")
    assert "Traceback" not in server.log
