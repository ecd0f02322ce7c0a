"""The table of incidents, for `status`, `replay`, `demo` and `incidents`."""

from collections.abc import Sequence

from gpuwarden_cli.output.terminal import print_table
from gpuwarden_common.text import cents, dollars, minute
from gpuwarden_sinks.fleet.incident_index import STRAGGLER
from gpuwarden_sinks.incidents.models import IncidentRow

_COLUMNS = ("Opened (UTC)", "Node", "Cause", "State", "Workloads", ">GPUs", ">Per hour", ">Lost")


def print_incidents(title: str, rows: Sequence[IncidentRow]) -> None:
    if rows:
        print_table(title, _COLUMNS, map(_cells, rows))


def _cells(row: IncidentRow) -> tuple[str | None, ...]:
    loss = f"{row.gpus:,.10g}", dollars(row.cost_usd_per_hour), cents(row.cost_usd)
    more = f" and {len(row.workloads) - 1} more" if len(row.workloads) > 1 else ""
    return (
        minute(row.opened_at),
        row.node,
        row.cause + (f", repeat {row.repeats}" if row.repeats else ""),
        "resolved" if row.resolved_at else "open",
        row.workloads[0].lstrip("/") + more if row.workloads else None,
        *((None,) * len(loss) if row.cause == STRAGGLER else loss),
    )
