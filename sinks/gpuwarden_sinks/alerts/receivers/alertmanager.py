"""One replica of Alertmanager."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Final, Self

from gpuwarden_common.settings import about
from gpuwarden_common.text import rfc3339
from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.grouping import Group
from gpuwarden_sinks.alerts.receivers.base import (
    CLOSING,
    DeliveryResult,
    Limits,
    Message,
    ReceiverSettings,
)
from gpuwarden_sinks.alerts.receivers.http import HttpReceiver, check_plain_url
from gpuwarden_sinks.alerts.sent import Address, Sent
from gpuwarden_sinks.fleet.kinds import KINDS

_PATH: Final = "/api/v2/alerts"
# Long, so that alerts do not expire, and then page again, while the server is down.
_LIFETIME_MS: Final = 3_600_000


class AlertmanagerSettings(ReceiverSettings, frozen=True, kw_only=True):
    """An Alertmanager, or a cluster of them."""

    urls: Annotated[
        tuple[str, ...], about("Every replica, such as `http://alertmanager-0:9093`.", min_length=1)
    ]
    token: Annotated[Secret | None, about("Bearer token, if a proxy in front asks for one.")] = None
    resend_seconds: Annotated[
        float, about("How often open alerts are sent again.", ge=0.1, le=900)
    ] = 60

    def __post_init__(self) -> None:
        for url in self.urls:
            check_plain_url("each of urls", url)

    def addresses(self, name: str) -> list[Address]:
        return [Address(name, url, self.token) for url in self.urls]


class Alertmanager(HttpReceiver):
    limits = Limits(
        window_seconds=1,
        requests_max=100,
        routine_requests_max=20,
        routine_in_flight_max=2,
        batch_max=200,
    )
    alerts_per_gpu = True
    _token = ""

    @classmethod
    def create(cls, address: Address, public_url: str, settings: ReceiverSettings | None) -> Self:
        receiver = cls(address, public_url, address.url.rstrip("/").removesuffix(_PATH) + _PATH)
        if isinstance(settings, AlertmanagerSettings):
            receiver.resend_seconds = settings.resend_seconds
        receiver._token = address.secret.reveal() if address.secret else ""
        return receiver

    @staticmethod
    def alert_id(group: Group, records: Mapping[str, Sent]) -> str:
        """Alertmanager identifies an alert by its labels, and only these can change."""
        return f"{group.key} {group.severity} {group.team}"

    def headers(self) -> dict[str, str]:
        bearer = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return super().headers() | bearer

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        return [self._alert(message, now_ms) for message in messages]

    def result_of(self, status: int, retry_after: str) -> DeliveryResult:
        if status == 400:
            return DeliveryResult(
                "unsure", "it answered 400, and may have kept some alerts; check urls"
            )
        return super().result_of(status, retry_after)

    def _alert(self, message: Message, now_ms: int) -> dict[str, object]:
        alert = message.alert
        labels = {
            "alertname": KINDS[alert.kinds[0]].alert_name,
            "severity": alert.severity,
            "team": alert.team,
            **(alert.labels or {}),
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
