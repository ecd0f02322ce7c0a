"""Tables as CSV or Parquet."""

from pathlib import Path
from typing import Final

from gpuwarden_common.waste import NEVER_USED, WASTE_CAUSES
from gpuwarden_sinks.history.incidents import TAKEN_COLUMNS
from gpuwarden_sinks.history.requests import ExportRequest, ExportTable
from gpuwarden_sinks.history.scope import Scope, waste_column
from gpuwarden_sinks.history.series import overlapping

_TIMES: Final = {
    "from_ms": "from_at",
    "to_ms": "to_at",
    "ended_at_ms": "ended_at",
    "since_ms": "since",
    "opened_at_ms": "opened_at",
    "updated_at_ms": "updated_at",
    "resolved_at_ms": "resolved_at",
}
_INTERNAL: Final = (
    "revision",
    "record",
    f"{NEVER_USED}_ms",
    f"{NEVER_USED}_nano_usd",
    *TAKEN_COLUMNS,
)
# Waste that cost nothing had no price, and no waste costs 0 only in a row that has a price.
_WASTE: Final = ", ".join(
    f"""{waste_column(cause, "ms")} AS waste_{cause}_ms,
    if(waste_{cause}_ms > 0, nullif({waste_column(cause, "nano_usd")}, 0), 0 * cost_nano_usd)
        AS waste_{cause}_nano_usd"""
    for cause in WASTE_CAUSES
)
# A spreadsheet runs a cell that starts like this, also after blanks, as a formula.
FORMULA: Final = r"^(\s*[=+\-@]|[\t\r])"


def export(scope: Scope, request: ExportRequest, target: Path) -> int:
    """Write the file, and return its number of rows."""
    source = f"(SELECT *, {_WASTE} FROM usage)" if request.table == "usage" else request.table
    described = scope.rows(f"DESCRIBE FROM {source}")
    columns = [
        _column(row["column_name"], row["column_type"], csv=request.format == "csv")
        for row in described
        if row["column_name"] not in _INTERNAL
    ]
    options = "FORMAT csv" if request.format == "csv" else "FORMAT parquet, COMPRESSION zstd"
    path = str(target.absolute()).replace("'", "''")
    where = _where(scope, request.table)
    [(rows,)] = scope.db.execute(
        f"""COPY (SELECT {", ".join(columns)} FROM {source} WHERE {where})
        TO '{path}' ({options}, USE_TMP_FILE false)""",
        dict(scope.equal),
    ).fetchall()
    return int(rows)


def _where(scope: Scope, table: ExportTable) -> str:
    if table in ("findings", "incidents"):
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
        return f"if(regexp_matches({name}, '{FORMULA}'), '''' || {name}, {name}) AS {name}"
    return name
