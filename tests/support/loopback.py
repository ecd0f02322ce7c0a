"""A blocking HTTP client for services on loopback. It never goes through a proxy.

response = loopback.request("POST", f"{server.url}/path", {"key": "value"})
assert (response.status, response.json()) == (200, {})
"""

import http.client
import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Response:
    status: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def request(
    method: str,
    url: str,
    body: object = None,
    *,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: float = 30,
) -> Response:
    """Send `body` (as JSON unless it is bytes). Any status is returned; no answer is an OSError."""
    parts = urlsplit(url)
    if parts.hostname not in ("127.0.0.1", "localhost"):
        raise ValueError(f"Tests talk to loopback only, not to {url}")
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls)
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=timeout)
    )
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    try:
        connection.request(
            method, target, body, {"Content-Type": "application/json", **(headers or {})}
        )
        response = connection.getresponse()
        return Response(response.status, response.read().decode(errors="replace"))
    except http.client.HTTPException as error:
        raise ConnectionError(f"{method} {url} was cut short: {error!r}") from error
    finally:
        connection.close()
