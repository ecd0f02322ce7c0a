"""`gpuwarden quarantine`: see which nodes were taken out of service, and bring them back."""

from typing import Annotated

import typer

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server, user_name
from gpuwarden_cli.output import terminal
from gpuwarden_common.text import counted, moment
from gpuwarden_sinks.actions.models import Outcome
from gpuwarden_sinks.quarantine.models import (
    ROUTE,
    QuarantineRequest,
    QuarantineStatus,
    ReleaseRequest,
)

app = typer.Typer(help="List quarantined nodes, or return them to service.", no_args_is_help=True)


@app.command("list")
def list_nodes(
    limit: Annotated[int, typer.Option(min=1, max=2000, help="Maximum entries of the log.")] = 20,
    json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show the nodes in quarantine, what each waits for, and every action and refusal."""
    status = Client(load_settings(config), server).get(ROUTE, QuarantineStatus, limit=limit)
    if json:
        terminal.print_json(status)
        return
    state = f"quarantine is on ({', '.join(status.steps)})" if status.steps else "quarantine is off"
    terminal.say(
        f"Cluster {status.cluster}: {state}. It holds {counted(len(status.nodes), 'node')}, "
        f"and the breaker allows {status.breaker_limit}."
    )
    if tripped_at_ms := status.breaker_tripped_at_ms:
        remedy = "Check the nodes, then run `gpuwarden quarantine reset-breaker`."
        terminal.say(f"The breaker tripped at {moment(tripped_at_ms)}. {remedy}", "yellow")
    if status.paused:
        terminal.say(status.paused, "yellow")
    nodes = ((n.since_ms, f"{n.node}: {n.waits_for}") for n in status.nodes)
    terminal.print_timeline("In quarantine since", nodes)
    log = ((e.at_ms, f"{e.action}{f' by {e.by}' if e.by else ''}: {e.reason}") for e in status.log)
    terminal.print_timeline("Log", log)


@app.command()
def release(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node in quarantine.")],
    server: Server = None,
    config: Config = None,
) -> None:
    """Return a node to service now. This is refused while one of its GPUs is CRIT."""
    client, request = (
        Client(load_settings(config), server),
        ReleaseRequest(node=node, by=user_name()),
    )
    terminal.say(client.post(f"{ROUTE}/release", Outcome, request).message)


@app.command("reset-breaker")
def reset_breaker(server: Server = None, config: Config = None) -> None:
    """Resume quarantine after the breaker has tripped."""
    client, request = Client(load_settings(config), server), QuarantineRequest(by=user_name())
    terminal.say(client.post(f"{ROUTE}/reset-breaker", Outcome, request).message)
