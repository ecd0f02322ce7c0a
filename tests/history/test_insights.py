"""Every signal, at its thresholds."""

import pytest
from msgspec.structs import replace

from gpuwarden_schemas import AffectedWorkload, Counters, GpuUsage, Holder
from gpuwarden_sinks.history.insights.fractions import GpuFraction, smallest_fraction
from tests.history.helpers import SPAN_MS, holding, incident, outcome, span, victim
from tests.support.messages import Timeline, facts, gpu, owned, pod

H100 = "NVIDIA H100 80GB HBM3"
# Real Util is .35 * 30 + .35 * 10 + .2 * 25 + .1 * 50 = 24.
GAP = {"gpu_util_percent": 54, "sm_ratio": 0.3, "tensor_ratio": 0.1, "dram_ratio": 0.25}


async def sampled(server, timeline, samples, gpus):
    for _ in range(samples):
        timeline.step(gpus)
    timeline.rows()
    await server.add(*timeline.usage)


async def test_54_against_24_in_three_samples_is_a_30_point_notice(server):
    await sampled(server, Timeline(), 3, [gpu(0.5, pod("a"), **GAP)])
    [gap] = await server.insights("utilization_gap")
    assert gap["severity"] == "notice"
    assert "54% GPU util but 24% Real Util, a 30-point gap" in gap["summary"]


async def test_two_samples_give_none_however_many_gpus_and_holders_repeat_them(server):
    a, b = pod("a"), pod("b")
    node = Timeline().feed(facts(owned(a, "web"), owned(b, "web")))
    await sampled(server, node, 2, [gpu(0.5, a, b, index=index, **GAP) for index in range(8)])
    assert (await server.total())["gpu_hours"] > 0
    assert (await server.get("insights", hours=24))["insights"] == []


async def test_a_64_gpu_job_is_one_sentence(server):
    nodes = {f"n{n}": pod(f"train-{n}") for n in range(8)}
    timeline = Timeline().feed(*(facts(owned(p, "train", "Job"), node=n) for n, p in nodes.items()))
    gpus = {n: [gpu(0.5, p, index=i, **GAP) for i in range(8)] for n, p in nodes.items()}
    await sampled(server, timeline, 4, gpus)
    [gap] = await server.insights("utilization_gap")
    assert gap["summary"].startswith("Job ml/train (64 GPUs on 8 nodes) showed")
    [gap] = await server.insights("utilization_gap", node="n3")
    assert (gap["node"], gap["numbers"]["gpus"]) == ("n3", 8)


async def test_the_gap_has_strict_thresholds_and_advice_by_class(server):
    cases = {
        "low": (30, 0, "idle"),
        "twenty": (60, 40, "mixed"),
        "bound": (75, 40, "memory_bound"),
        "small-kernels": (76, 40, "busy_low_sm"),
        "spin": (100, 1, "idle"),
    }
    rows = [
        holding(n, index=i, gpu_util_percent=u, real_util_percent=r, class_ms={c: SPAN_MS})
        for i, (n, (u, r, c)) in enumerate(cases.items())
    ]
    await server.add(span(0, *rows, holding("spin", index=7, gpu_util_percent=100)))
    found = {i["workload"]["name"]: i for i in await server.insights("utilization_gap")}
    severities = {name: insight["severity"] for name, insight in found.items()}
    assert severities == {"bound": "notice", "small-kernels": "warning", "spin": "warning"}
    assert "larger batches" in found["bound"]["advice"]
    assert "fuse" in found["small-kernels"]["advice"]
    assert "without computing" in found["spin"]["advice"]
    assert "(1 of 2 GPUs, on n1)" in found["spin"]["summary"]


