"""Output shared by `status`, `explain` and `ack`."""

from rich.text import Text

from gpuwarden_cli.output.terminal import SEVERITY_STYLES, print_table, say, say_more, styled
from gpuwarden_common.text import dollars, rfc3339
from gpuwarden_schemas import Health
from gpuwarden_sinks.api.models import FindingGroup, Findings, ServerState

SIMULATED = "Simulated fleet: every GPU, workload and price is made up."

_HEALTH_STYLES = {"OK": "", "WARN": "cyan", "HOT": "yellow", "CRIT": "bold red"}


def gpu_name(node: str, index: int | None, uuid: str) -> str:
    """Return the name by which `explain` and `ack` know a GPU."""
    return uuid if index is None else f"{node}:{index}"


def health_cell(health: Health) -> Text:
    return styled(health, _HEALTH_STYLES[health])


def print_caveats(server: ServerState) -> None:
    if server.simulated:
        say(SIMULATED, "cyan")
    if server.old_readings_ms is not None:
        say(
            f"Most readings are old. They are from {rfc3339(server.old_readings_ms)}.",
            "yellow",
        )
    elif not server.caught_up:
        say("The server is catching up, so this may be out of date.", "yellow")


def print_findings(findings: Findings) -> None:
    if not findings.groups:
        return
    rows = (
        (
            styled(group.finding.severity, SEVERITY_STYLES[group.finding.severity]),
            ", ".join(group.kinds),
            group.finding.summary + _others(group),
        )
        for group in findings.groups
    )
    print_table("Open findings", ("Severity", "Kind", "Summary"), rows)
    say_more(findings.omitted, "see the dashboard's Findings page")


def _others(group: FindingGroup) -> str:
    if group.devices < 2:
        return ""
    cost = group.cost_usd_per_hour
    in_all = "" if cost is None else f", {dollars(cost)} an hour in all"
    return f" It is one of {group.devices:,} devices{in_all}."
