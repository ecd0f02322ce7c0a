"""Who may call which route."""

import hmac
import ipaddress
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final
from urllib.parse import urlsplit

from gpuwarden_cli.config.settings import HttpSettings
from gpuwarden_common.errors import UserError
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import Secret
from gpuwarden_sinks.server.caller import NOBODY, Caller

if TYPE_CHECKING:
    from aiohttp import web

log = logging.getLogger(__name__)
_token_problem = ProblemLog(log, level=logging.ERROR, repeat_seconds=60)

_READING: Final = ("GET", "HEAD")


class AccessDenied(UserError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    """`token` is the one that may write: `settings.token`, or the one that the server made.

    Nothing in a `simulated` server is real, so a caller on the same host may write without it.
    """

    token: Secret
    settings: HttpSettings
    simulated: bool = False

    def admit(self, request: "web.Request", *, bound_to_loopback: bool) -> Caller:
        """Return who is calling, or raise AccessDenied.

        All data is under /api/. Probes, metrics, the dashboard's static files and the extender,
        whose caller cannot send a token and which changes nothing, are outside it.
        """
        reading = request.method in _READING
        if not reading and self._is_from_another_site(request):
            raise AccessDenied(
                403,
                "A page of another site may not change anything. If this is the dashboard "
                "behind a proxy, set http.url to the address that the browser shows.",
            )
        if not request.path.startswith("/api/"):
            return NOBODY
        # The Host header keeps out web pages whose own name was made to resolve to loopback, and
        # proxies that publish the port.
        local = bound_to_loopback and is_loopback(_host_name(request))
        read_only = _bears(request, self.settings.read_token)
        may_write = not read_only and (_bears(request, self.token) or (local and self.simulated))
        if read_only and not reading:
            raise AccessDenied(403, "This token can only read. To change anything, use http.token.")
        if not (may_write or read_only or (local and reading)):
            raise AccessDenied(
                401, "This needs the server's token. Give it in $GPUWARDEN_HTTP__TOKEN."
            )
        return Caller(self._user_from_proxy(request), may_write)

    def _user_from_proxy(self, request: "web.Request") -> str | None:
        settings = self.settings
        if not (settings.user_header and request.remote):
            return None
        peer = ipaddress.ip_address(request.remote)
        if not any(peer in ipaddress.ip_network(each) for each in settings.trusted_proxies):
            return None
        # A proxy that adds its header, and does not replace the browser's, puts its own last.
        return request.headers.getall(settings.user_header, [""])[-1].strip() or None

    def _is_from_another_site(self, request: "web.Request") -> bool:
        """A proxy may add the token to whatever a browser sends, so the token proves nothing here.

        Pages cannot set either header, and other programs send neither. Browsers send
        Sec-Fetch-Site only over HTTPS and to loopback, and Origin with every POST.
        """
        if site := request.headers.get("Sec-Fetch-Site"):
            return site != "same-origin"
        public = urlsplit(self.settings.url.lower())
        own = (None, f"http://{request.host}", f"https://{request.host}")
        return request.headers.get("Origin") not in (*own, f"{public.scheme}://{public.netloc}")


def _host_name(request: "web.Request") -> str | None:
    try:
        return request.url.host
    except ValueError:
        raise UserError("Cannot read the Host header. Give it as HOST or HOST:PORT.") from None


def _bears(request: "web.Request", token: Secret | None) -> bool:
    if token is None:
        return False
    given = request.headers.get("Authorization", "").encode(errors="replace")
    try:
        return hmac.compare_digest(given, f"Bearer {token.reveal()}".encode())
    except UserError as error:
        _token_problem.report(f"A token cannot be read, so it is not accepted. {error}")
        return False