async def test_hard_work_keeps_its_gap_but_is_not_called_waste_nor_told_before_waste(server):
    cases = {"fp64": 42, "compute_heavy": 48, "tensor_heavy": 69, "memory_bound": 70}
    rows = [
        holding(c, index=i, gpu_util_percent=98, real_util_percent=r, class_ms={c: SPAN_MS})
        for i, (c, r) in enumerate(cases.items())
    ]
    await server.add(span(0, *rows))
    found = {i["workload"]["name"]: i for i in await server.insights("utilization_gap")}
    assert found.pop("memory_bound")["summary"].endswith("Under 10 is healthy.")
    assert all("may not be waste" in insight["advice"] for insight in found.values())
    assert found["fp64"]["summary"].endswith("a 56-point gap, as is usual for FP64 work.")
    for name in ("fp64", "compute_heavy"):
        assert (found[name]["severity"], '"hpc"' in found[name]["advice"]) == ("warning", True)
    [first] = await server.insights("utilization_gap", limit=1)
    assert first["workload"]["name"] == "memory_bound"

    then_hung = {"tensor_heavy": 240_000, "busy_low_sm": 60_000}
    hung = holding("hung", gpu_util_percent=98, real_util_percent=58, class_ms=then_hung)
    await server.add(span(0, hung, node="n2"))
    [gap] = await server.insights("utilization_gap", node="n2")
    assert "profile a step" in gap["advice"]


async def test_patterns_and_productive_work_start_at_their_shares(server):
    shares = {"memory_bound": 50, "idle": 70, "tensor_heavy": 60, "fp64": 60}
    rows = [
        holding(f"{name}-{share}", class_ms={name: share * 3000, "mixed": (100 - share) * 3000})
        for name, least in shares.items()
        for share in (least - 1, least)
    ]
    rows += [holding("no-counters", "idle"), holding(None, class_ms={"idle": SPAN_MS})]
    await server.add(*(span(0, row, node=f"n{n}") for n, row in enumerate(rows)))
    patterns = await server.insights("workload_pattern")
    names = [insight["workload"]["name"] for insight in patterns]
    assert names == ["no-counters", "idle-70", "memory_bound-50"]
    assert patterns[0]["summary"].endswith("was idle 100% of the time, and wasted $0.10.")
    productive = [
        (i["workload"]["name"], i["severity"]) for i in await server.insights("productive")
    ]
    assert productive == [("fp64-60", "info"), ("tensor_heavy-60", "info")]


async def test_any_hardware_sign_counts_but_an_old_ecc_error_does_not(server):
    def sign(step, node, **gpu):
        return span(step, holding(), node=node, **gpu)

    await server.add(
        sign(0, "remap", counters=Counters(row_remap_failed=True)),
        sign(0, "ecc", counters=Counters(ecc_uncorrected_volatile=2)),
        *(sign(n, "rising", counters=Counters(ecc_uncorrected_lifetime=n)) for n in (0, 1)),
        *(sign(n, "old", counters=Counters(ecc_uncorrected_lifetime=5)) for n in (0, 1)),
        sign(0, "xid", health="CRIT", xids=(79,)),
        sign(0, "hot", temperature_peak_celsius=93, temperature_limit_celsius=93),
        sign(0, "warm", temperature_peak_celsius=92, temperature_limit_celsius=93),
        sign(0, "slot", new_pcie_replays=60),
    )
    assert [(i["severity"], i["summary"]) for i in await server.insights("hardware")] == [
        ("critical", "GPU 0 on ecc had 2 uncorrectable ECC errors."),
        ("critical", "GPU 0 on remap had a row remap failure."),
        ("critical", "GPU 0 on rising had 1 uncorrectable ECC error."),
        ("critical", "GPU 0 on xid had a critical fault (XID 79)."),
        ("warning", "GPU 0 on hot reached 93 °C, against a limit of 93 °C."),
        ("notice", "GPU 0 on slot had 60 PCIe replays, at up to 0.2 a second."),
    ]


async def test_gpus_of_a_node_share_a_sentence_only_if_they_share_the_fault(server):
    signs = [
        {"counters": Counters(row_remap_failed=True)},
        {"health": "CRIT", "xids": (79,)},
        {"health": "CRIT", "xids": (79, 79), "counters": Counters(row_remap_failed=False)},
        {"health": "CRIT", "xids": (74,)},
        {"counters": Counters(ecc_uncorrected_volatile=1)},
        {"counters": Counters(ecc_uncorrected_volatile=2), "xids": (48,)},
        {"temperature_peak_celsius": 95, "temperature_limit_celsius": 93},
        {"temperature_peak_celsius": 80, "temperature_limit_celsius": 93, "health": "HOT"},
    ]
    gpus = tuple(
        GpuUsage(uuid=f"GPU-{n}", index=n, **{"health": "OK"} | sign)
        for n, sign in enumerate(signs)
    )
    await server.add(replace(span(0, holding()), gpus=gpus))
    assert [insight["summary"] for insight in await server.insights("hardware")] == [
        "GPUs 1 and 2 on n1 had a critical fault (XID 79).",
        "GPUs 4 and 5 on n1 had 3 uncorrectable ECC errors in all.",
        "GPU 0 on n1 had a row remap failure.",
        "GPU 3 on n1 had a critical fault (XID 74).",
        "GPU 6 on n1 reached 95 °C, against a limit of 93 °C.",
        "GPU 7 on n1 throttled or stayed hot, at up to 80 °C.",
    ]


