"""`gpuwarden status`: the fleet now."""

from contextlib import suppress
from typing import Annotated

from msgspec.structs import asdict
from typer import Option

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.fleet import gpu_name, health_cell, print_caveats, print_findings
from gpuwarden_cli.output.incidents import print_incidents
from gpuwarden_cli.output.terminal import print_json, print_table, say, say_more
from gpuwarden_cli.output.waste import by_cause
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted, dollars, duration, workload_label
from gpuwarden_schemas import Incident
from gpuwarden_sinks.api.models import LIST_LENGTH_MAX, Status
from gpuwarden_sinks.fleet.totals import WasteRate
from gpuwarden_sinks.incidents.models import LIMIT_MAX, IncidentList, IncidentRow


def command(
    limit: Annotated[
        int, Option(min=1, max=LIST_LENGTH_MAX, metavar="N", help="Rows in each list.")
    ] = 10,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show the fleet now, with the costliest waste and the worst health first."""
    client = Client(load_settings(config), server)
    status = client.get("/api/v1/status", Status, limit=limit)
    incidents, omitted = _open_incidents(client, limit)
    if as_json:
        print_json(asdict(status) | {"incidents": incidents, "incidents_omitted": omitted})
        return
    print_caveats(status.server)
    if not status.nodes:
        say("No node has reported yet.", "bold")
        say("Start `gpuwarden agent` on a GPU node, or check one with `gpuwarden doctor`.")
        return
    _print_headline(status)
    print_incidents("Open incidents", [IncidentRow.of(each) for each in incidents])
    say_more(omitted, "raise --limit to see them")
    _print_offenders(status)
    _print_health(status)
    print_findings(status.findings)


def _print_headline(status: Status) -> None:
    totals = status.totals
    if totals.wasted:
        waste = totals.waste_cost_usd_per_hour
        cost = "" if waste is None else f"{dollars(waste)} an hour, on "
        held, share = counted(totals.allocated, "held device"), totals.wasted / totals.allocated
        say(f"Waste: {cost}{totals.wasted:,} of {held} ({share:.0%}).", "bold")
        rates = {c: _rate(rate) for c, rate in totals.waste_by_cause.items() if rate.devices}
        say(f"By cause: {by_cause(rates)}.")
    else:
        say("No held device is wasted.", "bold")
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


def _rate(rate: WasteRate) -> str:
    cost = "" if rate.cost_usd_per_hour is None else f" ({dollars(rate.cost_usd_per_hour)} an hour)"
    return f"{rate.devices:,}{cost}"


def _open_incidents(client: Client, limit: int) -> tuple[list[Incident], int]:
    # A server of an earlier release has no such route.
    with suppress(UserError):
        limit = min(limit, LIMIT_MAX)
        found = client.get("/api/v1/incidents", IncidentList, state="open", limit=limit)
        return found.incidents, found.omitted
    return [], 0


def _print_offenders(status: Status) -> None:
    if not status.offenders:
        return
    rows = (
        (
            workload_label(offender.workload),
            offender.team or None,
            offender.model.removeprefix("NVIDIA ") or None,
            ", ".join(sorted(offender.waste_by_cause)),
            f"{offender.wasted:,} of {offender.devices:,}",
            duration(max(0, status.server.at_ms - offender.wasted_since_ms)),
            dollars(offender.waste_cost_usd_per_hour),
        )
        for offender in status.offenders
    )
    columns = ("Workload", "Team", "Model", "Cause", ">Wasted", ">For", ">Per hour")
    print_table("Costliest waste", columns, rows)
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
