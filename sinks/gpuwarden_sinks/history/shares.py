"""Divides money among the rows of a bill, so that none is lost or added.

Each share is rounded down, and then those with the largest remainders up, to reach the total.
"""

from collections.abc import Sequence
from typing import Final

from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_sinks.history.database import Connection

_CENT: Final = 10_000_000
_CAUSES: Final = tuple(f"waste_{cause}_nano_usd" for cause in WASTE_CAUSES)


def spread(db: Connection) -> None:
    """In `parts`, move the cost of free GPUs to the others, by the GPU time that each held."""
    db.execute("""
        WITH weights AS (
            SELECT rowid AS id, key, cluster, current, (gpu_ms * 1000)::HUGEINT AS weight, cost,
                sum(weight) OVER (PARTITION BY cluster, current) AS whole
            FROM parts JOIN (SELECT cluster, current, sum(nano_usd) AS cost FROM parts WHERE free
                GROUP BY ALL) USING (cluster, current)
            WHERE NOT free AND cost != 0 QUALIFY whole > 0
        ), shares AS (
            SELECT id, cost * weight // whole + (
                row_number() OVER (bill ORDER BY cost * weight % whole DESC, key)
                <= cost - sum(cost * weight // whole) OVER bill)::INT AS share
            FROM weights WINDOW bill AS (PARTITION BY cluster, current)
        )
        UPDATE parts SET nano_usd = coalesce(nano_usd, 0) + share, spread_nano_usd = share
        FROM shares WHERE parts.rowid = id;
        UPDATE parts SET nano_usd = 0 WHERE free AND (cluster, current) IN (
            SELECT (cluster, current) FROM parts WHERE spread_nano_usd IS NOT NULL)""")


def round_to_cents(db: Connection, prefix: str) -> None:
    """In `lines`, make each column add up to its rounded total, and the causes to the waste."""
    for names in (_CAUSES, ["nano_usd"], ["spread_nano_usd"], ["saved_nano_usd"]):
        columns = [prefix + name for name in names]
        added = ", ".join(f"coalesce(sum({column}), 0)" for column in columns)
        [sums] = db.execute(f"SELECT {added} FROM lines").fetchall()
        for column, nano_usd, total in zip(columns, sums, _cents(sums), strict=True):
            if nano_usd:
                # Time that cost 0 would read as unpriced.
                db.execute(f"""
                    UPDATE lines SET {column} = greatest(1, cents * {_CENT}) FROM (
                        SELECT rowid AS id, {column} // {_CENT} + (
                            row_number() OVER (ORDER BY {column} % {_CENT} DESC, rowid)
                            <= {total:d} - sum({column} // {_CENT}) OVER ())::INT AS cents
                        FROM lines WHERE {column} > 0
                    ) WHERE lines.rowid = id""")


def _cents(amounts: Sequence[int]) -> list[int]:
    cents = [amount // _CENT for amount in amounts]
    largest = sorted(range(len(amounts)), key=lambda n: -(amounts[n] % _CENT))
    for n in largest[: (sum(amounts) + _CENT // 2) // _CENT - sum(cents)]:
        cents[n] += 1
    return cents
