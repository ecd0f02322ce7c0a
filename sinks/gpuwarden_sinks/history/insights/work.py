"""The utilization gap, wasteful patterns and productive work.

Each device is judged alone, so that one bad GPU in eight shows. Results are grouped by workload.
"""

from collections.abc import Iterator
from functools import partial
from typing import Final

from gpuwarden_common.text import cents, percent
from gpuwarden_common.times import HOUR_MS
from gpuwarden_common.waste import HARDWARE
from gpuwarden_sinks.history.insights.common import (
    SPREAD,
    SUBJECT,
    UNHINDERED,
    TopInsights,
    about_workload,
    top_insights,
)
from gpuwarden_sinks.history.models import Insight
from gpuwarden_sinks.history.scope import Row, Scope, usd

SAMPLES_MIN: Final = 3
GAP_FROM_UTIL_PERCENT: Final = 30
GAP_NOTICE_POINTS: Final = 20
GAP_WARNING_POINTS: Final = 35
MEMORY_BOUND_SHARE: Final = 0.5
IDLE_SHARE: Final = 0.7
PRODUCTIVE_SHARE: Final = 0.6

_HPC_WEIGHTS: Final = 'For a fleet of such work, set rules.real_util_weights to "hpc".'
_WASTE_ADVICE: Final = {
    "memory_bound": "It is memory-bound: try larger batches, prefetching, or NVLink between GPUs.",
    "busy_low_sm": "Its kernels leave most SMs unused: fuse them, and synchronise less often.",
    "class_idle": "A process holds the GPU without computing: look for a polling loop, or stop it.",
}
_HARD_WORK: Final = {
    "tensor_heavy": (
        "tensor-heavy",
        "Its tensor cores are well used, so the gap may not be waste: Real Util is 100% only with "
        "SMs, tensor cores and memory all at their limits.",
    ),
    "fp64": (
        "FP64",
        f"Real Util does not count FP64 arithmetic, so the gap may not be waste. {_HPC_WEIGHTS}",
    ),
    "compute_heavy": (
        "compute-heavy",
        "Its SMs are busy but its tensor cores are not, so the gap may not be waste. If it is a "
        f"neural network, try mixed precision. {_HPC_WEIGHTS}",
    ),
}
"""Classes that keep a GPU busy and still score far below GPU util: their names, and advice."""
_STOPS: Final = {
    "stalled": (
        "was stalled",
        "Its kernels ran without doing arithmetic: look for a hung collective or a deadlock.",
    ),
    HARDWARE: (
        "was stopped by a hardware fault",
        "Its code is not the cause. `gpuwarden incidents` has the fault and the remedy.",
    ),
}
_OTHER_ADVICE: Final = "Kernels run but leave part of the GPU unused: profile a step to see which."
_GAP_CAUSES: Final = (*_WASTE_ADVICE, *_HARD_WORK)


def work_signals(scope: Scope, limit: int) -> Iterator[TopInsights]:
    """Read the tables `holdings` and `hindered`."""
    gap = _grouped(
        f"""compared >= {SAMPLES_MIN} AND gpu_util > {GAP_FROM_UTIL_PERCENT}
            AND gap > {GAP_NOTICE_POINTS} AND {UNHINDERED}""",
        f"""round(weighted_avg(gpu_util, weight + 1), 6) AS gpu_util,
            round(weighted_avg(gap, weight + 1), 6) AS gap, sum(classified) AS classified,
            {", ".join(f"sum({cause}) AS {cause}" for cause in _GAP_CAUSES)},
            sum({" + ".join(_HARD_WORK)}) > sum(classified) / 2
                AND sum(memory_bound + busy_low_sm) <= sum(classified) / 10 AS works_hard""",
    )
    largest = f"total_ms DESC, {SUBJECT}"
    # The list is short, so gaps that may not be waste go last.
    yield top_insights(
        scope, gap, f"works_hard, gap > {GAP_WARNING_POINTS} DESC, {largest}", limit, _gap
    )
    for cause in _STOPS:
        stopped = _grouped(
            f"{cause} > 0",
            f"""sum({cause}) / sum(weight) AS share, sum({cause} * gpu_share) AS gpu_ms,
                nullif(sum({cause}_nano_usd), 0) AS nano_usd""",
        )
        yield top_insights(
            scope, stopped, f"nano_usd DESC, {largest}", limit, partial(_stopped, cause)
        )
    idle = _pattern("idle", "judged", IDLE_SHARE, "workload_kind IS NOT NULL AND hardware = 0")
    yield top_insights(scope, idle, f"idle_nano_usd DESC, {largest}", limit, _idle)
    bound = _pattern("memory_bound", "classified", MEMORY_BOUND_SHARE)
    yield top_insights(scope, bound, largest, limit, _memory_bound)
    productive = _pattern("tensor_heavy + fp64", "classified", PRODUCTIVE_SHARE)
    yield top_insights(scope, productive, largest, limit, _productive)


