"""The fleet, a node or a workload over time, and past findings and incidents."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Final, TypeVar

import msgspec

from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_sinks.history import daily
from gpuwarden_sinks.history.database import transaction
from gpuwarden_sinks.history.models import DeviceSeries, FleetSeries, Readings, Series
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
    summed,
    usd,
    waste,
)

STEPS_MAX: Final = 288
DEVICES_MAX: Final = 64
_ARRIVAL_MS: Final = 60_000
_BY_DAY_OVER_MS: Final = 7 * DAY_MS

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

    def __init__(self, scope: Scope, unit_ms: int = USAGE_SPAN_MS) -> None:
        self.ms = unit_ms * math.ceil((scope.to_ms - scope.from_ms) / STEPS_MAX / unit_ms)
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
    """A long or old period has steps of whole days, which the daily totals answer."""
    with transaction(scope.db):
        old = daily.old_days(scope.db)
        from_ms, to_ms = daily.whole_days(old, scope.from_ms, scope.to_ms)
        scope = replace(scope, from_ms=from_ms, to_ms=to_ms)
        has_old_days = from_ms < old.stop and old.start < to_ms
        by_day = has_old_days or to_ms - from_ms > _BY_DAY_OVER_MS
        steps = _Steps(scope, DAY_MS if by_day else USAGE_SPAN_MS)
        where = f"NOT {daily.FREE}" if "team" in scope.equal else "true"
        rows, total = (_days if by_day else _spans)(scope, steps, where)
        if by_day or "team" in scope.equal:
            # A team may hold GPUs for only a part of the time in which the fleet reported.
            lengths = scope.rows(f"""
                SELECT {steps.column}, greatest(1, sum(length_ms)) AS length_ms
                FROM {scope.reported(daily.spans(scope))} GROUP BY at_ms""")
            by_step = {row["at_ms"]: row for row in lengths}
            rows = [row | by_step[row["at_ms"]] for row in rows]
        period = daily.period(scope, old)
    return FleetSeries(
        period=period,
        total=spend(total),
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


def _days(scope: Scope, steps: _Steps, where: str) -> tuple[list[Row], Row]:
    sums = ", ".join(f"sum({name}) AS {name}" for name in (*SPEND_COLUMNS, *daily.HELD_COLUMNS))
    parts = daily.sums(scope, steps.column, where, held=True)
    rows = scope.rows(f"SELECT at_ms, {sums} FROM ({parts}) GROUP BY at_ms")
    return rows, summed(rows)


def _spans(scope: Scope, steps: _Steps, where: str) -> tuple[list[Row], Row]:
    rows = scope.rows(f"""
        SELECT {steps.column}, {SPEND}, {daily.HELD}, max(to_ms) AS last_ms,
            from_ms // {USAGE_SPAN_MS} * {USAGE_SPAN_MS} >= {scope.from_ms:d} AS whole,
            greatest(1, {length_of_step(steps.ms)}) AS length_ms
        FROM usage WHERE {scope.where} AND {where} GROUP BY at_ms, whole ORDER BY at_ms, whole""")
    total = summed(rows)
    # The scope may cut off some nodes' first spans, and their last may still be on their way.
    # Either would look like a drop in usage.
    if len(rows) > 1 and not rows[0]["whole"]:
        rows.pop(0)
    if len(rows) > 1 and rows[-1]["last_ms"] > scope.to_ms - _ARRIVAL_MS:
        rows.pop()
    return rows, total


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
        total=spend(summed(overall)),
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


def past_records(
    scope: Scope, table: str, kind: type[T], limit: int, offset: int
) -> tuple[list[T], int]:
    """Return a page of findings or incidents, and how many follow it."""
    where = f"{overlapping(scope)} AND {scope.matches}"
    count = scope.row(f"SELECT count(*) AS n FROM {table} WHERE {where}")["n"]
    rows = scope.rows(f"""
        SELECT record FROM {table} WHERE {where}
        ORDER BY opened_at_ms DESC, id LIMIT {limit:d} OFFSET {offset:d}""")
    records = [msgspec.json.decode(row["record"], type=kind) for row in rows]
    return records, max(0, count - offset - limit)


def overlapping(scope: Scope) -> str:
    """Return SQL that is true of the findings or incidents that were open in the scope."""
    return f"""opened_at_ms <= {scope.to_ms:d}
        AND (resolved_at_ms IS NULL OR resolved_at_ms >= {scope.from_ms:d})"""


def _device(row: Row) -> tuple[object, ...]:
    return row["cluster"], row["node"], row["uuid"], row["instance"]


def _hourly(amount: float | None, row: Row) -> float | None:
    return None if amount is None else round(amount * HOUR_MS / int(row["length_ms"]), 4)
