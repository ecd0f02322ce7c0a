"""Divides money among the rows of a bill, so that none is lost or added."""

from collections.abc import Sequence
from typing import Final

from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_sinks.history.scope import Row

_CENT: Final = 10_000_000
_CAUSES: Final = tuple(f"waste_{cause}_nano_usd" for cause in WASTE_CAUSES)


def spread(free: Row, users: Sequence[Row]) -> None:
    """Move the cost of free GPUs to the others, by the GPU time that each held."""
    weights = [round(row["gpu_ms"] * 1000) for row in users]
    if not (cost := free["nano_usd"]) or not sum(weights):
        return
    shares = _whole_units([cost * weight for weight in weights], sum(weights), cost)
    for row, share in zip(users, shares, strict=True):
        row["nano_usd"] = (row["nano_usd"] or 0) + share
        row["spread_nano_usd"] = share
    free["nano_usd"] = 0


def round_to_cents(rows: Sequence[Row]) -> None:
    """Round so that each column adds up to its rounded total, and the causes to the waste."""
    for columns in (_CAUSES, ["nano_usd"], ["spread_nano_usd"], ["saved_nano_usd"]):
        sums = [sum(row.get(column) or 0 for row in rows) for column in columns]
        totals = _whole_units(sums, _CENT, (sum(sums) + _CENT // 2) // _CENT)
        for column, total in zip(columns, totals, strict=True):
            priced = [row for row in rows if row.get(column)]
            shares = _whole_units([row[column] for row in priced], _CENT, total)
            for row, cents in zip(priced, shares, strict=True):
                row[column] = cents * _CENT or 1  # Time that cost 0 would read as unpriced.


def _whole_units(amounts: Sequence[int], unit: int, total: int) -> list[int]:
    """Round down, and then round up those with the largest remainders to reach the total."""
    units = [amount // unit for amount in amounts]
    largest = sorted(range(len(amounts)), key=lambda n: -(amounts[n] % unit))
    for n in largest[: total - sum(units)]:
        units[n] += 1
    return units
