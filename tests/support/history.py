"""A large history file in seconds, for benchmarks. The rows are made up inside DuckDB.

    generate(state_dir, gpus=10_000, hours=24, until_ms=now_ms)

Or `python -m tests.support.history STATE_DIR [GPUS] [HOURS]`. Nodes are `node-00000` and up, with
8 GPUs each, in the cluster `default`. `team-0/Job/train-0` holds the first 64 GPUs throughout; the
other workloads hold 1 to 8 and are replaced every 8 hours. Every insight has something to find.
"""

import sys
import time
from pathlib import Path

from gpuwarden_sinks.history.database import FILE_NAME, open_to_write
from gpuwarden_sinks.history.inserts import CLASSES, VERDICTS
from gpuwarden_sinks.history.settings import HistorySettings

SPAN_MS = 300_000

_GRID = """
    CREATE TEMP VIEW grid AS
    SELECT {start_ms} + step * 300000 AS from_ms, from_ms + 300000 AS to_ms, 'default' AS cluster,
        printf('node-%05d', gpu // 8) AS node, 'nvml' AS source,
        'GPU-' || md5(gpu::TEXT)::UUID AS uuid, gpu % 8 AS gpu_index,
        ['NVIDIA H100 80GB HBM3', 'NVIDIA A100-SXM4-80GB', 'NVIDIA L40S'][gpu // 512 % 3 + 1]
            AS model,
        gpu, hash(n) % 1000 / 1000 AS noise,
        if(gpu < 64, 0, gpu - gpu % [1, 2, 4, 8][gpu // 8 % 4 + 1] + step // 96 * {gpus}) AS job,
        if(job = 0, 19, hash(job) % 20)::INT AS habit
    FROM (SELECT n, n // {gpus} AS step, n % {gpus} AS gpu FROM range({rows}) AS numbers(n))
"""
_USAGE = """
    INSERT INTO usage BY NAME
    SELECT * EXCLUDE (gpu, noise, job, habit, verdict, class, level), '' AS profile,
        1 AS gpu_share, 30 AS samples, 1 AS sharers, 300000 AS observed_ms, 0 AS unpriced_ms,
        300000 AS classified_ms, 250000000 AS cost_nano_usd, {times},
        if(habit > 0, 'pod', NULL) AS holder_kind, if(habit > 0, 'Job', NULL) AS workload_kind,
        if(habit > 0, 'train-' || job, NULL) AS workload_name,
        workload_name || '-' || gpu // 8 AS holder_name,
        coalesce(md5(holder_name), '') AS holder_uid, '' AS job_name,
        if(habit > 0, 'user-' || job % 499, '') AS holder_user,
        if(habit > 0, 'team-' || job % 97, '') AS namespace,
        if(habit > 0, 'group-' || job % 97 % 12, '') AS team,
        round(level, 4) AS activity_ratio, round(level * 1.05, 4) AS activity_peak_ratio,
        round(level * 100, 2) AS gpu_util_percent, round(level * 0.9, 4) AS sm_ratio,
        round(level * 0.6, 4) AS tensor_ratio, round(level * 0.5, 4) AS dram_ratio, 0 AS fp64_ratio,
        round(level * if(habit IN (4, 5), 45, 85), 2) AS real_util_percent,
        round(level * 80000) AS memory_used_mib, round(level * 89000) AS memory_peak_mib,
        81559 AS memory_total_mib, least(habit, 1) AS process_count
    FROM (
        SELECT *, CASE WHEN habit = 0 THEN 'free' WHEN habit < 3 THEN 'idle' ELSE 'busy' END
                AS verdict,
            CASE WHEN habit < 3 THEN 'idle' WHEN habit = 3 THEN 'low_utilization'
                WHEN habit < 6 THEN 'memory_bound' ELSE 'tensor_heavy' END AS class,
            CASE WHEN habit < 3 THEN 0 WHEN habit = 3 THEN 0.1 ELSE 0.9 END * (0.8 + noise / 5)
                AS level
        FROM grid
    )
"""
_GPUS = """
    INSERT INTO gpus BY NAME
    SELECT * EXCLUDE (gpu, noise, job, habit),
        CASE gpu % 1000 WHEN 1 THEN 'CRIT' WHEN 2 THEN 'HOT' WHEN 3 THEN 'WARN' ELSE 'OK' END
            AS health,
        round(300 + 200 * noise, 1) AS power_watts,
        round(if(health = 'HOT', 93, 55) + 9 * noise, 1) AS temperature_celsius,
        round(temperature_celsius + 2) AS temperature_peak_celsius, 95 AS temperature_limit_celsius,
        if(health = 'WARN', 12, 0) AS new_pcie_replays, new_pcie_replays AS pcie_replays,
        new_pcie_replays / 300 AS pcie_replays_per_second,
        0 AS ecc_corrected_volatile, gpu % 7 AS ecc_corrected_lifetime,
        if(health = 'CRIT', 2, 0) AS ecc_uncorrected_volatile,
        ecc_uncorrected_volatile AS ecc_uncorrected_lifetime,
        0 AS rows_remapped_corrected, 0 AS rows_remapped_uncorrected,
        false AS row_remap_pending, false AS row_remap_failed
    FROM grid
"""
_SPANS = "INSERT INTO spans SELECT from_ms, to_ms, cluster, node FROM gpus WHERE gpu_index = 0"
_JOBS = """
    INSERT INTO jobs BY NAME
    SELECT max(to_ms) - 1 AS ended_at_ms, cluster, node, holder_kind, holder_name, holder_uid,
        holder_user, job_name, namespace, workload_kind, workload_name, team,
        if(hash(workload_name) % 3 = 0, 'failed', 'succeeded') AS result
    FROM usage WHERE holder_name IS NOT NULL GROUP BY ALL
"""


def generate(state_dir: Path, *, gpus: int, hours: int, until_ms: int) -> Path:
    steps = hours * 12
    start_ms = (until_ms // SPAN_MS - steps) * SPAN_MS
    times = [f"if(verdict = '{v}', 300000, 0) AS {v}_ms" for v in VERDICTS]
    times += [f"if(verdict = '{v}', 250000000, 0) AS {v}_nano_usd" for v in VERDICTS]
    times += [f"if(class = '{c}', 300000, 0) AS class_{c}_ms" for c in CLASSES]
    path = state_dir / FILE_NAME
    with open_to_write(path, HistorySettings(memory_mib=2048)) as db:
        db.execute(_GRID.format(start_ms=start_ms, gpus=gpus, rows=gpus * steps))
        for statement in (_USAGE.format(times=", ".join(times)), _GPUS, _SPANS, _JOBS):
            db.execute(statement)
    return path


if __name__ == "__main__":
    folder, gpus, hours = [*sys.argv[1:], *("10000", "24")[len(sys.argv) - 2 :]]
    now_ms = time.time_ns() // 1_000_000
    print(generate(Path(folder), gpus=int(gpus), hours=int(hours), until_ms=now_ms))
