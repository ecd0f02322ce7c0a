"""How commands ask the server."""

import http.client
import urllib.error
import urllib.request
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from gpuwarden_cli.config.options import SERVER_ADDRESS
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.access import is_loopback
from gpuwarden_cli.daemons.tokens import client_token
from gpuwarden_common.errors import UserError

T = TypeVar("T")

_TIMEOUT_SECONDS = 60
_DOWNLOAD_TIMEOUT_SECONDS = 3600


class ServerAway(UserError):
    """No server answers. A command that can read the stored files does that instead."""


class Client:
    """The server's JSON API. `url` is where it last answered, or else where it is first sought."""

    def __init__(self, settings: Settings, server: str | None = None) -> None:
        self._urls = server_urls(settings, server)
        self.url = self._urls[0]
        self._token = client_token(settings)

    def get(self, path: str, answer: type[T], **query: object) -> T:
        """Return the answer, decoded. Parameters that are None are left out."""
        return self._decode(self._open(_with_query(path, query), None).read(), answer)

    def download(self, path: str, **query: object) -> http.client.HTTPResponse:
        """Return the answer as a stream. The server may take long to make it."""
        return self._open(_with_query(path, query), None, _DOWNLOAD_TIMEOUT_SECONDS)

    def post(self, path: str, answer: type[T], body: object) -> T:
        return self._decode(self._open(path, msgspec.json.encode(body)).read(), answer)

    def _open(
        self, path: str, body: bytes | None, timeout_seconds: float = _TIMEOUT_SECONDS
    ) -> http.client.HTTPResponse:
        failures = []
        for url in self._urls:
            try:
                response = self._send(url, path, body, timeout_seconds)
            except urllib.error.HTTPError as error:
                self.url = url
                raise UserError(self._refusal(error)) from None
            except (OSError, ValueError, http.client.HTTPException) as error:
                failures.append(f"{url} ({_cause(error)})")
                if not isinstance(error, urllib.error.URLError):
                    break  # The request may have arrived, and must not be carried out twice.
            else:
                self.url, self._urls = url, [url]
                return response
        raise ServerAway(
            f"No server answers at {' or '.join(failures)}. "
            "Start `gpuwarden serve`, `run` or `demo`, or name one with --server."
        )

    def _send(
        self, url: str, path: str, body: bytes | None, timeout_seconds: float
    ) -> http.client.HTTPResponse:
        request = urllib.request.Request(url + path, body, {"Content-Type": "application/json"})
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        proxies: dict[str, str] | None = {} if is_loopback(urlsplit(url).hostname) else None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        response: http.client.HTTPResponse = opener.open(request, timeout=timeout_seconds)
        return response

    def _refusal(self, error: urllib.error.HTTPError) -> str:
        try:
            return msgspec.json.decode(error.read(), type=dict[str, str])["error"]
        except (msgspec.DecodeError, KeyError):
            return (
                f"{self.url} answered {error.code}. Check that --server names gpuwarden's server."
            )

    def _decode(self, body: bytes, answer: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=answer)
        except msgspec.DecodeError as error:
            raise UserError(
                f"Cannot read the answer of {self.url}: {error}. "
                "Check that it is gpuwarden's server, and of this release."
            ) from None


def server_urls(settings: Settings, server: str | None = None) -> list[str]:
    """Return where to seek the server, in order. A killed server leaves its address behind."""
    if server:
        addresses = [server]
    elif settings.http.url:
        addresses = [settings.http.url, _address_in_state_dir(settings)]
    else:
        addresses = [_address_in_state_dir(settings), SERVER_ADDRESS]
    urls = (each if "://" in each else f"http://{each}" for each in addresses if each)
    return list(dict.fromkeys(url.rstrip("/") for url in urls))


def _address_in_state_dir(settings: Settings) -> str:
    try:
        return settings.lock_path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cause(error: Exception) -> object:
    reason = getattr(error, "reason", error)
    return getattr(reason, "strerror", None) or reason


def _with_query(path: str, query: dict[str, object]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True)}"
