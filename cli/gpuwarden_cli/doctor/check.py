"""One answer of the doctor."""

from typing import Literal

from msgspec import Struct

Status = Literal["ok", "note", "warning", "problem"]

# A smaller skew is hidden by network delay and the one-second resolution of an HTTP date.
_SKEW_SECONDS_MAX = 5


class Check(Struct, frozen=True, omit_defaults=True):
    """A `problem` is something that the settings ask for, and that does not work."""

    area: str
    subject: str
    status: Status
    detail: str
    exporter_lines: tuple[str, ...] = ()
    """The lines of dcgm-exporter's metrics file that would mend it."""


def clock_check(peer: str, ahead_seconds: float) -> Check:
    if abs(ahead_seconds) <= _SKEW_SECONDS_MAX:
        return Check("clock", peer, "ok", f"Agrees within {_SKEW_SECONDS_MAX} s.")
    way = "ahead of" if ahead_seconds > 0 else "behind"
    detail = f"This clock is {abs(ahead_seconds):,.0f} s {way} that one. Run NTP on both machines."
    return Check("clock", peer, "warning", detail)
