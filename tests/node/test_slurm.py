from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.slurm.demand import demand
from gpuwarden_agent.slurm.facts import node_facts, outcomes
from gpuwarden_agent.slurm.watcher import SlurmWatcher
from gpuwarden_common.limits import MESSAGE_BYTES_MAX
from gpuwarden_common.slurm import gres, hostlist
from gpuwarden_common.slurm.records import SlurmJob, parse_jobs, parse_nodes
from gpuwarden_schemas import DEMAND, TELEMETRY, Demand, JobOutcome, NodeFacts, encode
from tests.node.helpers import running, until

JOBS = Path(__file__).with_name("slurm-22.05").joinpath("jobs.txt").read_text()


def pending(**fields):
    waiting = {"JobId": "1", "JobState": "PENDING", "Reason": "Resources", "SubmitTime": "5"}
    return SlurmJob(waiting | {"Partition": "p", "NumNodes": "1"} | fields)


def terms(request):
    return [
        [(r.key, *r.values) if r.values else r.key for r in term] for term in request.node_terms
    ]


def of(kind, messages):
    return [message for message in messages if isinstance(message, kind)]


def watcher(messages, prices=""):
    settings = ClusterAgentSettings(repeat_seconds=0.1)
    return SlurmWatcher("lab", settings, PriceSettings(file=str(prices)), messages.append)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node[51-53]", "node51 node52 node53"),
        ("n[08-10,2],big1, big1 a.example", "n08 n09 n10 n2 big1 a.example"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
    ],
)
def test_host_lists_expand(text, expected):
    assert hostlist.expand(text) == expected.split()


@pytest.mark.parametrize("text", ["n[1-", "n1]", "n[3-1]", "n[a-b]", "n[]", "n[1-999999999999]"])
def test_malformed_or_endless_host_lists_are_refused(text):
    with pytest.raises(ValueError, match=r"brackets|range|more than"):
        hostlist.expand(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu:a100:3(IDX:0-1,3)", {0, 1, 3}),
        ("gpu(IDX:2)", {2}),
        ("gpu:(null):1(IDX:1),nic:1(IDX:0)", {1}),
        ("gpu:a100:1(IDX:0),gpu:t4:1(IDX:5)", {0, 5}),
        ("gpu:0(IDX:N/A),shard:3(0/4,2/4,1/4)", {1, 2}),
        ("gpu(CNT:2)", None),
        ("", set()),
    ],
)
def test_gres_indexes(text, expected):
    assert gres.indexes(text) == expected


@pytest.mark.parametrize(
    ("fields", "count", "nodes"),
    [
        ({"TresPerNode": "gpu:4"}, 4, 1),
        ({"TresPerNode": "gres:gpu"}, 1, 1),
        ({"TresPerNode": "gres/gpu:H100:8", "NumNodes": "4-4", "TresPerTask": "cpu=8"}, 8, 4),
        ({"TresPerTask": "cpu=8,gres/gpu=2", "NumTasks": "8", "NumNodes": "2-2"}, 8, 2),
        ({"TresPerJob": "gres/gpu:8", "NumNodes": "1-1"}, 8, 1),
        ({"TresPerJob": "gres/gpu:8", "NumNodes": "1"}, 1, 1),  # It can take any scattered GPUs.
    ],
)
def test_a_request_is_what_one_node_must_have(fields, count, nodes):
    (request,) = demand("c", [pending(**fields)], 0).requests
    assert (request.resource, request.count, request.nodes) == ("nvidia.com/gpu", count, nodes)


@pytest.mark.parametrize(
    "fields",
    [
        {"Reason": "QOSMaxGRESPerUser"},
        {"Reason": "ReqNodeNotAvail,_Reserved_for_maintenance"},
        {"TresPerNode": "gres/shard:1"},
        {"TresPerNode": "gres/gpumem:1"},
    ],
)
def test_other_waits_are_no_demand(fields):
    assert demand("c", [pending(**{"TresPerNode": "gpu:1"} | fields)], 0).requests == ()


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("[a|b]", [["partition/p", "feature/a"], ["partition/p", "feature/b"]]),
        ("a*2&(b|c)", [["partition/p"]]),
    ],
)
def test_constraints_become_terms(features, expected):
    (request,) = demand("c", [pending(TresPerNode="gpu:1", Features=features)], 0).requests
    assert terms(request) == expected


def test_a_huge_queue_keeps_its_oldest_requests():
    jobs = [pending(TresPerNode="gpu:1", SubmitTime=str(6000 - n)) for n in range(5000)]
    message = demand("c", jobs, 0)
    assert len(encode(message)) < MESSAGE_BYTES_MAX
    assert message.requests[0].since_ms == 1_001_000
    assert 0 < message.omitted == 5000 - len(message.requests)


@pytest.mark.parametrize(
    ("state", "cordoned", "ready"),
    [
        ("ALLOCATED+COMPLETING", False, True),
        ("IDLE+PLANNED", False, True),
        ("MIXED+NOT_RESPONDING", False, False),
        ("IDLE*", False, False),
        ("IDLE+CLOUD+POWERED_DOWN", True, True),
        ("IDLE~", True, True),
        ("IDLE+MAINTENANCE+RESERVED", True, True),
        ("DOWN+REBOOT_ISSUED", True, False),
    ],
)
def test_node_states(state, cordoned, ready):
    (node,) = parse_nodes(f"NodeName=n\n   Gres=gpu:8(S:0-1)\n   State={state}\n")
    facts = node_facts("c", node, [], None)
    assert (facts.cordoned, facts.ready, facts.physical_gpus) == (cordoned, ready, 8)


