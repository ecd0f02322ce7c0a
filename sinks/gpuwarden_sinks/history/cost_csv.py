"""The table of `gpuwarden cost` as CSV, for both the command and the route."""

import csv
import re
from pathlib import Path
from typing import Final

from gpuwarden_common.text import printable, rfc3339
from gpuwarden_common.times import HOUR_MS
from gpuwarden_common.waste import HARDWARE, WASTE_CAUSES
from gpuwarden_sinks.history.cost import name_of
from gpuwarden_sinks.history.cost_table import TOTALS
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.export import FORMULA
from gpuwarden_sinks.history.models import Period
from gpuwarden_sinks.history.requests import CostBy

_COMPARED: Final = ("waste_usd", "cost_usd", "saved_usd")


def write_cost_csv(db: Connection, by: CostBy, period: Period, target: Path) -> int:
    """Write `lines`, and return the number of rows. The last is the total, with no cluster."""
    before = _figures("previous_")
    figures = _figures("") | {f"previous_{name}": before[name] for name in _COMPARED}
    times = [rfc3339(period.from_ms), rfc3339(period.to_ms), round(period.covered_ms / HOUR_MS, 2)]
    # One text for all of a row's figures spares Python most of its work.
    cells = "concat_ws(',', " + ", ".join(f"coalesce({sql}, '')" for sql in figures.values()) + ")"
    rows, end, place = 0, ",".join(map(str, times)), [] if by == "cluster" else ["cluster"]
    with target.open("w", encoding="utf-8", newline="") as file:
        names = csv.writer(file, lineterminator=",")
        file.write(",".join((by, *place, *figures, "from_at", "to_at", "covered_hours\n")))
        for source in ("lines", f"(SELECT []::TEXT[] AS key, {TOTALS} FROM lines)"):
            for key, text in iter(db.execute(f"SELECT key, {cells} FROM {source}").fetchone, None):
                name = name_of(by, key) if len(key) > 1 else "(free GPUs)" if key else "Total"
                cluster = [_text(key[0] if key else "")] if place else []
                names.writerow([_text(name or "(none)"), *cluster])
                file.write(f"{text},{end}\n")
                rows += 1
    return rows


def _figures(prefix: str) -> dict[str, str]:
    """Return SQL for each figure of a period. It is NULL where `scope.spend` gives None."""

    def added(unit: str, *causes: str) -> str:
        return " + ".join(f"coalesce({prefix}waste_{cause}_{unit}, 0)" for cause in causes)

    def waste(*causes: str) -> str:
        cost, hours = added("nano_usd", *causes), f"round(({added('gpu_ms', *causes)}) / 3.6e6, 6)"
        return f"if(if({hours} > 0, {cost} > 0, {prefix}nano_usd IS NOT NULL), {cost}, NULL)"

    dollars = {
        "waste_usd": waste(*WASTE_CAUSES),
        **{f"waste_{cause}_usd": waste(cause) for cause in WASTE_CAUSES},
        "cost_usd": f"{prefix}nano_usd",
        "spread_usd": f"{prefix}spread_nano_usd",
        "saved_usd": f"{prefix}saved_nano_usd",
    }
    hours = {
        "gpu_hours": f"coalesce({prefix}gpu_ms, 0)",
        "waste_gpu_hours": added("gpu_ms", *WASTE_CAUSES),
        "hardware_gpu_hours": added("gpu_ms", HARDWARE),
        "unpriced_gpu_hours": f"coalesce({prefix}unpriced_gpu_ms, 0)",
    }
    return {
        name: f"if({prefix}present, (({sql}) / {unit})::DECIMAL(18, {decimals})::TEXT, NULL)"
        for figures, unit, decimals in ((dollars, 10**9, 2), (hours, HOUR_MS, 6))
        for name, sql in figures.items()
    }


def _text(name: str) -> str:
    return printable(f"'{name}" if re.match(FORMULA, name) else name)
