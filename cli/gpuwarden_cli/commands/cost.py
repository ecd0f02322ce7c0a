"""`gpuwarden cost`."""

import re
from typing import Annotated

from typer import Option

from gpuwarden_cli.client.history import HistoryClient, hours_of, until_ms
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.history import JSON_ROWS, Until, length, say_empty, utc_minute
from gpuwarden_cli.output.terminal import Cell, print_json, print_table, say, styled
from gpuwarden_cli.output.waste import cause_name, causes_line, waste_cell
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import cents, counted, duration, hours
from gpuwarden_common.waste import HARDWARE, WASTE_CAUSES
from gpuwarden_sinks.history.models import CostReport, CostRow, Costs, Period
from gpuwarden_sinks.history.requests import MONTH_PATTERN, CostBy, CostRequest

_ROWS = 25
_CAUSES = {cause_name(cause).capitalize(): cause for cause in WASTE_CAUSES}


def command(
    by: Annotated[
        CostBy,
        Option(
            "--by", metavar="WHAT", help="Sum by namespace, team, user, workload, model or cluster."
        ),
    ] = "namespace",
    days: Annotated[
        float | None, Option("--days", metavar="N", help="Length of each period. Default: 7.")
    ] = None,
    until: Until = None,
    month: Annotated[
        str | None, Option("--month", metavar="YYYY-MM", help="A calendar month, in UTC.")
    ] = None,
    cluster: Annotated[
        str | None, Option("--cluster", metavar="NAME", help="Only this cluster.")
    ] = None,
    team: Annotated[str | None, Option("--team", metavar="NAME", help="Only this team.")] = None,
    spread_free: Annotated[
        bool, Option("--spread-free", help="Share out the cost of free GPUs by GPU-hours held.")
    ] = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print the table as CSV, with every row.")
    ] = False,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show spend, waste and verified savings, compared with the previous period."""
    if month is not None and not re.fullmatch(MONTH_PATTERN, month):
        raise UserError(f"--month {month} is not a month. Give one such as 2026-03.")
    if month is not None and (days is not None or until is not None):
        raise UserError("--month is a whole period. Leave out --days and --until.")
    if as_csv and as_json:
        raise UserError("Give either --csv or --json.")
    request = CostRequest(
        by=by,
        hours=hours_of(7 if days is None else days, "--days"),
        until_ms=until_ms(until),
        month=month,
        cluster=cluster,
        team=team,
        spread_free=spread_free,
        per_cluster=not as_json,
        cents=not as_json,
        limit=JSON_ROWS if as_json else _ROWS,
        format="csv" if as_csv else "json",
    )
    history = HistoryClient(load_settings(config), server)
    if as_csv:
        history.print_csv(request)
        return
    report = history.query(request, CostReport)
    if as_json:
        print_json(report)
        return
    history.print_caveats()
    if report.total or report.previous_total:
        _print_periods(report, month)
        _print_rows(report)
    elif cluster is not None and report.period.newest_ms is None:
        say(f"History has no cluster called {cluster}. `--by cluster` shows the names it has.")
    elif team is not None and report.period.covered_ms:
        say(f"No team called {team} held a GPU in that period. `--by team` shows those that did.")
    else:
        say_empty(report.period, "--month" if month else "--days")


def _print_periods(report: CostReport, month: str | None) -> None:
    label = f"The month {month}, to" if month else f"{length(report.period)} to"
    _print_period(label, report.period, report.total)
    if report.previous_total is None:
        earlier = "month" if month else length(report.period)
        say(f"There is no history of the {earlier} before to compare with.", "dim")
    else:
        label = f"The {'month' if month else 'period'} before, to"
        _print_period(label, report.previous_period, report.previous_total)


def _print_rows(report: CostReport) -> None:
    names = _column_names(report)
    columns = []
    for name in names:
        columns.append((name, False))
        if report.previous_total is not None and name in ("Spend", "Waste", "Saved"):
            columns.append((name, True))

    def cells(name: Cell, current: Costs | None, previous: Costs | None) -> list[Cell]:
        row = [name]
        for column, old in columns:
            text = _cell(column, previous if old else current)
            row.append(styled(text, "dim") if text and old else text)
        return row

    clusters = (
        report.by != "cluster" and len({row.cluster for row in report.rows if row.cluster}) > 1
    )
    rows = [cells(_name(row, clusters), row.current, row.previous) for row in report.rows]
    if rest := report.rest:
        more = styled(f"({counted(report.omitted, f'more {report.by}')})", "dim")
        rows.append(cells(more, rest.current, rest.previous))
    print_table(
        f"By {report.by}, most waste first",
        [report.by.capitalize(), *(">before" if old else f">{name}" for name, old in columns)],
        [*rows, cells(styled("Total", "bold"), report.total, report.previous_total)],
    )
    say()
    if report.omitted:
        say("--csv gives every row.")
    if "Free share" in names:
        say("Free share is the part of the spend that pays for its cluster's free GPUs.", "dim")
    say("Waste is the cost of GPUs that were held and did no work.", "dim")
    if "Hardware" in names:
        say("Hardware is the part that faults caused, which is not the holder's doing.", "dim")
    if "Unpriced h" in names:
        say("The dollar figures leave out unpriced hours. Set prices.file to include them.", "dim")


def _column_names(report: CostReport) -> list[str]:
    """Leave out the columns that would be empty."""
    totals = [costs for costs in (report.total, report.previous_total) if costs]
    causes = report.total.waste_by_cause if report.total else {}
    found = [name for name, cause in _CAUSES.items() if causes and causes[cause].gpu_hours]
    optional = {
        "Free share": report.total and report.total.spread_usd is not None,
        "Hardware h": "Hardware" in found,
        "Unpriced h": any(costs.unpriced_gpu_hours for costs in totals),
        "Saved": any(costs.released_gpu_hours is not None for costs in totals),
    }
    figures = ("Spend", "Free share", "GPU-h", "Wasted h", "Hardware h", "Unpriced h", "Saved")
    return ["Waste", *found, *(name for name in figures if optional.get(name, True))]


def _print_period(label: str, period: Period, total: Costs | None) -> None:
    say(f"{label} {utc_minute(period.to_ms)} UTC: {_summary(total)}.", "bold")
    if total and total.waste_gpu_hours:
        say(f"  {causes_line(total.waste_by_cause)}")
    if period.whole_days:
        start = utc_minute(period.from_ms)
        say(f"  It starts at {start}. History this old is kept in whole UTC days.", "yellow")
    if period.partial and period.covered_ms:
        say(f"  History covers only {duration(period.covered_ms)} of it.", "yellow")


def _summary(total: Costs | None) -> str:
    if total is None:
        return "no history"
    wasted = f"{hours(total.waste_gpu_hours)} GPU-hours wasted"
    if not (total.gpu_hours or total.waste_gpu_hours):
        text = "no history"
    elif total.cost_usd is None:
        text = f"{wasted} of {hours(total.gpu_hours)}, all unpriced"
    elif total.waste_cost_usd is None:
        text = f"{wasted} with no price, and {cents(total.cost_usd)} spent"
    else:
        text = f"{cents(total.waste_cost_usd)} wasted of {cents(total.cost_usd)} spent"
    if total.released_gpu_hours is not None:
        text += f"; reclaims released {hours(total.released_gpu_hours)} GPU-hours"
        if total.saved_usd is not None:
            text += f" and saved {cents(total.saved_usd)}"
    return text


def _name(row: CostRow, with_cluster: bool) -> Cell:
    name = "(free GPUs)" if row.free else row.name or "(none)"
    text = f"{name} in {row.cluster}" if with_cluster else name
    return styled(text, "dim") if row.free or not row.name else text


def _cell(column: str, costs: Costs | None) -> str | None:
    if costs is None:
        return None
    if column == "Saved":
        return None if costs.released_gpu_hours is None else cents(costs.saved_usd)
    if not (costs.gpu_hours or costs.waste_gpu_hours):
        return None
    if column == "Free share":
        return None if costs.spread_usd is None else cents(costs.spread_usd)
    if column in _CAUSES:
        return waste_cell(costs.waste_by_cause[_CAUSES[column]])
    return {
        "Spend": cents(costs.cost_usd),
        "Waste": cents(costs.waste_cost_usd),
        "Wasted h": hours(costs.waste_gpu_hours),
        "Hardware h": hours(costs.waste_by_cause[HARDWARE].gpu_hours),
        "GPU-h": hours(costs.gpu_hours),
        "Unpriced h": hours(costs.unpriced_gpu_hours),
    }[column]
