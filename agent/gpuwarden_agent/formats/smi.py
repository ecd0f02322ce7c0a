"""The rows and cells of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuwarden_agent.formats.fields import (
    ACTION,
    BY_KEY,
    PERCENT,
    RECOVERY_ACTIONS,
    UNRESPONSIVE,
    Dropped,
    Field,
    Readings,
    is_unresponsive,
)
from gpuwarden_agent.formats.samples import gpu_sample, whole_number, without_mig_zeroes
from gpuwarden_agent.formats.smi_columns import (
    COLUMNS,
    IDENTITY_COLUMNS,
    REASON_BITS,
    STAND_INS,
    column_name,
    guess_column,
)
from gpuwarden_common.text import bounded
from gpuwarden_schemas import GpuSample

LOST_LINE: Final = re.compile(
    r"Unable to determine the device handle for gpu ?(?:\d+: )?"
    r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d)",
    re.IGNORECASE,
)
"""What stands in the place of a lost GPU's row. Its group is the PCI address."""

_NEEDS_RESET: Final = "gpu requires reset"
_FAULTS: Final = frozenset(("gpu is lost", _NEEDS_RESET))
_ERRORS: Final = _FAULTS | {"unknown error", "err!", "timeout"}
_BLANKS: Final = frozenset(("", "n/a", "not supported", "#n/a", "na", "nan", "null", "-")) | _ERRORS
_FLAGS: Final = {"no": 0.0, "yes": 1.0, "not active": 0.0, "active": 1.0}
# A word of each recovery action. "Drain and Reset" must be tried before "Reset".
_ACTION_WORDS: Final = {"none": 0, "p2p": 3, "drain": 4, "imex": 5, "reset": 1, "reboot": 2}
_REASONS: Final = BY_KEY["throttle_reasons"]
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
    serial: str = ""

    def sample(self, uuid: str = "") -> GpuSample:
        """Return the GPU's sample, under `uuid` if the row has none."""
        return gpu_sample(
            self.uuid or uuid,
            self.readings,
            index=self.index,
            model=self.model,
            serial=self.serial,
            lost=self.lost,
        )


def is_missing(cell: str) -> bool:
    """Tell whether a cell is one of the many spellings of no value, such as `[Not Supported]`."""
    return cell.startswith("[") or cell.lower() in _BLANKS


class RowParser:
    """Reads rows that have these columns. Unused columns are ignored.

    `guessed` gives the column that each heading of somebody's own was taken for.
    """

    def __init__(self, headings: Sequence[str]) -> None:
        self.names = [column_name(heading) for heading in headings]
        self.guessed: dict[str, str] = {}
        for place, heading in enumerate(headings):
            guess = guess_column(heading)
            if guess and guess not in self.names:
                self.names[place] = self.guessed[heading.strip()] = guess
        places = {name: place for place, name in enumerate(self.names)}
        for stand_in, name in STAND_INS.items():
            if stand_in in places:
                places.setdefault(name, places[stand_in])
        self._identity = [places.get(name) for name in IDENTITY_COLUMNS]
        self.readings = [(places[name], field) for name, field in COLUMNS.items() if name in places]
        self.readings += [(places[name], _REASONS) for name in REASON_BITS if name in places]

    def parse(self, cells: Sequence[str], dropped: Dropped) -> SmiRow:
        """Return a row, such as `line.split(",")`, or raise ValueError."""
        if len(cells) != len(self.names):
            raise ValueError(f"it has {len(cells)} cells for {len(self.names)} columns")
        cells = [cell.strip() for cell in cells]
        readings = self._read(cells, dropped)
        index, uuid, model, bus_id, mig, serial = (
            "" if place is None or is_missing(cells[place]) else bounded(cells[place])
            for place in self._identity
        )
        if index.startswith("GPU-"):
            uuid = uuid or index
        if mig_enabled := mig.lower() == "enabled":
            readings = without_mig_zeroes(readings)
        words = [cell.strip("[]").lower() for cell in cells]
        if not _ERRORS.isdisjoint(words):
            failed = [field.key for place, field in self.readings if words[place] in _ERRORS]
            if is_unresponsive(failed, readings):
                readings[UNRESPONSIVE] = 1
            if _NEEDS_RESET in words:
                readings.setdefault("recovery_action", RECOVERY_ACTIONS.index("reset"))
        lost = not _FAULTS.isdisjoint(words)
        return SmiRow(uuid, whole_number(index), model, bus_id, mig_enabled, lost, readings, serial)

    def _read(self, cells: list[str], dropped: Dropped) -> Readings:
        values: dict[Field, float] = {}
        bits: list[int] = []
        for place, field in self.readings:
            cell, name = cells[place], self.names[place]
            if is_missing(cell):
                continue
            value = _value(cell, field, is_flag=name in REASON_BITS)
            if value is None:
                # A wrong guess, or an action that is new to us, must not cost the whole row.
                if field.scale is not ACTION and name not in self.guessed.values():
                    raise ValueError(f"{cell[:40]!r} is no value for {name}")
                dropped[field.key] += 1
            elif field.scale is PERCENT and 0 < value < 1 and name in self.guessed.values():
                dropped[field.key] += 1  # It may be a ratio, and 0.9 must not pass for idle.
            elif name in REASON_BITS:
                bits.append(REASON_BITS[name] if value else 0)
            else:
                values[field] = value
        if bits:
            values.setdefault(_REASONS, sum(bits))
        readings: Readings = {}
        for field, value in values.items():
            field.store(value, readings, dropped)
        return readings


def _value(cell: str, field: Field, is_flag: bool) -> float | None:
    if number := _NUMBER.fullmatch(cell):
        if number[2] in ("", field.scale.unit):
            return float(number[1])
        return int(cell, 16) if _HEX.fullmatch(cell) else None
    word = cell.lower()
    if field.scale is ACTION:
        return next((value for part, value in _ACTION_WORDS.items() if part in word), None)
    return _FLAGS.get(word) if is_flag or (field.scale.cap or field.scale.high) == 1 else None
