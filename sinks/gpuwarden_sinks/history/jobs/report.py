"""Puts each job together from its usage and its outcome. Either may be missing."""

from collections import defaultdict
from dataclasses import replace
from typing import Final

from gpuwarden_schemas import Holder, Workload
from gpuwarden_sinks.fleet.links import workload_page
from gpuwarden_sinks.history.jobs.advice import advice
from gpuwarden_sinks.history.jobs.models import JobDevice, PastJob, PastJobs
from gpuwarden_sinks.history.requests import JobsRequest
from gpuwarden_sinks.history.scope import LAG_MS, SPEND, SPEND_TOTAL, Row, Scope, mean, spend
from gpuwarden_sinks.history.series import DEVICES_MAX

_NAMES: Final = (
    *("cluster", "holder_kind", "holder_name", "holder_uid", "holder_user", "job_name"),
    *("namespace", "workload_kind", "workload_name", "team"),
)
_READINGS: Final = f"""
    {mean("activity_ratio")} AS activity_ratio, max(activity_peak_ratio) AS activity_peak_ratio,
    max(memory_peak_mib) AS memory_peak_mib, max(memory_total_mib) AS memory_total_mib"""
# A Slurm job has no account until the scheduler has been asked.
_HOLDER: Final = "cluster, holder_kind, if(holder_kind = 'job', '', namespace), holder_name"


def past_jobs(scope: Scope, request: JobsRequest) -> PastJobs:
    _select_parts(scope, request.subject)
    _add_up_jobs(scope)
    listed = "jobs_found" if request.running else "jobs_found WHERE NOT running"
    total = scope.row(f"SELECT count(*) AS count, {SPEND_TOTAL} FROM {listed}")
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE jobs_shown AS FROM {listed}
        ORDER BY ended_at_ms DESC, job LIMIT {request.limit:d} OFFSET {request.offset:d}""")
    rows = scope.rows(f"""
        SELECT *, (
            SELECT max_by(id, since_ms) FROM incidents i WHERE i.cluster = j.cluster
                AND contains(concat(' ', workloads, ' '),
                    concat(' ', namespace, '/', workload_kind, '/', workload_name, ' '))
                AND since_ms BETWEEN first_ms AND ended_at_ms + {LAG_MS}
        ) AS incident FROM jobs_shown j ORDER BY ended_at_ms DESC, job""")
    devices = _devices(scope, rows)
    jobs = [_job(row, devices[row["job"]]) for row in rows]
    omitted = max(0, total["count"] - request.offset - len(jobs))
    return PastJobs(jobs, omitted, total["count"], spend(total))


def _select_parts(scope: Scope, subject: str | None) -> None:
    """Make a row for each device of each job, and one for each outcome.

    A pod's name may be used again, so its UID tells the jobs apart. Usage from before the UID was
    confirmed belongs to the next UID that appears under that name.
    """
    names, called = ", ".join(_NAMES), _called(subject)
    replace(scope, equal={**scope.equal, "subject": subject or ""}).rows(f"""
        CREATE OR REPLACE TEMP TABLE job_parts AS
        SELECT *, hash({_HOLDER}, coalesce(
            first_value(nullif(holder_uid, '') IGNORE NULLS) OVER (
                PARTITION BY {_HOLDER} ORDER BY last_ms, holder_uid = '' DESC
                ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING),
            max_by(nullif(holder_uid, ''), last_ms) OVER (PARTITION BY {_HOLDER})
        )) AS job FROM (
            SELECT {names}, node, uuid, instance, max(gpu_index) AS index, max(model) AS model,
                min(from_ms) AS first_ms, {SPEND}, sum(busy_ms) AS busy_ms,
                coalesce(max(to_ms) FILTER (observed_ms > 0), min(from_ms)) AS last_ms,
                sum(least(observed_ms * sharers, to_ms - from_ms)) AS observed_ms,
                {_READINGS}
            FROM usage WHERE {scope.where} AND {called} AND holder_kind != 'unknown'
            GROUP BY {names}, node, uuid, instance
            UNION ALL BY NAME
            SELECT {names}, node, result, ended_at_ms AS first_ms, ended_at_ms AS last_ms
            FROM jobs WHERE {scope.ended_where} AND {called}
        )""")


def _called(subject: str | None) -> str:
    if subject is None:
        return "true"
    names = ["holder_name", "job_name", "workload_name", "if(holder_kind = 'job', holder_uid, '')"]
    if "/" in subject or " " in subject:
        names += [
            "concat(namespace, '/', holder_name)",
            "concat(namespace, '/', workload_name)",
            "concat(namespace, '/', workload_kind, '/', workload_name)",
            "concat(workload_kind, ' ', namespace, '/', workload_name)",
        ]
    return f"({' OR '.join(f'{name} = $subject' for name in names)})"


def _add_up_jobs(scope: Scope) -> None:
    """An outcome no longer holds if the job was seen long after it, as a requeued one is."""
    latest = ", ".join(f"max_by({name}, ({name} != '', last_ms)) AS {name}" for name in _NAMES)
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE jobs_found AS
        WITH nodes AS (
            SELECT cluster, node, max(to_ms) AS node_ms FROM spans
            SEMI JOIN job_parts USING (cluster, node) GROUP BY ALL
        ), sums AS (
            SELECT job, {latest}, {SPEND_TOTAL}, min(first_ms) AS first_ms, max(node_ms) AS node_ms,
                max(last_ms) FILTER (result IS NULL) AS seen_ms,
                max(last_ms) FILTER (result IS NOT NULL) AS outcome_ms,
                max_by(result, last_ms) AS outcome, bool_or(last_ms >= node_ms) AS in_last_span
            FROM job_parts LEFT JOIN nodes USING (cluster, node) GROUP BY job
        )
        SELECT *, if(seen_ms > outcome_ms + {LAG_MS}, NULL, outcome) AS result,
            if(result IS NULL, seen_ms, outcome_ms) AS ended_at_ms,
            coalesce(node_ms > newest_ms - {LAG_MS}, false) AS reporting,
            reporting AND result IS NULL AND in_last_span AS running,
            running OR (reporting AND ended_at_ms > node_ms) AS partial
        FROM sums, (SELECT max(to_ms) AS newest_ms FROM spans)""")


