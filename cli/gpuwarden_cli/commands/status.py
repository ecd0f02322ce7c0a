"""`gpuwarden status`: the fleet now."""

from typing import Annotated

from typer import Option

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.fleet import gpu_name, health_cell, print_caveats, print_findings
from gpuwarden_cli.output.terminal import print_json, print_table, say, say_more
from gpuwarden_common.text import counted, dollars, duration, workload_label
from gpuwarden_sinks.api.models import LIST_LENGTH_MAX, Status


def command(
    limit: Annotated[
        int, Option(min=1, max=LIST_LENGTH_MAX, metavar="N", help="Rows in each list.")
    ] = 10,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show the fleet now, with the costliest waste and the worst health first."""
    status = Client(load_settings(config), server).get("/api/v1/status", Status, limit=limit)
    if as_json:
        print_json(status)
        return
    print_caveats(status.server)
    if not status.nodes:
        say("No node has reported yet.", "bold")
        say("Start `gpuwarden agent` on a GPU node, or check one with `gpuwarden doctor`.")
        return
    _print_headline(status)
    _print_offenders(status)
    _print_health(status)
    print_findings(status.findings)


def _print_headline(status: Status) -> None:
    totals = status.totals
    if totals.idle:
        waste = totals.idle_cost_usd_per_hour
        cost = "" if waste is None else f", wasting {dollars(waste)} an hour"
        held = counted(totals.allocated, "held device")
        say(f"Idle: {totals.idle:,} of {held} ({totals.idle_ratio:.0%}){cost}.", "bold")
    else:
        say("No held device is idle.", "bold")
    nodes = counted(status.nodes - status.silent_nodes, "node")
    verdicts = ", ".join(f"{n:,} {name}" for name, n in reversed(status.verdicts.items()) if n)
    say(f"{counted(totals.devices, 'device')} on {nodes}{': ' if verdicts else ''}{verdicts}.")
    if totals.cost_usd_per_hour is not None:
        unpriced = f", not counting {totals.unpriced:,} unpriced" if totals.unpriced else ""
        say(f"They cost {dollars(totals.cost_usd_per_hour)} an hour{unpriced}.")
    elif totals.devices:
        say("None has a price. For dollars, set prices.file.")
    if status.silent_nodes:
        say(f"Silent, and not counted: {counted(status.silent_nodes, 'node')}.")


def _print_offenders(status: Status) -> None:
    if not status.offenders:
        return
    rows = (
        (
            workload_label(offender.workload),
            offender.team or None,
            offender.model.removeprefix("NVIDIA ") or None,
            f"{offender.idle:,} of {offender.devices:,}",
            duration(max(0, status.server.at_ms - offender.idle_since_ms)),
            dollars(offender.idle_cost_usd_per_hour),
        )
        for offender in status.offenders
    )
    print_table(
        "Costliest waste", ("Workload", "Team", "Model", ">Idle", ">For", ">Per hour"), rows
    )
    say_more(status.offenders_omitted, "raise --limit to see them")


def _print_health(status: Status) -> None:
    if not status.sick:
        return
    rows = (
        (health_cell(gpu.health), gpu_name(gpu.node, gpu.index, gpu.uuid), "; ".join(gpu.reasons))
        for gpu in status.sick
    )
    print_table("Worst health", ("Health", "GPU", "Why"), rows)
    say_more(status.sick_omitted, "raise --limit to see them")
