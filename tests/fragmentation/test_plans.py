from collections import Counter
from itertools import product
from typing import NamedTuple

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from gpuwarden_schemas import Taint
from gpuwarden_sinks.fragmentation.plans import unblocking
from tests.support.gaps import Scene, selecting

NO_WAY = "Reclaiming idle workloads and moving small restartable pods to free GPUs opens no node."


def advice(scene):
    return [waiting.plan and waiting.plan.summary for waiting in scene.answer().waiting]


def test_reclaiming_the_idle_beats_moving_the_busy():
    scene = Scene().nodes("m...", "iij.", "bb..", restartable="m").wait("train", 4)
    assert advice(scene) == [
        "To open n1: reclaim idle Deployment ml/i; reclaim idle Deployment ml/j."
    ]


def test_a_reclaim_costs_all_of_the_workloads_gpus():
    scene = Scene().nodes("i...", "iiib", "jj..").wait("train", 4)
    assert advice(scene) == ["To open n2: reclaim idle Deployment ml/j."]


def test_a_pod_moves_to_the_tightest_gap_that_it_may_use():
    scene = Scene().node("a", "mi..", restartable="m", node_terms={"m": selecting(zone="a")})
    in_zone = {"labels": {"zone": "a"}}
    scene.node("elsewhere", "bbb.").node("other-model", "bbb.", device={"model": "T4"}, **in_zone)
    scene.node("tainted", "bbb.", taints=(Taint(key="x", effect="NoSchedule"),), **in_zone)
    scene.node("failing", "bb!.", **in_zone).node("cordoned", "bbb.", cordoned=True, **in_zone)
    scene.node("loose", "b...", **in_zone).node("tight", "bb..", **in_zone)
    assert advice(scene.wait("train", 4)) == [
        "To open a: reclaim idle Deployment ml/i; move pod ml/m-a to tight."
    ]


@pytest.mark.parametrize(
    "doubt",
    [
        lambda scene: scene.change_device("n1", 0, verdict="busy"),
        lambda scene: scene.change_device("n1", 0, verdict="warming"),
        lambda scene: scene.change_device("n1", 0, reason="spinning"),
        lambda scene: scene.change_device("n1", 0, health="CRIT"),
        lambda scene: scene.change_device("n1", 0, holders_stale=True),
        lambda scene: scene.node("n1", "ibbb", silent=True),
        lambda scene: scene.node("n1", ".bbb", claims="ibbb"),
        lambda scene: scene.wait("i", 1, minutes=0),
    ],
)
def test_a_workload_with_any_gpu_in_doubt_is_not_offered(doubt):
    scene = Scene().nodes("i...", "ibbb").wait("train", 4)
    assert to_stop(scene, "i") == {"ml/Deployment/i"}
    doubt(scene)
    assert advice(scene)[0] == NO_WAY
    assert to_stop(scene, "i") == set()


def test_the_reclaimer_is_told_only_of_what_it_can_finish():
    scene = Scene(reapable="jk").nodes("i...", "jj..", "km..", restartable="m").wait("train", 4)
    assert advice(scene) == ["To open n0: reclaim idle Deployment ml/i."]
    assert to_stop(scene, "jk") == {"ml/Deployment/j"}
    scene.now_ms += 600_000
    assert to_stop(scene, "jk") == set()


def test_nothing_is_promised_twice_and_each_workload_has_its_turn():
    scene = Scene().nodes("i...", "jj..")
    scene.wait("sweep", 4, 30, pod="s1").wait("sweep", 4, 29, pod="s2").wait("train", 4, 5)
    assert advice(scene) == [
        "To open n0: reclaim idle Deployment ml/i.",
        NO_WAY.replace(".", ", besides the nodes planned for older requests."),
        "To open n1: reclaim idle Deployment ml/j.",
    ]


def test_a_job_for_several_nodes_gets_as_many_as_it_lacks():
    scene = Scene().nodes("....", "i...", "ii..", "b...").wait("train", 4, nodes=3)
    assert advice(scene) == ["To open n1, n2: reclaim idle Deployment ml/i."]


def test_an_island_is_opened_for_a_request_that_needs_one():
    scene = Scene().node("a", "bi.j", islands=(0, 0, 2, 2)).wait("train", 2, needs_nvlink=True)
    assert advice(scene) == ["To open a: reclaim idle Deployment ml/j."]


def test_it_says_why_there_is_no_way():
    scene = (
        Scene().nodes("!...", "b..").wait("large", 4).wait("lost", 1, node_terms=selecting(a="b"))
    )
    assert advice(scene.wait("fine", 2)) == [
        "No eligible node has 4 healthy GPUs.",
        "No schedulable node offers nvidia.com/gpu and meets the request's selector and "
        "tolerations.",
        None,
    ]


class Node(NamedTuple):
    drawing: str
    zone: str
    cordoned: bool


