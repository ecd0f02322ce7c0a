"""One replica of Alertmanager."""

from collections.abc import Mapping, Sequence
from typing import Final

from gpuwarden_common.text import rfc3339
from gpuwarden_sinks.alerts.grouping import Group
from gpuwarden_sinks.alerts.outbox import Address, Sent
from gpuwarden_sinks.alerts.receivers.base import CLOSING, DeliveryResult, Limits, Message, Receiver
from gpuwarden_sinks.fleet.kinds import KINDS

_PATH: Final = "/api/v2/alerts"
# Long, so that a server that is away does not resolve its alerts and then page for them again.
_LIFETIME_MS: Final = 3_600_000


class Alertmanager(Receiver):
    limits = Limits(
        window_seconds=1,
        requests_max=100,
        routine_requests_max=20,
        routine_in_flight_max=2,
        batch_max=200,
    )

    def __init__(self, address: Address, public_url: str, resend_seconds: float | None) -> None:
        super().__init__(address, address.url.rstrip("/").removesuffix(_PATH) + _PATH, public_url)
        self.resend_seconds = resend_seconds
        self._token = address.secret.reveal() if address.secret else ""

    def identify(self, group: Group, records: Mapping[str, Sent]) -> str:
        """Labels are the identity here, and these are all that can change in them."""
        return f"{group.key} {group.severity} {group.team}"

    def headers(self) -> dict[str, str]:
        bearer = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return super().headers() | bearer

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        return [self._alert(message, now_ms) for message in messages]

    def judge(self, status: int, retry_after: str) -> DeliveryResult:
        if status == 400:
            return DeliveryResult(
                "unsure", "it answered 400, and may have kept some alerts; check urls"
            )
        return super().judge(status, retry_after)

    def _alert(self, message: Message, now_ms: int) -> dict[str, object]:
        alert = message.alert
        labels = {
            "alertname": KINDS[alert.kinds[0]].alert_name,
            "severity": alert.severity,
            "team": alert.team,
            **alert.names,
        }
        if alert.category == "node_silent":
            labels["outage"] = alert.key.rpartition("/")[2]
        annotations = {"summary": alert.summary, "kinds": ", ".join(alert.kinds)}
        if alert.cost_usd_per_hour is not None:
            annotations["cost_usd_per_hour"] = str(alert.cost_usd_per_hour)
        # Alertmanager refuses an alert that ends before it starts, and a node's clock may be ahead.
        past_ms = now_ms - 1000
        body: dict[str, object] = {
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": annotations,
            "startsAt": rfc3339(min(alert.span_ms[0], past_ms)),
            "endsAt": rfc3339(past_ms if message.action in CLOSING else now_ms + _LIFETIME_MS),
        }
        if link := self.link(alert.page):
            body["generatorURL"] = link
        return body
