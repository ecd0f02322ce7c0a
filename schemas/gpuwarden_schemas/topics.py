"""The topics, and the reading and writing of their messages."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from gpuwarden_schemas._base import Record
from gpuwarden_schemas.facts import Demand
from gpuwarden_schemas.findings import Finding
from gpuwarden_schemas.incidents import Incident
from gpuwarden_schemas.state import NodeState
from gpuwarden_schemas.telemetry import Rejection, Telemetry
from gpuwarden_schemas.usage import Usage

_T = TypeVar("_T")
_ENCODER = msgspec.json.Encoder()


@dataclass(frozen=True)
class Topic(Generic[_T]):
    """A topic and the type of its messages."""

    role: str
    _decoder: "msgspec.json.Decoder[_T]" = field(repr=False)

    def name(self, prefix: str = "gpuwarden") -> str:
        """Return the name in Kafka, which ends in the format's version."""
        return f"{prefix}.{self.role}.v1"

    def decode(self, value: bytes) -> _T:
        """Return the message, or raise ValueError with the reason."""
        try:
            return self._decoder.decode(value)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def json_schema(self) -> dict[str, Any]:
        """Return the JSON Schema of the topic's messages."""
        return msgspec.json.schema(self._decoder.type)


def encode(message: Record) -> bytes:
    """Return any message as JSON."""
    return _ENCODER.encode(message)


TELEMETRY: Topic[Telemetry] = Topic("telemetry", msgspec.json.Decoder(Telemetry))
DEMAND: Topic[Demand] = Topic("demand", msgspec.json.Decoder(Demand))
STATE: Topic[NodeState] = Topic("state", msgspec.json.Decoder(NodeState))
FINDINGS: Topic[Finding] = Topic("findings", msgspec.json.Decoder(Finding))
INCIDENTS: Topic[Incident] = Topic("incidents", msgspec.json.Decoder(Incident))
USAGE: Topic[Usage] = Topic("usage", msgspec.json.Decoder(Usage))
REJECTED: Topic[Rejection] = Topic("rejected", msgspec.json.Decoder(Rejection))
