import pytest

from gpuwarden_schemas import Taint, Toleration
from gpuwarden_sinks.fragmentation.analysis import NODES_SHOWN, WAITING_SHOWN
from tests.support.gaps import GPU, MINUTE_MS, Scene, selecting


def with_free(*counts, **options):
    return Scene().nodes(*(("." * free).ljust(8, "b") for free in counts), **options)


def ratios(model):
    return {(size.size, size.nvlink): size.stranded_ratio for size in model.sizes}


@pytest.mark.parametrize(
    ("free", "largest", "stranded", "state"),
    [
        ((3, 2, 5, 2), 5, 1.0, "stranded"),
        ((0, 8, 8, 8), 8, 0.0, "fits"),
        ((6, 6, 6, 6), 6, 1.0, "stranded"),
        ((8, 2), 8, 0.2, "fits"),
        ((3, 2), 3, 1.0, "short"),
        ((0, 0), 0, 0.0, "short"),
    ],
)
def test_the_stranded_share_for_eight_gpus(free, largest, stranded, state):
    answer = with_free(*free).wait("train", 8).answer()
    [model] = answer.models
    assert (model.free, model.largest_block) == (sum(free), largest)
    assert ratios(model)[8, False] == stranded
    assert answer.waiting[0].state == state


def test_sizes_are_those_seen_running_or_waiting_within_a_day():
    scene = Scene().nodes("abb.....").wait("train", 4)
    assert ratios(scene.answer().models[0]) == {(1, False): 0, (2, False): 0.2, (4, False): 0.2}
    scene.now_ms += 23 * 60 * MINUTE_MS
    assert (4, False) in ratios(scene.answer().models[0])
    scene.now_ms += 60 * MINUTE_MS
    assert (4, False) not in ratios(scene.answer().models[0])


@pytest.mark.parametrize(
    ("drawing", "options", "slots"),
    [
        ("..!i", {}, "free free sick idle"),
        ("..b", {"cordoned": True}, "closed closed taken"),
        ("..", {"ready": False}, "closed closed"),
        ("....", {"claims": "bb"}, "taken taken free free"),
        ("bb..", {"claims": ""}, "taken taken free free"),
        ("bb..", {"claims": "ccc"}, "taken taken taken free"),
        ("!...", {"claims": "b"}, "sick taken free free"),
        ("...", {"allocatable": {GPU: 2}}, "closed free free"),
        ("b..", {"allocatable": {GPU: 12}, "claims": "bc"}, "taken taken free"),
    ],
)
def test_a_gpu_is_free_only_if_nothing_says_otherwise(drawing, options, slots):
    answer = Scene().node("a", drawing, **options).answer()
    assert [slot.state for slot in answer.nodes[0].slots] == slots.split()
    assert answer.models[0].free == slots.count("free")


def test_a_silent_node_counts_for_nothing():
    assert Scene().node("a", "....", silent=True).answer().models == []


def test_models_are_measured_apart():
    scene = Scene().node("a", "bb......").node("b", "b...", device={"model": "T4"})
    scene.change_device("b", 3, model="L4")
    found = {model.model: (model.devices, model.free) for model in scene.answer().models}
    assert found == {"H100": (8, 6), "T4": (3, 2), "L4": (1, 1)}


def test_a_request_counts_only_the_nodes_that_it_may_use():
    scene = Scene()
    scene.node("a", "b...", labels={"zone": "a"}).node("b", "b...", labels={"zone": "a"})
    scene.node("other", "....", labels={"zone": "b"})
    scene.node("held", "....", labels={"zone": "a"}, taints=(Taint(key="x", effect="NoSchedule"),))
    scene.wait("anywhere", 4).wait("zonal", 4, node_terms=selecting(zone="a"))
    scene.wait("tolerant", 4, node_terms=selecting(zone="a"), tolerations=(Toleration(key="x"),))
    scene.wait("nowhere", 4, node_terms=selecting(zone="c"))
    assert [(waiting.state, waiting.free) for waiting in scene.answer().waiting] == [
        ("fits", 10),
        ("stranded", 6),
        ("fits", 10),
        ("short", 0),
    ]


