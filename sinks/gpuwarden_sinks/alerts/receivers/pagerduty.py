"""PagerDuty's Events API v2."""

from collections.abc import Sequence
from typing import Final

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import rfc3339
from gpuwarden_schemas import Severity
from gpuwarden_sinks.alerts.alert import clip
from gpuwarden_sinks.alerts.outbox import Address
from gpuwarden_sinks.alerts.receivers.base import CLOSING, Limits, Message, Receiver

_KEY_LENGTH: Final = 32
_SEVERITIES: Final[dict[Severity, str]] = {
    "info": "info",
    "notice": "info",
    "warning": "warning",
    "critical": "critical",
}


class PagerDuty(Receiver):
    # PagerDuty allows about 120 a minute. The extra second covers the time on the way.
    limits = Limits(
        window_seconds=61,
        requests_max=120,
        routine_requests_max=90,
        routine_in_flight_max=4,
        batch_max=1,
    )

    def __init__(self, address: Address, public_url: str) -> None:
        self._key = address.secret.reveal() if address.secret else ""
        if len(self._key) != _KEY_LENGTH:
            raise UserError(
                f"The routing key has {len(self._key)} characters, not {_KEY_LENGTH}. "
                "Use the integration key of an Events API v2 integration."
            )
        super().__init__(address, address.url, public_url, self._key)

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        (message,) = messages
        event: dict[str, object] = {"routing_key": self._key, "dedup_key": message.id}
        if message.action in CLOSING:
            return event | {"event_action": "resolve"}
        alert = message.alert
        details = {
            **alert.names,
            "kinds": alert.kinds,
            "team": alert.team,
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
