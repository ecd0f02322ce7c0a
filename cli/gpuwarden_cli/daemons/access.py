"""Who may call which route."""

import hmac
import ipaddress
import logging
from typing import TYPE_CHECKING

from gpuwarden_common.errors import UserError
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_schemas import Secret

if TYPE_CHECKING:
    from aiohttp import web

log = logging.getLogger(__name__)
_token_problem = ProblemLog(log, level=logging.ERROR, repeat_seconds=60)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def may_call(request: "web.Request", token: Secret, *, bound_to_loopback: bool) -> bool:
    """Whether a request is allowed.

    All data is under /api/. Probes, metrics, the dashboard's static files and the extender, whose
    caller cannot send a token and which changes nothing, are outside it.
    """
    if not request.path.startswith("/api/"):
        return True
    # The Host header keeps out web pages whose own name was made to resolve to loopback, and
    # proxies that publish the port.
    local = bound_to_loopback and is_loopback(request.url.host)
    if local and request.method in ("GET", "HEAD"):
        return True
    given = request.headers.get("Authorization", "").encode(errors="replace")
    try:
        return hmac.compare_digest(given, f"Bearer {token.reveal()}".encode())
    except UserError as error:
        _token_problem.report(f"No token is accepted. {error}")
        return False
