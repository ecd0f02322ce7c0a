import pytest
from msgspec.structs import replace

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_sinks.api.summary import MAP_NODES_MAX
from tests.support.messages import START_MS, gpu, pod


def test_status_puts_the_costliest_waste_first_and_splits_a_shared_gpu(filled):
    status = filled.get("status")
    assert status["totals"] | {"idle": 3, "allocated": 4, "devices": 7} == status["totals"]
    offenders = [
        (o["workload"]["name"], o["idle"], o["idle_cost_usd_per_hour"]) for o in status["offenders"]
    ]
    assert offenders == [("hog", 2, 4.0), ("left", 1, 1.0), ("right", 1, 1.0)]
    assert status["totals"]["idle_cost_usd_per_hour"] == 6.0
    assert status["health"] == {"OK": 5, "WARN": 0, "HOT": 0, "CRIT": 2}


def test_a_server_with_only_simulated_nodes_says_so(site):
    assert not site.get("server")["simulated"]
    site.change(lambda: site.timeline.feed(*Simulator(START_MS, gpus=8).step(START_MS, 10_000)))
    assert site.get("server")["simulated"]
    site.change(lambda: site.timeline.run(1, [gpu(0.0)]))
    assert not site.get("server")["simulated"]


def test_a_list_that_is_cut_says_how_much_it_left_out(filled):
    status = filled.get("status", limit=1)
    assert (len(status["offenders"]), status["offenders_omitted"]) == (1, 2)
    assert (len(status["sick"]), status["sick_omitted"]) == (1, 1)
    assert status["findings"]["omitted"] == 4


def test_findings_of_one_workload_are_one_line_after_the_critical_ones(filled):
    groups = filled.get("findings")["groups"]
    assert [group["finding"]["severity"] for group in groups[:2]] == ["critical", "critical"]
    assert groups[2]["kinds"] == ["idle", "memory_held"]
    assert (groups[2]["devices"], groups[2]["cost_usd_per_hour"]) == (2, 4.0)
    assert groups[2]["page"] == "/#/workload?cluster=default&namespace=ml&kind=Deployment&name=hog"
    assert [g["devices"] for g in filled.get("findings", kind="memory_held")["groups"]] == [2]


def test_a_silent_node_leaves_the_counts_and_stays_on_the_map(filled):
    filled.change(lambda: filled.timeline.run(7, {"n2": [gpu(0.0, uuid="GPU-remap")]}))
    status = filled.get("status")
    assert (status["silent_nodes"], status["totals"]["idle"], status["offenders"]) == (1, 0, [])
    assert [tile["silent"] for tile in filled.get("map")["nodes"]] == [True, False]
    assert filled.get("node", node="n1")["devices"][0]["why"].startswith("Its node is silent.")
    assert len(filled.get("findings", state="resolved")["groups"]) == 3


def test_a_workload_is_charged_only_its_own_share(filled):
    left = filled.get("workload", namespace="ml", kind="Deployment", name="left")
    assert left["totals"]["idle_cost_usd_per_hour"] == 1.0
    assert [each["device"]["index"] for each in left["devices"]] == [3]
    assert filled.get("workload", namespace="ml", kind="Job", name="left")["devices"] == []


@pytest.mark.parametrize(
    ("subject", "indexes"),
    [
        ("hog-1", [0, 1]),
        ("ml/hog", [0, 1]),
        ("ml/Deployment/hog", [0, 1]),
        ("Deployment ml/hog", [0, 1]),
        ("n1:2", [2]),
        ("default/n2", [0, 1]),
        ("GPU-rem", [0]),
        ("ho", []),
        ("GPU-", []),
    ],
)
def test_explain_finds_devices_by_any_of_their_names(filled, subject, indexes):
    found = filled.get("explain", subject=subject)["devices"]
    assert [each["device"]["index"] for each in found] == indexes


def test_explain_sets_each_mean_beside_its_threshold(filled):
    [idle] = filled.get("explain", subject="left")["devices"]
    assert idle["why"].startswith("Mean activity was 1% over the last 15 min, under the 5%")
    [busy] = filled.get("explain", subject="trainer")["devices"]
    assert busy["checks"][1] == {
        "towards": "idle",
        "name": "Activity",
        "value": pytest.approx(0.8),
        "comparison": "<",
        "threshold": 0.05,
        "met": False,
    }


