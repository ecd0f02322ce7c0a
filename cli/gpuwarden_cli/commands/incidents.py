"""`gpuwarden incidents`: hardware faults, what they cost, and each node's and GPU's record."""

from typing import Annotated

from typer import Argument, Option

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.incidents import print_incidents
from gpuwarden_cli.output.terminal import print_hanging, print_json, say, say_more, styled
from gpuwarden_common.text import moment
from gpuwarden_schemas import Fault, Incident
from gpuwarden_sinks.incidents.models import LIMIT_MAX, IncidentList, IncidentRow


def command(
    subject: Annotated[
        str,
        Argument(
            metavar="[NODE|NODE:INDEX|UUID|WORKLOAD|ID]",
            help="Only its incidents. For a GPU, also the evidence for a return.",
            show_default=False,
        ),
    ] = "",
    only_open: Annotated[bool, Option("--open", help="Leave out resolved incidents.")] = False,
    limit: Annotated[
        int, Option(min=1, max=LIMIT_MAX, metavar="N", help="How many of the latest to show.")
    ] = 10,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """List hardware faults with the work that they stopped, their cost and a timeline."""
    found = Client(load_settings(config), server).get(
        "/api/v1/incidents",
        IncidentList,
        subject=subject,
        state="open" if only_open else "",
        limit=limit,
    )
    if as_json:
        print_json(found)
        return
    if not found.incidents:
        what = "open incident" if only_open else "incident"
        say(f"No {what} is on record{f' for {subject}' if subject else ''}.")
    print_incidents("Incidents", [IncidentRow.of(incident) for incident in found.incidents])
    say_more(found.omitted, "raise --limit to see them")
    for incident in found.incidents:
        _print_timeline(incident)
    faults = [(i, f) for i in reversed(found.incidents) for f in i.faults if f.uuid == found.gpu]
    if faults:
        _print_evidence(faults)


def _print_timeline(incident: Incident) -> None:
    say()
    say(f"{incident.id} on {incident.node}", "bold")
    say(incident.summary)
    for entry in incident.timeline:
        by = f" By {entry.by}." if entry.by else ""
        print_hanging(styled(f"  {moment(entry.at_ms)}  ", "dim"), entry.text + by)


def _print_evidence(faults: list[tuple[Incident, Fault]]) -> None:
    gpu = faults[-1][1]
    serial = next((fault.serial for _, fault in faults if fault.serial), "not reported")
    say()
    say("Evidence for a return", "bold")
    say(f"Model: {gpu.model or 'not reported'}. Serial number: {serial}. UUID: {gpu.uuid}.")
    for incident, fault in faults:
        readings = (fault.temperature_celsius, "°C"), (fault.power_watts, "W")
        read = " and ".join(f"{value:.0f} {unit}" for value, unit in readings if value is not None)
        end = f"Cleared at {moment(fault.cleared_at_ms)}" if fault.cleared_at_ms else "Not cleared"
        slot = "" if fault.index is None else f" as GPU {fault.index}"
        sentences = (
            f"In {incident.node}{slot}: {'; '.join(fault.evidence or fault.codes)}",
            f"Codes: {', '.join(fault.codes)}",
            read and f"Its last readings were {read}",
            end,
        )
        text = " ".join(f"{sentence}." for sentence in sentences if sentence)
        print_hanging(styled(f"  {moment(fault.since_ms)}  ", "dim"), text)
    say(
        "A vendor also asks for the output of `nvidia-bug-report.sh`, taken before a reboot, "
        "of `nvidia-smi -q` and of `dcgmi diag -r 3`."
    )
