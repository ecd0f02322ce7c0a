"""What all messages share: their encoding options, limits and bounded field types."""

from typing import Annotated, Final

from msgspec import Meta, Struct

MESSAGE_BYTES_MAX: Final = 1_000_000
GPUS_PER_NODE_MAX: Final = 128
INSTANCES_PER_GPU_MAX: Final = 16
HOLDERS_PER_DEVICE_MAX: Final = 256
NAME_LENGTH_MAX: Final = 512

HEARTBEAT_MS: Final = 60_000
"""A node's state is sent at least this often. The reclaimer relies on it before a stop."""
USAGE_SPAN_MS: Final = 300_000
"""How much time one usage record normally covers."""

_YEAR_2200_MS: Final = 7_258_118_400_000

Text = Annotated[str, Meta(max_length=NAME_LENGTH_MAX)]
Name = Annotated[str, Meta(min_length=1, max_length=NAME_LENGTH_MAX)]
TimeMs = Annotated[int, Meta(ge=0, le=_YEAR_2200_MS)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Percent = Annotated[float, Meta(ge=0, le=100)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Price = Annotated[float, Meta(gt=0, le=1e6)]


class Record(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A JSON object. A field at its default is left out, and unknown fields are ignored."""


class Value(Struct, kw_only=True, omit_defaults=True, gc=False, frozen=True):
    """A part of a record that cannot change, and so can be a key."""


class NodeRecord(Record, kw_only=True):
    """A record about one node."""

    cluster: Name
    node: Name

    @property
    def key(self) -> str:
        """The Kafka key, `cluster/node`."""
        return f"{self.cluster}/{self.node}"
