from collections import Counter

import pytest

from gpuwarden_sinks.fragmentation.holds import choose_holds
from gpuwarden_sinks.fragmentation.settings import ExtenderSettings
from tests.support.gaps import GPU, MINUTE_MS, Scene
from tests.support.processes import eventually_async

WHOLE = "........"


def pod(name="p", gpus=1, priority=0, **annotations):
    marks = {f"gpuwarden.io/{key.replace('_', '-')}": text for key, text in annotations.items()}
    return {
        "metadata": {"name": name, "namespace": "ml", "uid": f"uid-{name}", "annotations": marks},
        "spec": {"priority": priority, "containers": [{"resources": {"limits": {GPU: str(gpus)}}}]},
    }


class Scheduler:
    """Asks as kube-scheduler does."""

    def __init__(self, scene, server):
        self.scene, self.server = scene, server

    def _arguments(self, pod, names):
        names = names or [state.node for state in self.scene.fleet.nodes.values()]
        return {"Pod": pod, "Nodes": None, "NodeNames": names}

    async def refused(self, pod, names=None):
        arguments = self._arguments(pod, names)
        _, answer = await self.server.call("/extender/v1/filter", arguments)
        refused = answer["FailedAndUnresolvableNodes"]
        assert answer["NodeNames"] == [n for n in arguments["NodeNames"] if n not in refused]
        return refused

    async def scores(self, pod, names=None):
        _, answer = await self.server.call("/extender/v1/prioritize", self._arguments(pod, names))
        return {entry["Host"]: entry["Score"] for entry in answer}

    async def best(self, pod, names=None):
        scores = await self.scores(pod, names)
        assert list(scores.values()).count(10) == 1
        return max(scores, key=scores.get)


@pytest.fixture
def scheduler(serve):
    async def start(*drawings, node=None, **settings):
        extender = ExtenderSettings(enabled=True, **settings)
        scene = Scene(extender=extender, refresh_seconds=0.05).nodes(*drawings, **node or {})
        return Scheduler(scene, await serve(scene.fleet, scene.settings))

    return start


async def test_it_is_off_by_default(serve):
    scene = Scene()
    server = await serve(scene.fleet, scene.settings)
    assert (await server.call("/extender/v1/filter", {"Pod": pod()}))[0] == 404


async def test_the_tightest_gap_wins_and_a_failing_node_comes_last(scheduler):
    ask = await scheduler(WHOLE, "bb......", "bbbbbb..", "bbbbbb!.", "..")
    assert await ask.scores(pod(), ["n0", "n1", "n2", "n3", "n4", "new"]) == {
        "n2": 10, "n1": 5, "n4": 4, "n0": 3, "new": 3, "n3": 0,
    }  # fmt: skip


async def test_a_gap_that_samples_do_not_show_yet_is_used(scheduler):
    ask = await scheduler(WHOLE, "b.......")
    ask.scene.node("n2", "bbbbbbbc", claims="bbbbbbb")
    assert await ask.best(pod()) == "n2"


async def test_a_pod_that_would_get_a_failing_gpu_is_refused(scheduler):
    ask = await scheduler("bb!.", "bbb!", "bbb.")
    assert list(await ask.refused(pod())) == ["n1"]


async def test_a_pod_that_needs_nvlink_is_kept_off_split_islands(scheduler):
    ask = await scheduler("b..c", "bb..", node={"islands": (0, 0, 2, 2)})
    assert list(await ask.refused(pod(gpus=2, needs_nvlink="true"))) == ["n0"]
    assert await ask.refused(pod(gpus=2)) == {}


async def test_a_burst_is_packed_before_any_facts_return(scheduler):
    ask = await scheduler(WHOLE, WHOLE, "bbbbb...")
    assert await ask.best(pod("large", 6), ["n0", "n1"]) == "n0"
    assert await ask.best(pod("small", 2)) == "n0"
    ask.scene.now_ms += MINUTE_MS
    assert await ask.best(pod("later", 2)) == "n2"


async def test_a_pod_is_counted_once_when_it_is_retried_or_its_facts_return(scheduler):
    ask = await scheduler(WHOLE, "bbb.....")
    for _ in range(3):
        assert await ask.best(pod("c-n0", 2), ["n0"]) == "n0"
    ask.scene.node("n0", WHOLE, claims="cc")
    assert await ask.best(pod()) == "n1"


