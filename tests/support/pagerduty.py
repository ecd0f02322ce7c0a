"""A loopback server that holds its clients to the documented rules of PagerDuty's Events API v2.

    def test_pages(pagerduty):  # Sync or async: the server has its own thread.
        configure(url=pagerduty.url, routing_key=pagerduty.routing_key)
        pagerduty.fail(429, times=2)  # Or 500, or HANG or DROP for no answer at all.
        ...
        (alert,) = eventually(lambda: list(pagerduty.open_alerts.values()))
        assert alert.payload["severity"] == "critical"
        assert [request.status for request in pagerduty.requests] == [429, 429, 202]
        assert not pagerduty.rejected

`fail` without `times` lasts until `recover()`. With `processed=True` the event takes effect and
only its answer is lost. `alerts` also keeps resolved ones, so its length counts pages sent. Each
routing key gets 120 events a minute; `PagerDuty(rate_limit=5, rate_window_seconds=1)` is quicker.
"""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

ROUTING_KEY = "0" * 32
HANG = "hang"
"""Keep the connection open and say nothing, until `recover()`."""
DROP = "drop"
"""Close the connection without an answer."""

_PATH = "/v2/enqueue"
_BODY_BYTES_MAX = 512 * 1024
_ACTIONS = ("trigger", "acknowledge", "resolve")
_SEVERITIES = ("critical", "error", "warning", "info")


@dataclass(frozen=True)
class Request:
    at: float
    """On the clock of `time.monotonic()`."""
    event: Any
    """The decoded body, or None if it was not JSON."""
    status: int | str
    """The HTTP status, HANG or DROP."""
    errors: tuple[str, ...] = ()


@dataclass
class Alert:
    routing_key: str
    dedup_key: str
    events: list[dict[str, Any]]
    """Every event that reached this alert, starting with the trigger that opened it."""
    state: str = "triggered"

    @property
    def payload(self) -> dict[str, Any]:
        """The opening trigger's. PagerDuty does not promise that a later one changes it."""
        return self.events[0]["payload"]


@dataclass
class _Fault:
    answer: int | str
    remaining: float
    processed: bool


