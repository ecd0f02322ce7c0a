"""The base of receivers that take JSON over HTTP."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Final
from urllib.parse import urlsplit

from gpuwarden_sinks.alerts.receivers.base import DeliveryResult, Message, Receiver

if TYPE_CHECKING:
    from aiohttp import ClientSession

TIMEOUT_SECONDS: Final = 10


class HttpReceiver(Receiver):
    def body(self, messages: Sequence[Message], now_ms: int) -> object:
        raise NotImplementedError

    def headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json", "User-Agent": "gpuwarden"}

    def connect(self) -> "ClientSession":
        import aiohttp

        return aiohttp.ClientSession(
            # No request may queue for a connection behind one that hangs.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS, connect=TIMEOUT_SECONDS / 2),
            trust_env=not _is_local(urlsplit(self._url).hostname or ""),
        )

    async def send(
        self, connection: "ClientSession", messages: Sequence[Message], now_ms: int
    ) -> DeliveryResult:
        """A cause never quotes the response or the error, because both can contain the URL."""
        import aiohttp
        import orjson

        body = orjson.dumps(self.body(messages, now_ms))
        try:
            async with connection.post(
                self._url, data=body, headers=self.headers(), allow_redirects=False
            ) as response:
                return self.result_of(response.status, response.headers.get("Retry-After", ""))
        except aiohttp.ClientSSLError:
            return DeliveryResult("missed", "TLS failed; for a private CA, set $SSL_CERT_FILE")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return DeliveryResult("missed", "cannot connect; check the address and the network")
        except TimeoutError:
            return DeliveryResult("unsure", f"no response within {TIMEOUT_SECONDS} s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return DeliveryResult("unsure", f"the request was interrupted ({type(error).__name__})")

    def result_of(self, status: int, retry_after: str) -> DeliveryResult:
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


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        complete = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return complete and text.isprintable() and " " not in text


def check_plain_url(name: str, url: str) -> None:
    if not is_http_url(url) or "@" in urlsplit(url).netloc:
        raise ValueError(f"{name} must look like https://HOST[:PORT][/PATH], with no password")


def _is_local(host: str) -> bool:
    """Whether $HTTPS_PROXY must not apply."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