def test_mig_instances_are_not_counted_as_gpus():
    (node,) = parse_nodes("NodeName=n\n   Gres=gpu:a100:1(S:0),gpu:a100_1g.10gb:7(S:1)\n")
    facts = node_facts("c", node, [], None)
    assert facts.allocatable == {"nvidia.com/gpu": 1, "nvidia.com/mig-1g.10gb": 7}
    assert facts.physical_gpus is None


async def test_the_watcher_reports_nodes_demand_and_each_outcome_once(slurm, tmp_path):
    (prices := tmp_path / "prices.toml").write_text('[[node]]\nname="node51"\nusd_per_hour=12')
    slurm.edit("sacct.txt", "4|4|CANCELLED by 0", "40|38_2|OUT_OF_MEMORY")
    messages = []
    async with running(watcher(messages, prices)):
        await until(lambda: sum(call.startswith("sacct") for call in slurm.calls) > 2)
    facts = {message.node: message for message in of(NodeFacts, messages)}
    assert {
        name: (f.cordoned, f.ready, f.price_usd_per_hour, [h.holder.name for h in f.holders])
        for name, f in facts.items()
    } == {
        "node51": (False, True, 12, ["10", "5", "8"]),
        "node52": (True, True, None, ["5", "6", "7"]),
        "node53": (True, False, None, []),
    }
    assert [held.workload.name for held in facts["node52"].holders] == ["5", "6", "6"]
    labels = ["partition/batch", "partition/fast", "feature/ib", "feature/big", "gres/a100"]
    assert facts["node51"].labels == dict.fromkeys(labels, "true")

    requests = {request.holder.job_name: request for request in of(Demand, messages)[0].requests}
    shapes = {name: (request.count, request.nodes) for name, request in requests.items()}
    assert shapes == {"big": (4, 1), "spread": (1, 2), "tasks": (4, 2), "array": (4, 1)}
    assert terms(requests["array"]) == [["partition/batch", ("metadata.name", "node51")]]
    assert terms(requests["big"])[0] == ["partition/fast", *labels[2:]]

    assert [(o.workload.name, o.node, o.result) for o in of(JobOutcome, messages)] == [
        ("1", "node51", "succeeded"),
        ("2", "node51", "failed"),
        ("2", "node52", "failed"),
        ("4", "node51", "cancelled"),
        ("38", "node51", "out_of_memory"),
    ]


async def test_an_ending_that_accounting_tells_first_keeps_the_controllers_name_for_it(slurm):
    slurm.edit("sacct.txt", "4|4|CANCELLED by 0", "10|10|CANCELLED by 0")
    slurm.edit("sacct.txt", "|gone", "|allocation")
    messages = []
    async with running(watcher(messages)):
        await until(lambda: any(o.holder.name == "10" for o in of(JobOutcome, messages)))
    assert {o.holder.job_name for o in of(JobOutcome, messages) if o.holder.name == "10"} == {"two"}


async def test_the_watcher_is_silent_through_an_outage_and_notices_a_removal(slurm):
    (slurm.folder / "down").touch()
    (slurm.folder / "sacct.txt").unlink()
    messages = []
    async with running(watcher(messages)) as part:
        await until(lambda: "Unable to contact" in part.not_ready())
        assert messages == []
        (slurm.folder / "down").unlink()
        await until(lambda: part.not_ready() is None)
        slurm.edit("nodes.txt", "NodeName=node53", "NodeName=node54")
        await until(lambda: any(facts.removed for facts in of(NodeFacts, messages)))
    assert [facts.node for facts in of(NodeFacts, messages) if facts.removed] == ["node53"]
    assert len(of(JobOutcome, messages)) == 4


@given(st.integers(0, len(JOBS)), st.integers(0, 30), st.text("=:,()[]-\n 019²gpuIDX", max_size=20))
def test_damaged_output_still_gives_valid_messages(at, cut, junk):
    jobs = list(parse_jobs(JOBS[:at] + junk + JOBS[at + cut :]))
    assert DEMAND.decode(encode(demand("c", jobs, 0))).cluster == "c"
    for job in jobs:
        assert all(gres.mentions_gpus(held) for held in job.gres_by_node.values())
        assert all(TELEMETRY.decode(encode(each)) == each for each in outcomes("c", job))
    with suppress(ValueError):
        assert all(hostlist.expand(junk))


@pytest.mark.parametrize(
    ("state", "reason", "by"),
    [
        ("IDLE", "", ""),
        ("MIXED+DRAIN", "gpuwarden: incident a: GPU 0 is CRIT (xid_79) [root@1]", "gpuwarden"),
        ("IDLE+DRAIN", "new fan [ada@1]", ""),
        ("IDLE+MAINTENANCE", "", ""),
        ("IDLE+DRAIN", "Kill task failed [root@1]", "automation"),
        ("IDLE+DRAIN", "gres/gpu count reported lower than configured [slurm@1]", "automation"),
        ("DOWN", "Not responding [slurm@1]", "automation"),
    ],
)
def test_who_took_a_node_out_of_service(state, reason, by):
    (node,) = parse_nodes(f"NodeName=n1\n   State={state}\n   Reason={reason}\n")
    assert node_facts("lab", node, [], None).cordoned_by == by