class PagerDuty:
    routing_key = ROUTING_KEY

    def __init__(self, *, rate_limit: int = 120, rate_window_seconds: float = 60) -> None:
        self.rate_limit = rate_limit
        self.rate_window_seconds = rate_window_seconds
        self.requests: list[Request] = []
        self.alerts: list[Alert] = []
        self._open: dict[tuple[str, str], Alert] = {}
        self._accepted_at: dict[str, list[float]] = {}
        self._fault: _Fault | None = None
        self._recovered = threading.Event()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.pagerduty = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{_PATH}"

    @property
    def open_alerts(self) -> dict[str, Alert]:
        """Unresolved alerts by dedup key. Use `alerts` to tell routing keys apart."""
        with self._lock:
            return {alert.dedup_key: alert for alert in self._open.values()}

    @property
    def accepted(self) -> list[dict[str, Any]]:
        """The events that were answered with 202, in order."""
        return [request.event for request in self.requests if request.status == 202]

    @property
    def rejected(self) -> list[Request]:
        """The requests that broke a rule of the format, with the reasons in `errors`."""
        return [request for request in self.requests if request.errors]

    def fail(self, answer: int | str, times: int | None = None, *, processed: bool = False) -> None:
        with self._lock:
            self._fault = _Fault(answer, float("inf") if times is None else times, processed)

    def recover(self) -> None:
        """Answer normally again, and close the connections that hang."""
        with self._lock:
            self._fault = None
            self._recovered.set()
            self._recovered = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.recover()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path: str, body: bytes) -> tuple[int, dict[str, Any]] | None:
        """Return the status and body of the reply, or None to close the connection."""
        event = None
        with suppress(ValueError):
            event = json.loads(body, parse_constant=_refuse_constant)
        errors = tuple(_violations(event, len(body))) if path == _PATH else (f"No route {path}",)
        with self._lock:
            now = time.monotonic()
            status: int | str
            if (fault := self._fault) and fault.remaining > 0:
                fault.remaining -= 1
                status, reply = fault.answer, {"status": "failure"}
                if fault.processed and not errors:
                    self._process(event, now)
            elif errors:
                status = 400 if path == _PATH else 404
                reply = {"status": "invalid event", "errors": errors}
            else:
                status, reply = self._process(event, now)
            self.requests.append(Request(now, event, status, errors))
            recovered = self._recovered
        if status == HANG:
            recovered.wait()
        return (status, reply) if isinstance(status, int) else None

    def _process(self, event: dict[str, Any], now: float) -> tuple[int, dict[str, Any]]:
        recent = self._accepted_at.setdefault(event["routing_key"], [])
        recent[:] = [at for at in recent if now - at < self.rate_window_seconds]
        if len(recent) >= self.rate_limit:
            return 429, {"status": "throttle event"}
        recent.append(now)

        dedup_key = event.get("dedup_key") or uuid.uuid4().hex
        key, action = (event["routing_key"], dedup_key), event["event_action"]
        if action == "trigger" and key not in self._open:
            self._open[key] = Alert(*key, events=[])
            self.alerts.append(self._open[key])
        if alert := self._open.get(key):
            alert.events.append(event)
            if action == "acknowledge":
                alert.state = "acknowledged"
            elif action == "resolve":
                self._open.pop(key).state = "resolved"
        return 202, {"status": "success", "message": "Event processed", "dedup_key": dedup_key}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _violations(event: Any, size_bytes: int) -> Iterator[str]:
    if size_bytes > _BODY_BYTES_MAX:
        yield f"The body has {size_bytes} bytes; the limit is {_BODY_BYTES_MAX}"
    if not isinstance(event, dict):
        yield "The body is not a JSON object"
        return
    if not _is_text(event.get("routing_key"), 32, 32):
        yield "'routing_key' must have 32 characters"
    if (action := event.get("event_action")) not in _ACTIONS:
        yield f"'event_action' must be one of {_ACTIONS}"
    key_is_generated = action == "trigger" and event.get("dedup_key") is None
    if not key_is_generated and not _is_text(event.get("dedup_key"), 1, 255):
        yield "'dedup_key' must have 1 to 255 characters"
    for name, required in (("links", "href"), ("images", "src")):
        items = event.get(name, [])
        if not isinstance(items, list) or not all(
            isinstance(item, dict) and _is_text(item.get(required)) for item in items
        ):
            yield f"'{name}' must be a list of objects with '{required}'"
    if action == "trigger":
        yield from _payload_violations(event.get("payload"))


def _payload_violations(payload: Any) -> Iterator[str]:
    if not isinstance(payload, dict):
        yield "'payload' is required on a trigger"
        return
    if not _is_text(payload.get("summary"), 1, 1024):
        yield "'payload.summary' must have 1 to 1024 characters"
    if not _is_text(payload.get("source")):
        yield "'payload.source' is required"
    if payload.get("severity") not in _SEVERITIES:
        yield f"'payload.severity' must be one of {_SEVERITIES}"
    for name in ("component", "group", "class"):
        if not isinstance(payload.get(name), str | None):
            yield f"'payload.{name}' must be a string"
    if payload.get("timestamp") is not None:
        try:
            datetime.fromisoformat(payload["timestamp"])
        except (TypeError, ValueError):
            yield "'payload.timestamp' must be an ISO 8601 time"


def _is_text(value: object, length_min: int = 1, length_max: int = _BODY_BYTES_MAX) -> bool:
    return isinstance(value, str) and length_min <= len(value) <= length_max


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    pagerduty: PagerDuty


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        # Tests kill clients in the middle of a request.
        with suppress(ConnectionError):
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            if len(body) == length and (answer := self.server.pagerduty.answer(self.path, body)):
                reply = json.dumps(answer[1]).encode()
                self.send_response(answer[0])
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass
