"""Daily totals of usage. They answer long periods quickly, and outlive the five-minute rows.

A change to a day's rows deletes its totals in the same transaction, and the day is summed again
later. Until then queries read its rows, so the two never disagree.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from gpuwarden_common.limits import USAGE_SPAN_MS
from gpuwarden_common.times import DAY_MS
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.models import Period
from gpuwarden_sinks.history.scope import SPEND, SPEND_COLUMNS, Scope, length_of_step

HELD: Final = """sum(idle_ms) AS idle_ms, sum(observed_ms - free_ms) AS held_ms,
    sum((observed_ms - free_ms) * gpu_share) AS held_gpu_ms"""
HELD_COLUMNS: Final = ("idle_ms", "held_ms", "held_gpu_ms")
FREE: Final = "(holder_kind IS NULL)"
DAY_START: Final = f"from_ms // {DAY_MS} * {DAY_MS}"

_ALL_SPANS: Final = "(FROM spans UNION ALL BY NAME FROM old_spans)"
_KEYS: Final = (
    "cluster, model, holder_kind, holder_user, namespace, workload_kind, workload_name, team"
)


def day_start(at_ms: int) -> int:
    return at_ms - at_ms % DAY_MS


def unsummed_days(db: Connection, until_ms: int) -> list[int]:
    """Return the starts of the days that had ended by then and have no totals, latest first."""
    statement = f"""
        SELECT {DAY_START} FROM spans WHERE from_ms < ?
        EXCEPT SELECT from_ms FROM daily ORDER BY 1 DESC"""
    return [day_ms for (day_ms,) in db.execute(statement, [day_start(until_ms)]).fetchall()]


def sum_day(db: Connection, day_ms: int) -> None:
    db.execute(f"""
        INSERT INTO daily BY NAME SELECT {day_ms:d} AS from_ms, {_KEYS}, {SPEND}, {HELD} FROM usage
        WHERE usage.from_ms >= {day_ms:d} AND usage.from_ms < {day_ms + DAY_MS:d}
            AND NOT EXISTS (FROM daily WHERE daily.from_ms = {day_ms:d})
        GROUP BY {_KEYS}""")
    # Of a cluster's spans in five minutes, only these three decide how much time it covered.
    db.execute(f"""
        INSERT INTO daily_spans SELECT span.*, cluster FROM (
            SELECT unnest([min(span), arg_max(span, to_ms), arg_max(span, to_ms - from_ms)])
                AS span, cluster
            FROM (SELECT *, {{'from_ms': from_ms, 'to_ms': to_ms}} AS span FROM spans)
            WHERE from_ms >= {day_ms:d} AND from_ms < {day_ms + DAY_MS:d}
            GROUP BY cluster, from_ms // {USAGE_SPAN_MS}
        ) EXCEPT FROM daily_spans""")


def forget_days(db: Connection, changed_ms: Iterable[int]) -> None:
    """Delete the totals of the days in which the changed rows start."""
    for day_ms in set(map(day_start, changed_ms)):
        db.execute("DELETE FROM daily WHERE from_ms = ?", [day_ms])


def outlive_rows(db: Connection, until_ms: int) -> None:
    """Keep the totals of the days before then, and the times at which each cluster reported."""
    for day_ms in unsummed_days(db, until_ms):
        sum_day(db, day_ms)
    db.execute(f"""
        INSERT INTO old_spans
        SELECT min(from_ms), min(from_ms) + {length_of_step(USAGE_SPAN_MS)}, cluster FROM spans
        WHERE from_ms < {until_ms:d} GROUP BY cluster, from_ms // {USAGE_SPAN_MS}""")


def old_days(db: Connection) -> range:
    """Return the times for which only daily totals are left."""
    [(first_ms, last_ms)] = db.execute(
        "SELECT min(from_ms), max(from_ms) FROM old_spans"
    ).fetchall()
    return range(0) if first_ms is None else range(day_start(first_ms), day_start(last_ms) + DAY_MS)


def whole_days(old: range, from_ms: int, to_ms: int) -> tuple[int, int]:
    """Move each edge in an old day back to midnight. A period within one becomes that day."""
    from_ms, to_ms = (day_start(at_ms) if at_ms in old else at_ms for at_ms in (from_ms, to_ms))
    return from_ms, to_ms if to_ms > from_ms else from_ms + DAY_MS


def period(scope: Scope, old: range) -> Period:
    found = scope.period(_ALL_SPANS, spans(scope))
    found.whole_days = scope.from_ms in old or scope.to_ms in old
    return found


def spans(scope: Scope) -> str:
    """Return SQL for enough spans to tell when each cluster reported in the scope."""
    unsummed = (f"FROM spans WHERE {replace(gap, equal={}).where}" for gap in _gaps(scope))
    return f"({' UNION ALL BY NAME '.join(('FROM daily_spans', 'FROM old_spans', *unsummed))})"


def sums(scope: Scope, keys: str, where: str = "true", *, held: bool = False) -> str:
    """Return SQL for the keys and SPEND, from daily totals where they fit and else from rows.

    A key may come more than once. The rows are summed now, so that the SQL is cheap to run again.
    Run it in the transaction in which it was made.
    """
    whole = replace(scope, to_ms=day_start(scope.to_ms))
    columns = ", ".join((*SPEND_COLUMNS, *HELD_COLUMNS) if held else SPEND_COLUMNS)
    parts = [f"SELECT {keys}, {columns} FROM daily WHERE {whole.where} AND {where}"]
    for gap in _gaps(scope):
        gap.rows(f"""
            CREATE OR REPLACE TEMP TABLE "gap_{gap.from_ms:d}" AS
            SELECT {keys}, {f"{SPEND}, {HELD}" if held else SPEND} FROM usage
            WHERE {gap.where} AND {where} GROUP BY ALL""")
        parts.append(f'FROM "gap_{gap.from_ms:d}"')
    return " UNION ALL ".join(parts)


def _gaps(scope: Scope) -> list[Scope]:
    """Return the parts of the scope that no day's totals answer."""
    days = replace(scope, to_ms=day_start(scope.to_ms), equal={})
    found = days.rows(f"SELECT DISTINCT from_ms FROM daily WHERE {days.where} ORDER BY 1")
    starts = [scope.from_ms, *(row["from_ms"] + DAY_MS for row in found)]
    ends = [*(row["from_ms"] for row in found), scope.to_ms]
    return [replace(scope, from_ms=a, to_ms=b) for a, b in zip(starts, ends, strict=True) if a < b]
