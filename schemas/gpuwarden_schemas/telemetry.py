"""The telemetry topic: one ordered input for each node."""

from gpuwarden_schemas._base import NodeRecord, Record, Text, TimeMs
from gpuwarden_schemas.facts import JobOutcome, NodeFacts
from gpuwarden_schemas.samples import NodeSample


class Tick(Record, kw_only=True, tag="tick"):
    """A timestamp written to each partition. Silence is measured in ticks, so it replays exactly.

    One tick counts for at most twice its `interval_ms`, because while ticks could not be written,
    samples could not be written either.
    """

    at_ms: TimeMs
    interval_ms: TimeMs = 10_000


class Acknowledgement(NodeRecord, kw_only=True, tag="ack"):
    """An operator clears the latched faults of one GPU, or with no `uuid` of the whole node."""

    at_ms: TimeMs
    uuid: Text = ""
    by: Text = ""


Telemetry = NodeSample | NodeFacts | JobOutcome | Acknowledgement | Tick


class Rejection(Record, kw_only=True):
    """A telemetry message that could not be used, with its first bytes in base64."""

    reason: str
    partition: int
    offset: int
    size_bytes: int
    payload: bytes
