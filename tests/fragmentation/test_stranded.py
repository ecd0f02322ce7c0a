import pytest

from gpuwarden_sinks.fragmentation.service import stranded_on_tick
from tests.support.gaps import Scene


class Watched(Scene):
    def __init__(self):
        super().__init__()
        self.records = []
        self.fleet.on_finding.append(self.records.append)
        self.restart()
        self.nodes("i.......", "bb......")

    def restart(self):
        self.update = stranded_on_tick(self.fleet, self.settings)

    def run(self, minutes, demand=True):
        """Return the open findings after so many minutes."""
        for _ in range(round(minutes * 6)):
            self.now_ms += 10_000
            if demand:
                self.send_demand()
            self.update()
        return list(self.fleet.open.values())


@pytest.fixture
def scene():
    return Watched()


def test_it_opens_after_ten_minutes_and_says_what_to_do(scene):
    assert scene.wait("train", 8, minutes=0).run(9.8) == []
    [finding] = scene.run(0.2)
    assert (finding.kind, finding.severity, finding.model) == ("stranded", "warning", "H100")
    assert finding.summary == (
        "Deployment ml/train has waited 10 min for 8 H100 GPUs on one node. 13 are free, but at "
        "most 7 on one node. To open n0: reclaim idle Deployment ml/i."
    )


def test_a_new_wording_has_its_plan_too(scene):
    [finding] = scene.wait("train", 8).run(6)
    assert "waited 20 min" in finding.summary and "reclaim idle" in finding.summary


def test_a_full_cluster_is_not_stranded(scene):
    assert scene.nodes("bbbbb...", "bbbb....").wait("train", 8).run(5) == []


def test_a_workload_has_one_finding_whichever_of_its_pods_waits(scene):
    [first] = scene.wait("train", 8, 20, pod="t-0").wait("train", 8, 15, pod="t-1").run(1)
    assert "(2 such requests)" in first.summary
    del scene.requests[0]
    scene.restart()
    assert [finding.id for finding in scene.run(10)] == [first.id]


def test_a_replay_gives_the_same_id():
    first, second = (Watched().wait("train", 8).run(1) for _ in range(2))
    assert first[0].id == second[0].id


def test_gaps_that_come_and_go_are_one_finding_that_is_seldom_reworded(scene):
    scene.wait("train", 8).run(1)
    for _ in range(4):
        scene.node("n1", "bbbbbbbb").run(1)
        scene.node("n1", "bb......").run(1)
    assert [record.resolved_at_ms for record in scene.records] == [None, None]


def test_it_resolves_two_minutes_after_the_wait_and_a_relapse_is_new(scene):
    [first] = scene.wait("train", 8).run(1)
    scene.node("n1", "........")
    assert scene.run(1.8) == [first]
    assert scene.run(0.2) == []
    [second] = scene.node("n1", "b.......").run(1)
    assert second.id != first.id


def test_nodes_that_empty_one_by_one_raise_no_alarm(scene):
    scene.nodes("bbbbcccc", "bbbbcccc").wait("train", 8).run(1)
    scene.nodes("....cccc", "....cccc").run(0.3)
    scene.nodes("........").run(1)
    assert scene.records == []


def test_one_glimpse_of_gaps_raises_no_alarm_however_seldom_the_fleet_is_measured(scene):
    scene.nodes("bbbbcccc", "bbbbcccc").wait("train", 8).run(1)
    scene.now_ms += 50_000
    assert scene.nodes("....cccc", "....cccc").run(1 / 6) == []
    scene.now_ms += 50_000
    assert len(scene.run(1 / 6)) == 1


def test_stale_demand_opens_nothing_and_keeps_nothing_open(scene):
    assert scene.wait("train", 8, minutes=0).run(30, demand=False) == []
    assert len(scene.run(1)) == 1
    assert scene.run(6, demand=False) == []
