"""The client of Prometheus's query API, for blocking and for asynchronous callers."""

import asyncio
import os
import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, Generic, Self, TypeVar
from urllib.parse import unquote, urlsplit

import httpx2
import msgspec
import orjson

from gpuwarden_common.errors import UserError
from gpuwarden_common.prometheus_settings import PrometheusSettings
from gpuwarden_schemas import Secret

_RESPONSE_BYTES_MAX: Final = 128 << 20
_LIMIT_WORDS: Final = re.compile(r"too many|limit|exceed|timed out|timeout", re.IGNORECASE)
_TOKEN_VARIABLE: Final = "GPUWARDEN_PROMETHEUS_TOKEN"
_URL_REMEDY: Final = "Give the URL that comes before /api/v1/query"
_T = TypeVar("_T")


class PrometheusError(UserError):
    """A query failed. Neither `cause` nor the message holds a credential."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause


class QueryTooLarge(PrometheusError):
    """The server may answer a query for fewer points."""


class TemporaryFailure(PrometheusError):
    """The same query may work in a moment."""


class ResultSeries(msgspec.Struct, gc=False):
    """One series of a result. An instant vector has `value`, and a range has `values`."""

    metric: dict[str, str | None]
    value: tuple[float, str | float] | None = None
    values: list[tuple[float, str | float]] = []


class UnparsedSeries(msgspec.Struct, gc=False):
    """A series whose points are still JSON, for a caller that reads very many."""

    metric: dict[str, str | None]
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _Data(msgspec.Struct, Generic[_T]):
    result: list[_T]


class _Response(msgspec.Struct, Generic[_T]):
    data: _T
    warnings: list[str] | None = None


class PrometheusClient:
    """Makes one attempt at each query, and raises PrometheusError. Retrying is up to the caller.

    `name` is the URL without its credentials. `token` is called for each query, so that a rotated
    token takes effect, and a login in the URL wins over it. Errors name `token_setting`.
    """

    def __init__(
        self,
        url: str,
        *,
        token: Callable[[], str],
        token_setting: str,
        headers: Mapping[str, str | Secret] | None = None,
        timeout_seconds: float = 130,  # Just past Prometheus's own limit for a query.
        use_proxy_variables: bool = True,
        on_warning: Callable[[str], None] = lambda warning: None,
    ) -> None:
        """Raise ValueError if `url` is not a URL."""
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it is not a URL")
        path = re.sub(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$", "", parts.path, count=1)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        login = unquote(parts.username or ""), unquote(parts.password or "")
        self._options: dict[str, Any] = {
            "auth": None if parts.username is None else login,
            "headers": {"User-Agent": "gpuwarden"},
            "timeout": timeout_seconds,
            "follow_redirects": True,
            "trust_env": use_proxy_variables,
            "verify": ssl.create_default_context(),
        }
        self._headers = headers or {}
        self._token = token
        self._token_setting = token_setting
        self._on_warning = on_warning
        self._has_answered = False

    @classmethod
    def from_settings(cls, settings: PrometheusSettings, **options: Any) -> Self:
        """Return the client of the `[prometheus]` table. `options` are those of the constructor."""
        secret = settings.token
        try:
            return cls(
                settings.url,
                token=lambda: secret.reveal() if secret else os.environ.get(_TOKEN_VARIABLE, ""),
                token_setting=f"prometheus.token or {_TOKEN_VARIABLE}",
                headers=settings.headers,
                **options,
            )
        except ValueError:
            raise UserError(
                "--prometheus or prometheus.url is not a URL. Write it as http://HOST:9090."
            ) from None

    def query(self, endpoint: str, **parameters: str) -> list[ResultSeries]:
        """Return the result from the endpoint `query` or `query_range`."""
        return self._get(endpoint, parameters, _Response[_Data[ResultSeries]]).result

    def query_unparsed(self, **parameters: str) -> list[UnparsedSeries]:
        """Return the result of an instant query for a range of points."""
        return self._get("query", parameters, _Response[_Data[UnparsedSeries]]).result

    def metric_names(self, from_ms: int, to_ms: int) -> list[str]:
        """Return every metric's name. The server may add names from around this time."""
        span = {"start": seconds(from_ms), "end": seconds(to_ms)}
        return self._get("label/__name__/values", span, _Response[list[str] | None]) or []

    def _get(self, endpoint: str, parameters: dict[str, str], shape: type[_Response[_T]]) -> _T:
        request, body = self._request(endpoint, parameters), bytearray()
        with (
            self._network_errors(),
            httpx2.Client(**self._options) as client,
            client.stream("GET", **request) as response,
        ):
            for data in response.iter_bytes():
                self._append(body, data)
        return self._result(response, body, shape)

    async def query_async(self, endpoint: str, **parameters: str) -> list[ResultSeries]:
        """Do what `query` does, without blocking."""
        request, body = self._request(endpoint, parameters), bytearray()
        with self._network_errors():
            async with (
                asyncio.timeout(self._options["timeout"]),
                httpx2.AsyncClient(**self._options) as client,
                client.stream("GET", **request) as response,
            ):
                async for data in response.aiter_bytes():
                    self._append(body, data)
        return self._result(response, body, _Response[_Data[ResultSeries]]).result

    def _request(self, endpoint: str, parameters: dict[str, str]) -> dict[str, Any]:
        token = "" if self._options["auth"] else self._token().strip().removeprefix("Bearer ")
        if not (token.isascii() and token.isprintable()):
            cause = f"{self._token_setting} has characters that no token has"
            raise PrometheusError(cause, "Set it again")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        for name, given in self._headers.items():
            value = given.reveal() if isinstance(given, Secret) else given.strip()
            if not (value.isascii() and value.isprintable()):
                cause = f"prometheus.headers.{name} has characters that no header has"
                raise PrometheusError(cause, "Set it again")
            headers[name.replace("_", "-")] = value  # A variable's name cannot have dashes.
        return {"url": f"{self.name}/api/v1/{endpoint}", "params": parameters, "headers": headers}

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        # ImportError and ValueError come from a proxy variable that httpx2 cannot use.
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ImportError, ValueError) as error:
            root: BaseException = error
            while not isinstance(root, OSError) and (inner := root.__cause__ or root.__context__):
                root = inner
            reason = getattr(root, "strerror", None) or str(root) or "no answer in time"
            cause = f"{self.name} cannot be reached: {reason.rstrip('.')}"
            if self._has_answered:
                raise TemporaryFailure(cause, "Try again later") from None
            if isinstance(root, ssl.SSLCertVerificationError):
                raise PrometheusError(cause, "Put its CA certificate in SSL_CERT_FILE") from None
            raise PrometheusError(cause, "Check the URL") from None

    def _append(self, body: bytearray, data: bytes) -> None:
        body += data
        if len(body) > _RESPONSE_BYTES_MAX:
            raise QueryTooLarge(f"{self.name} sent over 128 MiB", "Query less")

    def _result(self, response: httpx2.Response, body: bytearray, shape: type[_Response[_T]]) -> _T:
        if not response.is_success:
            raise self._status_error(response, body)
        try:
            decoded = msgspec.json.decode(body, type=shape)
        except ValueError:
            if self._has_answered:
                raise TemporaryFailure(f"{self.name} sent broken JSON", "Try again later") from None
            cause = f"{self.name} answers, but not as Prometheus does; it may be a login page"
            raise PrometheusError(cause, _URL_REMEDY) from None
        self._has_answered = True
        for warning in decoded.warnings or ():
            self._on_warning(f"{self.name} warned: {warning[:200]}")
        return decoded.data

    def _status_error(self, response: httpx2.Response, body: bytearray) -> PrometheusError:
        status = response.status_code
        cause = f"{self.name} answered {status}"
        if re.search(rb"no org id|X-Scope-OrgID", body[:200], re.IGNORECASE):
            remedy = 'Set prometheus.headers = { X-Scope-OrgID = "TENANT" }'
            return PrometheusError(f"{cause}, as it needs to know the tenant", remedy)
        if status in (401, 403):
            sent = "Authorization" in response.request.headers
            remedy = "Check the credentials" if sent else f"Set {self._token_setting}"
            return PrometheusError(cause, remedy)
        try:
            detail = str(orjson.loads(body)["error"])[:200].rstrip(".")
        except (ValueError, TypeError, KeyError):
            detail = ""
        cause = f"{cause} {detail}".strip()
        if status in (413, 422, 504) or (status != 429 and _LIMIT_WORDS.search(detail)):
            return QueryTooLarge(cause, "Query less")
        if status == 429 or status >= 500:
            return TemporaryFailure(cause, "Try again later")
        return PrometheusError(cause, _URL_REMEDY)


def seconds(at_ms: int) -> str:
    """Write a time or a step as the query API takes it."""
    return f"{at_ms / 1000:.3f}"
