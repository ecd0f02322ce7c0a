"""Saved output of `dcgmi dmon`, which has no times and names GPUs only by number."""

from typing import Final

from gpuwarden_agent.formats import dmon
from gpuwarden_agent.formats.exporter_labels import SeriesLabels
from gpuwarden_agent.formats.fields import Field
from gpuwarden_agent.recordings.sort_buffer import SortBuffer
from gpuwarden_agent.recordings.text import TextFile
from gpuwarden_agent.recordings.times import Rounds

_INSTANCES_MAX: Final = 7
_REMEDY: Final = "Record with `dcgmi dmon -e 1001,1002,1004,1005,203,252`, and keep the header"


def read_dmon(text: TextFile, buffer: SortBuffer, node: str) -> None:
    spool, found = buffer.undated["dcgmi"], False
    rounds = Rounds(text, "--interval SECONDS, which is dmon's -d over 1000, and 1 by default")
    parent = _only_gpu(text)
    columns: list[Field | None] | None = None
    for number, line in text.lines():
        if (entity := dmon.row_entity(line)) is None:
            if (header := dmon.parse_header(line)) is not None:
                columns = header
                names = zip(line.split("Entity", 1)[1].split(), header, strict=True)
                text.context.note_unread(text.name, [name for name, field in names if not field])
            elif columns and line and not dmon.is_units_line(line):
                text.skip(number, "it is not a GPU's row")
            continue
        at_ms = rounds.time_of(entity, number)  # A broken row still counts toward its round.
        try:
            series = _series(node, *entity, parent)
            if not columns or not any(columns):
                raise ValueError("no header above it names a field that gpuwarden reads")
            if row := dmon.parse_row(line, columns, text.context.dropped):
                spool.add_row(at_ms, series, row.readings)
                found = True
        except ValueError as error:
            text.skip(number, str(error))
    if not found:
        raise text.nothing_read(_REMEDY)


def _only_gpu(text: TextFile) -> int | None:
    """Return the GPU that the log's MIG instances must belong to, if there is just one."""
    entities = {entity for line in text.head_lines() if (entity := dmon.row_entity(line))}
    gpus = [id for kind, id in entities if kind == "GPU"] or [0]
    instances = sum(kind == "GPU-I" for kind, _ in entities)
    return gpus[0] if len(gpus) == 1 and instances <= _INSTANCES_MAX else None


def _series(node: str, kind: str, id: int, parent: int | None) -> SeriesLabels:
    if kind == "GPU":
        return SeriesLabels(node, f"gpu-{id}", id)
    if kind != "GPU-I":
        raise ValueError("a compute instance is part of a GPU instance, and not a device")
    if parent is None:
        raise ValueError("dmon does not say which GPU a MIG instance is part of")
    return SeriesLabels(node, f"gpu-{parent}", parent, instance=id)
