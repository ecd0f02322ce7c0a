"""The fleet, a node or a workload over time, and past findings and incidents."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Final, TypeVar

import msgspec

from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.times import HOUR_MS
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import Finding, Incident
from gpuwarden_sinks.history.models import (
    DeviceSeries,
    FleetSeries,
    PastFindings,
    PastIncidents,
    Readings,
    Series,
)
from gpuwarden_sinks.history.scope import (
    SPEND,
    SPEND_COLUMNS,
    Row,
    Scope,
    idle_usd,
    length_of_step,
    mean,
    ratio,
    rounded,
    spend,
    usd,
    waste,
)

STEPS_MAX: Final = 288
DEVICES_MAX: Final = 64
_ARRIVAL_MS: Final = 60_000

T = TypeVar("T")

_DECIMALS: Final = {
    "gpu_util_percent": 1,
    "real_util_percent": 1,
    "activity_ratio": 3,
    "memory_used_mib": 0,
}
_MEANS: Final = ", ".join(f"{mean(reading)} AS {reading}" for reading in _DECIMALS)


class _Steps:
    """Even steps over a scope, on round times so that a chart does not shift as it refreshes."""

    def __init__(self, scope: Scope) -> None:
        self.ms = USAGE_SPAN_MS * math.ceil(
            (scope.to_ms - scope.from_ms) / STEPS_MAX / USAGE_SPAN_MS
        )
        self.at_ms = list(range(scope.from_ms // self.ms * self.ms, scope.to_ms, self.ms))
        self.column = f"from_ms // {self.ms} * {self.ms} AS at_ms"

    def fill(self, rows: Iterable[Row], value: Callable[[Row], float | None]) -> list[float | None]:
        values = {row["at_ms"]: value(row) for row in rows}
        return [values.get(at_ms) for at_ms in self.at_ms]

    def readings(self, rows: list[Row]) -> Readings:
        def reading(name: str) -> list[float | None]:
            return self.fill(rows, lambda row: rounded(row[name], _DECIMALS[name]))

        return Readings(**{name: reading(name) for name in _DECIMALS})


def fleet_series(scope: Scope) -> FleetSeries:
    steps = _Steps(scope)
    rows = scope.rows(f"""
        SELECT {steps.column}, {SPEND}, max(to_ms) AS last_ms,
            from_ms // {USAGE_SPAN_MS} * {USAGE_SPAN_MS} >= {scope.from_ms:d} AS whole,
            greatest(1, {length_of_step(steps.ms)}) AS length_ms,
            sum(idle_ms) AS idle_ms, sum(observed_ms - free_ms) AS held_ms,
            sum((observed_ms - free_ms) * gpu_share) AS held_gpu_ms
        FROM usage WHERE {scope.where} GROUP BY at_ms, whole ORDER BY at_ms, whole""")
    total = spend(_summed(rows))
    # The scope may cut off some nodes' first spans, and their last may still be on their way.
    # Either would look like a drop in usage.
    if len(rows) > 1 and not rows[0]["whole"]:
        rows.pop(0)
    if len(rows) > 1 and rows[-1]["last_ms"] > scope.to_ms - _ARRIVAL_MS:
        rows.pop()
    return FleetSeries(
        period=scope.period(),
        total=total,
        step_ms=steps.ms,
        at_ms=steps.at_ms,
        cost_usd_per_hour=steps.fill(rows, lambda row: _hourly(usd(row["nano_usd"]), row)),
        idle_cost_usd_per_hour=steps.fill(rows, lambda row: _hourly(idle_usd(row), row)),
        idle_ratio=steps.fill(rows, lambda row: ratio(row["idle_ms"], row["held_ms"]) or 0.0),
        allocated_gpus=steps.fill(rows, lambda row: ratio(row["held_gpu_ms"], row["length_ms"])),
        idle_gpus=steps.fill(rows, lambda row: ratio(row["idle_gpu_ms"], row["length_ms"])),
        waste_cost_usd_per_hour=steps.fill(
            rows, lambda row: _hourly(waste(row, *WASTE_CAUSES).cost_usd, row)
        ),
        wasted_gpus=steps.fill(rows, lambda row: _hourly(waste(row, *WASTE_CAUSES).gpu_hours, row)),
    )


def device_series(scope: Scope) -> Series:
    """Return the mean of all devices in the scope, and the latest of them one by one."""
    steps = _Steps(scope)
    overall = scope.rows(f"""
        SELECT {steps.column}, {_MEANS}, {SPEND} FROM usage WHERE {scope.where} GROUP BY at_ms""")
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE shown AS
        SELECT cluster, node, uuid, instance, count(*) OVER () AS devices,
            arg_max(gpu_index, from_ms) AS index, arg_max(model, from_ms) AS model,
            arg_max(profile, from_ms) AS profile, max(memory_total_mib) AS memory_total_mib
        FROM usage WHERE {scope.where} GROUP BY cluster, node, uuid, instance
        ORDER BY max(from_ms) DESC, cluster, node, index, uuid, instance LIMIT {DEVICES_MAX}""")
    shown = scope.rows("SELECT * FROM shown ORDER BY cluster, node, index, uuid, instance")
    by_device = defaultdict(list)
    for row in scope.rows(f"""
        SELECT cluster, node, uuid, instance, {steps.column}, {_MEANS}
        FROM usage SEMI JOIN shown USING (cluster, node, uuid) WHERE {scope.where}
        GROUP BY cluster, node, uuid, instance, at_ms"""):
        by_device[_device(row)].append(row)
    return Series(
        period=scope.period(),
        total=spend(_summed(overall)),
        step_ms=steps.ms,
        at_ms=steps.at_ms,
        mean=steps.readings(overall),
        devices=[
            DeviceSeries(
                **{name: value for name, value in row.items() if name != "devices"},
                readings=steps.readings(by_device[_device(row)]),
            )
            for row in shown
        ],
        devices_omitted=shown[0]["devices"] - len(shown) if shown else 0,
    )


def past_findings(scope: Scope, limit: int) -> PastFindings:
    return PastFindings(*_past(scope, "findings", Finding, limit))


def past_incidents(scope: Scope, limit: int) -> PastIncidents:
    return PastIncidents(*_past(scope, "incidents", Incident, limit))


def _past(scope: Scope, table: str, kind: type[T], limit: int) -> tuple[list[T], int]:
    where = f"{overlapping(scope)} AND {scope.matches}"
    count = scope.row(f"SELECT count(*) AS n FROM {table} WHERE {where}")["n"]
    rows = scope.rows(
        f"SELECT record FROM {table} WHERE {where} ORDER BY opened_at_ms DESC, id LIMIT {limit:d}"
    )
    return [msgspec.json.decode(row["record"], type=kind) for row in rows], count - len(rows)


def overlapping(scope: Scope) -> str:
    """Return SQL that is true of the findings or incidents that were open in the scope."""
    return f"""opened_at_ms <= {scope.to_ms:d}
        AND (resolved_at_ms IS NULL OR resolved_at_ms >= {scope.from_ms:d})"""


def _device(row: Row) -> tuple[object, ...]:
    return row["cluster"], row["node"], row["uuid"], row["instance"]


def _hourly(amount: float | None, row: Row) -> float | None:
    return None if amount is None else round(amount * HOUR_MS / int(row["length_ms"]), 4)


def _summed(rows: list[Row]) -> Row:
    known = {name: [row[name] for row in rows if row[name] is not None] for name in SPEND_COLUMNS}
    return {name: sum(values) if values else None for name, values in known.items()}
