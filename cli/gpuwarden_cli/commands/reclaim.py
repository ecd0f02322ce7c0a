"""`gpuwarden reclaim`: see what was reclaimed, and overrule it."""

from pathlib import Path
from typing import Annotated

import typer

from gpuwarden_cli import terminal
from gpuwarden_cli.client import Client
from gpuwarden_cli.options import Config, Json, Server
from gpuwarden_cli.settings_loader import load_settings
from gpuwarden_schemas._internal.errors import UserError
from gpuwarden_schemas._internal.text import dollars, duration, rfc3339
from gpuwarden_sinks.reclaim.answers import (
    ROUTE,
    SNOOZE_HOURS_MAX,
    Entry,
    Outcome,
    Reclaim,
    Reclaims,
    SnoozeRequest,
    UndoRequest,
)

app = typer.Typer(help="List, undo or postpone reclaims.", no_args_is_help=True)

Name = Annotated[
    str,
    typer.Argument(metavar="WORKLOAD", help="NAMESPACE/KIND/NAME, such as ml/Deployment/chat."),
]


@app.command("list")
def list_reclaims(
    limit: Annotated[int, typer.Option(min=1, max=2000, help="Most rows in each table.")] = 20,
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
    if reclaims.announced:
        terminal.print_table(
            "Warned",
            ("Workload", ">GPUs", ">Per hour", "Stops after"),
            ((*_held(each), _time(each.due_at_ms)) for each in reclaims.announced),
        )
    if reclaims.done:
        terminal.print_table(
            "Reclaimed",
            ("Workload", ">GPUs", ">Per hour", "Stopped", "Now", ">Released GPU-h", ">Saved"),
            map(_done_row, reclaims.done),
        )
    if reclaims.log:
        columns = ("Time", "Action", "Workload", "Reason")
        terminal.print_table("Log", columns, map(_log_row, reclaims.log))


@app.command()
def undo(workload: Name, server: Server = None, config: Config = None) -> None:
    """Restore a stopped workload's spec, and snooze it. Lost progress is not restored."""
    _order(config, server, "undo", UndoRequest(workload))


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
    _order(config, server, "snooze", SnoozeRequest(workload, hours))


@app.command("reset-breaker")
def reset_breaker(server: Server = None, config: Config = None) -> None:
    """Let reclaiming go on after the breaker has tripped."""
    _order(config, server, "reset-breaker", {})


def _order(config: Path | None, server: str | None, name: str, body: object) -> None:
    outcome = Client(load_settings(config), server).post(f"{ROUTE}/{name}", Outcome, body)
    terminal.say(outcome.message)


def _print_state(reclaims: Reclaims) -> None:
    breaker = reclaims.breaker
    if reclaims.mode == "inform":
        terminal.say(f"Cluster {reclaims.cluster}: reclaim.mode is inform, so nothing is stopped.")
    else:
        terminal.say(
            f"Cluster {reclaims.cluster}: enforcing. {breaker.reclaimed} of at most "
            f"{breaker.limit} reclaimed in the last {duration(breaker.window_seconds * 1000)}."
        )
    if breaker.tripped_at_ms is not None:
        remedy = "Check the reclaims, then run `gpuwarden reclaim reset-breaker`."
        terminal.say(f"The breaker tripped at {_time(breaker.tripped_at_ms)}. {remedy}", "yellow")
    if reclaims.paused:
        terminal.say(f"Paused. {reclaims.paused}", "yellow")


def _held(reclaim: Reclaim) -> tuple[str, str, str]:
    cost = reclaim.cost_usd_per_hour
    bound = "at least " if cost is not None and reclaim.unpriced_gpus else ""
    return reclaim.workload.key, f"{reclaim.gpus:,.10g}", bound + dollars(cost)


def _done_row(reclaim: Reclaim) -> tuple[str, ...]:
    by = reclaim.brought_back_by if reclaim.phase != "undone" else None
    return (
        *_held(reclaim),
        _time(reclaim.reclaimed_at_ms or 0),
        f"{reclaim.phase} by {by}" if by else reclaim.phase,
        f"{reclaim.released_gpu_hours:,.2f}",
        dollars(reclaim.saved_usd),
    )


def _log_row(entry: Entry) -> tuple[str | None, ...]:
    about = entry.workload.key if entry.workload else None
    return _time(entry.at_ms), entry.action, about, entry.reason


def _time(at_ms: int) -> str:
    return rfc3339(at_ms - at_ms % 1000)