IDLE, MOVABLE, ZONAL = "ijk", "mnoz", "z"
nodes = st.builds(
    Node,
    drawing=st.lists(st.sampled_from("........ijkmmnnozzb!"), min_size=5, max_size=5).map("".join),
    zone=st.sampled_from("ab"),
    cordoned=st.sampled_from([False] * 7 + [True]),
)


def opens(cluster, target, size, reclaimed, moves):
    """Whether the steps are allowed, and leave `size` GPUs free on the target."""
    here = cluster[target].drawing
    for home in set(moves.values()):
        node, arriving = cluster[home], [pod for pod in moves if moves[pod] == home]
        if home == target or node.cordoned or "!" in node.drawing:
            return False
        if sum(map(here.count, arriving)) > node.drawing.count("."):
            return False
        if ZONAL in arriving and node.zone != "a":
            return False
    if not all(pod in MOVABLE and here.count(pod) <= min(2, size - 1) for pod in moves):
        return False
    freed = sum(mark == "." or mark in reclaimed or mark in moves for mark in here)
    return set(reclaimed) <= set(IDLE) and not cluster[target].cordoned and freed >= size


def cost(cluster, target, reclaimed, moves):
    everywhere = Counter("".join(node.drawing for node in cluster))
    moved = sum(map(cluster[target].drawing.count, moves))
    return moved, sum(everywhere[name] for name in reclaimed), len(reclaimed) + len(moves)


def brute_force(cluster, size):
    """Try every fate of every pod on every node."""
    costs = []
    for target, node in enumerate(cluster):
        pods = sorted(set(node.drawing) & set(IDLE + MOVABLE))
        fates = [["stay", *(["reclaim"] if pod in IDLE else range(len(cluster)))] for pod in pods]
        for chosen in product(*fates):
            fate = dict(zip(pods, chosen, strict=True))
            reclaimed = [pod for pod in pods if fate[pod] == "reclaim"]
            moves = {pod: home for pod, home in fate.items() if isinstance(home, int)}
            if opens(cluster, target, size, reclaimed, moves):
                costs.append(cost(cluster, target, reclaimed, moves))
    return min(costs, default=None)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(cluster=st.lists(nodes, min_size=3, max_size=5), size=st.integers(4, 5))
def test_plans_match_a_brute_force_search(cluster, size):
    scene = Scene(idle=IDLE)
    for number, node in enumerate(cluster):
        scene.node(
            str(number),
            node.drawing,
            restartable=MOVABLE + IDLE,
            node_terms={ZONAL: selecting(zone="a")},
            labels={"zone": node.zone},
            cordoned=node.cordoned,
        )
    plan = scene.wait("train", size).answer().waiting[0].plan
    best = brute_force(cluster, size)
    event(f"steps: {best and best[2]}, moves: {best and best[0] > 0}")
    if best == (0, 0, 0):
        assert plan is None
    elif best is None:
        assert plan.steps == ()
    else:
        target = int(plan.nodes[0])
        reclaimed = [step.workload.name for step in plan.steps if step.action == "reclaim"]
        moves = {s.workload.name: int(s.to_node) for s in plan.steps if s.action == "move"}
        assert opens(cluster, target, size, reclaimed, moves)
        assert cost(cluster, target, reclaimed, moves) == best


def test_a_home_is_given_up_for_a_pod_that_has_no_other():
    scene = Scene().node("a", "mmz.", restartable="mz", node_terms={"z": selecting(zone="a")})
    scene.node("tight", "bb..", labels={"zone": "a"}).node("wide", "b...")
    assert advice(scene.wait("train", 4)) == [
        "To open a: move pod ml/m-a to wide; move pod ml/z-a to tight."
    ]


def to_stop(scene, names, most=5):
    return unblocking(scene.fleet, "default", {f"ml/Deployment/{name}" for name in names}, most)


def test_a_request_that_needs_two_stops_gets_both_or_neither():
    scene = Scene().nodes("ij..").wait("train", 4)
    assert to_stop(scene, "ij") == {"ml/Deployment/i", "ml/Deployment/j"}
    assert to_stop(scene, "i") == to_stop(scene, "ij", most=1) == set()


def test_the_pods_of_a_queued_job_may_share_a_node_but_must_all_fit():
    def scene(pods):
        return Scene().nodes("iii.", "jbbb").wait("train", 1, waits_for="admission", pods=pods)

    assert to_stop(scene(1), "ij") == to_stop(scene(6), "ij") == set()
    assert to_stop(scene(2), "ij") == {"ml/Deployment/j"}
    assert to_stop(scene(4), "i") == {"ml/Deployment/i"}
    assert to_stop(scene(5), "ij") == {"ml/Deployment/i", "ml/Deployment/j"}


def test_a_claim_is_served_only_by_nodes_that_use_dra():
    scene = Scene().node("plugin", "....").node("dra", "ii..", claims="", allocatable={}, dra=True)
    scene.wait("train", 4, resource="gpu.nvidia.com", waits_for="claim")
    assert to_stop(scene, "i") == {"ml/Deployment/i"}