async def test_more_than_a_fifth_of_jobs_failing_names_owners_and_nodes(server):
    wide = Holder(kind="job", name="77", namespace="ml", user="ada")
    await server.add(
        *(outcome(f"ok-{n}", "succeeded") for n in range(4)),
        *(outcome("77", "failed", node, wide) for node in ("n1", "n2", "n3", "n4")),
    )
    assert await server.insights("job_failures") == []
    await server.add(outcome("bad", "failed", "n2"))
    [failures] = await server.insights("job_failures")
    assert failures["severity"] == "warning"
    assert failures["summary"] == (
        "2 of 6 finished GPU jobs failed (33%). Worst owners: user ada (1) and Job ml/bad (1). "
        "Worst nodes: n2 (2), n1 (1) and n3 (1)."
    )


async def test_out_of_memory_says_which_memory_and_warns_above_two_jobs(server):
    peaks = {"full": 980, "nearly": 979, "fine": 1000}
    rows = [
        holding(name, index=i, memory_peak_mib=peak, memory_total_mib=1000)
        for i, (name, peak) in enumerate(peaks.items())
    ]
    results = {"full": "failed", "nearly": "failed", "fine": "succeeded", "host": "out_of_memory"}
    await server.add(span(0, *rows), *(outcome(*pair) for pair in results.items()))
    full, host = await server.insights("out_of_memory")
    assert full["summary"].endswith("1 job failed after reaching 98% of GPU memory.")
    assert host["summary"].endswith("1 job ended in the scheduler's out-of-memory state.")
    assert full["severity"] == "notice"
    await server.add(outcome("third", "out_of_memory"))
    assert [i["severity"] for i in await server.insights("out_of_memory")] == ["warning"] * 3


def small(name, peak, **fields):
    memory = {"memory_peak_mib": 12_000, "memory_total_mib": 81_559}
    return holding(name, activity_peak_ratio=peak, **{"usd_per_hour": 7} | memory | fields)


async def test_six_quiet_hours_show_in_the_default_span_with_a_profile_and_its_saving(server):
    rows = {
        "quiet": small("quiet", 0.25),
        "unpriced": small("unpriced", 0.3, usd_per_hour=None),
        "bursty": small("bursty", 0.31),
        "unread": small("unread", None),
        "shared": small("shared", 0.1, sharers=2),
    }
    await server.add(
        *(span(step, r, node=n, model=H100) for step in range(287) for n, r in rows.items()),
        *(span(step, small("young", 0.1), node="young", model=H100) for step in range(217, 287)),
        *(span(step, small("cron", 0.1), node="cron", model=H100) for step in range(0, 287, 6)),
    )
    quiet, unpriced = await server.insights("right_sizing", hours=6)
    assert "never exceeded 25% activity or 11.7 GiB of memory" in quiet["summary"]
    assert quiet["advice"] == (
        "Use a 2g.20gb MIG instance in place of the GPU, and save $5.00 an hour."
    )
    assert unpriced["advice"] == "Use a 3g.40gb MIG instance in place of the GPU."
    assert unpriced["numbers"]["saving_usd_per_hour"] is None


async def test_gpus_that_never_worked_are_advised_away_but_a_late_starter_is_not(server):
    def job(name, *peaks):
        rows = (
            small(name, p, index=i, verdict="busy" if p else "idle") for i, p in enumerate(peaks)
        )
        return tuple(rows)

    await server.add(
        *(span(step, *job("lopsided", 0.9, 0, 0, 0)) for step in range(12)),
        *(span(step, *job("late", 0.9, 0.9 * (step == 11)), node="n2") for step in range(12)),
        *(span(step, *job("asleep", 0, 0), node="n3") for step in range(100)),
    )
    [fewer] = await server.insights("right_sizing")
    assert fewer["summary"] == "Job ml/lopsided (4 GPUs on n1) never used 3 of its GPUs in 1 h."
    assert fewer["advice"] == "Request 1 GPU, and save $21.00 an hour."


