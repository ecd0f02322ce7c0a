"""`gpuwarden insights`."""

from collections import Counter
from typing import Annotated

from typer import Option

from gpuwarden_cli.client.history import HistoryClient, hours_of
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.history import JSON_ROWS, Hours, Node, heading, say_empty
from gpuwarden_cli.output.terminal import (
    SEVERITY_STYLES,
    print_hanging,
    print_json,
    say,
    say_more,
    styled,
)
from gpuwarden_sinks.history.models import Insight, Insights, Signal
from gpuwarden_sinks.history.requests import InsightsRequest

_EACH_KIND = 5
_HOW_TO_SEE_MORE = "use --json or --node to see them"
_TITLES: dict[Signal, str] = {
    "hardware": "Hardware",
    "job_failures": "Job failures",
    "out_of_memory": "Out of memory",
    "utilization_gap": "Utilization gap",
    "workload_pattern": "Workload pattern",
    "right_sizing": "Right-sizing",
    "productive": "Productive",
}


def command(
    node: Node = None,
    hours: Hours = 6,
    brief: Annotated[
        bool, Option("--brief", help="One line each, without advice or good news.")
    ] = False,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Say in plain sentences what history shows, and what to do about it."""
    limit = JSON_ROWS if as_json or node else _EACH_KIND
    request = InsightsRequest(node=node, hours=hours_of(hours, "--hours"), limit=limit)
    history = HistoryClient(load_settings(config), server)
    found = history.query(request, Insights)
    if as_json:
        return print_json(found)
    history.print_caveats()
    if not (found.insights or found.period.covered_ms):
        return say_empty(found.period, "--hours", node)
    heading("Insights", found.period, node)
    shown = [i for i in found.insights if not (brief and i.severity == "info")]
    if not shown:
        say("Nothing needs attention: no waste, hardware faults or repeated job failures.")
    elif brief:
        for insight in shown:
            _print_sentence(insight)
        say_more(sum(n for s, n in found.omitted.items() if s != "productive"), _HOW_TO_SEE_MORE)
    else:
        _print_sections(found)
    return None


def _print_sections(found: Insights) -> None:
    for signal in dict.fromkeys(insight.signal for insight in found.insights):
        say()
        say(_TITLES[signal], "bold")
        section = [insight for insight in found.insights if insight.signal == signal]
        # Advice that several sentences share is given once, after the last of them.
        left = Counter(insight.advice for insight in section)
        places = list(left)
        for insight in sorted(section, key=lambda insight: places.index(insight.advice)):
            _print_sentence(insight)
            left[insight.advice] -= 1
            if not left[insight.advice] and insight.severity != "info":
                print_hanging(styled(f"{'':9}-> "), insight.advice)
        say_more(found.omitted.get(signal, 0), _HOW_TO_SEE_MORE)


def _print_sentence(insight: Insight) -> None:
    severity = styled(f"{insight.severity:<9}", SEVERITY_STYLES[insight.severity])
    print_hanging(severity, insight.summary)
