"""gpuwarden's own telemetry as JSON lines: bare, after a key, or in the envelope of `kcat -J`."""

from typing import Annotated

import msgspec

from gpuwarden_agent.recordings.sort_buffer import SortBuffer
from gpuwarden_agent.recordings.text import TextFile
from gpuwarden_common.times import LATEST_MS
from gpuwarden_schemas import TELEMETRY, JobOutcome, NodeSample, Telemetry


class _Envelope(msgspec.Struct):
    payload: str | None = None
    ts: Annotated[int, msgspec.Meta(lt=LATEST_MS)] | None = None


def time_of(message: Telemetry) -> int:
    """Estimate when a message was sent, from its own fields."""
    if isinstance(message, JobOutcome):
        return message.ended_at_ms
    return (isinstance(message, NodeSample) and message.sent_at_ms) or message.at_ms


def read_dump(text: TextFile, buffer: SortBuffer) -> None:
    found = False
    for number, line in text.lines():
        if not line or line.startswith("% "):  # kcat's own remarks.
            continue
        try:
            value = line[max(0, line.find("{")) :].encode()
            envelope = msgspec.json.decode(value, type=_Envelope)
            if envelope.payload is not None:
                value = envelope.payload.encode()
            message = TELEMETRY.decode(value)
        except (ValueError, RecursionError) as error:
            text.skip(number, f"it is not a telemetry message ({str(error)[:100]})")
            continue
        broker_ms = envelope.ts if envelope.ts and envelope.ts > 0 else None
        buffer.messages.add(broker_ms or time_of(message), (value, broker_ms))
        found = True
    if not found:
        raise text.nothing_read(f"Dump the topic with `kcat -C -e -J -t {TELEMETRY.name()}`")
