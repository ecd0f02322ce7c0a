"""What every receiver provides, whatever protocol it speaks.

The agent loads each receiver's file with the settings, so import large libraries inside methods.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal, Self

import msgspec

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_sinks.alerts.alert import Alert
from gpuwarden_sinks.alerts.grouping import Group
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.sent import Address, Sent, worst_live
from gpuwarden_sinks.fleet.kinds import KINDS

Action = Literal["open", "update", "resolve", "supersede", "withdraw"]
"""The last three close an alert: it is over, another replaced it, or no route wants it."""
CLOSING: Final = ("resolve", "supersede", "withdraw")
_HEADINGS: Final = {"update": "Growing", "withdraw": "Still open, but no longer sent here"}


@dataclass(frozen=True)
class Message:
    action: Action
    id: str
    alert: Alert

    @property
    def heading(self) -> str:
        if self.action == "resolve":
            return KINDS[self.alert.kinds[0]].ended_label
        if self.alert.recipient:
            return "Your workload"
        return _HEADINGS.get(self.action) or self.alert.severity.capitalize()

    @property
    def order(self) -> tuple[bool, int, float]:
        """The sort key that puts the most important first."""
        cost = self.alert.cost_usd_per_hour or 0
        return self.action in CLOSING, -SEVERITY_RANK[self.alert.severity], -cost


@dataclass(frozen=True)
class DeliveryResult:
    """A `missed` request had no effect, an `unsure` one may have, a `refused` one never will."""

    outcome: Literal["delivered", "missed", "unsure", "refused"]
    cause: str = ""
    retry_after_seconds: float = 0


@dataclass(frozen=True)
class Limits:
    """Rate limits. Requests beyond `routine_requests_max` are reserved for critical alerts."""

    window_seconds: float
    requests_max: int
    routine_requests_max: int
    routine_in_flight_max: int
    batch_max: int


class ReceiverSettings(Route, frozen=True, kw_only=True):
    def addresses(self, name: str) -> list[Address]:
        """Return each place to send to, without reading any secret."""
        raise NotImplementedError


class Receiver:
    """One place to send to. Receivers with the same type, `url` and `key` are one `destination`."""

    limits: ClassVar[Limits]
    closes_superseded: ClassVar[bool] = True
    updates_in_place: ClassVar[bool] = True
    """False where an update is one more message for people to read."""
    alerts_per_gpu: ClassVar[bool] = False
    """True where the receiver does its own grouping, so an incident's faults stay apart."""
    resend_seconds: float | None = None

    def __init__(self, address: Address, public_url: str, url: str, key: str = "") -> None:
        self.address = address
        # The hash is stored, so these bytes must never change.
        place = msgspec.json.encode([address.type, url, key])
        self.destination = hashlib.blake2b(place, digest_size=8).hexdigest()
        self._url, self._key = url, key
        self._public_url = public_url.rstrip("/")

    @classmethod
    def create(cls, address: Address, public_url: str, settings: ReceiverSettings | None) -> Self:
        """Read the secret and return the receiver, or raise `UserError`.

        `settings` is None for a receiver that was removed and still has alerts to resolve.
        """
        raise NotImplementedError

    @staticmethod
    def alert_id(group: Group, records: Mapping[str, Sent]) -> str:
        """Return the id under which a group should be open, given its subject's records.

        An escalation gets a new id, since a repeat under the old one would wake nobody. So does an
        alert whose predecessor is being closed, so that it need not wait for that.
        """
        worst = worst_live(group.key, records)
        if worst and SEVERITY_RANK[worst.severity] >= SEVERITY_RANK[group.severity]:
            return worst.id
        id_ = first = f"{group.key}/critical" if group.severity == "critical" else group.key
        count = 1
        while id_ in records:
            count += 1
            id_ = f"{first}#{count}"
        return id_

    def link(self, page: str) -> str:
        return self._public_url + page if self._public_url else ""

    def connect(self) -> AbstractAsyncContextManager[Any]:
        """Return a context that holds what requests share, such as a connection pool."""
        return nullcontext()

    async def send(
        self, connection: Any, messages: Sequence[Message], now_ms: int
    ) -> DeliveryResult:
        """Make one request, with what `connect` gave. A failure is returned, not raised."""
        raise NotImplementedError
