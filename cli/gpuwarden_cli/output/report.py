"""The replay report as text: total waste first, then who caused it, then the detail."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from gpuwarden_cli.output.backtest import print_backtest
from gpuwarden_cli.output.incidents import print_incidents
from gpuwarden_cli.output.terminal import (
    ROWS_MAX,
    SEVERITY_STYLES,
    Cell,
    percent_cell,
    print_table,
    say,
    say_more,
    styled,
)
from gpuwarden_cli.output.waste import cause_name, causes_line, waste_cell
from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.text import cents, counted, dollars, duration, hours, minute, percent
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import Verdict
from gpuwarden_sinks.backtest.report_models import (
    DeviceRow,
    FindingRow,
    ReportData,
    SkippedRows,
    WasteRow,
)
from gpuwarden_sinks.backtest.result import BacktestResult

_FINDINGS_MAX: Final = 6
_DEVICES_MAX: Final = 18
_LOWER_BOUND: Final = (
    "Idle time is a lower bound: it counts only after a holder has been quiet for a whole window."
)
_VERDICT_WORDS: Final[dict[Verdict, str]] = {
    "busy": "busy",
    "idle": "idle",
    "stalled": "stalled",
    "warming": "held too briefly to judge",
    "unknown": "without enough readings",
    "free": "free",
}


def print_report(report: ReportData, backtest: BacktestResult | None) -> None:
    _print_summary(report)
    _print_waste(report)
    costliest = sorted(report.incidents, key=lambda row: -(row.cost_usd or 0))
    print_incidents("Incidents", costliest[:ROWS_MAX])
    say_more(len(costliest) - ROWS_MAX)
    _print_findings(report.findings)
    _print_devices(report)
    if backtest and (report.findings or report.totals.gpu_hours_by_verdict["busy"]):
        print_backtest(backtest, report.waste.owners_guessed)
    if notes := report_notes(report):
        say()
        say("Notes", "bold")
    for note in notes:
        say(f"- {note}")


def report_notes(report: ReportData) -> list[str]:
    notes = [_LOWER_BOUND] if report.totals.idle_gpu_hours else []
    return [*notes, *report.notes, *input_notes(report.skipped, report.dropped_values)]


def input_notes(skipped: Sequence[SkippedRows], dropped_values: dict[str, int]) -> list[str]:
    """Return a sentence for each kind of row or value that was left out."""
    notes = []
    for rows in skipped:
        lines = ", ".join(map(str, rows.lines)) + (", ..." if rows.count > len(rows.lines) else "")
        place = f" (line{'s' if rows.count > 1 else ''} {lines})" if rows.lines else ""
        notes.append(f"Skipped {counted(rows.count, 'row')} of {rows.file}{place}: {rows.reason}.")
    if dropped_values:
        fields = ", ".join(f"{count:,} of {key}" for key, count in dropped_values.items())
        notes.append(f"Dropped impossible values: {fields}.")
    return notes


def _print_summary(report: ReportData) -> None:
    totals = report.totals
    fleet = f"{counted(totals.gpus_seen, 'GPU')} on {counted(totals.nodes_seen, 'node')}"
    if not (report.span_seconds and report.started_at and report.ended_at):
        say(f"One moment of {fleet}. Telling idle from busy takes a longer recording.", "bold")
        return
    span = f"{duration(report.span_seconds * 1000)} of {fleet}"
    if not report.started_at.startswith("1970"):
        span += f", from {minute(report.started_at)} to {minute(report.ended_at)} UTC"
    say(f"{span}.")
    say()
    by_verdict = totals.gpu_hours_by_verdict
    if totals.waste_gpu_hours:
        share = percent(totals.waste_gpu_hours / max(totals.held_gpu_hours, totals.waste_gpu_hours))
        cost = "" if totals.waste_cost_usd is None else f", costing {cents(totals.waste_cost_usd)}"
        say(f"Waste: {hours(totals.waste_gpu_hours)} GPU-hours{cost}.", "bold")
        say(causes_line(totals.waste_by_cause))
        say(f"That is {share} of the {hours(totals.held_gpu_hours)} GPU-hours that were held.")
    elif by_verdict["busy"] or not totals.held_gpu_hours:
        say("No held GPU was wasted.", "bold")
    else:
        say("No GPU was held and observed for long enough to tell idle from busy.", "bold")
    spent = {words: by_verdict[key] for key, words in _VERDICT_WORDS.items()}
    if parts := [f"{hours(value)} {words}" for words, value in spent.items() if value]:
        cost = "" if totals.cost_usd is None else f" ({cents(totals.cost_usd)})"
        say(f"All GPU-hours{cost}: {', '.join(parts)}.")
    if totals.cost_usd is None and totals.waste_gpu_hours:
        say("For dollars, add --price USD_PER_GPU_HOUR or set prices.file.")
    elif totals.cost_usd is not None and totals.unpriced_gpu_hours:
        say(f"The dollars leave out {hours(totals.unpriced_gpu_hours)} GPU-hours with no price.")


def _print_waste(report: ReportData) -> None:
    waste, priced = report.waste, report.totals.cost_usd is not None
    _print_waste_table("workload", waste.by_workload, priced)
    if waste.owners_guessed and report.totals.waste_gpu_hours:
        say("* No owners are recorded, so pods whose names differ only in a suffix are grouped.")
    groups = {"namespace": waste.by_namespace, "team": waste.by_team, "model": waste.by_model}
    for title, rows in groups.items():
        if len(rows) > 1:
            _print_waste_table(title, rows, priced)


def _print_waste_table(title: str, rows: list[WasteRow], priced: bool) -> None:
    rows = [row for row in rows if row.waste_gpu_hours]
    if not rows:
        return
    found = [c for c in WASTE_CAUSES if any(row.waste_by_cause[c].gpu_hours for row in rows)]
    causes = found if len(found) > 1 else []
    columns = [title.title(), ">GPU-h", *[">Cost"] * priced]
    columns += [f">{cause_name(cause).capitalize()}" for cause in causes]
    print_table(
        f"Waste by {title}" + ("" if causes else f" (all {cause_name(found[0])})"),
        [*columns, ">Of held", ">Activity", ">Idle at end"],
        (
            [
                row.name or "(none)",
                hours(row.waste_gpu_hours),
                *[cents(row.waste_cost_usd)] * priced,
                *(waste_cell(row.waste_by_cause[cause]) for cause in causes),
                percent(row.waste_gpu_hours / max(row.held_gpu_hours, row.waste_gpu_hours)),
                percent_cell(row.activity_ratio),
                counted(row.idle_devices_at_end, "GPU") if row.idle_devices_at_end else None,
            ]
            for row in rows[:ROWS_MAX]
        ),
    )
    say_more(len(rows) - ROWS_MAX)


def _print_findings(findings: list[FindingRow]) -> None:
    if not findings:
        return
    kinds = Counter(finding.kind for finding in findings).most_common()
    say()
    say(f"Findings: {', '.join(f'{count:,} {kind}' for kind, count in kinds)}", "bold")
    shown = findings if len(findings) <= _FINDINGS_MAX else _most_important(findings)
    for finding in shown:
        end = f"to {minute(finding.resolved_at)}" if finding.resolved_at else "and still open"
        heading = f"{finding.severity} {finding.kind}, from {minute(finding.opened_at)} {end}"
        say(heading, SEVERITY_STYLES[finding.severity])
        say(f"  {finding.summary}")
    say_more(len(findings) - len(shown))


def _most_important(findings: list[FindingRow]) -> list[FindingRow]:
    """Return the worst and latest, with each kind's first before any kind's second."""
    ranked = sorted(
        (f for f in findings if f.kind not in ("idle", "memory_held")),  # The tables sum those.
        key=lambda f: (SEVERITY_RANK[f.severity], f.resolved_at is None, f.opened_at),
        reverse=True,
    )
    turns: Counter[str] = Counter()
    subjects, queue = set(), []
    for place, finding in enumerate(ranked):
        named = finding.holder and finding.holder.kind != "unknown"
        subject = finding.kind, repr(finding.holder if named else (finding.node, finding.uuid))
        if subject not in subjects:
            subjects.add(subject)
            turns[finding.kind] += 1
            queue.append((0 if finding.severity == "critical" else turns[finding.kind], place))
    return [ranked[place] for place in sorted(p for _, p in sorted(queue)[:_FINDINGS_MAX])]


def _print_devices(report: ReportData) -> None:
    totals, devices = report.totals, report.devices
    title = f"At the end: {counted(totals.devices, 'device')}, {totals.allocated:,} held"
    title += f", {totals.idle:,} idle"
    if totals.waste_cost_usd_per_hour:
        title += f", wasting {dollars(totals.waste_cost_usd_per_hour)} an hour"
    if len(devices) > _DEVICES_MAX:
        devices = [d for d in devices if d.health != "OK" or d.verdict == "stalled"]
        devices.sort(key=lambda device: device.health == "OK")
    if not devices:
        say()
        say(title, "bold")
        return
    columns = ("Node", "GPU", "Model", "Holder", "Verdict", ">Activity", "Class", "Health")
    rows = [_device_cells(device) for device in devices[:_DEVICES_MAX]]
    used = [place for place in range(len(columns)) if any(row[place] for row in rows)]
    if totals.nodes_seen == 1:
        used.remove(0)
        title = title.replace("At the end", f"At the end, on {devices[0].node}")
    print_table(title, [columns[p] for p in used], ([row[p] for p in used] for row in rows))
    say_more(totals.devices - len(rows))


def _device_cells(device: DeviceRow) -> list[Cell]:
    gpu = device.uuid[:12] if device.index is None else str(device.index)
    holders = [f"{holder.namespace}/{holder.name}".removeprefix("/") for holder in device.holders]
    return [
        device.node,
        gpu if device.instance is None else f"{gpu}/{device.instance}",
        " ".join(filter(None, [(device.model or "").removeprefix("NVIDIA "), device.profile]))
        or None,
        ", ".join(holders[:2]) + (f" +{len(holders) - 2}" if holders[2:] else "") or None,
        styled(device.verdict, "yellow" if device.verdict in ("idle", "stalled") else ""),
        percent_cell(device.activity_ratio),
        device.workload_class,
        styled(device.health, "" if device.health == "OK" else "bold red"),
    ]
