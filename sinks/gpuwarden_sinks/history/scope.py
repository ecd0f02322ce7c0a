"""Shared by all queries: the rows that a request covers, and sums over them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Final

from gpuwarden_common.errors import UserError
from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.times import HOUR_MS
from gpuwarden_common.waste import HARDWARE, WASTE_CAUSES
from gpuwarden_schemas import Workload
from gpuwarden_sinks.fleet.totals import WasteSum, waste_cost_usd
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.models import Period, Spend
from gpuwarden_sinks.history.requests import HistoryRequest

LAG_MS: Final = 3 * USAGE_SPAN_MS
"""A complete period may lack this much: the span at each end, and one still in transit."""

Row = dict[str, Any]


def waste_column(cause: str, unit: str) -> str:
    """Return SQL for a usage row's `ms` or `nano_usd` of one cause, less what hardware took."""
    booked = f"{cause}_{unit}"
    return booked if cause == HARDWARE else f"({booked} - {HARDWARE}_{booked})"


_SPEND: Final = {
    "gpu_ms": "observed_ms * gpu_share",
    "idle_gpu_ms": "idle_ms * gpu_share",
    "unpriced_gpu_ms": "unpriced_ms * gpu_share",
    "nano_usd": "cost_nano_usd",
    "idle_nano_usd": "idle_nano_usd",
    **{f"waste_{c}_gpu_ms": f"{waste_column(c, 'ms')} * gpu_share" for c in WASTE_CAUSES},
    **{f"waste_{c}_nano_usd": waste_column(c, "nano_usd") for c in WASTE_CAUSES},
}
SPEND: Final = ", ".join(f"sum({value}) AS {name}" for name, value in _SPEND.items())
SPEND_COLUMNS: Final = tuple(_SPEND)
SPEND_TOTAL: Final = ", ".join(f"sum({name}) AS {name}" for name in _SPEND)
"""Adds up rows that are results of SPEND."""


@dataclass(frozen=True)
class Scope:
    """A period, and column filters. Users' text reaches SQL only as a parameter.

    A span belongs to the period in which it starts, so no cost is counted in two periods.
    """

    db: Connection
    from_ms: int
    to_ms: int
    equal: Mapping[str, str]
    texts: Mapping[str, str] = field(default_factory=dict)
    """More parameters, which filter nothing."""

    @classmethod
    def of(
        cls, db: Connection, request: HistoryRequest, now_ms: int, **equal: str | None
    ) -> "Scope":
        wanted = {"cluster": request.cluster, **equal}
        given = {column: text for column, text in wanted.items() if text is not None}
        return cls(db, *bounds(request, now_ms), given)

    @property
    def matches(self) -> str:
        return " AND ".join(f"{column} = ${column}" for column in self.equal) or "true"

    @property
    def where(self) -> str:
        return f"from_ms >= {self.from_ms:d} AND from_ms < {self.to_ms:d} AND {self.matches}"

    @property
    def ended_where(self) -> str:
        """The same for jobs, which belong to the period in which they end."""
        return (
            f"ended_at_ms > {self.from_ms:d} AND ended_at_ms <= {self.to_ms:d} AND {self.matches}"
        )

    def rows(self, statement: str) -> list[Row]:
        given = {**self.equal, **self.texts}
        values = {name: text for name, text in given.items() if f"${name}" in statement}
        result = self.db.execute(statement, values)
        names = [column[0] for column in result.description]
        # `fetchall` would hold the interpreter, and so the event loop, until its last row.
        return [dict(zip(names, row, strict=True)) for row in iter(result.fetchone, None)]

    def row(self, statement: str) -> Row:
        return self.rows(statement)[0]

    def grouped(self, table: str, keys: str, sums: str) -> str:
        """Return SQL like `SELECT keys, sums FROM table GROUP BY keys`, for keys that are long.

        Comparing their 64-bit hash saves a third of the time. With a million groups, the odds
        that any two share one are 1 in 37 million.
        """
        return f"""
            SELECT {keys}, sums.* EXCLUDE (first_row) FROM {table} JOIN (
                SELECT min(rowid) AS first_row, {sums}
                FROM {table} WHERE {self.where} GROUP BY hash({keys})
            ) AS sums ON {table}.rowid = first_row WHERE {self.where}"""

    def _places(self) -> "Scope":
        place = {name: text for name, text in self.equal.items() if name in ("cluster", "node")}
        return replace(self, equal=place)

    def reported(self, spans: str) -> str:
        """Return SQL for each five minutes in which the cluster or node in the scope reported."""
        return f"""(
            SELECT min(from_ms) AS from_ms, max(to_ms) AS to_ms,
                least({length_of_step(USAGE_SPAN_MS)}, {self.to_ms:d} - min(from_ms)) AS length_ms
            FROM {spans} WHERE {self._places().where} GROUP BY from_ms // {USAGE_SPAN_MS})"""

    def period(self, spans: str = "spans", in_scope: str = "spans") -> Period:
        """Tell how much of the time the cluster or node in the scope was reporting."""
        found = self.row(f"""
            SELECT coalesce(sum(length_ms), 0) AS ms, min(from_ms) AS first_ms,
                max(to_ms) AS last_ms FROM {self.reported(in_scope)}""")
        found |= self.row(f"""
            SELECT min(from_ms) AS oldest_ms, max(to_ms) AS newest_ms
            FROM {spans} WHERE {self._places().matches}""")
        length_ms = self.to_ms - self.from_ms
        covered_ms = min(found.pop("ms"), length_ms)
        partial = length_ms - covered_ms > min(LAG_MS, length_ms / 2)
        return Period(self.from_ms, self.to_ms, covered_ms, partial, **found)


