"""Tables as CSV or Parquet."""

from pathlib import Path
from typing import Final

from gpuwarden_sinks.history.requests import ExportRequest, ExportTable
from gpuwarden_sinks.history.scope import Scope
from gpuwarden_sinks.history.series import overlapping

_TIMES: Final = {
    "from_ms": "from_at",
    "to_ms": "to_at",
    "ended_at_ms": "ended_at",
    "opened_at_ms": "opened_at",
    "resolved_at_ms": "resolved_at",
}
_INTERNAL: Final = ("revision", "record")
# A spreadsheet runs a cell that starts like this, also after blanks, as a formula.
_FORMULA: Final = r"^(\s*[=+\-@]|[\t\r])"


def export(scope: Scope, request: ExportRequest, target: Path) -> int:
    """Write the file, and return its number of rows."""
    described = scope.rows(f"DESCRIBE {request.table}")
    columns = [
        _column(row["column_name"], row["column_type"], csv=request.format == "csv")
        for row in described
        if row["column_name"] not in _INTERNAL
    ]
    options = "FORMAT csv" if request.format == "csv" else "FORMAT parquet, COMPRESSION zstd"
    path = str(target.absolute()).replace("'", "''")
    where = _where(scope, request.table)
    [(rows,)] = scope.db.execute(
        f"""COPY (SELECT {", ".join(columns)} FROM {request.table} WHERE {where})
        TO '{path}' ({options}, USE_TMP_FILE false)""",
        dict(scope.equal),
    ).fetchall()
    return int(rows)


def _where(scope: Scope, table: ExportTable) -> str:
    if table == "findings":
        return f"{overlapping(scope)} AND {scope.matches}"
    return scope.ended_where if table == "jobs" else scope.where


def _column(name: str, sql_type: str, *, csv: bool) -> str:
    if name in _TIMES:
        time = f"epoch_ms({name})"
        shown = f"strftime({time}, '%Y-%m-%dT%H:%M:%S.%gZ')" if csv else f"timezone('UTC', {time})"
        return f"{shown} AS {_TIMES[name]}"
    if name.endswith("_nano_usd"):
        return f"{name}::DECIMAL(28, 0) * 0.000000001 AS {name.replace('_nano', '')}"
    if csv and sql_type == "VARCHAR":
        return f"if(regexp_matches({name}, '{_FORMULA}'), '''' || {name}, {name}) AS {name}"
    return name
