"""The table of `gpuwarden cost` as CSV, for both the command and the route."""

import csv
import re
from pathlib import Path
from typing import Final

from gpuwarden_common.text import printable, rfc3339
from gpuwarden_common.times import HOUR_MS
from gpuwarden_common.waste import HARDWARE, WASTE_CAUSES
from gpuwarden_sinks.history.export import FORMULA
from gpuwarden_sinks.history.models import CostReport, CostRow, Costs

_COMPARED: Final = ("waste_usd", "cost_usd", "saved_usd")


def write_cost_csv(report: CostReport, target: Path) -> int:
    """Write the file, and return its number of rows. The last is the total, with no cluster."""
    period = report.period
    times = {
        "from_at": rfc3339(period.from_ms),
        "to_at": rfc3339(period.to_ms),
        "covered_hours": round(period.covered_ms / HOUR_MS, 2),
    }
    total = CostRow("Total", False, None, None, report.total, report.previous_total)
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for n, row in enumerate((*report.rows, total)):
            before = _figures(row.previous)
            cells = {
                report.by: _text("(free GPUs)" if row.free else row.name or "(none)"),
                **({} if report.by == "cluster" else {"cluster": _text(row.cluster or "")}),
                **_figures(row.current),
                **{f"previous_{name}": before[name] for name in _COMPARED},
                **times,
            }
            writer.writerows([cells.values()] if n else [cells.keys(), cells.values()])
    return len(report.rows) + 1


def _figures(costs: Costs | None) -> dict[str, str]:
    """A figure that is unknown is an empty cell."""
    dollars = {
        "waste_usd": costs and costs.waste_cost_usd,
        **{f"waste_{c}_usd": costs and costs.waste_by_cause[c].cost_usd for c in WASTE_CAUSES},
        "cost_usd": costs and costs.cost_usd,
        "spread_usd": costs and costs.spread_usd,
        "saved_usd": costs and costs.saved_usd,
    }
    hours = {
        "gpu_hours": costs and costs.gpu_hours,
        "waste_gpu_hours": costs and costs.waste_gpu_hours,
        "hardware_gpu_hours": costs and costs.waste_by_cause[HARDWARE].gpu_hours,
        "unpriced_gpu_hours": costs and costs.unpriced_gpu_hours,
    }
    return {
        name: "" if value is None else f"{value:.{decimals}f}"
        for figures, decimals in ((dollars, 2), (hours, 6))
        for name, value in figures.items()
    }


def _text(name: str) -> str:
    return printable(f"'{name}" if re.match(FORMULA, name) else name)
