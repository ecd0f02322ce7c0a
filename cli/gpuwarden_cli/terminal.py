"""Output for people and for scripts. Users' text never counts as markup or control codes."""

import json
import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuwarden_schemas._internal.text import printable

SEVERITY_STYLES = {"info": "dim", "notice": "cyan", "warning": "yellow", "critical": "bold red"}
MISSING = "-"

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


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table. A column whose name starts with `>` is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(
            styled(column.removeprefix(">")),
            justify="right" if column.startswith(">") else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(_text(cell) for cell in row))
    say()
    say(title, "bold")
    console().print(table)


def print_json(value: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    # JSON's own escapes survive an output that is not UTF-8.
    print(text if text.isascii() else json.dumps(json.loads(text), indent=2))


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else styled(MISSING if cell is None else cell)
