"""Formats times, numbers, money and names the same way wherever people read them."""

from datetime import UTC, datetime, timedelta

from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_schemas.holders import Workload

_EPOCH = datetime.fromtimestamp(0, UTC)


def rfc3339(at_ms: int) -> str:
    """Return a time in UTC, with milliseconds only where there are some."""
    at = _EPOCH + timedelta(milliseconds=at_ms)
    precision = "milliseconds" if at_ms % 1000 else "seconds"
    return at.isoformat(timespec=precision).replace("+00:00", "Z")


def moment(at_ms: int) -> str:
    """Return a time in UTC, to the second."""
    return rfc3339(at_ms - at_ms % 1000)


def minute(rfc3339_time: str) -> str:
    """Return `2026-03-01 08:00`."""
    return rfc3339_time[:16].replace("T", " ")


def duration(span_ms: float) -> str:
    """Return a span such as `45 s`, `15 min`, `2 h 5 min` or `3 d 4 h`."""
    seconds = round(span_ms / 1000)
    if seconds < 60:
        return f"{seconds} s"
    days, hour, minutes = seconds // 86_400, seconds // 3600 % 24, seconds // 60 % 60
    parts = ((days, "d"), (hour, "h")) if days else ((hour, "h"), (minutes, "min"))
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def dollars(usd: float | None) -> str:
    """Return `$1,234.50`, `$0.526` or `unpriced`. Hourly prices need the third decimal."""
    if usd is None:
        return "unpriced"
    if abs(usd) >= 10:
        return f"${usd:,.2f}"
    return f"${usd:.3f}".removesuffix("0")


def cents(usd: float | None) -> str:
    """Return a sum of money: `$1,234.50`, `$0.53`, `<$0.01` or `unpriced`."""
    if usd is None:
        return dollars(usd)
    return "<$0.01" if 0 < usd < 0.005 else f"${usd:,.2f}"


def hours(gpu_hours: float) -> str:
    """Return `1,200`, `12.5`, `0.25` or `<0.01`."""
    digits = 0 if gpu_hours >= 100 or not gpu_hours else 1 if gpu_hours >= 1 else 2
    return "<0.01" if 0 < gpu_hours < 0.005 else f"{gpu_hours:,.{digits}f}"


def percent(ratio: float | None, *, precise: bool = False) -> str:
    """Return `82%`, `5.0%` or `unknown`. `precise` gives `4.96%`, to compare with a threshold."""
    if ratio is None:
        return "unknown"
    if precise:
        return f"{round(ratio * 100, 2):.3g}%"
    return f"{ratio:.1%}" if 0 < ratio < 0.1 else f"{ratio:.0%}"


def counted(count: float, noun: str) -> str:
    """Return `1 GPU` or `1,200 GPUs`."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def workload_label(workload: Workload) -> str:
    """Return `Deployment ml/trainer`, or `an unknown holder`."""
    if workload.kind == "Unknown":
        return "an unknown holder"
    return f"{workload.kind} {workload.namespace}{'/' if workload.namespace else ''}{workload.name}"


def bounded(text: str) -> str:
    """Return text that fits a message's field, and can be written as UTF-8."""
    text = text[:NAME_LENGTH_MAX]
    return text if text.isascii() else text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Return text with control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
