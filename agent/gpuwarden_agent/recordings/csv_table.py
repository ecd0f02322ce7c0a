"""The shape of an nvidia-smi CSV file, even after a spreadsheet has saved it."""

import csv
import difflib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Final

from gpuwarden_agent.formats.smi import RowParser
from gpuwarden_agent.formats.smi_columns import COLUMNS, IDENTITY_COLUMNS, column_name
from gpuwarden_common.errors import UserError

_DELIMITERS: Final = ";\t|,"
_TIME_COLUMNS: Final = ("timestamp", "time", "datetime", "date")
_KNOWN: Final = frozenset((*COLUMNS, *IDENTITY_COLUMNS, *_TIME_COLUMNS))
_READING_HINT: Final = re.compile(
    r"util|mem|temp|power|ecc|remap|clocks|pcie|recover|retired", re.IGNORECASE
)
_GROUPED: Final = re.compile(r"\d{1,3}([,.' \u2019\xa0\u202f])\d{3}(?:\1\d{3})*(?!\d)")


def split(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        try:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            pass
    return line.split(delimiter)


class CsvLayout:
    """The columns of a file, and what lies between its cells."""

    def __init__(self, headings: Sequence[str], delimiter: str) -> None:
        headings = list(headings)
        while headings and not headings[-1].strip():
            headings.pop()
        self.delimiter = delimiter
        self.parser = RowParser(headings)
        self.names = self.parser.names
        self.known = len(_KNOWN.intersection(self.names))
        self.time = next((self.names.index(n) for n in _TIME_COLUMNS if n in self.names), None)
        self.names_gpus = not {"uuid", "index", "pci.bus_id"}.isdisjoint(self.names)
        used = {place for place, _ in self.parser.readings} | {self.time}
        self.unread = [
            heading.strip()
            for place, (heading, name) in enumerate(zip(headings, self.names, strict=True))
            if name and place not in used and name not in (*IDENTITY_COLUMNS, "hostname")
        ]

    @classmethod
    def headed_by(cls, line: str) -> "CsvLayout | None":
        """Return the table that this line is the header of, if it is one."""
        if not _READING_HINT.search(line):
            return None
        line = line.removeprefix("#")
        tables = [cls(split(line, delimiter), delimiter) for delimiter in _DELIMITERS]
        best = max(tables, key=lambda table: table.known)
        return best if best.parser.readings else None

    @classmethod
    def named(cls, columns: Sequence[str], lines: Sequence[str]) -> "CsvLayout":
        """Return the table with these columns, and the delimiter that best fits the lines."""
        fits = Counter(
            delimiter
            for line in lines
            for delimiter in _DELIMITERS
            if len(split(line.rstrip(delimiter), delimiter)) == len(columns)
        )
        present = Counter(
            delimiter for line in lines for delimiter in _DELIMITERS if delimiter in line
        )
        return cls(columns, max(_DELIMITERS, key=lambda d: (fits[d], present[d])))

    def cells(self, line: str) -> list[str]:
        """Return a row's cells, with its numbers as nvidia-smi wrote them."""
        cells = [cell.strip() for cell in split(line, self.delimiter)]
        while len(cells) > len(self.names) and not cells[-1]:
            cells.pop()
        if len(cells) == len(self.names):
            for place, field in self.parser.readings:
                if not cells[place].isdigit():
                    cells[place] = self._plain(cells[place], whole=field.scale.unit != "W")
        return cells

    def _plain(self, cell: str, whole: bool) -> str:
        # Only power has decimals, and only two, so three digits after a mark are thousands.
        grouped = _GROUPED.match(cell)
        if grouped and cell[0] != "0":
            decimal_point = grouped[1] == "." and self.delimiter != ";"
            if not decimal_point and (whole or cell[grouped.end() :].startswith((".", ","))):
                cell = cell[: grouped.end()].replace(grouped[1], "") + cell[grouped.end() :]
        return cell.replace(",", ".")


def check_columns(columns: Sequence[str]) -> None:
    """Raise UserError for a misspelt name, which would otherwise lose its column silently."""
    usual = [name for name in _KNOWN if not name.startswith("ecc.")]
    for column in columns:
        name = column_name(column)
        if name not in _KNOWN and (near := difflib.get_close_matches(name, usual, 1, 0.9)):
            raise UserError(
                f"--columns has {column}, which is not a field. Did you mean {near[0]}?"
            )
    if columns and not RowParser(columns).readings:
        raise UserError(
            "--columns names no reading that gpuwarden uses. Give the list that followed "
            "--query-gpu=, such as timestamp,index,utilization.gpu,memory.used."
        )