def bounds(request: HistoryRequest, now_ms: int) -> tuple[int, int]:
    to_ms = now_ms if request.until_ms is None else request.until_ms
    if request.month is not None:
        if (from_ms := month_start(request.month)) >= min(now_ms, to_ms):
            raise UserError(f"The month {request.month} has not begun in UTC. Give an earlier one.")
        return from_ms, min(now_ms, to_ms, month_start(request.month, 1))
    return to_ms - max(1, round(request.hours * HOUR_MS)), to_ms


def month_start(month: str, months_later: int = 0) -> int:
    year, index = divmod(int(month[:4]) * 12 + int(month[5:]) - 1 + months_later, 12)
    return round(datetime(year, index + 1, 1, tzinfo=UTC).timestamp() * 1000)


def length_of_step(step_ms: int) -> str:
    """Return SQL for the time that a step's spans cover.

    Rare samples make spans longer than the step. In a large fleet they start up to a minute apart,
    which adds nothing to the time that each node covers.
    """
    longest_ms = "max(to_ms - from_ms)"
    earlier_ms = (
        f"(max(from_ms) // {USAGE_SPAN_MS} - min(from_ms) // {USAGE_SPAN_MS}) * {USAGE_SPAN_MS}"
    )
    return f"""greatest({longest_ms}, least(
        {step_ms}, max(to_ms) - min(from_ms),
        {earlier_ms} + greatest({longest_ms}, {USAGE_SPAN_MS})))"""


def mean(reading: str) -> str:
    """Return SQL for a reading's mean over time. Holders that share a device split its weight."""
    return f"weighted_avg({reading}, greatest(observed_ms, 1))"


def summed(rows: Sequence[Row], columns: Iterable[str] = SPEND_COLUMNS) -> Row:
    """Add up rows as SQL does: a sum is None only where all its parts are."""
    known = {name: [row[name] for row in rows if row.get(name) is not None] for name in columns}
    return {name: sum(values) if values else None for name, values in known.items()}


def spend(row: Row) -> Spend:
    """Turn the integers of SPEND into what is shown."""
    total = waste(row, *WASTE_CAUSES)
    return Spend(
        gpu_hours=round((row["gpu_ms"] or 0) / HOUR_MS, 6),
        idle_gpu_hours=round((row["idle_gpu_ms"] or 0) / HOUR_MS, 6),
        unpriced_gpu_hours=round((row["unpriced_gpu_ms"] or 0) / HOUR_MS, 6),
        cost_usd=usd(row["nano_usd"]),
        idle_cost_usd=idle_usd(row),
        waste_gpu_hours=total.gpu_hours,
        waste_cost_usd=total.cost_usd,
        waste_by_cause={cause: waste(row, cause) for cause in WASTE_CAUSES},
    )


def waste(row: Row, *causes: str) -> WasteSum:
    """Add up some causes in the integers of SPEND."""
    gpu_ms = sum(row[f"waste_{cause}_gpu_ms"] or 0 for cause in causes)
    nano_usd = sum(row[f"waste_{cause}_nano_usd"] or 0 for cause in causes)
    return WasteSum.of(gpu_ms, nano_usd, any_priced=row["nano_usd"] is not None)


def usd(nano_usd: float | None) -> float | None:
    return None if nano_usd is None else round(nano_usd / 1e9, 6)


def idle_usd(row: Row) -> float | None:
    """Prices are above 0, so idle time that cost nothing had no price."""
    return waste_cost_usd(
        (row["idle_nano_usd"] or 0) / 1e9,
        any_waste=bool(row["idle_gpu_ms"]),
        any_waste_priced=bool(row["idle_nano_usd"]),
        any_priced=row["idle_nano_usd"] is not None,
    )


def rounded(value: float | None, decimals: int) -> float | None:
    return None if value is None else round(value, decimals)


def ratio(part: float | None, whole: float | None) -> float | None:
    return round(part / whole, 4) if whole and part is not None else None


def workload_of(row: Row) -> Workload | None:
    if row["workload_kind"] is None:
        return None
    return Workload(
        kind=row["workload_kind"], name=row["workload_name"], namespace=row["namespace"]
    )
