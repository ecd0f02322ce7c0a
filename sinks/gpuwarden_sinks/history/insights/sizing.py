"""Right-sizing: workloads that need fewer GPUs, or only a fraction of each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.text import counted, dollars, duration, percent
from gpuwarden_common.times import HOUR_MS
from gpuwarden_sinks.history.insights.common import (
    SPREAD,
    SUBJECT,
    UNHINDERED,
    TopInsights,
    about_workload,
    top_insights,
)
from gpuwarden_sinks.history.insights.fractions import smallest_fraction
from gpuwarden_sinks.history.insights.holdings import sum_holdings
from gpuwarden_sinks.history.models import Insight
from gpuwarden_sinks.history.scope import LAG_MS, Row, Scope, usd

QUIET_UP_TO_RATIO: Final = 0.3
QUIET_FOR_MS: Final = 6 * HOUR_MS
WORK_FROM_RATIO: Final = 0.05
UNUSED_FOR_MS: Final = HOUR_MS // 2
_ANY_WORK_RATIO: Final = 0.01
_OBSERVED_SHARE_MIN: Final = 0.8
# A saturated MIG instance of N compute slices may read only 1/N, so its peak may be N times higher.
_PEAK_AT_MOST: Final = (
    "peak * coalesce(try_cast(regexp_extract(profile, '([0-9]+)g', 1) AS INT), 1)"
)


def sizing_signals(scope: Scope, limit: int) -> Iterator[TopInsights]:
    """Read the tables `holdings` and `hindered`."""
    # The latest span is always still open, so the last six hours never hold six hours of history.
    sum_holdings(replace(scope, from_ms=scope.from_ms - LAG_MS, to_ms=scope.from_ms), "lead_in")
    # A device is `current` if the workload held it until the end, so a pod that moved counts once.
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE sizes AS
        SELECT *, last_ms > max(last_ms) OVER (PARTITION BY {SUBJECT}) - {USAGE_SPAN_MS} AS current,
            peak < {WORK_FROM_RATIO} AND busy_ms = 0 AND measured_ms >= {UNUSED_FOR_MS} AS unused
        FROM (
            SELECT {SUBJECT}, node, model, profile, min(first_ms) AS first_ms,
                max(last_ms) AS last_ms, max(peak) AS peak, sum(measured_ms) AS measured_ms,
                sum(busy_ms) AS busy_ms, max(gpu_share) AS gpu_share, max(sharers) AS sharers,
                max(memory_peak_mib) AS memory_peak_mib, max(memory_total_mib) AS memory_total_mib,
                sum(nano_usd) / nullif(sum(priced_ms), 0) * {HOUR_MS} AS price
            FROM (FROM holdings UNION ALL FROM lead_in)
            WHERE workload_kind IS NOT NULL AND {UNHINDERED}
            GROUP BY {SUBJECT}, node, uuid, instance, model, profile
        )""")
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE spare AS
        SELECT {SUBJECT}, {SPREAD}, count(*) FILTER (unused) AS unused_devices,
            min(measured_ms) FILTER (unused) AS length_ms,
            sum(price / sharers) FILTER (unused) AS nano_usd_per_hour
        FROM sizes WHERE current GROUP BY {SUBJECT}
        HAVING bool_or(unused) AND max(peak) >= {WORK_FROM_RATIO}""")
    order = f"nano_usd_per_hour DESC, devices DESC, {SUBJECT}"
    yield top_insights(scope, "FROM spare", order, limit, _fewer_gpus)
    # A workload that did nothing at all should release its GPUs, which the idle pattern says.
    quiet = f"""
        SELECT {SUBJECT}, count(*) FILTER (current) AS devices,
            count(DISTINCT node) FILTER (current) AS nodes, min(node) FILTER (current) AS node,
            max(last_ms) - min(first_ms) AS length_ms, max(peak) AS peak,
            max({_PEAK_AT_MOST}) AS peak_at_most,
            max(memory_peak_mib) AS memory_peak_mib,
            sum(price) FILTER (current) AS nano_usd_per_hour,
            count(DISTINCT (model, profile)) FILTER (current) AS kinds,
            min(model) FILTER (current) AS model, min(profile) FILTER (current) AS profile,
            min(gpu_share) FILTER (current) AS gpu_share,
            min(memory_total_mib) FILTER (current) AS memory_total_mib
        FROM sizes WHERE ({SUBJECT}) NOT IN (SELECT ({SUBJECT}) FROM spare) GROUP BY {SUBJECT}
        HAVING max(peak) >= {_ANY_WORK_RATIO} AND peak_at_most <= {QUIET_UP_TO_RATIO}
            AND length_ms >= {QUIET_FOR_MS} AND max(sharers) = 1
            AND sum(measured_ms) >= {_OBSERVED_SHARE_MIN} * length_ms * devices"""
    yield top_insights(scope, quiet, order, limit, _smaller_gpu)


def _fewer_gpus(row: Row) -> Insight:
    unused, needed = row["unused_devices"], row["devices"] - row["unused_devices"]
    saving = usd(row["nano_usd_per_hour"])
    return about_workload(
        row,
        "right_sizing",
        "notice",
        f"never used {unused:,} of its GPUs in {duration(row['length_ms'])}.",
        f"Request {counted(needed, 'GPU')}{_saving(saving)}.",
        gpus_needed=needed,
        saving_usd_per_hour=saving,
    )


def _smaller_gpu(row: Row) -> Insight:
    memory_mib, total_mib = row["memory_peak_mib"], row["memory_total_mib"]
    fraction = saving = None
    advice = "Consider a smaller GPU, or sharing this one."
    if memory_mib is not None and total_mib and row["kinds"] == 1:
        device = (row["model"], row["profile"], row["gpu_share"], total_mib)
        fraction = smallest_fraction(*device, memory_mib, row["peak_at_most"])
        advice = "It fits no fraction of this GPU. Give it larger batches, or use a cheaper GPU."
    if fraction:
        if row["nano_usd_per_hour"] is not None:
            saving = usd(row["nano_usd_per_hour"] * (1 - fraction.gpu_share / row["gpu_share"]))
        part = (
            f"a {fraction.profile} MIG instance"
            if fraction.profile
            else f"a time-sliced 1/{1 / fraction.gpu_share:.0f} share"
        )
        each = "the" if row["devices"] == 1 else "each"
        advice = f"Use {part} in place of {each} {row['profile'] or 'GPU'}{_saving(saving)}."
    memory = "" if memory_mib is None else f" or {memory_mib / 1024:.1f} GiB of memory"
    return about_workload(
        row,
        "right_sizing",
        "notice",
        f"never exceeded {percent(row['peak'])} activity{memory} in {duration(row['length_ms'])}.",
        advice,
        activity_peak_ratio=row["peak"],
        memory_peak_mib=memory_mib,
        gpu_share_needed=round(fraction.gpu_share, 4) if fraction else None,
        saving_usd_per_hour=saving,
    )


def _saving(usd_per_hour: float | None) -> str:
    return "" if usd_per_hour is None else f", and save {dollars(usd_per_hour)} an hour"
