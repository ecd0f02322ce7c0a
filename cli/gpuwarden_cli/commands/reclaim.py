"""`gpuwarden reclaim`: see what was reclaimed, and overrule it."""

from pathlib import Path
from typing import Annotated

import typer

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server, user_name
from gpuwarden_cli.output import terminal
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import cents, counted, dollars, duration, moment
from gpuwarden_sinks.actions.models import Outcome
from gpuwarden_sinks.reclaim.models import (
    ROUTE,
    SNOOZE_HOURS_MAX,
    DryRunTotals,
    LogEntry,
    Reclaim,
    Reclaims,
    ResetRequest,
    SnoozeRequest,
    UndoRequest,
    WouldReclaim,
    WouldReclaims,
)

app = typer.Typer(help="List, undo or postpone reclaims.", no_args_is_help=True)

Name = Annotated[
    str,
    typer.Argument(metavar="WORKLOAD", help="NAMESPACE/KIND/NAME, such as ml/Deployment/chat."),
]


@app.command("list")
def list_reclaims(
    limit: Annotated[int, typer.Option(min=1, max=2000, help="Maximum entries in each list.")] = 20,
    json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show the warnings, the reclaims, and every action and refusal with its reason."""
    reclaims = Client(load_settings(config), server).get(ROUTE, Reclaims, limit=limit)
    if json:
        terminal.print_json(reclaims)
        return
    _print_state(reclaims)
    terminal.print_timeline("To be stopped after", map(_warned, reclaims.announced))
    terminal.print_timeline("Reclaimed", map(_done, reclaims.done))
    if reclaims.snoozed:
        terminal.say("\nSnoozed", "bold")
    for snoozed in reclaims.snoozed:
        terminal.say(snoozed.reason)
    terminal.print_timeline("Log", map(_logged, reclaims.log))


@app.command("dry-run")
def dry_run(
    limit: Annotated[int, typer.Option(min=1, max=2000, help="Maximum workloads listed.")] = 20,
    json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show what inform mode would have stopped, and the most that this would have saved."""
    client = Client(load_settings(config), server)
    found = client.get(f"{ROUTE}/dry-run", WouldReclaims, limit=limit)
    if json:
        terminal.print_json(found)
        return
    for title, totals in (("Opted in", found.opted_in), ("Not opted in", found.not_opted_in)):
        stops = f"{title}: {counted(totals.reclaims, 'workload')} would have been stopped."
        regrets = f" {totals.regrets:,} later did work." if totals.regrets else ""
        terminal.say(f"{stops} {_saving(totals)}{regrets}" if totals.reclaims else stops)
    terminal.print_timeline("Would have been stopped", map(_would_stop, found.reclaims))


@app.command()
def undo(workload: Name, server: Server = None, config: Config = None) -> None:
    """Restore a stopped workload's spec, and snooze it. A cancelled Slurm job has no undo."""
    _send_command(config, server, "undo", UndoRequest(workload, by=user_name()))


@app.command()
def snooze(
    workload: Name,
    hours: Annotated[float, typer.Option(help="How long. 0 ends a snooze.")] = 24,
    server: Server = None,
    config: Config = None,
) -> None:
    """Leave a workload alone for a while."""
    if not 0 <= hours <= SNOOZE_HOURS_MAX:
        raise UserError(f"Give --hours from 0 to {SNOOZE_HOURS_MAX}, or remove the opt-in.")
    _send_command(config, server, "snooze", SnoozeRequest(workload, hours, by=user_name()))


@app.command("reset-breaker")
def reset_breaker(server: Server = None, config: Config = None) -> None:
    """Resume reclaiming after the breaker has tripped."""
    _send_command(config, server, "reset-breaker", ResetRequest(by=user_name()))


def _send_command(config: Path | None, server: str | None, name: str, body: object) -> None:
    outcome = Client(load_settings(config), server).post(f"{ROUTE}/{name}", Outcome, body)
    terminal.say(outcome.message)


def _print_state(reclaims: Reclaims) -> None:
    breaker = reclaims.breaker
    if reclaims.mode == "inform":
        terminal.say(f"Cluster {reclaims.cluster}: reclaim.mode is inform, so nothing is stopped.")
        terminal.say("To see what would have been, run `gpuwarden reclaim dry-run`.")
    else:
        terminal.say(
            f"Cluster {reclaims.cluster}: enforcing. {breaker.reclaimed} of at most "
            f"{breaker.limit} reclaimed in the last {duration(breaker.window_seconds * 1000)}."
        )
    if breaker.tripped_at_ms is not None:
        remedy = "Check the reclaims, then run `gpuwarden reclaim reset-breaker`."
        terminal.say(f"The breaker tripped at {moment(breaker.tripped_at_ms)}. {remedy}", "yellow")
    if reclaims.paused:
        terminal.say(f"Paused. {reclaims.paused}", "yellow")


def _held(reclaim: Reclaim) -> str:
    cost = reclaim.cost_usd_per_hour
    bound = "at least " if reclaim.unpriced_gpus else ""
    price = "unpriced" if cost is None else f"{bound}{dollars(cost)} an hour"
    return f"{reclaim.workload.key}: {counted(reclaim.gpus, 'GPU')}, {price}."


def _warned(reclaim: Reclaim) -> tuple[int, str]:
    return reclaim.due_at_ms, _held(reclaim)


def _done(reclaim: Reclaim) -> tuple[int, str]:
    saved = "" if reclaim.saved_usd is None else f", saved {cents(reclaim.saved_usd)}"
    text = f"{_held(reclaim)} Released {reclaim.released_gpu_hours:,.2f} GPU-hours{saved}."
    if reclaim.phase != "reclaimed":
        by = reclaim.brought_back_by
        text += f" Since {reclaim.phase}{f' by {by}' if by else ''}."
    return reclaim.reclaimed_at_ms or 0, text


def _saving(held: DryRunTotals | WouldReclaim) -> str:
    freed = f"That would have released {held.gpu_hours:,.2f} GPU-hours"
    if held.cost_usd is None:
        return f"{freed}, unpriced."
    rest = " on the priced GPUs" if held.unpriced_gpu_hours else ""
    return f"{freed}, and saved at most {cents(held.cost_usd)}{rest}."


def _would_stop(reclaim: WouldReclaim) -> tuple[int, str]:
    opt_in = "" if reclaim.opted_in else ", not opted in"
    held = counted(reclaim.gpus, "GPU")
    if reclaim.jobs not in ((), (reclaim.workload.name,)):
        held += f" in {counted(len(reclaim.jobs), 'task')}"
    text = f"{reclaim.workload.key}: {held}{opt_in}. {_saving(reclaim)}"
    if reclaim.worked_at_ms is not None:
        text += f" It did work again at {moment(reclaim.worked_at_ms)}."
    return reclaim.reclaimed_at_ms, text


def _logged(entry: LogEntry) -> tuple[int, str]:
    about = f" {entry.workload.key}" if entry.workload else ""
    by = f" by {entry.by}" if entry.by else ""
    return entry.at_ms, f"{entry.action}{about}{by}: {entry.reason}"
