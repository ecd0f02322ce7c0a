"""Prometheus's query API over HTTP: credentials, retries, and errors that a person can act on."""

import base64
import gzip
import os
import re
import ssl
import time
import zlib
from http.client import HTTPException
from typing import Any, Final
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.prometheus_json import Result
from gpuwarden_common.errors import UserError

TOKEN_VARIABLE: Final = "GPUWARDEN_PROMETHEUS_TOKEN"
_RETRY_SECONDS: Final = (0.5, 2, 8, 20)
_TIMEOUT_SECONDS: Final = 130  # Just past Prometheus's own limit for a query.
_ANSWER_BYTES_MAX: Final = 128 << 20
_LIMIT_WORDS: Final = re.compile(r"too many|limit|exceed|timed out|timeout", re.IGNORECASE)


class TooMuch(Exception):
    """The server will not answer so large a query."""


class _Passing(Exception):
    """A failure that may be gone in a moment."""


class _Data(msgspec.Struct):
    result: list[Result]


class _Answer(msgspec.Struct):
    data: _Data
    warnings: list[str] | None = None


class PrometheusApi:
    """It only reads. `name` is the URL without its credentials, and is all that is ever shown."""

    def __init__(self, url: str, context: ReadContext) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise UserError("--prometheus is not a URL. Write it as http://HOST:9090.") from None
        path = re.sub(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$", "", parts.path, count=1)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._authorization = _authorization(parts.username, parts.password)
        self._context = context
        self._has_answered = False

    def ask(self, endpoint: str, **parameters: str) -> list[Result]:
        """Return a query's series, or raise TooMuch or UserError."""
        url = f"{self.name}/api/v1/{endpoint}?{urlencode(parameters)}"
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                return self._decoded(self._get(url))
            except _Passing as failure:
                if (pause := next(pauses, None)) is None:
                    raise UserError(f"{self.name} keeps failing: {failure}. Try later.") from None
                time.sleep(pause)

    def _get(self, url: str) -> bytes:
        request = Request(url, headers={"Accept-Encoding": "gzip", "User-Agent": "gpuwarden"})
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            try:
                with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                    return _body(response)
            except HTTPError as error:
                with error:
                    raise self._refusal(error.code, _body(error)) from None
        except (OSError, HTTPException, EOFError, zlib.error, UnicodeError) as error:
            cause = getattr(error, "reason", error) if isinstance(error, OSError) else error
            if self._has_answered:
                raise _Passing(cause) from None
            untrusted = isinstance(cause, ssl.SSLCertVerificationError)
            remedy = "Name its authority in SSL_CERT_FILE" if untrusted else "Check the URL"
            said = getattr(cause, "strerror", None) or cause
            raise UserError(f"Cannot reach {self.name}: {said}. {remedy}.") from None

    def _refusal(self, status: int, body: bytes) -> Exception:
        if status in (401, 403):
            remedy = "Check the credentials" if self._authorization else f"Set {TOKEN_VARIABLE}"
            return UserError(f"{self.name} answered {status}. {remedy}.")
        try:
            said = str(msgspec.json.decode(body)["error"])[:200].rstrip(".")
        except (ValueError, TypeError, KeyError, RecursionError):
            said = ""
        answer = f"{status} {said}".strip()
        if status in (413, 422, 504) or (status != 429 and _LIMIT_WORDS.search(said)):
            return TooMuch(answer)
        if status == 429 or status >= 500:
            return _Passing(f"it answers {answer}")
        return UserError(
            f"{self.name} answered {answer}. Give the URL that comes before /api/v1/query."
        )

    def _decoded(self, body: bytes) -> list[Result]:
        try:
            answer = msgspec.json.decode(body, type=_Answer)
        except ValueError:
            if self._has_answered:
                raise _Passing("its answer is broken") from None
            raise UserError(
                f"{self.name} answers, but not as Prometheus does; it may be a login page. "
                "Give the URL that comes before /api/v1/query."
            ) from None
        self._has_answered = True
        for warning in answer.warnings or ():
            self._context.note(f"{self.name} warned: {warning[:200]}")
        return answer.data.result


def _authorization(user: str | None, password: str | None) -> str:
    if user is not None:
        login = f"{unquote(user)}:{unquote(password or '')}"
        return f"Basic {base64.b64encode(login.encode(errors='replace')).decode()}"
    token = os.environ.get(TOKEN_VARIABLE, "").strip().removeprefix("Bearer ")
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE} has characters that no token has. Set it again.")
    return f"Bearer {token}" if token else ""


def _body(response: Any) -> bytes:
    packed = response.headers.get("Content-Encoding") == "gzip"
    body: bytes = (gzip.GzipFile(fileobj=response) if packed else response).read(_ANSWER_BYTES_MAX)
    if len(body) == _ANSWER_BYTES_MAX:
        raise TooMuch("the answer is over 128 MiB")
    return body
