"""Times as logs and people write them. A time with no zone is in UTC."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Final

from gpuwarden_agent.recordings.text import TextFile
from gpuwarden_common.times import LATEST_MS, epoch_ms

_STAMP: Final = re.compile(
    r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})[T_,\s]+(\d\d?)(:\d\d:\d\d(?:[.,]\d+)?)"
    r"\s*([AP]M)?\s*(Z|UTC|[-+]\d\d:?\d\d|[-+]\d\d)?",
    re.IGNORECASE | re.ASCII,
)
_EPOCH_COUNT: Final = re.compile(r"\d{9,19}([.,]\d+)?", re.ASCII)
_SPREADSHEET_DAYS: Final = re.compile(r"[45]\d{4}([.,]\d+)?", re.ASCII)
_SPREADSHEET_DAYS_AT_EPOCH: Final = 25_569


def is_day_first(stamps: Iterable[str]) -> bool | None:
    """Tell whether dates start with the day or the month, or return None if unclear."""
    for stamp in stamps:
        if (parts := _STAMP.fullmatch(stamp)) and len(parts[1]) < 3:
            if parts[2] == "." or int(parts[1]) > 12:
                return True
            if int(parts[3]) > 12:
                return False
    return None


def parse_stamp(stamp: str, day_first: bool | None = None) -> int:
    """Return a log's date and time in milliseconds, or raise ValueError."""
    parts = _STAMP.fullmatch(stamp)
    if not parts:
        if _EPOCH_COUNT.fullmatch(stamp):
            return epoch_ms(float(stamp.replace(",", ".")))
        if _SPREADSHEET_DAYS.fullmatch(stamp):
            seconds = (float(stamp.replace(",", ".")) - _SPREADSHEET_DAYS_AT_EPOCH) * 86_400
            return epoch_ms(seconds)
        raise ValueError("its timestamp is not a date and a time with seconds")
    first, _, second, third, hour, rest, half, zone = parts.groups()
    if len(first) == 4:
        year, month, day = first, second, third
    elif day_first is None and int(first) != int(second):
        raise ValueError("its date could start with the day or with the month")
    else:
        year = third if len(third) == 4 else f"20{third}"
        month, day = (second, first) if day_first else (first, second)
    if half:
        hour = str(int(hour) % 12 + 12 * (half.upper() == "PM"))
    offset = zone if zone and zone[0] in "+-" else "Z"
    try:
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest}{offset}")
    except ValueError:
        raise ValueError("its time is impossible") from None
    return epoch_ms(moment.timestamp())


class Rounds:
    """Assigns times to a log that has none. A new round starts when a device repeats."""

    def __init__(self, text: TextFile, remedy: str) -> None:
        self._text = text
        self._remedy = remedy
        self._at_ms = 0
        self._seen: set[object] = set()

    def time_of(self, device: object, line: int) -> int:
        if device in self._seen:
            if (interval_ms := self._text.context.interval_ms) is None:
                raise self._text.error(line, f"the rows have no times. Add {self._remedy}")
            self._at_ms += interval_ms
            if self._at_ms >= LATEST_MS:
                raise self._text.error(line, "the log would last over a century. Check --interval")
            self._seen.clear()
        self._seen.add(device)
        return self._at_ms
