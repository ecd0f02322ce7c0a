"""Builds Kubernetes Events, for `KubernetesApi.create(EVENTS, ...)`."""

from datetime import UTC, datetime, timedelta
from typing import Any, Final, Protocol

from gpuwarden_common.text import printable

_NOTE_BYTES_MAX: Final = 1024
_INSTANCE_BYTES_MAX: Final = 128
_EPOCH: Final = datetime.fromtimestamp(0, UTC)


class ObjectName(Protocol):
    @property
    def api_version(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    @property
    def name(self) -> str: ...


def event_body(
    name: str,
    regarding: ObjectName,
    uid: str,
    *,
    at_ms: int,
    warning: bool,
    reason: str,
    action: str,
    note: str,
    controller: str,
    instance: str,
) -> dict[str, Any]:
    """Return an Event about an object, with its text cut to what the API accepts."""
    reference = {
        "apiVersion": regarding.api_version,
        "kind": regarding.kind,
        "namespace": regarding.namespace,
        "name": regarding.name,
        "uid": uid,
    }
    return {
        "metadata": {"name": name, "namespace": regarding.namespace or "default"},
        "eventTime": micro_time(at_ms),
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "action": action,
        "note": _truncated(note, _NOTE_BYTES_MAX),
        "regarding": {key: value for key, value in reference.items() if value},
        "reportingController": f"gpuwarden.io/{controller}",
        "reportingInstance": _truncated(instance, _INSTANCE_BYTES_MAX),
    }


def micro_time(at_ms: int) -> str:
    """Return a MicroTime. The API insists on all six digits of the fraction."""
    return f"{_EPOCH + timedelta(milliseconds=at_ms):%Y-%m-%dT%H:%M:%S.%fZ}"


def _truncated(text: str, bytes_max: int) -> str:
    encoded = printable(text).encode()
    if len(encoded) <= bytes_max:
        return encoded.decode()
    return encoded[: bytes_max - 3].decode(errors="ignore") + "..."
