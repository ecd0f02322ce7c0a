"""Thinning against the point-by-point answer, and facts of the past, on a real Prometheus."""

from random import Random

import pytest

from gpuwarden_cli.replay import prometheus as source
from tests.support.prometheus import Prometheus
from tests.support.replay import START, replay, series, write

SPAN = ("--since", "2026-03-14T08:00", "--until", "2026-03-14T12:00")
SCRAPES = 480
BUSY = {"DEV_GPU_UTIL": 90, "PROF_GR_ENGINE_ACTIVE": 0.8, "DEV_POWER_USAGE": 60}
BUSY |= {"PROF_PIPE_TENSOR_ACTIVE": 0.4, "PROF_DRAM_ACTIVE": 0.3, "DEV_FB_USED": 9000}
IDLE = dict.fromkeys(BUSY, 0) | {"DEV_POWER_USAGE": 15, "DEV_FB_USED": 9000}
HUNG = IDLE | {"DEV_GPU_UTIL": 100, "PROF_GR_ENGINE_ACTIVE": 1}
LIGHT = IDLE | {"DEV_GPU_UTIL": 10, "PROF_GR_ENGINE_ACTIVE": 0.1}
HEALTHY = {"DEV_GPU_TEMP": 50, "DEV_XID_ERRORS": 0, "DEV_PCIE_REPLAY_COUNTER": 0}
HEALTHY |= {"DEV_ECC_DBE_VOL_TOTAL": 0}
# By GPU: the scrapes, and what they show.
FAULTS = {
    0: (range(101, 102), {"DEV_XID_ERRORS": 79}),
    2: (range(203, 204), {"DEV_GPU_TEMP": 99}),
    4: (range(305, SCRAPES), {"DEV_PCIE_REPLAY_COUNTER": 7}),
    6: (range(407, 408), {"DEV_ECC_DBE_VOL_TOTAL": 1}),
}


def pods(random, gpu):
    """Yield a pod and its readings for each scrape: long and short pods, with gaps between."""
    for number in range(SCRAPES):
        for _ in range(random.choice((1, 1, 2))):
            phase = random.choice((BUSY, BUSY, IDLE, IDLE, HUNG, LIGHT))
            yield from [(f"p{gpu}x{number}", phase)] * random.choice((5, 17, 41, 93))
        yield from [(None, IDLE | {"DEV_FB_USED": 0})] * random.choice((0, 3, 20))


def fleet():
    random = Random(1)
    for gpu in range(12):
        scrapes, fault = FAULTS.get(gpu, ((), {}))
        for n, (pod, readings) in zip(range(SCRAPES), pods(random, gpu), strict=False):
            if (gpu >= 10 and 200 <= n < 230) or (gpu == 8 and n > 400):
                continue  # A node is away for a while, and a GPU falls off the bus.
            held = {"pod": pod} if pod else {}
            for name, value in (readings | HEALTHY | (fault if n in scrapes else {})).items():
                at = START + 30 * n + gpu // 2
                yield series(name, value, at, gpu=gpu, Hostname=f"n{gpu // 2}", **held)


@pytest.fixture(scope="module")
def reports():
    with Prometheus(backfill="".join(fleet())) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "THINNED_FROM_SAMPLES", 1000)
        arguments = "--prometheus", server.url, *SPAN, "--price", 2
        yield replay(*arguments), replay(*arguments, "--every-point")


def test_only_the_thinned_report_says_so(reports):
    assert [any("thinned" in note for note in each["notes"]) for each in reports] == [True, False]
    thinned, whole = (sum(row["samples"] for row in each["devices"]) for each in reports)
    assert thinned < whole / 3


@pytest.mark.parametrize("cause", ["idle", "stalled", "never_used", "hardware"])
def test_waste_is_within_two_percent(reports, cause):
    thinned, whole = (each["totals"]["waste_by_cause"][cause] for each in reports)
    assert whole["gpu_hours"] and thinned == pytest.approx(whole, rel=0.02)


