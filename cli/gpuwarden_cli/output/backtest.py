"""The backtest in the report: what would have paged, and what would have been reclaimed."""

from collections import defaultdict
from typing import Any

import msgspec

from gpuwarden_cli.output.terminal import (
    ROWS_MAX,
    SEVERITY_STYLES,
    Cell,
    print_table,
    say,
    say_more,
    styled,
)
from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.text import cents, counted, duration, hours, minute, rfc3339, workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.backtest.result import BacktestResult
from gpuwarden_sinks.backtest.waste import name_stem
from gpuwarden_sinks.reclaim.models import WouldReclaim

_PAGES_MAX = 3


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


def print_backtest(result: BacktestResult, owners_guessed: bool) -> None:
    totals = result.totals
    say()
    say("Had gpuwarden been running with these settings", "bold")
    if not (totals.pages or totals.announced):
        say("Nobody would have been paged, and nothing reclaimed.")
        return
    _print_pages(result, owners_guessed)
    if totals.reclaims:
        _print_reclaims(result, owners_guessed)
    else:
        warned = f", after {counted(totals.announced, 'warning')}" if totals.announced else ""
        say(f"Even in enforce mode, nothing would have been reclaimed{warned}.")


def _print_pages(result: BacktestResult, owners_guessed: bool) -> None:
    count = result.totals.pages
    fewer = (
        " Live alerting sends only one for all pods of a workload."
        if owners_guessed and count > 1
        else ""
    )
    say(f"{counted(count, 'page')} would have gone out.{fewer}")
    worst = sorted(result.pages, key=lambda page: (SEVERITY_RANK[page.severity], page.at_ms))
    for page in sorted(worst[-_PAGES_MAX:], key=lambda page: page.at_ms):
        say(f"  {minute(rfc3339(page.at_ms))} {page.summary}", SEVERITY_STYLES[page.severity])
    say_more(count - _PAGES_MAX)


def _print_reclaims(result: BacktestResult, owners_guessed: bool) -> None:
    totals, priced = result.totals, result.totals.cost_usd is not None
    worth = f" worth {cents(totals.cost_usd)}" if priced else ""
    if priced and totals.unpriced_gpu_hours:
        worth += f", not counting {hours(totals.unpriced_gpu_hours)} unpriced"
    say()
    say(
        f"In enforce mode, with every workload opted in: {counted(totals.reclaims, 'reclaim')}, "
        f"freeing {hours(totals.gpu_hours)} GPU-hours{worth}."
    )
    if totals.opted_in:
        say(f"{totals.opted_in:,} of them were of workloads that have opted in.")
    if totals.regrets:
        regrets = counted(totals.regrets, "regret")
        say(
            f"{regrets}: the workload started working later. Consider a longer grace period.",
            "yellow",
        )
    else:
        say("No regrets: none of them worked again.")
    if totals.breaker_trips:
        say(f"The breaker would have tripped {counted(totals.breaker_trips, 'time')}.")
    groups: defaultdict[Workload, list[WouldReclaim]] = defaultdict(list)
    for reclaim in result.reclaims:
        groups[_group(reclaim.workload, owners_guessed)].append(reclaim)
    ranked = sorted(groups.items(), key=lambda item: -sum(r.gpu_hours for r in item[1]))
    print_table(
        "Would have been reclaimed",
        ["Workload", ">Times", ">GPU-h", *[">Worth"] * priced, ">Regrets", "Resumed after"],
        (_cells(group, reclaims, priced) for group, reclaims in ranked[:ROWS_MAX]),
    )
    say_more(len(ranked) - ROWS_MAX)


def _group(workload: Workload, owners_guessed: bool) -> Workload:
    if owners_guessed and workload.kind == "Pod":
        stem = f"{name_stem(workload.name)}-*"
        return Workload(kind="Pods", namespace=workload.namespace, name=stem)
    return Workload(kind=workload.kind, namespace=workload.namespace, name=workload.name)


def _cells(group: Workload, reclaims: list[WouldReclaim], priced: bool) -> list[Cell]:
    alone = len({reclaim.workload.name for reclaim in reclaims}) == 1
    costs = [reclaim.cost_usd for reclaim in reclaims if reclaim.cost_usd is not None]
    waits_ms = [r.worked_at_ms - r.reclaimed_at_ms for r in reclaims if r.worked_at_ms is not None]
    return [
        workload_label(reclaims[0].workload if alone else group),
        f"{len(reclaims):,}",
        hours(sum(reclaim.gpu_hours for reclaim in reclaims)),
        *[cents(sum(costs) if costs else None)] * priced,
        styled(f"{len(waits_ms):,}", "yellow" if waits_ms else ""),
        duration(min(waits_ms)) if waits_ms else None,
    ]
