"""Quarantine on a real control plane, with the rights that the chart gives."""

import pytest

from gpuwarden_common.errors import UserError
from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.quarantine.kubernetes import MARK
from gpuwarden_sinks.reclaim.store import ReclaimStore
from gpuwarden_sinks.server.store import StoreError
from tests.quarantine.world import ALL_STEPS
from tests.support import messages
from tests.support.manifests import gpu_pod
from tests.support.processes import eventually

HELD = {"cordoned", "annotated", "condition"}


@pytest.fixture
def node(world, add_node):
    return world.add(add_node(gpus=4), gpus=4)


@pytest.fixture
def place(world, node, kubernetes, namespace):
    def place(name, *indexes):
        pod = gpu_pod(name, namespace, gpus=len(indexes), node=node, labels={"app": name})
        uid = kubernetes.client.create(pod).metadata.uid
        kubernetes.running_pods(namespace, 1, {"app": name})
        for index in indexes:
            world.gpus[node][index].holders = (messages.pod(name, namespace, uid),)

    return place


def running(kubernetes, namespace, count):
    return sorted(pod.metadata.name for pod in kubernetes.running_pods(namespace, count))


@pytest.mark.parametrize(
    ("steps", "marks"),
    [
        ({}, set()),
        ({"condition": True}, {"condition"}),
        ({"cordon": True}, {"cordoned", "annotated"}),
    ],
)
async def test_only_the_steps_that_are_on_are_taken(
    world, node, place, admin, kubernetes, namespace, steps, marks
):
    place("hung", 0)
    world.serve(**steps)
    world.fail(node, stops=[0])
    await world.run(90)
    assert admin.marks(node) == marks
    assert running(kubernetes, namespace, 1) == ["hung"]


async def test_a_drain_evicts_only_victims_and_the_node_returns_once_healthy(
    world, node, place, admin, kubernetes, namespace
):
    place("hung", 0, 1)
    place("ended", 2)
    place("working", 3)
    world.serve(**ALL_STEPS)
    world.fail(node, stops=[0, 1, 2])
    await world.run(120)
    assert admin.marks(node) == HELD
    assert running(kubernetes, namespace, 2) == ["ended", "working"]
    assert world.metric("nodes") == world.metric("acting") == 1
    with pytest.raises(UserError, match=r"GPU 0 is CRIT \(xid_79\)"):
        await world.server.release(node)

    world.repair(node)
    await world.run(60)
    assert admin.marks(node) == HELD
    await world.run(10)
    assert admin.marks(node) == set()
    story = ["quarantined", "cordoned", "condition_set", "evicted", "returned"]
    assert world.actions() == [entry.kind for entry in world.timeline] == story


@pytest.mark.parametrize("stops", [[], [0]])
async def test_a_pod_that_still_works_on_any_gpu_may_finish(
    world, node, place, admin, kubernetes, namespace, stops
):
    place("working", 0, 1)
    world.serve(**ALL_STEPS)
    world.fail(node, stops)
    await world.run(120)
    assert admin.marks(node) == HELD
    assert running(kubernetes, namespace, 1) == ["working"]


async def test_a_disruption_budget_delays_an_eviction(world, node, place, kubernetes, namespace):
    place("hung", 0)
    path = f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "hung"}}}
    kubernetes.request("POST", path, {"metadata": {"name": "keep"}, "spec": spec})
    eventually(lambda: kubernetes.request("GET", f"{path}/keep").json()["status"]["currentHealthy"])
    world.serve(**ALL_STEPS)
    world.fail(node, stops=[0])
    await world.run(90)
    (refusal,) = [entry for entry in world.timeline if entry.kind == "refused"]
    assert "disruption budget" in refusal.text
    assert running(kubernetes, namespace, 1) == ["hung"]

    kubernetes.request("DELETE", f"{path}/keep")
    await world.run()
    assert running(kubernetes, namespace, 0) == []


async def test_a_new_pod_with_a_victims_name_is_spared(world, node, place, kubernetes, namespace):
    place("hung", 0)
    world.gpus[node][0].holders = (messages.pod("hung", namespace, "an-earlier-pod"),)
    world.serve(**ALL_STEPS)
    world.fail(node, stops=[0])
    await world.run(90)
    assert "evicted" not in world.actions()
    assert running(kubernetes, namespace, 1) == ["hung"]


@pytest.mark.parametrize("how", ["ack", "release"])
async def test_a_repeat_offender_waits_for_a_person(world, node, admin, how):
    world.serve(**ALL_STEPS)
    world.fail(node)
    world.repair(node)
    await world.run(60)
    world.fail(node)
    await world.run()
    world.repair(node)
    await world.run(120)
    assert admin.marks(node) == HELD
    assert "waits for a person" in world.server.status().nodes[0].waits_for

    await (world.ack(node) if how == "ack" else world.server.release(node, "ada"))
    await world.run(70)
    assert admin.marks(node) == set()
    assert (world.timeline[-1].kind, world.timeline[-1].by) == ("returned", "ada")


async def test_an_ack_does_not_return_a_node_whose_fault_comes_back(world, node, admin):
    world.serve(**ALL_STEPS)
    world.fail(node)
    await world.run()
    await world.ack(node)
    await world.server.step()
    world.fail(node)
    await world.run()
    world.repair(node)
    await world.run(120)
    assert admin.marks(node) == HELD


