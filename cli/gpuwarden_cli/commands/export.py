"""`gpuwarden export`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuwarden_cli.client.history import HistoryClient, hours_of, until_ms
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.history import Until
from gpuwarden_cli.output.terminal import print_json, say
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted
from gpuwarden_sinks.history.requests import HOURS_MAX, ExportFormat, ExportRequest, ExportTable

_FORMATS: dict[str, ExportFormat] = {".csv": "csv", ".parquet": "parquet"}


def command(
    file: Annotated[
        Path, Argument(metavar="FILE", help="NAME.csv, NAME.parquet, or - for CSV on stdout.")
    ],
    table: Annotated[ExportTable, Option("--table", help="What to export.")] = "usage",
    days: Annotated[
        float | None, Option("--days", metavar="N", help="How far back. Default: all.")
    ] = None,
    until: Until = None,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Write history to a CSV or Parquet file."""
    piped = str(file) == "-"
    if not piped and file.suffix.lower() not in _FORMATS:
        raise UserError(f"Cannot tell the format of {file}. End its name in .csv or .parquet.")
    request = ExportRequest(
        table=table,
        format=_FORMATS.get(file.suffix.lower(), "csv"),
        hours=HOURS_MAX if days is None else hours_of(days, "--days"),
        until_ms=until_ms(until),
    )
    history = HistoryClient(load_settings(config), server)
    try:
        if piped:
            return history.print_csv(request)
        # A failure must not leave a partial file, or destroy an existing one.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder) / "export"
            rows = history.export(request, draft)
            draft.replace(file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another place.") from None
    if as_json:
        return print_json({"file": os.fsencode(file).decode(errors="replace"), "rows": rows})
    say(f"Wrote {counted(rows, 'row')} of {table} to {file}.")
    if not rows:
        say("History has no rows in that period. `gpuwarden run` and `serve` record them.", "dim")
    return None
