"""The commands' HTTP client for the server's API."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from gpuwarden_cli.config.options import SERVER_ADDRESS
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.access import is_loopback
from gpuwarden_cli.daemons.tokens import client_token
from gpuwarden_common.errors import UserError

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")

_TIMEOUT_SECONDS = 60
_DOWNLOAD_TIMEOUT_SECONDS = 3600


class ServerUnreachable(UserError):
    """No server answers. A command that can read the stored files does that instead."""


class NotFound(UserError):
    """The server answered 404, as an older one does for a route that it lacks."""


class Client:
    """The server's JSON API. `url` is the address that last answered, or the first one to try."""

    def __init__(self, settings: Settings, server: str | None = None) -> None:
        self._urls = server_urls(settings, server)
        self.url = self._urls[0]
        self._headers = {b"Content-Type": b"application/json"}
        if token := client_token(settings):
            self._headers[b"Authorization"] = f"Bearer {token}".encode(errors="surrogateescape")

    def get(self, path: str, model: type[T], **query: object) -> T:
        """Return the decoded response. Parameters that are None are left out."""
        with self._request("GET", _with_query(path, query)) as response:
            return self._decode(response.read(), model)

    def post(self, path: str, model: type[T], body: object) -> T:
        with self._request("POST", path, msgspec.json.encode(body)) as response:
            return self._decode(response.read(), model)

    def download(self, path: str, target: Path, **query: object) -> "httpx2.Headers":
        """Save the response in a file, and return its headers. The server may take a long time."""
        request = self._request("GET", _with_query(path, query), None, _DOWNLOAD_TIMEOUT_SECONDS)
        with request as response, target.open("wb") as file:
            file.writelines(response.iter_bytes())
            return response.headers

    @contextmanager
    def _request(
        self, method: str, path: str, body: bytes | None = None, timeout: float = _TIMEOUT_SECONDS
    ) -> Iterator["httpx2.Response"]:
        """Try each address in turn, and yield the response before its body is read."""
        import httpx2  # Here, so that commands that call no server start without it.

        not_sent = httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError
        failures = []
        for url in self._urls:
            response = None
            try:
                # A client that is given a transport ignores the proxy variables.
                direct = httpx2.HTTPTransport() if is_loopback(urlsplit(url).hostname) else None
                with (
                    httpx2.Client(
                        transport=direct,
                        timeout=timeout,
                        headers=self._headers,
                        follow_redirects=True,
                    ) as http,
                    http.stream(method, url + path, content=body) as response,
                ):
                    self.url, self._urls = url, [url]
                    if not response.is_success:
                        kind = NotFound if response.status_code == 404 else UserError
                        raise kind(self._error_message(response))
                    yield response
                    return
            # An ImportError says that a SOCKS proxy is set, which needs another package.
            except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, ImportError) as error:
                if response is not None:
                    raise UserError(f"{url} did not finish its response. Try again.") from None
                failures.append(f"{url} ({_cause(error)})")
                if not isinstance(error, not_sent):
                    break  # The request may have arrived, and must not be carried out twice.
        raise ServerUnreachable(
            f"No server answers at {' or '.join(failures)}. "
            "Start `gpuwarden serve`, `run` or `demo`, or name one with --server."
        )

    def _error_message(self, response: "httpx2.Response") -> str:
        try:
            return msgspec.json.decode(response.read(), type=dict[str, str])["error"]
        except (msgspec.DecodeError, KeyError):
            return (
                f"{self.url} answered {response.status_code}. "
                "Check that --server names gpuwarden's server."
            )

    def _decode(self, body: bytes, model: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=model)
        except msgspec.DecodeError as error:
            raise UserError(
                f"Cannot read the response from {self.url}: {error}. "
                "Check that it is a gpuwarden server of the same release."
            ) from None


def server_urls(settings: Settings, server: str | None = None) -> list[str]:
    """Return the addresses to try, in order. The one in state_dir may be a killed server's."""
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


def _cause(error: Exception) -> str:
    return re.sub(r"^\[Errno -?\d+\] ", "", str(error))


def _with_query(path: str, query: dict[str, object]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True)}"
