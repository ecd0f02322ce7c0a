"""`gpuwarden cost`."""

from typing import Annotated

from typer import Option

from gpuwarden_cli.client.history import HistoryClient, hours_of, until_ms
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.history import JSON_ROWS, Until, length, say_empty, utc_minute
from gpuwarden_cli.output.terminal import Cell, print_json, print_table, say, styled
from gpuwarden_cli.output.waste import cause_name, causes_line, waste_cell
from gpuwarden_common.text import cents, counted, duration, hours
from gpuwarden_common.waste import HARDWARE, WASTE_CAUSES
from gpuwarden_sinks.history.models import CostReport, CostRow, Costs, Period
from gpuwarden_sinks.history.requests import CostBy, CostRequest

_ROWS = 25
_CAUSES = {cause_name(cause).capitalize(): cause for cause in WASTE_CAUSES}


def command(
    by: Annotated[
        CostBy, Option("--by", metavar="WHAT", help="Sum by namespace, team, workload or model.")
    ] = "namespace",
    days: Annotated[float, Option("--days", metavar="N", help="Length of each period.")] = 7,
    until: Until = None,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show spend, waste and verified savings, compared with the previous period."""
    request = CostRequest(
        by=by,
        hours=hours_of(days, "--days"),
        until_ms=until_ms(until),
        limit=JSON_ROWS if as_json else _ROWS,
    )
    history = HistoryClient(load_settings(config), server)
    report = history.query(request, CostReport)
    if as_json:
        print_json(report)
        return
    history.print_caveats()
    if report.total is None and report.previous_total is None:
        say_empty(report.period, "--days")
    else:
        _print_report(report)


def _print_report(report: CostReport) -> None:
    compared = report.previous_total is not None
    _print_period(f"{length(report.period)} to", report.period, report.total)
    if compared:
        _print_period("The period before, to", report.previous_period, report.previous_total)
    else:
        say(f"There is no history of the {length(report.period)} before to compare with.", "dim")
    totals = [costs for costs in (report.total, report.previous_total) if costs]
    causes = report.total.waste_by_cause if report.total else {}
    found = [name for name, cause in _CAUSES.items() if causes and causes[cause].gpu_hours]
    names = ["Waste", *found, "Spend", "GPU-h", "Wasted h"]
    names += ["Unpriced h"] * any(costs.unpriced_gpu_hours for costs in totals)
    names += ["Saved"] * any(costs.released_gpu_hours is not None for costs in totals)
    earlier = [name for name in names if compared and name in ("Spend", "Waste", "Saved")]
    columns = [(name, old) for name in names for old in (False, True)[: 1 + (name in earlier)]]

    def cells(name: Cell, current: Costs | None, previous: Costs | None) -> list[Cell]:
        values = (_cell(column, previous if old else current) for column, old in columns)
        shown = zip(values, columns, strict=True)
        return [name, *(styled(text, "dim") if text and old else text for text, (_, old) in shown)]

    clusters = len({row.cluster for row in report.rows if row.cluster}) > 1
    rows = [cells(_name(row, clusters), row.current, row.previous) for row in report.rows]
    print_table(
        f"By {report.by}, most waste first",
        [report.by.capitalize(), *(">before" if old else f">{name}" for name, old in columns)],
        [*rows, cells(styled("Total", "bold"), report.total, report.previous_total)],
    )
    say()
    if report.omitted:
        more = counted(report.omitted, f"more {report.by}")
        say(f"The total includes {more}: see --json, or `gpuwarden export`.")
    say("Waste is the cost of GPUs that were held and did no work.", "dim")
    if causes and causes[HARDWARE].gpu_hours:
        say("Hardware is the part that faults caused, which is not the holder's doing.", "dim")
    if "Unpriced h" in names:
        say("The dollar figures leave out unpriced hours. Set prices.file to include them.", "dim")


def _print_period(label: str, period: Period, total: Costs | None) -> None:
    say(f"{label} {utc_minute(period.to_ms)} UTC: {_summary(total)}.", "bold")
    if total and total.waste_gpu_hours:
        say(f"  {causes_line(total.waste_by_cause)}")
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
    if row.free or not row.name:
        return styled("(free GPUs)" if row.free else "(none)", "dim")
    return f"{row.name} in {row.cluster}" if with_cluster else row.name


def _cell(column: str, costs: Costs | None) -> str | None:
    if costs is None:
        return None
    if column == "Saved":
        return None if costs.released_gpu_hours is None else cents(costs.saved_usd)
    if not (costs.gpu_hours or costs.waste_gpu_hours):
        return None
    if column in _CAUSES:
        return waste_cell(costs.waste_by_cause[_CAUSES[column]])
    return {
        "Spend": cents(costs.cost_usd),
        "Waste": cents(costs.waste_cost_usd),
        "Wasted h": hours(costs.waste_gpu_hours),
        "GPU-h": hours(costs.gpu_hours),
        "Unpriced h": hours(costs.unpriced_gpu_hours),
    }[column]
