"""Who is calling. The daemon decides that for each request, before its route runs."""

from contextvars import ContextVar

from msgspec import Struct

from gpuwarden_common.text import bounded, printable


class Caller(Struct, frozen=True):
    """`user` is the name that a trusted proxy gave, if any did."""

    user: str | None
    may_write: bool


NOBODY = Caller(user=None, may_write=False)
current_caller = ContextVar("current_caller", default=NOBODY)


def acting_user(claimed: str) -> str:
    """Return the name to record for a change: the proxy's, or else the request's own `by`."""
    return bounded(printable(current_caller.get().user or claimed.strip()))
