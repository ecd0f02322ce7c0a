"""Units of time, and the one parser of the times that people give. No zone means UTC."""

import re
from datetime import UTC, datetime
from typing import Final

from gpuwarden_common.errors import UserError

MINUTE_MS: Final = 60_000
HOUR_MS: Final = 60 * MINUTE_MS
DAY_MS: Final = 24 * HOUR_MS
LATEST_MS: Final = 4_102_444_800_000  # The year 2100.
_UNIT_MS: Final = {"s": 1000, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}


def epoch_ms(count: float, small_unit_ms: int = 1000) -> int:
    """Return a Unix time in any unit, which its size tells from 1973 on, or raise ValueError."""
    units = ((1e17, 1e-6), (1e14, 1e-3), (1e11, 1), (1e8, 1000))
    at_ms = count * next((unit for least, unit in units if count >= least), small_unit_ms)
    if not 0 <= at_ms < LATEST_MS:
        raise ValueError("its time is impossible")
    return round(at_ms)


def span_ms(text: str) -> int | None:
    """Return a span such as `7d` or `1h30m`, or None if the text is not one."""
    if not re.fullmatch(r"(\d{1,9}(\.\d+)?[smhdw])+", text):
        return None
    spans = re.findall(r"([\d.]+)(\w)", text)
    return round(sum(float(count) * _UNIT_MS[unit] for count, unit in spans))


def parse_moment(flag: str, text: str, now_ms: int) -> int:
    """Return the time that a flag gives as a span before now, such as `7d`, or as a date."""
    if (ago_ms := span_ms(text)) is not None:
        return max(0, now_ms - ago_ms)
    try:
        moment = datetime.fromisoformat(text)
        return epoch_ms(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    except ValueError:
        raise UserError(
            f"{flag} {text} is not a time. Write a span such as 7d, 12h or 90m, or a time in UTC "
            "such as 2026-03-01 or 2026-03-01T08:00."
        ) from None
