"""Options and headings shared by the commands that read history."""

import math
from typing import Annotated

from typer import Option

from gpuwarden_cli.output.terminal import say
from gpuwarden_common.text import counted, duration, minute, rfc3339
from gpuwarden_common.times import DAY_MS, HOUR_MS
from gpuwarden_sinks.history.models import Period

Hours = Annotated[float, Option("--hours", metavar="N", help="How far to look back.")]
Node = Annotated[str | None, Option("--node", metavar="NAME", help="Only this node.")]
Until = Annotated[
    str | None,
    Option("--until", metavar="WHEN", help="The end, such as 1d (ago) or 2026-03-01 (UTC)."),
]

JSON_ROWS = 1000


def utc_minute(at_ms: int) -> str:
    return minute(rfc3339(at_ms))


def length(period: Period) -> str:
    span_ms = period.to_ms - period.from_ms
    hours, rest_ms = divmod(span_ms, HOUR_MS)
    if rest_ms:
        return duration(span_ms)
    return counted(hours, "hour") if hours % 24 or hours == 24 else counted(hours // 24, "day")


def heading(what: str, period: Period, node: str | None) -> None:
    say(f"{what}{f' of {node}' if node else ''}, last {length(period)}", "bold")
    if period.partial and period.covered_ms:
        say(f"History covers only {duration(period.covered_ms)} of that time.", "yellow")


def say_empty(period: Period, flag: str, node: str | None = None) -> None:
    """Say why a period has no history, and what would show some."""
    if period.newest_ms is None or period.oldest_ms is None:
        if node is not None:
            say(f"History has no node called {node}. `gpuwarden diag` shows the names it has.")
        else:
            say(
                "No history yet. It starts about five minutes after `gpuwarden run` or `serve`; "
                "`gpuwarden demo` has some to look at."
            )
        return
    unit_ms = DAY_MS if flag == "--days" else HOUR_MS
    needed = math.ceil((period.to_ms - period.newest_ms) / unit_ms) + 1
    hint = f" Try {flag} {needed}." if flag != "--month" and period.oldest_ms < period.to_ms else ""
    say(
        f"No history{f' of {node}' if node else ''} in the {length(period)} before "
        f"{utc_minute(period.to_ms)} UTC. It runs from {utc_minute(period.oldest_ms)} to "
        f"{utc_minute(period.newest_ms)}.{hint}"
    )
