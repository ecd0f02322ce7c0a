"""Failed jobs, and those that ran out of memory. A job is a pod or a Slurm job."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from gpuwarden_common.text import counted, percent, workload_label
from gpuwarden_schemas import Severity
from gpuwarden_sinks.history.insights.common import (
    WORKLOAD,
    TopInsights,
    links,
    listed,
    top_insights,
)
from gpuwarden_sinks.history.models import Insight
from gpuwarden_sinks.history.scope import LAG_MS, Row, Scope, workload_of

FAILED_ABOVE_SHARE: Final = 0.2
MEMORY_FULL_SHARE: Final = 0.98
OUT_OF_MEMORY_WARNING_ABOVE: Final = 2
_WORST_NAMED: Final = 3

_JOB: Final = "cluster, namespace, holder_name, holder_uid"


def job_signals(scope: Scope, limit: int) -> Iterator[TopInsights]:
    # One row for each node of each job. A pod's UID may be unconfirmed in its usage.
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE ended AS
        WITH full_memory AS (
            SELECT DISTINCT {_JOB}, node FROM usage
            WHERE {replace(scope, from_ms=scope.from_ms - LAG_MS).where}
                AND memory_total_mib > 0
                AND memory_peak_mib >= {MEMORY_FULL_SHARE} * memory_total_mib
        )
        SELECT *, ({_JOB}) AS job, result IN ('failed', 'out_of_memory') AS failed,
            result = 'out_of_memory' AS killed,
            failed AND EXISTS (
                FROM full_memory f WHERE f.cluster = jobs.cluster AND f.node = jobs.node
                    AND f.namespace = jobs.namespace AND f.holder_name = jobs.holder_name
                    AND (f.holder_uid IN ('', jobs.holder_uid) OR jobs.holder_uid = '')
            ) AS filled
        FROM jobs WHERE {scope.ended_where}""")
    counts = scope.row("""
        SELECT count(DISTINCT job) AS finished, count(DISTINCT job) FILTER (failed) AS failed,
            count(DISTINCT job) FILTER (killed OR filled) AS out_of_memory
        FROM ended""")
    if counts["failed"] and counts["failed"] / counts["finished"] > FAILED_ABOVE_SHARE:
        yield TopInsights([_failures(scope, counts["failed"], counts["finished"])], 1)
    many = counts["out_of_memory"] > OUT_OF_MEMORY_WARNING_ABOVE
    by_workload = f"""
        SELECT {WORKLOAD}, count(DISTINCT node) AS nodes, min(node) AS node,
            count(DISTINCT job) AS jobs, count(DISTINCT job) FILTER (filled) AS filled
        FROM ended WHERE killed OR filled GROUP BY {WORKLOAD}"""
    yield top_insights(
        scope,
        by_workload,
        f"jobs DESC, {WORKLOAD}",
        limit,
        lambda row: _out_of_memory(row, "warning" if many else "notice"),
    )


def _failures(scope: Scope, failed: int, finished: int) -> Insight:
    def worst(columns: str) -> list[Row]:
        return scope.rows(f"""
            SELECT {columns}, count(DISTINCT job) AS n FROM (
                -- A Slurm job never repeats, so its owner is the user.
                SELECT * REPLACE (
                    if(holder_user != '', 'user', workload_kind) AS workload_kind,
                    if(holder_user != '', holder_user, workload_name) AS workload_name,
                    if(holder_user != '', '', namespace) AS namespace
                ) FROM ended WHERE failed
            ) GROUP BY {columns} ORDER BY n DESC, {columns} LIMIT {_WORST_NAMED}""")

    owners = [f"{_name(row)} ({row['n']:,})" for row in worst(WORKLOAD)]
    nodes = [f"{row['node']} ({row['n']:,})" for row in worst("cluster, node")]
    return Insight(
        "job_failures",
        "warning",
        f"{failed:,} of {counted(finished, 'finished GPU job')} failed "
        f"({percent(failed / finished)}). Worst owners: {listed(owners)}. "
        f"Worst nodes: {listed(nodes)}.",
        "Read those owners' logs. Where one node fails for many owners, check its hardware.",
        {"failed": failed, "finished": finished, "failed_ratio": round(failed / finished, 4)},
    )


def _out_of_memory(row: Row, severity: Severity) -> Insight:
    filled, killed = row["filled"], row["jobs"] - row["filled"]
    causes, advice = [], []
    if filled:
        causes.append(
            f"{counted(filled, 'job')} failed after reaching "
            f"{percent(MEMORY_FULL_SHARE)} of GPU memory"
        )
        advice.append("Use smaller batches, activation checkpointing, or a GPU with more memory.")
    if killed:
        causes.append(f"{counted(killed, 'job')} ended in the scheduler's out-of-memory state")
        advice.append("The scheduler's limit is on host memory, not the GPU's: request more.")
    return Insight(
        "out_of_memory",
        severity,
        f"{_name(row)} ran out of memory: {listed(causes)}.",
        " ".join(advice),
        {"jobs": row["jobs"], "gpu_memory_jobs": filled, "host_memory_jobs": killed},
        **links(row),
    )


def _name(row: Row) -> str:
    workload = workload_of(row)
    return workload_label(workload) if workload else "an unknown holder"