async def test_a_share_of_whole_nodes_is_kept_even_in_a_burst(scheduler):
    ask = await scheduler(WHOLE, WHOLE, WHOLE, "tttttttt", whole_node_ratio=0.5)
    assert await ask.refused(pod("first", 5), ["n0", "n1", "n2"]) == {}
    assert await ask.best(pod("first", 5), ["n0", "n1", "n2"]) == "n0"
    assert await ask.refused(pod("second", 5), ["n1"]) == {}
    assert list(await ask.refused(pod("third"), ["n0", "n1", "n2"])) == ["n2"]
    assert await ask.refused(pod("large", 8), ["n2"]) == {}


async def test_a_service_may_ask_to_be_spread(scheduler):
    ask = await scheduler("s.......", "b.......", WHOLE)
    placed = [await ask.best(pod(f"s-{number}", spread="true")) for number in range(5)]
    assert placed[:2] == ["n1", "n2"]
    assert Counter(placed) == {"n0": 1, "n1": 2, "n2": 2}


async def test_shared_gpus_go_by_the_lowest_activity(scheduler):
    ask = await scheduler("b", "b", "b", node={"allocatable": {GPU: 4}})
    ask.scene.change_device("n0", 0, activity_ratio=0.4).change_device("n1", 0, activity_ratio=0.1)
    assert [await ask.best(pod(name)) for name in "pq"] == ["n1", "n0"]


async def test_a_node_drains_for_a_large_pod_that_has_waited(scheduler):
    ask = await scheduler("bbb.....", "bb......", "bbbb....")
    ask.scene.wait("train", 8, minutes=10)
    assert list(await eventually_async(lambda: ask.refused(pod()))) == ["n1"]
    assert await ask.refused(pod("urgent", priority=1)) == {}
    assert await ask.refused(pod("train", 8)) == {}

    async def released():
        return not await ask.refused(pod())

    ask.scene.requests.clear()
    ask.scene.send_demand()
    await eventually_async(released)


def test_a_hold_stays_on_its_node_and_pauses_when_that_never_drains():
    scene, holds = Scene().nodes("bbb.....", "bb......"), []

    def held_after(minutes):
        scene.now_ms += minutes * MINUTE_MS
        [supply] = scene.send_demand().analysis().supplies
        holds[:] = choose_holds(supply, holds, ExtenderSettings(), scene.now_ms)
        return [(hold.workload.name, hold.node) for hold in holds]

    scene.wait("train", 8, minutes=1).wait("second", 8, minutes=0)
    assert held_after(8) == []
    assert held_after(2) == [("train", "n1")]
    scene.node("n0", "b.......")
    assert held_after(1) == [("train", "n1")]
    scene.node("n1", WHOLE)
    assert held_after(1) == [("train", "n1")]
    scene.node("n1", "bb......")
    assert held_after(240) == []
    assert held_after(240) == [("train", "n0")]


@pytest.mark.parametrize("doubt", ["behind", "old samples", "old demand", "no GPUs", "unknown"])
async def test_with_stale_or_no_data_it_has_no_opinion(scheduler, doubt):
    ask = await scheduler("bbb!", "b...")
    asking, names = pod(), ["n0", "n1"]
    assert await ask.refused(asking)
    match doubt:
        case "behind":
            ask.scene.fleet.set_caught_up(False)
        case "old samples":
            ask.scene.now_ms += 3 * MINUTE_MS
        case "old demand":
            ask.scene.send_demand().now_ms += 4 * MINUTE_MS
            ask.scene.nodes("bbb!", "b...")
        case "no GPUs":
            asking = pod(gpus=0)
        case "unknown":
            names = ["x", "y"]
    assert await ask.refused(asking, names) == {}
    assert set((await ask.scores(asking, names)).values()) == {0}


async def test_whole_nodes_go_back_as_they_came(scheduler):
    ask = await scheduler("bbb!", "b...")
    nodes = [{"metadata": {"name": name}, "status": {"x": [1]}} for name in ("n0", "n1")]
    arguments = {"Pod": pod(), "Nodes": {"metadata": {}, "items": nodes}, "NodeNames": None}
    _, answer = await ask.server.call("/extender/v1/filter", arguments)
    assert (answer["Nodes"], answer.get("NodeNames")) == ({"items": nodes[1:]}, None)
    _, answer = await ask.server.call("/extender/v1/prioritize", arguments)
    assert answer == [{"Host": "n0", "Score": 0}, {"Host": "n1", "Score": 10}]


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", [], {"Pod": 1}, {"Pod": {"spec": 1}}, {"Pod": {}, "Nodes": {"items": [1]}}],
)
async def test_a_malformed_request_is_refused_in_one_line(scheduler, body):
    status, answer = await (await scheduler(WHOLE)).server.call("/extender/v1/filter", body)
    assert status == 400
    assert answer["error"].startswith("This is not a scheduler's request")
