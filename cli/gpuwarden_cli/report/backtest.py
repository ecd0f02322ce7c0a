"""The backtest in the report: what would have paged, and what would have been reclaimed."""

from typing import Any

import msgspec

from gpuwarden_cli.report.words import ROWS_MAX, hours, minute, say_more
from gpuwarden_cli.terminal import SEVERITY_STYLES, print_table, say, styled
from gpuwarden_schemas._internal.findings import SEVERITY_RANK
from gpuwarden_schemas._internal.text import counted, dollars, duration, rfc3339, workload_label
from gpuwarden_sinks.backtest.result import BacktestResult, WouldReclaim

_PAGES_MAX = 5


def with_readable_times(result: BacktestResult) -> Any:
    """Return the result as JSON values, with times as in the rest of the report."""
    return _readable(msgspec.to_builtins(result))


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    readable = {}
    for key, item in value.items():
        if key.endswith("at_ms"):
            readable[key.removesuffix("_ms")] = None if item is None else rfc3339(item)
        else:
            readable[key] = _readable(item)
    return readable


def print_backtest(result: BacktestResult) -> None:
    totals = result.totals
    say()
    say("Had gpuwarden been running with these settings", "bold")
    if not (totals.pages or totals.announced or result.spared):
        say("Nobody would have been paged, and nothing reclaimed.")
        return
    _print_pages(result)
    say()
    if totals.reclaims:
        _print_reclaims(result)
    else:
        warned = f", after {counted(totals.announced, 'warning')}" if totals.announced else ""
        say(f"Even in enforce mode, nothing would have been reclaimed{warned}.")
    named = [spared for spared in result.spared if spared.workload.kind != "Unknown"]
    for spared in named[:_PAGES_MAX]:
        say(f"Left alone: {workload_label(spared.workload)}. {spared.reason}")
    say_more(len(named) - _PAGES_MAX)


def _print_pages(result: BacktestResult) -> None:
    say(f"{counted(result.totals.pages, 'page')} would have gone out.")
    worst = sorted(result.pages, key=lambda page: (SEVERITY_RANK[page.severity], page.at_ms))
    for page in sorted(worst[-_PAGES_MAX:], key=lambda page: page.at_ms):
        say(f"  {minute(rfc3339(page.at_ms))} {page.summary}", SEVERITY_STYLES[page.severity])
    say_more(result.totals.pages - _PAGES_MAX)


def _print_reclaims(result: BacktestResult) -> None:
    totals = result.totals
    worth = "" if totals.cost_usd is None else f" worth {dollars(totals.cost_usd)}"
    say(
        f"In enforce mode, with every workload opted in ({totals.opted_in:,} had): "
        f"{counted(totals.reclaims, 'reclaim')}, freeing {hours(totals.gpu_hours)} GPU-hours{worth}."
    )
    if totals.regrets:
        regrets = counted(totals.regrets, "regret")
        say(f"{regrets}: it would have stopped what later went on to work.", "yellow")
    else:
        say("No regrets: none of them worked again.")
    if totals.breaker_trips:
        say(f"The breaker would have tripped {counted(totals.breaker_trips, 'time')}.")
    ranked = sorted(result.reclaims, key=lambda r: (r.worked_at_ms is None, -r.gpu_hours))
    priced = totals.cost_usd is not None
    print_table(
        "Would have been reclaimed",
        ["Workload", "At", ">GPUs", ">GPU-h", *[">Worth"] * priced, "Worked again"],
        (
            [
                workload_label(reclaim.workload),
                minute(rfc3339(reclaim.reclaimed_at_ms))[5:],
                f"{reclaim.gpus:.3g}",
                hours(reclaim.gpu_hours),
                *[dollars(reclaim.cost_usd)] * priced,
                styled(_regret(reclaim), "yellow"),
            ]
            for reclaim in ranked[:ROWS_MAX]
        ),
    )
    say_more(totals.reclaims - ROWS_MAX)


def _regret(reclaim: WouldReclaim) -> str:
    if reclaim.worked_at_ms is None:
        return ""
    return f"{duration(reclaim.worked_at_ms - reclaim.reclaimed_at_ms)} later"
