"""Asks the kubelet which devices it has given to pods.

The response is a few nested strings, so it is read straight from protobuf's wire format. The
protobuf runtime would add megabytes to every node's agent. Field numbers are those of
`v1.PodResourcesLister` in k8s.io/kubelet.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuwarden_common.kubernetes.pods import is_admin_claim, is_operator_pod
from gpuwarden_common.text import bounded
from gpuwarden_schemas import Holder

DRA_DRIVER = "gpu.nvidia.com"

_METHOD = "/v1.PodResourcesLister/List"
_TIMEOUT_SECONDS = 2
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_CDI_KINDS = ("nvidia.com/gpu", "k8s.gpu.nvidia.com/device")


class KubeletUnavailable(Exception):
    """The message names the cause and the remedy."""


class Grant(NamedTuple):
    """`resource` is a resource name, or DRA_DRIVER for a claim."""

    holder: Holder
    resource: str
    device_id: str


class Kubelet:
    def __init__(self, socket: str) -> None:
        self.socket = socket
        self._channel: Any = None
        self._last: tuple[bytes, list[Grant]] = (b"", [])

    async def grants(self) -> list[Grant]:
        from grpclib.client import UnaryUnaryMethod
        from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
        from h2.exceptions import H2Error

        self._channel = self._channel or _open(self.socket)
        method = UnaryUnaryMethod(self._channel, _METHOD, bytes, bytes)
        try:
            response = await method(b"", timeout=_TIMEOUT_SECONDS)
            if response != self._last[0]:
                self._last = response, list(parse_grants(response))
            return self._last[1]
        except GRPCError as error:
            cause = f"it answered {error.status.name}"
        except TimeoutError:
            cause = f"no answer in {_TIMEOUT_SECONDS} s"
        except OSError as error:
            cause = error.strerror or "the connection broke"
        except (ValueError, AssertionError, ProtocolError, StreamTerminatedError, H2Error):
            # grpclib asserts that a complete response arrived.
            cause = "its answer was cut short or malformed"
        self.close()
        raise KubeletUnavailable(
            f"Cannot ask the kubelet at {self.socket}: {cause}. Run as root with the socket's "
            "folder mounted, or set agent.kubelet_socket."
        )

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None


def _open(socket: str) -> Any:
    from grpclib.client import Channel
    from grpclib.encoding.base import CodecBase

    class Bytes(CodecBase):
        __content_subtype__ = "proto"

        def encode(self, message: Any, message_type: Any) -> bytes:
            return bytes(message)

        def decode(self, data: bytes, message_type: Any) -> Any:
            return bytes(data)

    return Channel(path=socket, codec=Bytes())


def parse_grants(response: bytes) -> Iterator[Grant]:
    """Read a ListPodResourcesResponse, or raise ValueError. Those who only watch get no grant."""
    for pod in _children(_fields(response), 1):
        holder = Holder(kind="pod", name=_text(pod, 1) or "?", namespace=_text(pod, 2))
        if is_operator_pod(holder.name):
            continue
        for container in _children(pod, 3):
            for given in _children(container, 2):
                if (resource := _text(given, 1)).startswith("nvidia.com/"):
                    yield from (Grant(holder, resource, id.decode()) for id in given[2])
            for claim in _children(container, 5):
                if is_admin_claim(_text(claim, 2)):
                    continue
                for claimed in _children(claim, 4):
                    yield from (Grant(holder, DRA_DRIVER, id) for id in _claimed_ids(claimed))


def _claimed_ids(claimed: dict[int, list[bytes]]) -> list[str]:
    if driver := _text(claimed, 2):
        return [_text(claimed, 4)] if driver == DRA_DRIVER else []
    # Older kubelets name only the CDI devices.
    names = (_text(device, 1).partition("=") for device in _children(claimed, 1))
    return [id for kind, _, id in names if kind in _CDI_KINDS]


def _children(message: dict[int, list[bytes]], number: int) -> Iterator[dict[int, list[bytes]]]:
    return map(_fields, message[number])


def _text(message: dict[int, list[bytes]], number: int) -> str:
    return bounded(message[number][-1].decode()) if message[number] else ""


def _fields(data: bytes) -> dict[int, list[bytes]]:
    """Return the strings and nested messages by field number, and skip all numbers."""
    fields = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, kind = divmod(tag, 8)
        if kind == _LENGTH_DELIMITED:
            size, at = _varint(data, at)
            fields[number].append(data[at : at + size])
            at += size
        elif kind == _VARINT:
            _, at = _varint(data, at)
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        else:
            raise ValueError(f"wire type {kind} is unknown")
    if at > len(data):
        raise ValueError("a field is cut short")
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")
