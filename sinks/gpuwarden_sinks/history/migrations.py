"""The tables. Step N takes a file from format N to N + 1, and a released step never changes.

A step is a list of statements. Each commits by itself, and a crash resumes at the next one.
"""

from typing import Final

_FORMAT_1: Final = """
    CREATE TABLE spans (from_ms BIGINT, to_ms BIGINT, cluster TEXT, node TEXT);
    CREATE TABLE usage (
        from_ms BIGINT, to_ms BIGINT, cluster TEXT, node TEXT, source TEXT,
        uuid TEXT, instance BIGINT, gpu_index BIGINT, model TEXT, profile TEXT, gpu_share DOUBLE,
        holder_kind TEXT, holder_name TEXT, holder_uid TEXT, holder_user TEXT, job_name TEXT,
        namespace TEXT, workload_kind TEXT, workload_name TEXT, team TEXT,
        samples BIGINT, sharers BIGINT, observed_ms BIGINT, unpriced_ms BIGINT,
        free_ms BIGINT, warming_ms BIGINT, unknown_ms BIGINT,
        idle_ms BIGINT, stalled_ms BIGINT, busy_ms BIGINT,
        cost_nano_usd BIGINT, free_nano_usd BIGINT, warming_nano_usd BIGINT,
        unknown_nano_usd BIGINT, idle_nano_usd BIGINT, stalled_nano_usd BIGINT,
        busy_nano_usd BIGINT,
        classified_ms BIGINT, class_idle_ms BIGINT, class_tensor_heavy_ms BIGINT,
        class_tensor_ms BIGINT, class_fp64_ms BIGINT, class_io_ms BIGINT,
        class_memory_bound_ms BIGINT, class_compute_heavy_ms BIGINT,
        class_compute_active_ms BIGINT, class_memory_active_ms BIGINT,
        class_busy_low_sm_ms BIGINT, class_low_utilization_ms BIGINT, class_mixed_ms BIGINT,
        activity_ratio DOUBLE, activity_peak_ratio DOUBLE, gpu_util_percent DOUBLE,
        sm_ratio DOUBLE, tensor_ratio DOUBLE, dram_ratio DOUBLE, fp64_ratio DOUBLE,
        real_util_percent DOUBLE, memory_used_mib DOUBLE, memory_peak_mib DOUBLE,
        memory_total_mib DOUBLE, process_count BIGINT
    );
    CREATE TABLE gpus (
        from_ms BIGINT, to_ms BIGINT, cluster TEXT, node TEXT, source TEXT,
        uuid TEXT, gpu_index BIGINT, model TEXT, health ENUM ('OK', 'WARN', 'HOT', 'CRIT'),
        power_watts DOUBLE, temperature_celsius DOUBLE, temperature_peak_celsius DOUBLE,
        temperature_limit_celsius DOUBLE,
        pcie_replays BIGINT, new_pcie_replays BIGINT, pcie_replays_per_second DOUBLE,
        ecc_corrected_volatile BIGINT, ecc_uncorrected_volatile BIGINT,
        ecc_corrected_lifetime BIGINT, ecc_uncorrected_lifetime BIGINT,
        rows_remapped_corrected BIGINT, rows_remapped_uncorrected BIGINT,
        row_remap_pending BOOLEAN, row_remap_failed BOOLEAN, xids TEXT
    );
    CREATE TABLE jobs (
        ended_at_ms BIGINT, cluster TEXT, node TEXT, result TEXT,
        holder_kind TEXT, holder_name TEXT, holder_uid TEXT, holder_user TEXT, job_name TEXT,
        namespace TEXT, workload_kind TEXT, workload_name TEXT, team TEXT
    );
    CREATE TABLE findings (
        id TEXT, kind TEXT, peak_severity TEXT, opened_at_ms BIGINT, resolved_at_ms BIGINT,
        cluster TEXT, node TEXT, uuid TEXT, namespace TEXT, workload_kind TEXT,
        workload_name TEXT, team TEXT, summary TEXT, cost_usd_per_hour DOUBLE,
        revision BIGINT, record TEXT
    );
"""

# Until a checkpoint, a new column takes 2 bytes of memory for each row. So each is a statement.
_FORMAT_2: Final = (
    *(
        f"ALTER TABLE usage ADD COLUMN {name}_{unit} BIGINT DEFAULT 0"
        for name in (
            "never_used",
            "hardware",
            "hardware_idle",
            "hardware_stalled",
            "hardware_never_used",
        )
        for unit in ("ms", "nano_usd")
    ),
    "ALTER TABLE gpus ADD COLUMN pages_retired_corrected BIGINT",
    "ALTER TABLE gpus ADD COLUMN pages_retired_uncorrected BIGINT",
    "ALTER TABLE gpus ADD COLUMN page_retirement_pending BOOLEAN",
    """
    CREATE TABLE incidents (
        id TEXT, cause TEXT, severity TEXT, since_ms BIGINT, opened_at_ms BIGINT,
        updated_at_ms BIGINT, resolved_at_ms BIGINT, cluster TEXT, node TEXT, workloads TEXT,
        gpus DOUBLE, cost_usd_per_hour DOUBLE, cost_usd DOUBLE, repeats BIGINT, remedy TEXT,
        summary TEXT, record TEXT
    );
    CREATE TABLE stops (
        incident TEXT, cluster TEXT, node TEXT, device TEXT, namespace TEXT, holder_name TEXT,
        from_ms BIGINT, to_ms BIGINT
    );
    """,
    """
    CREATE TABLE daily (
        from_ms BIGINT, cluster TEXT, model TEXT, holder_kind TEXT, holder_user TEXT,
        namespace TEXT, workload_kind TEXT, workload_name TEXT, team TEXT,
        gpu_ms DOUBLE, idle_gpu_ms DOUBLE, unpriced_gpu_ms DOUBLE, held_gpu_ms DOUBLE,
        idle_ms HUGEINT, held_ms HUGEINT, nano_usd HUGEINT, idle_nano_usd HUGEINT,
        waste_idle_gpu_ms DOUBLE, waste_stalled_gpu_ms DOUBLE,
        waste_never_used_gpu_ms DOUBLE, waste_hardware_gpu_ms DOUBLE,
        waste_idle_nano_usd HUGEINT, waste_stalled_nano_usd HUGEINT,
        waste_never_used_nano_usd HUGEINT, waste_hardware_nano_usd HUGEINT
    );
    CREATE TABLE daily_spans (from_ms BIGINT, to_ms BIGINT, cluster TEXT);
    CREATE TABLE old_spans (from_ms BIGINT, to_ms BIGINT, cluster TEXT);
    """,
)

MIGRATIONS: Final = ((_FORMAT_1,), _FORMAT_2)