@pytest.mark.parametrize(
    ("device", "peak_mib", "activity", "shape"),
    [
        (("NVIDIA A100-SXM4-40GB", "", 1, 40_960), 3000, 0.1, GpuFraction("1g.5gb", 1 / 7)),
        (("NVIDIA A100 80GB PCIe", "", 1, 81_920), 9900, 0.1, GpuFraction("1g.20gb", 1 / 7)),
        (("NVIDIA H100 NVL", "", 1, 95_830), 30_000, 0.1, GpuFraction("3g.47gb", 3 / 7)),
        (("NVIDIA H200", "", 1, 143_771), 1000, 0.2, GpuFraction("2g.35gb", 2 / 7)),
        (("NVIDIA GH200 480GB", "", 1, 97_871), 1000, 0.1, GpuFraction("1g.12gb", 1 / 7)),
        (("NVIDIA A30", "", 1, 24_576), 1000, 0.3, GpuFraction("2g.12gb", 0.5)),
        ((H100, "3g.40gb", 3 / 7, 40_192), 5000, 0.3, GpuFraction("1g.10gb", 1 / 7)),
        ((H100, "1g.10gb", 1 / 7, 9984), 500, 0.1, None),
        ((H100, "", 1, 81_559), 70_000, 0.1, None),
        (("Tesla T4", "", 1, 15_360), 4000, 0.1, GpuFraction(None, 1 / 3)),
        (("NVIDIA RTX A3000", "", 1, 24_576), 1000, 0.25, GpuFraction(None, 1 / 4)),
    ],
)
def test_the_smallest_fraction_fits_peak_memory_and_activity(device, peak_mib, activity, shape):
    assert smallest_fraction(*device, peak_mib, activity) == shape


def ranks(step, work, verdict="busy", health="OK"):
    """Job `train` on two nodes. Only the first has the verdict and the health."""
    readings = {"class_ms": {work: SPAN_MS}, "gpu_util_percent": 100, "real_util_percent": 20}
    return (
        span(step, holding("train", verdict, **readings), health=health),
        span(step, holding("train", **readings), holding("fine", index=1, **readings), node="n2"),
    )


@pytest.mark.parametrize("work", ["tensor_heavy", "busy_low_sm", "memory_bound"])
@pytest.mark.parametrize("trouble", ["stalled", "victim", "throttled", "straggler"])
async def test_a_hung_or_throttled_job_is_not_productive_nor_told_to_tune(server, work, trouble):
    job = AffectedWorkload(workload=victim(0).workload, gpus=2)
    last = {
        "stalled": ranks(9, work, verdict="stalled"),
        "victim": (*ranks(9, work, verdict="stalled"), incident(victim(45))),
        "throttled": ranks(9, work, health="WARN"),
        "straggler": (incident(cause="straggler", workloads=(job,)),),
    }
    await server.add(*(each for step in range(9) for each in ranks(step, work)), *last[trouble])
    found = (await server.get("insights", hours=24))["insights"]
    assert "utilization_gap" in {i["signal"] for i in found if i["workload"]["name"] == "fine"}
    said = {
        "stalled": "was stalled 10% of the time, which wasted $0.10.",
        "victim": "was stopped by a hardware fault 10% of the time, which wasted $0.10.",
    }
    assert [i["summary"] for i in found if i["workload"]["name"] == "train"] == [
        f"Job ml/train (1 of 2 GPUs, on n1) {text}" for key, text in said.items() if key == trouble
    ]


@pytest.mark.parametrize(
    ("profile", "peak", "offered"), [("4g.40gb", 0.25, []), ("4g.40gb", 0.07, ["2g.20gb"])]
)
async def test_a_saturated_mig_instance_may_read_a_quarter(server, profile, peak, offered):
    mig = {"instance": 1, "profile": profile, "gpu_share": 4 / 7, "memory_total_mib": 40_000}
    row = holding(activity_peak_ratio=peak, memory_peak_mib=4000, **mig)
    await server.add(*(span(step, row, model=H100) for step in range(80)))
    assert [i["advice"].split()[2] for i in await server.insights("right_sizing")] == offered
