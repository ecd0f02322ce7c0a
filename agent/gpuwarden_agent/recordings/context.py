"""What all readers share: the user's hints, and the record of what was skipped."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from gpuwarden_agent.formats.exporter_labels import SeriesLabels
from gpuwarden_agent.formats.fields import Dropped, Readings
from gpuwarden_common.text import counted
from gpuwarden_schemas import Telemetry

UNNAMED_NODE: Final = "recorded-host"
LOOP_ID: Final = "stretch"
"""A key among a row's readings. Rows with the same value come from one unbroken nvidia-smi loop."""
INTERVAL: Final = "interval_ms"
"""A key among a thinned row's readings, as the gaps between such rows do not show the interval."""
SPREAD_MS: Final = 2000
"""A tool reads GPUs one after another, so the rows of one round may be this far apart."""
_VARYING: Final = ("gpu_util_percent", "engine_ratio", "power_watts", "temperature_celsius")
_LINES_KEPT: Final = 5
_REASONS_KEPT: Final = 8

Row = tuple[int, SeriesLabels, Readings]
"""Some of one device's readings at one time, in milliseconds."""


class Arrival(NamedTuple):
    """A message, and when a broker stored it if one did."""

    message: Telemetry
    broker_ms: int | None = None


@dataclass
class Skips:
    """How many rows were skipped for one reason, and the first of their lines."""

    count: int = 0
    lines: list[int] = field(default_factory=list)


@dataclass
class ReadContext:
    """`progress` is called with what is being done and the share done, where that is known."""

    cluster: str = "default"
    columns: tuple[str, ...] = ()
    interval_ms: int | None = None
    gpus: int | None = None
    progress: Callable[[str, float | None], None] = lambda doing, share: None
    skipped: dict[str, dict[str, Skips]] = field(default_factory=dict)
    dropped: Dropped = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    has_owners: bool = True
    """Whether the input's facts, if it has any, name the owners of pods."""
    _first_names: dict[tuple[str, str], str] = field(default_factory=dict)
    _renamed: dict[tuple[str, str], str] = field(default_factory=dict)

    def skip(self, source: str, line: int | None, reason: str) -> None:
        reasons = self.skipped.setdefault(source, {})
        if reason not in reasons and len(reasons) >= _REASONS_KEPT:
            reason = "for other reasons"
        skips = reasons.setdefault(reason, Skips())
        skips.count += 1
        if line is not None and len(skips.lines) < _LINES_KEPT:
            skips.lines.append(line)

    def on_lasting_node(self, series: SeriesLabels) -> SeriesLabels:
        """Keep a GPU on its first node, where a restart of its exporter changes the node's name."""
        if not (series.node_may_change and series.has_uuid):
            return series
        name, gpu = (series.cluster, series.node), (series.cluster, series.uuid)
        node = self._first_names.setdefault(gpu, self._renamed.get(name, series.node))
        if node == series.node:
            return series
        if name not in self._renamed:
            self._renamed[name] = node
            self.note(
                "Nodes go by their exporter's name or address, which changed, so GPUs were "
                "followed by UUID. Set NODE_NAME for dcgm-exporter to name the nodes."
            )
        return series._replace(node=node)

    def note_unread(self, source: str, columns: Sequence[str]) -> None:
        if columns:
            names = ", ".join(name[:40] for name in columns[:20])
            more = ", ..." if len(columns) > 20 else ""
            self.note(f"Did not read {counted(len(columns), 'column')} of {source}: {names}{more}.")

    def note_clash(self, series: SeriesLabels, earlier: Readings, readings: Readings) -> None:
        """Say so if series that only an index identifies have two values at one moment."""
        if not series.has_uuid and any(
            key in earlier and key in readings and earlier[key] != readings[key] for key in _VARYING
        ):
            self.note(
                "Series with no UUID give different values for one GPU at the same time, so "
                "several GPUs may be counted as one. Keep the UUID and Hostname labels."
            )

    def note(self, sentence: str) -> None:
        if sentence not in self.notes and len(self.notes) < 100:
            self.notes.append(sentence)
