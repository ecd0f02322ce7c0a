"""How well devices were used, and the state of their hardware."""

from typing import Final

from gpuwarden_sinks.history.inserts import CLASSES
from gpuwarden_sinks.history.models import DeviceDiag, Diag, GpuDiag, PastDevice, Utilization
from gpuwarden_sinks.history.scope import Row, Scope, mean, ratio, rounded

_HIGHEST: Final = (
    "health",
    "temperature_peak_celsius",
    "ecc_corrected_volatile",
    "ecc_uncorrected_volatile",
    "ecc_corrected_lifetime",
    "ecc_uncorrected_lifetime",
    "rows_remapped_corrected",
    "rows_remapped_uncorrected",
    "row_remap_pending",
    "row_remap_failed",
    "pages_retired_corrected",
    "pages_retired_uncorrected",
    "page_retirement_pending",
)
_MEANS: Final = ("gpu_util_percent", "real_util_percent", "activity_ratio")
_CLASS_SUMS: Final = ", ".join(f"sum(class_{name}_ms) AS class_{name}_ms" for name in CLASSES)
_UTILIZATION: Final = f"""
    {", ".join(f"{mean(reading)} AS {reading}" for reading in _MEANS)},
    {mean("gpu_util_percent - real_util_percent")} AS gap_points,
    max(memory_peak_mib) AS memory_peak_mib, sum(observed_ms) AS total_ms,
    sum(observed_ms - free_ms) AS held_ms, sum(idle_ms) AS idle_ms,
    sum(classified_ms) AS classified_ms, {_CLASS_SUMS}
"""


def diag(scope: Scope, limit: int) -> Diag:
    overall = scope.row(f"SELECT {_UTILIZATION} FROM usage WHERE {scope.where}")
    devices = _devices(scope, limit)
    gpus = _gpus(scope, limit)
    counts = scope.rows("SELECT health, count(*) AS n FROM ranked GROUP BY 1 ORDER BY 1")
    return Diag(
        period=scope.period(),
        utilization=_utilization(overall),
        gpus_by_health={row["health"]: row["n"] for row in counts},
        devices=[_device(row) for row in devices],
        devices_omitted=devices[0]["devices"] - len(devices) if devices else 0,
        gpus=gpus,
        gpus_omitted=sum(row["n"] for row in counts) - len(gpus),
    )


def _devices(scope: Scope, limit: int) -> list[Row]:
    """Rank on a few columns first: the rest are then summed for the chosen devices alone."""
    order = "round(gap_points) DESC, cluster, node, index, uuid, instance"
    gaps = f"max(gpu_index) AS index, {mean('gpu_util_percent - real_util_percent')} AS gap_points"
    return scope.rows(f"""
        WITH chosen AS MATERIALIZED (
            SELECT *, count(*) OVER () AS devices
            FROM ({scope.grouped("usage", "cluster, node, uuid, instance", gaps)})
            ORDER BY {order} LIMIT {limit:d}
        )
        SELECT cluster, node, uuid, instance, arg_max(gpu_index, from_ms) AS index,
            arg_max(model, from_ms) AS model, arg_max(profile, from_ms) AS profile,
            (SELECT max(devices) FROM chosen) AS devices, {_UTILIZATION}
        FROM usage SEMI JOIN chosen ON (usage.cluster = chosen.cluster AND usage.node = chosen.node
            AND usage.uuid = chosen.uuid AND usage.instance IS NOT DISTINCT FROM chosen.instance)
        WHERE {scope.where} GROUP BY cluster, node, uuid, instance ORDER BY {order}""")


def _gpus(scope: Scope, limit: int) -> list[GpuDiag]:
    order = "health DESC, temperature_peak_celsius DESC, cluster, node, uuid"
    worst = "max(health) AS health, max(temperature_peak_celsius) AS temperature_peak_celsius"
    ranked = scope.grouped("gpus", "cluster, node, uuid", worst)
    scope.rows(f"CREATE OR REPLACE TEMP TABLE ranked AS {ranked}")
    rows = scope.rows(f"""
        SELECT cluster, node, uuid, arg_max(gpu_index, from_ms) AS index,
            arg_max(model, from_ms) AS model,
            {", ".join(f"max({column}) AS {column}" for column in _HIGHEST)},
            round(weighted_avg(power_watts, to_ms - from_ms + 1), 1) AS power_watts,
            round(weighted_avg(temperature_celsius, to_ms - from_ms + 1), 1) AS temperature_celsius,
            min(temperature_limit_celsius) AS temperature_limit_celsius,
            sum(new_pcie_replays) AS new_pcie_replays,
            round(max(pcie_replays_per_second), 4) AS pcie_replays_peak_per_second,
            string_agg(nullif(xids, ''), ' ') AS xids
        FROM gpus SEMI JOIN (FROM ranked ORDER BY {order} LIMIT {limit:d})
            USING (cluster, node, uuid)
        WHERE {scope.where} GROUP BY cluster, node, uuid ORDER BY {order}""")
    for row in rows:
        row["xids"] = xid_codes(row["xids"])
    return [GpuDiag(**row) for row in rows]


def xid_codes(text: str | None) -> list[int]:
    return sorted({int(code) for code in (text or "").split()})


def _device(row: Row) -> DeviceDiag:
    device = {name: row[name] for name in PastDevice.__struct_fields__}
    return DeviceDiag(**device, utilization=_utilization(row))


def _utilization(row: Row) -> Utilization:
    shares = {name: ratio(row[f"class_{name}_ms"], row["classified_ms"]) or 0 for name in CLASSES}
    return Utilization(
        gpu_util_percent=rounded(row["gpu_util_percent"], 1),
        real_util_percent=rounded(row["real_util_percent"], 1),
        gap_points=rounded(row["gap_points"], 1),
        activity_ratio=rounded(row["activity_ratio"], 3),
        memory_peak_mib=row["memory_peak_mib"],
        held_ratio=ratio(row["held_ms"], row["total_ms"]),
        idle_ratio=ratio(row["idle_ms"], row["held_ms"]),
        class_ratios={n: shares[n] for n in sorted(shares, key=lambda n: -shares[n]) if shares[n]},
    )
