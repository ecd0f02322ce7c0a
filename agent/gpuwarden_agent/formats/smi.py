"""The columns and cells of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuwarden_agent.formats.fields import BY_KEY, Dropped, Field, Readings
from gpuwarden_agent.formats.samples import bounded, gpu_sample, whole_number
from gpuwarden_schemas import GpuSample

_KEYS: Final = {
    "utilization.gpu": "gpu_util_percent",
    "utilization.encoder": "encoder_percent",
    "utilization.decoder": "decoder_percent",
    "memory.total": "memory_total_mib",
    "memory.reserved": "memory_reserved_mib",
    "memory.used": "memory_used_mib",
    "memory.free": "memory_free_mib",
    "temperature.gpu": "temperature_celsius",
    "power.draw": "power_watts",
    "power.limit": "power_requested_watts",
    "enforced.power.limit": "power_limit_watts",
    "ecc.errors.corrected.volatile.total": "ecc_corrected_volatile",
    "ecc.errors.uncorrected.volatile.total": "ecc_uncorrected_volatile",
    "ecc.errors.corrected.aggregate.total": "ecc_corrected_lifetime",
    "ecc.errors.uncorrected.aggregate.total": "ecc_uncorrected_lifetime",
    "remapped_rows.correctable": "rows_remapped_corrected",
    "remapped_rows.uncorrectable": "rows_remapped_uncorrected",
    "remapped_rows.pending": "row_remap_pending",
    "remapped_rows.failure": "row_remap_failed",
    "clocks_event_reasons.active": "throttle_reasons",
}
COLUMNS: Final = {name: BY_KEY[key] for name, key in _KEYS.items()}
"""The readings that gpuwarden uses, by nvidia-smi's present name for each."""

IDENTITY_COLUMNS: Final = ("index", "uuid", "name", "pci.bus_id", "mig.mode.current")

_ALIASES: Final = {
    "gpu_uuid": "uuid",
    "gpu_name": "name",
    "gpu_bus_id": "pci.bus_id",
    "clocks_throttle_reasons.active": "clocks_event_reasons.active",
}
_POWER_STAND_INS: Final = ("power.draw.average", "power.draw.instant")
_BY_LETTERS: Final = {
    re.sub(r"[\W_]", "", name): _ALIASES.get(name, name)
    for name in (*COLUMNS, *IDENTITY_COLUMNS, *_POWER_STAND_INS, *_ALIASES)
}
_FAULTS: Final = ("[GPU is lost]", "[GPU requires reset]")
_BLANKS: Final = frozenset(
    ("", "N/A", "Not Supported", "ERR!", "#N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "-")
)
_FLAGS: Final = {"No": 0.0, "Yes": 1.0}
_NUMBER: Final = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(\S*)")
_HEX: Final = re.compile(r"0x[0-9a-fA-F]{1,16}")


class SmiRow(NamedTuple):
    """One GPU's row. What the row does not say is empty or None."""

    uuid: str
    index: int | None  # type: ignore[assignment]  # It hides tuple.index.
    model: str
    bus_id: str
    mig_enabled: bool
    lost: bool
    readings: Readings

    def sample(self, uuid: str = "") -> GpuSample:
        """Return the GPU's sample, under `uuid` if the row has none."""
        return gpu_sample(
            self.uuid or uuid, self.readings, index=self.index, model=self.model, lost=self.lost
        )


def column_name(heading: str) -> str:
    """Return the present name of a column that is headed, say, `utilization.gpu [%]`."""
    name = re.sub(r"\s*[\[(].*", "", heading.strip()).lower()
    return _BY_LETTERS.get(re.sub(r"[\W_]", "", name), name)


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the many spellings of no value, such as `[Not Supported]`."""
    return cell.startswith("[") or cell in _BLANKS


class RowParser:
    """Reads rows that have these columns. Unused columns are ignored."""

    def __init__(self, headings: Sequence[str]) -> None:
        self.names = [column_name(heading) for heading in headings]
        places = {name: place for place, name in enumerate(self.names)}
        self._identity = [places.get(name) for name in IDENTITY_COLUMNS]
        self.readings = [(places[name], field) for name, field in COLUMNS.items() if name in places]
        stand_ins = [places[name] for name in _POWER_STAND_INS if name in places]
        if stand_ins and "power.draw" not in places:
            self.readings.append((stand_ins[0], COLUMNS["power.draw"]))

    def parse(self, cells: Sequence[str], dropped: Dropped) -> SmiRow:
        """Return a row, such as `line.split(",")`, or raise ValueError."""
        if len(cells) != len(self.names):
            raise ValueError(f"it has {len(cells)} cells for {len(self.names)} columns")
        cells = [cell.strip() for cell in cells]
        values = [
            (field, _value(cells[place], field, self.names[place]))
            for place, field in self.readings
            if not is_missing(cells[place])
        ]
        readings: Readings = {}
        for field, value in values:
            field.store(value, readings, dropped)
        index, uuid, model, bus_id, mig = (
            "" if place is None or is_missing(cells[place]) else bounded(cells[place])
            for place in self._identity
        )
        lost = any(fault in cells for fault in _FAULTS)
        return SmiRow(uuid, whole_number(index), model, bus_id, mig == "Enabled", lost, readings)


def _value(cell: str, field: Field, column: str) -> float:
    if number := _NUMBER.fullmatch(cell):
        if number[2] in ("", field.scale.unit):
            return float(number[1])
        if _HEX.fullmatch(cell):
            return int(cell, 16)
    elif cell in _FLAGS and field.scale.high == 1:
        return _FLAGS[cell]
    raise ValueError(f"{cell[:40]!r} is no value for {column}")