def test_a_request_that_needs_nvlink_counts_islands():
    scene = Scene().node("a", "b..c", islands=(0, 0, 2, 2))
    answer = scene.wait("plain", 2).wait("linked", 2, needs_nvlink=True).answer()
    assert [waiting.state for waiting in answer.waiting] == ["fits", "stranded"]
    assert (ratios(answer.models[0])[2, False], ratios(answer.models[0])[2, True]) == (0, 1)


def test_unknown_islands_raise_no_alarm():
    answer = Scene().node("a", "b..c").wait("linked", 2, needs_nvlink=True).answer()
    assert answer.waiting[0].state == "fits"


def test_free_mig_instances_never_add_up():
    small, large = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
    scene = Scene().node(
        "a", "b......", resource=small, device={"instance": 1, "profile": "1g.10gb"}
    )
    scene.wait("small", 1, resource=small).wait("large", 1, resource=large).wait("whole", 1)
    answer = scene.answer()
    assert [(model.model, model.free) for model in answer.models] == [("H100 MIG 1g.10gb", 6)]
    assert [waiting.state for waiting in answer.waiting] == ["fits", "short", "short"]


def test_instances_offered_as_gpus_serve_requests_for_gpus():
    scene = Scene().node("a", "b..", device={"instance": 1, "profile": "1g.10gb"})
    assert scene.wait("serve", 2).answer().waiting[0].state == "fits"


def test_replicas_of_a_shared_gpu_are_not_stranded():
    scene = Scene().nodes("b.", "b.", allocatable={GPU: 8})
    assert scene.wait("serve", 2).answer().waiting[0].state == "fits"


def test_a_job_for_several_nodes_needs_that_many():
    scene = Scene().nodes("....", "bb..", "bb..")
    answer = scene.wait("two", 4, nodes=2).wait("three", 4, nodes=3).answer()
    assert [waiting.state for waiting in answer.waiting] == ["stranded", "short"]


def test_scattered_capacity_is_what_nothing_queued_can_use():
    scene = with_free(3, 2, 5, device={"price_usd_per_hour": 2.5})
    assert scene.answer().models[0].scattered is None
    assert scene.send_demand().answer().models[0].scattered == 0
    scene.node("unpriced", ".bbbbbbb")
    scene.wait("large", 8, minutes=20).wait("medium", 4, minutes=5)
    scene.wait("single", 1, minutes=90, node_terms=selecting(zone="none"))
    [model] = scene.answer().models
    assert (model.scattered, model.scattered_unpriced) == (6, 1)
    assert (model.scattered_cost_usd_per_hour, model.longest_wait_ms) == (12.5, 20 * MINUTE_MS)


def test_an_unknown_cost_is_not_zero():
    assert with_free(3).wait("large", 8).answer().models[0].scattered_cost_usd_per_hour is None


def test_a_pod_that_has_just_been_placed_no_longer_waits():
    scene = Scene().nodes("b...", "b...").node("a", "....", claims="tttt")
    assert scene.wait("t", 4, pod="t-a").answer().waiting == []


def test_the_answer_is_bounded_and_shows_gaps_and_small_models_first():
    scene = Scene().nodes(*["bb"] * NODES_SHOWN).node("z", "b.")
    scene.node("rare", "b", device={"model": "T4"})
    for number in range(WAITING_SHOWN + 5):
        scene.wait("sweep", 2, pod=f"sweep-{number}")
    answer = scene.answer()
    assert (len(answer.nodes), answer.nodes_omitted) == (NODES_SHOWN, 2)
    assert (len(answer.waiting), answer.waiting_omitted) == (WAITING_SHOWN, 5)
    assert (answer.nodes[0].node, answer.nodes[0].scattered) == ("z", True)
    assert "rare" in {node.node for node in answer.nodes}
