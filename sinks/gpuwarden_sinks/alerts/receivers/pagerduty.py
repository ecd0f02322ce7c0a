"""PagerDuty's Events API v2."""

from collections.abc import Sequence
from typing import Annotated, Final, Self

from gpuwarden_common.errors import UserError
from gpuwarden_common.settings import about
from gpuwarden_common.text import rfc3339
from gpuwarden_schemas import Secret, Severity
from gpuwarden_sinks.alerts.alert import clip
from gpuwarden_sinks.alerts.receivers.base import (
    CLOSING,
    Limits,
    Message,
    ReceiverSettings,
)
from gpuwarden_sinks.alerts.receivers.http import HttpReceiver, check_plain_url
from gpuwarden_sinks.alerts.sent import Address

_KEY_LENGTH: Final = 32
_SEVERITIES: Final[dict[Severity, str]] = {
    "info": "info",
    "notice": "info",
    "warning": "warning",
    "critical": "critical",
}


class PagerDutySettings(ReceiverSettings, frozen=True, kw_only=True):
    """A PagerDuty service, reached through the Events API v2."""

    routing_key: Annotated[Secret, about("The integration key, of 32 characters.")]
    url: Annotated[str, about("Where events go. EU accounts use events.eu.pagerduty.com.")] = (
        "https://events.pagerduty.com/v2/enqueue"
    )

    def __post_init__(self) -> None:
        check_plain_url("url", self.url)

    def addresses(self, name: str) -> list[Address]:
        return [Address(name, self.url, self.routing_key)]


class PagerDuty(HttpReceiver):
    # PagerDuty allows about 120 a minute. The extra second covers the time in transit.
    limits = Limits(
        window_seconds=61,
        requests_max=120,
        routine_requests_max=60,
        routine_in_flight_max=4,
        batch_max=1,
    )

    @classmethod
    def create(cls, address: Address, public_url: str, settings: ReceiverSettings | None) -> Self:
        key = address.secret.reveal() if address.secret else ""
        if len(key) != _KEY_LENGTH:
            raise UserError(
                f"The routing key has {len(key)} characters, not {_KEY_LENGTH}. "
                "Use the integration key of an Events API v2 integration."
            )
        return cls(address, public_url, address.url, key)

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        (message,) = messages
        event: dict[str, object] = {"routing_key": self._key, "dedup_key": message.id}
        if message.action in CLOSING:
            return event | {"event_action": "resolve"}
        alert = message.alert
        details = {
            "team": alert.team,
            **(alert.labels or {}),
            **alert.names,
            "kinds": alert.kinds,
            "stopped_gpus": alert.stopped_gpus,
            "cost_usd_per_hour": alert.cost_usd_per_hour,
        }
        payload = {
            "summary": alert.summary,
            "source": clip(alert.source, 255),
            "severity": _SEVERITIES[alert.severity],
            "timestamp": rfc3339(alert.span_ms[0]),
            "component": clip(alert.names.get("workload") or alert.names.get("uuid", ""), 255),
            "group": clip(alert.names["cluster"], 255),
            "class": alert.category,
            "custom_details": {name: value for name, value in details.items() if value},
        }
        event |= {
            "event_action": "trigger",
            "client": "gpuwarden",
            "payload": {name: value for name, value in payload.items() if value},
        }
        if link := self.link(alert.page):
            event |= {"client_url": link, "links": [{"href": link, "text": "Open in gpuwarden"}]}
        return event
