"""Sums usage once for all the workload signals. This is the slowest step of insights."""

from gpuwarden_sinks.fleet.incident_index import STRAGGLER
from gpuwarden_sinks.history.insights.common import PLACE, SUBJECT, WORKLOAD
from gpuwarden_sinks.history.scope import Scope, mean, waste_column
from gpuwarden_sinks.history.series import overlapping


def sum_holdings(scope: Scope, table: str) -> None:
    """Make a temporary table with a row for each workload on each device."""
    # Without profiling counters there are no classes, and the verdict tells what was idle.
    sums = f"""
        min(from_ms) AS first_ms, max(if(observed_ms > 0, to_ms, from_ms)) AS last_ms,
        max(gpu_share) AS gpu_share,
        sum(observed_ms) AS weight, max(sharers) AS sharers, {_samples("true")} AS samples,
        {_samples("gpu_util_percent + real_util_percent IS NOT NULL")} AS compared,
        round({mean("gpu_util_percent + 0 * real_util_percent")}, 6) AS gpu_util,
        round({mean("gpu_util_percent - real_util_percent")}, 6) AS gap,
        sum(classified_ms) AS classified, sum(class_memory_bound_ms) AS memory_bound,
        sum(class_busy_low_sm_ms) AS busy_low_sm, sum(class_idle_ms) AS class_idle,
        sum(class_tensor_heavy_ms) AS tensor_heavy, sum(class_fp64_ms) AS fp64,
        sum(class_compute_heavy_ms) AS compute_heavy,
        sum(if(classified_ms > 0, class_idle_ms, idle_ms)) AS idle,
        sum(if(classified_ms > 0, classified_ms, observed_ms)) AS judged,
        sum(idle_ms * gpu_share) AS idle_gpu_ms, sum(idle_nano_usd) AS idle_nano_usd,
        sum({waste_column("stalled", "ms")}) AS stalled, sum(hardware_ms) AS hardware,
        sum({waste_column("stalled", "nano_usd")}) AS stalled_nano_usd,
        sum(hardware_nano_usd) AS hardware_nano_usd,
        max(activity_peak_ratio) AS peak, sum(busy_ms) AS busy_ms,
        sum(if(activity_peak_ratio IS NULL, 0, observed_ms - unknown_ms)) AS measured_ms,
        max(memory_peak_mib) AS memory_peak_mib, max(memory_total_mib) AS memory_total_mib,
        sum(cost_nano_usd) AS nano_usd, sum(observed_ms - unpriced_ms) AS priced_ms"""
    rows = scope.grouped("usage", f"{WORKLOAD}, node, uuid, instance, model, profile", sums)
    scope.rows(f"CREATE OR REPLACE TEMP TABLE {table} AS SELECT *, {PLACE} FROM ({rows})")


def find_hindered(scope: Scope) -> None:
    """Make the table `hindered`, of the workloads in `holdings` that hung or were held back.

    One such GPU sets the pace of a whole job, so no reading of its others says how good its code
    is. History has a GPU's health but not the cause, so any GPU that was not OK counts.
    """
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE hindered AS
        SELECT DISTINCT {SUBJECT} FROM holdings h WHERE stalled + hardware > 0 OR EXISTS (
            FROM gpus g WHERE {scope.where} AND health != 'OK'
                AND (g.cluster, g.node, g.uuid) = (h.cluster, h.node, h.uuid)
                AND g.from_ms < last_ms AND g.to_ms > first_ms
        ) OR EXISTS (
            FROM incidents i WHERE {overlapping(scope)} AND cause = '{STRAGGLER}'
                AND i.cluster = h.cluster AND contains(' ' || workloads || ' ',
                    ' ' || namespace || '/' || workload_kind || '/' || workload_name || ' ')
        )""")


def _samples(condition: str) -> str:
    """Each holder of a shared device repeats its samples, and two may be of one workload."""
    samples = f"if({condition}, samples, 0)"
    return f"greatest(max({samples}), sum({samples} / sharers))"
