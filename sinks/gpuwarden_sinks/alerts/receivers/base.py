"""What PagerDuty, Alertmanager and webhooks have in common."""

import hashlib
import ipaddress
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Final, Literal
from urllib.parse import urlsplit

import aiohttp
import msgspec

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_sinks.alerts.alert import Alert
from gpuwarden_sinks.alerts.grouping import Group
from gpuwarden_sinks.alerts.outbox import Address, Sent

TIMEOUT_SECONDS: Final = 10

Action = Literal["open", "update", "resolve", "supersede", "withdraw"]
"""The last three close an alert: it is over, a graver one took its place, or it is unwanted."""
CLOSING: Final = ("resolve", "supersede", "withdraw")


@dataclass(frozen=True)
class Message:
    action: Action
    id: str
    alert: Alert


@dataclass(frozen=True)
class DeliveryResult:
    """A `missed` request had no effect, an `unsure` one may have, a `refused` one never will."""

    outcome: Literal["delivered", "missed", "unsure", "refused"]
    cause: str = ""
    retry_after_seconds: float = 0


@dataclass(frozen=True)
class Limits:
    """What critical alerts may use beyond `routine_requests_max` is kept free for them."""

    window_seconds: float
    requests_max: int
    routine_requests_max: int
    routine_in_flight_max: int
    batch_max: int


class Receiver:
    """One place to send to. Two receivers that reach the same place have one `destination`."""

    limits: ClassVar[Limits]
    closes_superseded: ClassVar[bool] = True
    resend_seconds: float | None = None

    def __init__(self, address: Address, url: str, public_url: str, key: str = "") -> None:
        self.address = address
        place = msgspec.json.encode([address.receiver.partition(".")[0], url, key])
        self.destination = hashlib.blake2b(place, digest_size=8).hexdigest()
        self._url = url
        self._public_url = public_url.rstrip("/")

    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        raise NotImplementedError

    def headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json", "User-Agent": "gpuwarden"}

    def identify(self, group: Group, records: Mapping[str, Sent]) -> str:
        """Return the id under which a group should be open, given its subject's records.

        An escalation gets a new id, since a repeat under the old one would wake nobody. So does an
        alert whose forerunner is being closed, which it then need not wait for.
        """
        live = [r for r in records.values() if r.alert.key == group.key and r.state != "closing"]
        gravest = max(live, key=lambda r: (SEVERITY_RANK[r.severity], r.id), default=None)
        if gravest and SEVERITY_RANK[gravest.severity] >= SEVERITY_RANK[group.severity]:
            return gravest.id
        id_ = first = f"{group.key}/critical" if group.severity == "critical" else group.key
        count = 1
        while id_ in records:
            count += 1
            id_ = f"{first}#{count}"
        return id_

    def link(self, page: str) -> str:
        return self._public_url + page if self._public_url else ""

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # No request may queue for a connection behind one that hangs.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS, connect=TIMEOUT_SECONDS / 2),
            trust_env=not _is_local(urlsplit(self._url).hostname or ""),
        )

    async def send(
        self, session: aiohttp.ClientSession, messages: Sequence[Message], now_ms: int
    ) -> DeliveryResult:
        """Make one request. A cause never quotes the reply or the error: both can hold the URL."""
        body = msgspec.json.encode(self.body(messages, now_ms))
        try:
            async with session.post(
                self._url, data=body, headers=self.headers(), allow_redirects=False
            ) as response:
                return self.judge(response.status, response.headers.get("Retry-After", ""))
        except aiohttp.ClientSSLError:
            return DeliveryResult(
                "missed", "TLS failed; name a private authority in $SSL_CERT_FILE"
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return DeliveryResult("missed", "cannot connect; check the address and the network")
        except TimeoutError:
            return DeliveryResult("unsure", f"no answer within {TIMEOUT_SECONDS} s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return DeliveryResult("unsure", f"the request broke off ({type(error).__name__})")

    def judge(self, status: int, retry_after: str) -> DeliveryResult:
        cause = f"it answered {status}"
        wait_seconds = float(retry_after) if retry_after.isdecimal() else 0
        if 200 <= status < 300:
            return DeliveryResult("delivered")
        if status == 400:
            return DeliveryResult("refused", f"{cause}; check the receiver's key and URL")
        if status >= 500:
            return DeliveryResult("unsure", cause, wait_seconds)
        if status == 429:
            return DeliveryResult("missed", f"{cause}, too many requests", wait_seconds)
        return DeliveryResult("missed", f"{cause}; check the receiver's URL and credentials")


def _is_local(host: str) -> bool:
    """Whether $HTTPS_PROXY must not apply."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
