"""Output for people and for scripts. Users' text never counts as markup or control codes."""

import re
import sys
from collections.abc import Iterable, Sequence

import msgspec
import orjson
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpuwarden_common.text import moment, percent, printable

SEVERITY_STYLES = {"info": "dim", "notice": "cyan", "warning": "yellow", "critical": "bold red"}
MISSING = "-"
ROWS_MAX = 10
_GUTTER = 2

Cell = str | Text | None


def console() -> Console:
    """Return standard output. In a pipe it is wide, so that rows stay whole for grep."""
    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width)


def styled(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def say(text: str = "", style: str = "") -> None:
    """Print one paragraph."""
    console().print(styled(text, style), soft_wrap=True)


def say_more(count: int, hint: str = "--json lists them") -> None:
    """Say how many rows were left out, if any, and how to see them."""
    if count > 0:
        say(f"... and {count:,} more; {hint}.", "dim")


def percent_cell(ratio: float | None) -> Cell:
    return None if ratio is None else percent(ratio)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table. A column whose name starts with `>` is aligned right."""
    headers = [styled(column.removeprefix(">")) for column in columns]
    cells = [[_text(cell) for cell in row] for row in rows]
    room = console().width - _GUTTER * (len(columns) - 1)
    figures = [column.startswith(">") for column in columns]
    widths = _widths(list(zip(headers, *cells, strict=True)), figures, room)
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for header, right, width in zip(headers, figures, widths, strict=True):
        table.add_column(header, justify="right" if right else "left", overflow="fold", width=width)
    for row in cells:
        table.add_row(*row)
    say()
    say(title, "bold")
    console().print(table)


def print_hanging(label: Text, text: str) -> None:
    """Print a paragraph beside a label. In a pipe it stays one line."""
    if not sys.stdout.isatty():
        console().print(label, styled(text), sep="", soft_wrap=True)
        return
    grid = Table.grid(Column(width=label.cell_len), Column(overflow="fold"))
    grid.add_row(label, styled(text))
    console().print(grid)


def print_timeline(title: str, entries: Iterable[tuple[int, str]]) -> None:
    """Not a table: beside a workload's whole name, 80 columns have no room for one."""
    for number, (at_ms, text) in enumerate(entries):
        if number == 0:
            say()
            say(title, "bold")
        print_hanging(styled(f"{moment(at_ms)}  ", "dim"), text)


def print_json(value: object) -> None:
    text = orjson.dumps(msgspec.to_builtins(value, str_keys=True), option=orjson.OPT_INDENT_2)
    # JSON's own escapes survive an output that is not UTF-8.
    print(re.sub(r"[^\x00-\x7f]", _json_escape, text.decode()))


def _json_escape(character: re.Match[str]) -> str:
    return "".join(f"\\u{unit}" for unit in character[0].encode("utf-16-be").hex(" ", 2).split())


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else styled(MISSING if cell is None else cell)


def _widths(columns: Sequence[Sequence[Text]], figures: Sequence[bool], room: int) -> list[int]:
    """Narrow the widest columns first, and split no word or figure while text can still wrap.

    Rich would cut a name in two, and then it can be neither read nor copied.
    """
    widths = [max(1, min(room, max(cell.cell_len for cell in column))) for column in columns]
    words = [max(1, *(_longest_word(cell) for cell in column)) for column in columns]
    whole = [
        max([word, *(cell.cell_len for cell in column[1:] if is_figure)])
        for column, word, is_figure in zip(columns, words, figures, strict=True)
    ]
    for least in (whole, words, [1] * len(widths)):
        while sum(widths) > room and (spare := [n for n, w in enumerate(widths) if w > least[n]]):
            widths[max(spare, key=widths.__getitem__)] -= 1
    return widths


def _longest_word(cell: Text) -> int:
    return max(cell_len(word) for word in cell.plain.split(" "))
