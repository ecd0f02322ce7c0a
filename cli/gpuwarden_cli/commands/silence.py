"""`gpuwarden silence`: mute alerts for a time."""

from typing import Annotated

import typer
from typer import Argument, Option

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server, user_name
from gpuwarden_cli.output import terminal
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import moment
from gpuwarden_common.times import HOUR_MS, span_ms
from gpuwarden_sinks.silences.models import (
    DAYS_MAX,
    ROUTE,
    EndRequest,
    Scope,
    Silence,
    SilenceList,
    SilenceRequest,
    SilenceResult,
)

app = typer.Typer(help="Mute alerts for a time.", no_args_is_help=True)

By = Annotated[str, Option(metavar="NAME", help="Who asks. The default is your user name.")]


@app.command()
def create(
    scope: Annotated[Scope, Argument(metavar="node|workload|namespace|team")],
    name: Annotated[str, Argument(metavar="NAME", help="Write a workload as NAMESPACE/KIND/NAME.")],
    span: Annotated[
        str, Option("--for", metavar="SPAN", help=f"How long, such as 90m, up to {DAYS_MAX}d.")
    ],
    reason: Annotated[str, Option(metavar="TEXT", help="Why, for whoever is on call.")],
    cluster: Annotated[str, Option(metavar="NAME", help="Only in this cluster.")] = "",
    by: By = "",
    json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Mute a node, workload, namespace or team on every receiver, and close its open alerts."""
    if (length_ms := span_ms(span)) is None:
        raise UserError(f"--for {span} is not a span of time. Write it like 90m, 12h or 2d.")
    request = SilenceRequest(
        scope=scope,
        name=name,
        cluster=cluster,
        hours=length_ms / HOUR_MS,
        reason=reason,
        by=by or user_name(),
    )
    _print(Client(load_settings(config), server).post(ROUTE, SilenceResult, request), json)


@app.command("list")
def list_silences(json: Json = False, server: Server = None, config: Config = None) -> None:
    """Show the silences, with who asked and why."""
    silences = Client(load_settings(config), server).get(ROUTE, SilenceList)
    if json:
        terminal.print_json(silences)
        return
    terminal.say("Active" if silences.active else "Nothing is silenced.", "bold")
    for silence in silences.active:
        _print_line(silence)
    if silences.ended:
        terminal.say()
        terminal.say("Ended", "bold")
    for silence in silences.ended[: terminal.ROWS_MAX]:
        _print_line(silence)
    terminal.say_more(len(silences.ended) - terminal.ROWS_MAX)


@app.command()
def end(
    id_: Annotated[str, Argument(metavar="ID", help="As `gpuwarden silence list` shows it.")],
    by: By = "",
    json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """End a silence now. What is still wrong alerts again."""
    request = EndRequest(id=id_, by=by or user_name())
    _print(Client(load_settings(config), server).post(f"{ROUTE}/end", SilenceResult, request), json)


def _print(result: SilenceResult, json: bool) -> None:
    if json:
        terminal.print_json(result)
    else:
        terminal.say(result.message)


def _print_line(silence: Silence) -> None:
    place = f" in cluster {silence.cluster}" if silence.cluster else ""
    ended = f" (ended by {silence.ended_by})" if silence.ended_by else ""
    terminal.print_hanging(
        terminal.styled(f"{silence.id}  ", "dim"),
        f"{silence.scope} {silence.name}{place} until {moment(silence.until_ms)}{ended}, "
        f"by {silence.by}: {silence.reason}",
    )