def test_search_finds_parts_of_names_in_any_case(filled):
    def names(text):
        return [(hit["kind"], hit["name"]) for hit in filled.get("search", q=text)["hits"]]

    assert names("HO") == [("workload", "ml/hog")]
    assert names("hog-1") == [("holder", "hog-1")]
    assert names("n2") == [("node", "n2")]
    assert names("gpu-rese") == [("gpu", "GPU-reset")]
    assert names("vision")[0] == ("team", "vision")
    assert len(names("vision")) == 5
    assert names("hog  Vision") == names("Deployment ml/hog") == [("workload", "ml/hog")]
    assert names("n2:1") == names("N2 1") == [("gpu", "GPU-reset")]
    assert names("rem") == names("gpu-rem") == [("gpu", "GPU-remap")]
    [hit] = filled.get("search", q="n2:1")["hits"]
    assert hit["detail"] == "GPU 1 on n2, Tesla T4"
    assert hit["page"].endswith("&device=n2%2FGPU-reset%2F")
    assert names(" ") == []


@pytest.mark.parametrize(
    ("route", "query", "status", "cause"),
    [
        ("node", {}, 400, "node is missing"),
        ("node", {"node": "gone"}, 404, "has no node gone"),
        ("workload", {"name": "x"}, 400, "kind is missing"),
        ("search", {"offset": -1}, 400, "Give offset"),
        ("status", {"limit": "nan"}, 400, "Give limit"),
        ("status", {"limit": 1001}, 400, "at most 1,000"),
        ("findings", {"kind": "lazy"}, 400, "one of idle,"),
    ],
)
def test_a_wrong_question_is_told_what_to_change(site, route, query, status, cause):
    response = site.ask(route, **query)
    assert response.status == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"\xff{", "Cannot read the request"),
        ({"node": "n2"}, "unknown field"),
        ({"subject": "n9"}, "No node or GPU is called n9"),
        ({"subject": "hog"}, "No node or GPU is called hog"),
        ({"subject": ""}, "No node or GPU"),
        ({"subject": "GPU-re"}, "could mean several"),
    ],
)
def test_a_doubtful_ack_clears_nothing(filled, body, cause):
    response = filled.post("ack", body)
    assert response.status == 400
    assert cause in response.json()["error"]
    assert filled.get("status")["health"]["CRIT"] == 2


def test_ack_needs_the_token_and_a_current_view(filled):
    assert filled.post("ack", {"subject": "n2"}, token="wrong").status == 401
    filled.timeline.fleet.set_caught_up(False)
    assert "catching up" in filled.post("ack", {"subject": "n2"}).json()["error"]
    assert filled.get("status")["health"]["CRIT"] == 2


def test_answers_about_a_large_fleet_are_bounded_and_keep_what_matters(site):
    def grow():
        busy = [gpu(0.9, pod("wide"), index=n) for n in range(2)]
        site.timeline.step({"seed": busy, "zz-sick": [gpu(0.9, pod("wide"), xids=(79,))]})
        seed = site.timeline.fleet.nodes["default/seed"]
        for n in range(2000):
            site.timeline.fleet.apply(replace(seed, node=f"node-{2000 - n}"))

    site.change(grow)
    fleet_map = site.get("map")
    assert (len(fleet_map["nodes"]), fleet_map["omitted"]) == (MAP_NODES_MAX, 2002 - MAP_NODES_MAX)
    assert fleet_map["nodes"][-1]["health"] == ["CRIT"]
    wide = site.get("workload", namespace="ml", kind="Pod", name="wide")
    assert (len(wide["devices"]), wide["omitted"], wide["totals"]["devices"]) == (256, 3747, 4003)
    assert wide["devices"][-1]["node"] == "zz-sick"
    found = site.get("search", q="node-1")
    assert (found["hits"][0]["name"], len(found["hits"]), found["more"]) == ("node-1", 50, True)
