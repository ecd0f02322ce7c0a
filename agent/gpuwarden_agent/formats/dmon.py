"""The table that `dcgmi dmon` prints."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuwarden_agent.formats.fields import (
    BY_KEY,
    BY_SHORT_NAME,
    UNRESPONSIVE,
    Dropped,
    Field,
    Readings,
)

_HEADER: Final = re.compile(r"\s*#\s*Entity\s(.*)")
_ROW: Final = re.compile(r"\s*(GPU|GPU-I|GPU-CI)\s+([0-9]{1,9})(\s.*|$)")
_UNITS: Final = re.compile(r"\s*(ID|Id)(\s|$)")


class DmonRow(NamedTuple):
    """One entity: `GPU`, `GPU-I` or `GPU-CI`. `id` is DCGM's, and not NVML's instance id."""

    entity: str
    id: int
    readings: Readings


def parse_header(line: str) -> list[Field | None] | None:
    """Return a `#Entity` line's columns, None for those of no use; for any other line, None."""
    header = _HEADER.match(line)
    return [BY_SHORT_NAME.get(name) for name in header[1].split()] if header else None


def is_units_line(line: str) -> bool:
    """Tell whether this is the header's second line, which has no `#`."""
    return _UNITS.match(line) is not None


def row_entity(line: str) -> tuple[str, int] | None:
    """Return the entity and id that start a row, even one whose cells are broken."""
    row = _ROW.match(line)
    return (row[1], int(row[2])) if row else None


def parse_row(line: str, columns: Sequence[Field | None], dropped: Dropped) -> DmonRow | None:
    """Return None for a line that is no row, and raise ValueError for a broken row."""
    row = _ROW.match(line)
    if not row:
        return None
    cells = row[3].split()
    if len(cells) != len(columns):
        # Widths differ by version, so nothing tells which cell is empty or ran into the next.
        raise ValueError(f"it has {len(cells)} cells for {len(columns)} columns")
    readings: Readings = {}
    for field, cell in zip(columns, cells, strict=True):
        if field is None or cell == "N/A" or cell.endswith("..."):
            continue
        try:
            value = int(cell, 16) if cell.startswith("0x") and len(cell) < 20 else float(cell)
        except ValueError:
            raise ValueError(f"its {field.short_name} is not a number") from None
        field.store(value, readings, dropped)
    # DCGM prints an error as N/A too, but a GPU that answers gives at least its temperature.
    if row[1] == "GPU" and set(cells) == {"N/A"} and BY_KEY["temperature_celsius"] in columns:
        readings[UNRESPONSIVE] = 1
    return DmonRow(row[1], int(row[2]), readings)
