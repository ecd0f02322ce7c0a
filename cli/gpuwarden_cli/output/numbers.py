"""How the reports of replay and history spell their numbers."""

from typing import Final

from gpuwarden_cli.output.terminal import say

ROWS_MAX: Final = 10


def minute(rfc3339: str) -> str:
    return rfc3339[:16].replace("T", " ")


def hours(gpu_hours: float) -> str:
    digits = 0 if gpu_hours >= 100 or not gpu_hours else 1 if gpu_hours >= 1 else 2
    return "<0.01" if 0 < gpu_hours < 0.005 else f"{gpu_hours:,.{digits}f}"


def percent(ratio: float | None) -> str | None:
    if ratio is None:
        return None
    return f"{ratio:.1%}" if 0 < ratio < 0.1 else f"{ratio:.0%}"


def say_more(count: int) -> None:
    if count > 0:
        say(f"... and {count:,} more; --json lists them.", "dim")