def _grouped(condition: str, sums: str) -> str:
    return f"""
        SELECT {SUBJECT}, {SPREAD}, max(held_devices) AS held_devices, sum(weight) AS total_ms,
            {sums}
        FROM (SELECT *, count(*) OVER (PARTITION BY {SUBJECT}) AS held_devices FROM holdings)
        WHERE {condition} GROUP BY {SUBJECT}"""


def _pattern(part: str, whole: str, least: float, condition: str = UNHINDERED) -> str:
    return _grouped(
        f"samples >= {SAMPLES_MIN} AND {whole} > 0 AND {part} >= {least} * {whole} AND {condition}",
        f"""sum({part}) / sum({whole}) AS share, sum(fp64) > sum(tensor_heavy) AS mostly_fp64,
            sum(idle_gpu_ms) AS idle_gpu_ms, nullif(sum(idle_nano_usd), 0) AS idle_nano_usd""",
    )


def _gap(row: Row) -> Insight:
    gpu_util, gap = row["gpu_util"], row["gap"]
    ending, advice = _explain_gap(row)
    return about_workload(
        row,
        "utilization_gap",
        "warning" if gap > GAP_WARNING_POINTS else "notice",
        f"showed {gpu_util:.0f}% GPU util but {gpu_util - gap:.0f}% Real Util, "
        f"a {round(gpu_util) - round(gpu_util - gap)}-point gap{ending}",
        advice,
        gpu_util_percent=round(gpu_util, 1),
        real_util_percent=round(gpu_util - gap, 1),
        gap_points=round(gap, 1),
    )


def _explain_gap(row: Row) -> tuple[str, str]:
    """Return the end of the sentence, and the advice."""
    if row["works_hard"]:
        work, advice = _HARD_WORK[max(_HARD_WORK, key=lambda name: row[name])]
        return f", as is usual for {work} work.", advice
    cause = max(_WASTE_ADVICE, key=lambda name: row[name])
    clear = row[cause] > row["classified"] / 4
    return ". Under 10 is healthy.", _WASTE_ADVICE[cause] if clear else _OTHER_ADVICE


def _idle(row: Row) -> Insight:
    cost_usd = usd(row["idle_nano_usd"])
    waste = "" if cost_usd is None else f", and wasted {cents(cost_usd)}"
    return about_workload(
        row,
        "workload_pattern",
        "notice",
        f"was idle {percent(row['share'])} of the time{waste}.",
        f"Release the {'GPU' if row['devices'] == 1 else 'GPUs'} until there is work.",
        idle_ratio=round(row["share"], 4),
        idle_gpu_hours=round(row["idle_gpu_ms"] / HOUR_MS, 6),
        idle_cost_usd=cost_usd,
    )


def _stopped(cause: str, row: Row) -> Insight:
    (what, advice), cost_usd = _STOPS[cause], usd(row["nano_usd"])
    waste = "" if cost_usd is None else f", which wasted {cents(cost_usd)}"
    return about_workload(
        row,
        "workload_pattern",
        "warning",
        f"{what} {percent(row['share'])} of the time{waste}.",
        advice,
        **{f"{cause}_gpu_hours": round(row["gpu_ms"] / HOUR_MS, 6), f"{cause}_cost_usd": cost_usd},
    )


def _memory_bound(row: Row) -> Insight:
    return about_workload(
        row,
        "workload_pattern",
        "notice",
        f"was memory-bound {percent(row['share'])} of the time.",
        "Try a larger batch or another data layout, and overlap transfers with compute.",
        memory_bound_ratio=round(row["share"], 4),
    )


def _productive(row: Row) -> Insight:
    work = "FP64" if row["mostly_fp64"] else "tensor-heavy"
    return about_workload(
        row,
        "productive",
        "info",
        f"was productive: {work} work {percent(row['share'])} of the time.",
        "Nothing to change.",
        productive_ratio=round(row["share"], 4),
    )