def _devices(scope: Scope, jobs: list[Row]) -> dict[int, list[Row]]:
    """Return each job's devices. One is `critical` if it was CRIT as the job left it."""
    from_ms = min((job["first_ms"] for job in jobs), default=scope.to_ms)
    devices = defaultdict(list)
    for row in scope.rows(f"""
        SELECT job, node, uuid, instance, max(index) AS index, max(model) AS model, {SPEND_TOTAL},
            sum(busy_ms) AS busy_ms, sum(observed_ms) AS held_ms, {_READINGS},
            bool_or(EXISTS (
                FROM gpus g WHERE health = 'CRIT' AND from_ms >= {from_ms:d}
                    AND (g.cluster, g.node, g.uuid) = (p.cluster, p.node, p.uuid)
                    AND last_ms BETWEEN from_ms AND to_ms
            )) AS critical
        FROM job_parts p SEMI JOIN jobs_shown USING (job) WHERE uuid IS NOT NULL
        GROUP BY job, node, uuid, instance ORDER BY node, index, uuid, instance"""):
        devices[row["job"]].append(row)
    return devices


def _job(row: Row, devices: list[Row]) -> PastJob:
    namespace = row["namespace"]
    workload = Workload(kind=row["workload_kind"], name=row["workload_name"], namespace=namespace)
    shown = [
        JobDevice(**{name: device[name] for name in JobDevice.__struct_fields__})
        for device in devices[:DEVICES_MAX]
    ]
    return PastJob(
        cluster=row["cluster"],
        holder=Holder(
            kind=row["holder_kind"],
            name=row["holder_name"],
            namespace=namespace,
            uid=row["holder_uid"],
            user=row["holder_user"],
            job_name=row["job_name"],
        ),
        workload=workload,
        team=row["team"],
        page=workload_page(row["cluster"], workload),
        result=row["result"],
        running=row["running"],
        partial=row["partial"],
        ended_at_ms=row["ended_at_ms"],
        duration_ms=max((device["held_ms"] for device in devices), default=None),
        total=spend(row),
        devices=shown,
        devices_omitted=len(devices) - len(shown),
        advice=advice(row, devices),
    )
