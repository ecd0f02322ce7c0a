"""What the routes under /api/v1/quarantine take and give.

GET  /api/v1/quarantine?limit=N                           QuarantineStatus
POST /api/v1/quarantine/release        ReleaseRequest     Outcome
POST /api/v1/quarantine/reset-breaker  QuarantineRequest  Outcome
"""

from typing import Literal

from msgspec import Struct

from gpuwarden_common.limits import Text
from gpuwarden_sinks.quarantine.settings import Step

ROUTE = "/api/v1/quarantine"

Action = Literal[
    "quarantined",
    "condition_set",
    "cordoned",
    "evicted",
    "returned",
    "left_alone",
    "refused",
    "breaker_tripped",
    "breaker_reset",
]


class QuarantineEntry(Struct, kw_only=True):
    """One line of the log. `by` names the person who asked for it."""

    at_ms: int
    action: Action
    reason: str
    node: str = ""
    incident: str = ""
    by: str = ""


class QuarantinedNode(Struct, kw_only=True):
    """`steps` are those that gpuwarden has carried out, and `waits_for` is a sentence.

    `release_refusal` says why a release would be refused now, and is null if it would not.
    """

    node: str
    incident: str
    since_ms: int
    reason: str
    steps: tuple[Step, ...]
    waits_for: str
    release_refusal: str | None


class QuarantineStatus(Struct, kw_only=True):
    """`steps` are those turned on. `paused` says why the server does not act just now."""

    cluster: str
    steps: tuple[Step, ...]
    paused: str | None
    breaker_tripped_at_ms: int | None
    breaker_limit: int
    nodes: list[QuarantinedNode]
    log: list[QuarantineEntry]


class QuarantineRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    by: Text = ""


class ReleaseRequest(QuarantineRequest, kw_only=True, forbid_unknown_fields=True):
    node: Text
