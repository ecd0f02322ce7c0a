"""The vetoes that need no cluster, on the real engine with the default rules."""

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import Counters, Demand, Holder, PendingRequest
from gpuwarden_sinks.reclaim.judge import Judge
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from tests.support.messages import START_MS, Timeline, facts, gpu, owned, pod

HOG = ("default", "ml/Deployment/hog")
A, B, OTHER = pod("hog-a", uid="a"), pod("hog-b", uid="b"), pod("other", uid="o")


def member(holder, name="hog", **fields):
    found = owned(holder, name, **{"reapable": True} | fields)
    return replace(found, workload=replace(found.workload, api_version="apps/v1"))


def timeline(*members):
    node = Timeline()
    node.judge = Judge(node.fleet, ReclaimSettings()).judge
    return node.feed(facts(*members, price_usd_per_hour=1.052))


def codes(node, id_=HOG):
    return [veto.code for veto in node.judge(id_).vetoes]


def test_it_takes_a_window_and_then_a_warning():
    node = timeline(member(A), member(B))
    gpus = [gpu(0.0, A), gpu(0.0, B, index=1)]
    assert codes(node.run(10, gpus)) == ["not_idle"]
    assert codes(node.run(10, gpus)) == ["too_soon"]
    assert codes(node.run(11, gpus)) == []
    assert (node.judge(HOG).gpus, node.judge(HOG).cost_usd_per_hour) == (2, 1.052)


@pytest.mark.parametrize(
    ("second", "code"),
    [
        (gpu(0.9, B, index=1), "not_idle"),
        (gpu(None, B, index=1), "not_idle"),
        (
            gpu(0.0, B, index=1, gpu_util_percent=90, power_watts=9, power_limit_watts=70),
            "spinning",
        ),
        (gpu(0.0, B, index=1, pcie_tx_bytes_per_second=1e9), "active"),
        (gpu(0.0, B, index=1, power_watts=68, power_limit_watts=70), "not_idle"),
        (gpu(0.0, B, OTHER, index=1), "shared"),
        (gpu(0.0, B, index=1, counters=Counters(row_remap_failed=True)), "faulty"),
        (gpu(0.0, index=1), "no_sample"),
    ],
)
def test_one_gpu_vetoes_for_all(second, code):
    node = timeline(member(A), member(B), member(OTHER, "other")).run(31, [gpu(0.0, A), second])
    veto = node.judge(HOG).vetoes[0]
    assert veto.code == code
    assert veto.reason[0].isupper() and veto.reason.endswith(".")


def test_a_gpu_that_has_just_stopped_answering_is_not_known_to_be_idle():
    node = timeline(member(A)).run(31, [gpu(0.0, A)]).run(1.5, [gpu(None, A)])
    assert (node.verdicts(), codes(node)) == (["idle"], ["stale"])


def test_a_pod_with_more_gpus_than_the_samples_show():
    node = timeline(member(A, requests={"nvidia.com/gpu": 2})).run(31, [gpu(0.0, A)])
    assert codes(node) == ["no_sample"]


def test_every_pod_must_have_opted_in():
    node = timeline(member(A), member(B, reapable=False))
    assert codes(node.run(31, [gpu(0.0, A), gpu(0.0, B, index=1)])) == ["not_opted_in"]


def test_a_pod_that_the_cluster_agent_has_not_confirmed():
    node = timeline().run(31, [gpu(0.0, pod("lone"))])
    assert "unconfirmed" in codes(node, ("default", "ml/Pod/lone"))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("job", ["unconfirmed", "not_opted_in"]), ("process", ["not_kubernetes"])],
)
def test_processes_and_jobs_that_no_scheduler_describes_are_never_stopped(kind, expected):
    node = timeline().run(31, [gpu(0.0, Holder(kind=kind, name="7", uid="7"))])
    key = node.devices()[0].holdings[0].workload.key
    assert codes(node, ("default", key)) == expected


def test_a_sibling_that_waits_for_gpus():
    node = timeline(member(A)).run(31, [gpu(0.0, A)])
    request = PendingRequest(
        holder=B, workload=member(B).workload, since_ms=START_MS, resource="nvidia.com/gpu", count=1
    )
    node.feed(Demand(cluster="default", at_ms=node.now_ms, requests=(request,)))
    assert codes(node) == ["pending"]


def test_a_sibling_on_a_silent_node_vetoes_until_the_node_is_known_to_be_removed():
    node = timeline(member(A)).feed(facts(member(B), node="n2"))
    node.run(31, {"n1": [gpu(0.0, A)], "n2": [gpu(0.0, B, index=1)]})
    assert codes(node) == []
    assert "stale" in codes(node.run(4, [gpu(0.0, A)]))
    node.feed(facts(member(B), node="n2", at_ms=node.now_ms, removed=True))
    assert codes(node.run(1, [gpu(0.0, A)])) == []


def test_a_service_that_works_now_and_then_is_not_even_warned():
    node = timeline(member(A))
    node.run(45, lambda minute: [gpu(0.2 if round(minute * 6) % 60 == 0 else 0.0, A)])
    assert (node.verdicts(), codes(node)) == (["idle"], ["active"])


def test_a_stop_needs_a_sample_from_after_the_grace_that_has_just_arrived():
    node = timeline(member(A)).run(31, [gpu(0.0, A)])
    judgement = node.judge(HOG)
    sampled_at_ms = node.fleet.nodes["default/n1"].sampled_at_ms
    assert judgement.allows_stop(sampled_at_ms, sampled_at_ms + 5_000)
    assert not judgement.allows_stop(sampled_at_ms + 1, sampled_at_ms + 5_000)
    assert not judgement.allows_stop(sampled_at_ms, sampled_at_ms + 45_000)


@pytest.mark.parametrize(("unread", "said"), [(True, "cannot read"), (False, "cannot stop")])
def test_a_kind_that_cannot_be_read_or_stopped_is_not_said_to_lack_the_opt_in(unread, said):
    held = member(A, reapable=False)
    workload = replace(held.workload, api_version="other.test/v1")
    node = timeline(replace(held, workload=workload, owner_unread=unread)).run(31, [gpu(0.0, A)])
    (veto,) = node.judge(HOG).vetoes
    assert said in veto.reason