def test_an_ended_pod_is_not_charged(reports):
    thinned, whole = (
        {row["name"]: row["held_gpu_hours"] for row in each["waste"]["by_workload"]}
        for each in reports
    )
    assert thinned == pytest.approx(whole, abs=1e-4)


def test_no_fault_is_missed_or_made_up(reports):
    thinned, whole = (
        sorted(
            # Silence is noticed by the ticks, of which a thinned replay has fewer.
            (each["node"], each["kind"], each["severity"], each["uuid"] and each["opened_at"])
            for each in report["findings"]
            if each["kind"] in ("health", "node_silent", "telemetry_fault")
        )
        for report in reports
    )
    assert thinned == whole
    assert {node for node, *_ in whole} >= {"n0", "n1", "n2", "n3", "n5"}


def state(name, minutes=(0, 120), value=1, **labels):
    text = ",".join(f'{key}="{label}"' for key, label in labels.items())
    return [f"{name}{{{text}}} {value} {START + 60 * minute}\n" for minute in range(*minutes)]


def cluster():
    def owner(kind, name):
        return {
            "namespace": "ml",
            "owner_kind": kind,
            "owner_name": name,
            "owner_is_controller": "true",
        }

    for gpu, pod in enumerate(("web-1-a", "nightly-1-b", "stray")):
        for second in range(0, 7200, 30):
            yield series("DEV_GPU_UTIL", 0, START + second, gpu=gpu, pod=pod)
    yield from state("kube_pod_owner", pod="web-1-a", **owner("ReplicaSet", "web-1"))
    yield from state("kube_replicaset_owner", replicaset="web-1", **owner("Deployment", "web"))
    yield from state("kube_pod_owner", pod="nightly-1-b", **owner("Job", "nightly-1"))
    yield from state("kube_job_owner", job_name="nightly-1", **owner("CronJob", "nightly"))
    web = {"exported_namespace": "ml", "exported_pod": "web-1-a", "pod": "kube-state-metrics-x"}
    yield from state("kube_pod_labels", (0, 60), label_gpuwarden_io_team="old", **web)
    yield from state("kube_pod_labels", (60, 120), label_gpuwarden_io_team="new", **web)
    yield from state("kube_pod_labels", namespace="ml", pod="nightly-1-b", label_job_tier="warm")
    yield from state("kube_namespace_labels", namespace="ml", label_team="platform")
    yield from state(
        "kube_node_labels",
        node="n1",
        label_node_kubernetes_io_instance_type="g4",
        label_karpenter_sh_capacity_type="spot",
        label_topology_kubernetes_io_zone="a",
        label_nvidia_com_gpu_count="4",
    )
    price = "karpenter_cloudprovider_instance_type_offering_price_estimate"
    for minutes, usd in (((0, 60), 4), ((60, 120), 8)):
        yield from state(price, minutes, usd, instance_type="g4", capacity_type="spot", zone="a")


def test_owners_teams_and_prices_are_those_of_the_time(tmp_path):
    policy = (
        '[[rules.policies]]\nname = "warm"\nlabels = { jobTier = "warm" }\nidle_below_ratio = 0'
    )
    with Prometheus(backfill="".join(cluster())) as server:
        report = replay("--prometheus", server.url, *SPAN, "--config", write(tmp_path, policy))
    waste = report["waste"]
    idle = {row["name"]: row["idle_gpu_hours"] for row in waste["by_workload"]}
    expected = {"Deployment ml/web": 1.75, "CronJob ml/nightly": 0, "Pod ml/stray": 1.75}
    assert idle == pytest.approx(expected, abs=0.02)
    held = {row["name"]: row["held_gpu_hours"] for row in waste["by_team"]}
    assert held == pytest.approx({"old": 1, "new": 1, "platform": 4}, abs=0.1)
    assert report["totals"]["cost_usd"] == pytest.approx(3 * (1 + 2), rel=0.02)
    assert any("kube_pod_owner has nothing" in n and "ml/stray" in n for n in report["notes"])