@pytest.mark.parametrize("when", ["before", "during"])
async def test_a_persons_cordon_stays(world, node, admin, when):
    admin.cordon(node, when == "before")
    world.serve(**ALL_STEPS)
    world.fail(node)
    await world.run()
    if when == "during":
        admin.cordon(node, False)
        admin.cordon(node)
    world.repair(node)
    await world.run(80)
    assert admin.marks(node) == {"cordoned"}
    assert "stays cordoned" in world.last()


async def test_a_person_who_uncordons_wins_until_the_next_fault(world, node, admin):
    world.serve(**ALL_STEPS)
    world.fail(node)
    await world.run()
    admin.cordon(node, False)
    await world.run(30)
    world.serve(world.store, **ALL_STEPS)
    await world.run(60)
    assert admin.marks(node) == set()
    assert world.actions()[-1] == "left_alone"

    world.repair(node)
    await world.run()
    world.fail(node)
    await world.run()
    assert admin.marks(node) == HELD


async def test_a_label_opts_a_node_out_and_hands_over_a_quarantined_one(world, node, admin):
    admin.patch(node, {"metadata": {"labels": {MARK: "false"}}})
    world.serve(**ALL_STEPS)
    world.fail(node)
    await world.run(30)
    assert (admin.marks(node), world.actions()) == (set(), ["refused"])

    admin.patch(node, {"metadata": {"labels": {MARK: None}}})
    await world.run()
    admin.patch(node, {"metadata": {"labels": {MARK: "false"}}})
    world.repair(node)
    await world.run(80)
    assert admin.marks(node) == {"cordoned"}


async def test_the_breaker_caps_the_share_even_after_a_lost_disk(world, add_node, admin):
    nodes = [world.add(add_node()) for _ in range(5)]
    world.serve(cordon=True, breaker_ratio=0.4)
    for node in nodes[:4]:
        world.fail(node)
    await world.run(20)
    assert [bool(admin.marks(node)) for node in nodes] == [True, True, False, False, False]
    assert world.metric("breaker_tripped") == 1
    assert ReclaimStore(world.store, None).breaker == Breaker()

    for node in nodes[:2]:
        world.engine.feed(messages.facts(node=node, cordoned=True, cordoned_by="gpuwarden"))
    world.serve(cordon=True, breaker_ratio=0.4)
    await world.run(70)
    assert [bool(admin.marks(node)) for node in nodes] == [True, True, False, False, False]
    assert {each.node for each in world.server.status().nodes} == set(nodes[:2])

    await world.server.reset_breaker()
    await world.run()
    assert [bool(admin.marks(node)) for node in nodes] == [True, True, True, True, False]


@pytest.mark.parametrize("why", ["behind", "stale", "replayed", "other cluster"])
async def test_evidence_that_is_not_live_touches_nothing(world, node, admin, why):
    world.serve(**ALL_STEPS)
    world.fields = {
        "replayed": {"replayed": True},
        "other cluster": {"cluster": "b"},
    }.get(why, {})
    world.fail(node)
    world.fleet.set_caught_up(why != "behind")
    if why == "stale":
        world.engine.wait(minutes=2)
    elif why == "replayed":
        world.fields = {}  # The real agent's samples follow, and the fault stays latched.
        world.sample()
    await world.server.step()
    assert admin.marks(node) == set()
    assert set(world.actions()) <= {"refused"}


async def test_a_silent_node_does_not_return(world, node, admin):
    world.serve(**ALL_STEPS)
    world.fail(node)
    await world.run()
    world.repair(node)
    await world.run()
    world.engine.wait(minutes=30)
    await world.server.step()
    assert admin.marks(node) == HELD


async def test_only_the_leader_acts(world, node, admin):
    leader = world.serve(**ALL_STEPS)
    await world.run()
    world.serve(**ALL_STEPS)
    world.fail(node)
    await world.run()
    assert admin.marks(node) == set()
    assert "holds the Lease" in world.server.status().paused
    await leader.step()
    assert admin.marks(node) == HELD


async def test_nothing_is_done_that_cannot_be_recorded(world, node, admin):
    world.serve(**ALL_STEPS)
    world.store.execute("PRAGMA query_only = ON")
    world.fail(node)
    with pytest.raises(StoreError):
        await world.run()
    assert admin.marks(node) == set()


class Crash(BaseException):
    """Nothing catches it, so nothing more is written, as after kill -9."""


@pytest.mark.parametrize("moment", ["request", "response"])
async def test_a_crash_at_each_write_neither_repeats_nor_strands_it(
    world, node, place, admin, kubernetes, namespace, moment
):
    place("hung", 0)
    crashed, written = set(), []

    def write_of(request):
        return request.method in ("PATCH", "POST") and (request.url.path, repaired)

    async def record(response):
        if response.status_code < 300 and write_of(response.request):
            written.append(write_of(response.request))

    async def crash(message):
        write = write_of(message.request if moment == "response" else message)
        if write and write not in crashed:
            crashed.add(write)
            raise Crash

    def start(store=None):
        world.serve(store, **ALL_STEPS)
        world.hooks["response"].append(record)
        world.hooks[moment].append(crash)

    async def run_until(action):
        for _ in range(60):
            try:
                await world.run()
            except Crash:
                start(world.store)
            if action in world.actions():
                return
        raise AssertionError(world.server.status())

    repaired = False
    start()
    world.fail(node, stops=[0])
    await run_until("evicted")
    assert admin.marks(node) == HELD
    repaired = True
    world.repair(node)
    await run_until("returned")

    assert admin.marks(node) == set()
    assert len(crashed) == len(written) == 5
    assert world.actions() == ["quarantined", "cordoned", "condition_set", "evicted", "returned"]
