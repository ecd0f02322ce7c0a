"""Builds the temporary table `lines`, with one row for each name in a cost report.

A month can have a million workloads, so all the work on single rows is left to DuckDB.
"""

from dataclasses import replace
from typing import Final

import msgspec

from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_sinks.history import daily, shares
from gpuwarden_sinks.history.requests import CostBy, CostRequest
from gpuwarden_sinks.history.scope import SPEND_COLUMNS, SPEND_TOTAL, Row, Scope

PREFIXES: Final = {True: "", False: "previous_"}
"""Of the columns of `lines`, by whether the period is the current one."""
AMOUNTS: Final = (*SPEND_COLUMNS, "spread_nano_usd", "released_gpu_hours", "saved_nano_usd")
TOTALS: Final = "max(COLUMNS('present')), sum(COLUMNS('_(ms|usd|hours)$'))"
"""Adds up rows of `lines`."""
RANKED_BY: Final = (
    *([f"waste_{cause}_{unit}" for cause in WASTE_CAUSES] for unit in ("nano_usd", "gpu_ms")),
    ["nano_usd"],
    ["gpu_ms"],
)

_COLUMNS: Final[dict[CostBy, tuple[str, ...]]] = {
    "namespace": ("namespace",),
    "team": ("team",),
    "user": ("holder_user",),
    "workload": ("namespace", "workload_kind", "workload_name"),
    "model": ("model",),
    "cluster": ("cluster",),
}
_WORKLOADS_MIN: Final = 1000
"""So many are read for any page, so that up to here every page rounds a row to the same cent."""
_RANKS: Final = [f"sum(if(current, coalesce({' + '.join(each)}, 0), 0))" for each in RANKED_BY]
_MOST_WASTE: Final = ", ".join(f"{rank} DESC" for rank in _RANKS)
_SAVED: Final = """(SELECT unnest(from_json($saved, '[{"key": ["TEXT"], "current": "BOOLEAN",
    "released_gpu_hours": "DOUBLE", "saved_nano_usd": "HUGEINT"}]'), max_depth := 2))"""


def build_lines(scopes: dict[bool, Scope], request: CostRequest, saved: list[Row]) -> int:
    """Make the table, most waste first, and return how many workloads its empty `key` sums.

    Any other `key` is the cluster and then the names. Free GPUs have only the cluster. Each period
    has a column for each of AMOUNTS, and `present` for whether the key occurs in it.
    """
    texts = {"team": request.team or "", "saved": msgspec.json.encode(saved).decode()}
    scopes = {now: replace(scope, texts=texts) for now, scope in scopes.items()}
    query = scopes[True]
    unread = _build_parts(scopes, request)
    if request.spread_free:
        shares.spread(query.db)
    columns = ", ".join(
        f"bool_or(current = {now}) AS {prefix}present, "
        + ", ".join(f"sum(if(current = {now}, {name}, NULL)) AS {prefix}{name}" for name in AMOUNTS)
        for now, prefix in PREFIXES.items()
    )
    query.rows(f"""
        CREATE OR REPLACE TEMP TABLE lines AS SELECT key, {columns}
        FROM (FROM parts WHERE wanted UNION ALL BY NAME FROM {_SAVED}) GROUP BY key
        ORDER BY len(key) < 2, {_MOST_WASTE}, NOT present, key""")
    if request.cents:
        for prefix in PREFIXES.values():
            shares.round_to_cents(query.db, prefix)
    return unread


def _build_parts(scopes: dict[bool, Scope], request: CostRequest) -> int:
    """Other teams' use is read too, as not `wanted`, because a share of free GPUs depends on it."""
    by, query = request.by, scopes[True]
    names = [f"name_{n}" for n in range(len(_COLUMNS[by]))]
    named = ", ".join(f"{c} AS {name}" for c, name in zip(_COLUMNS[by], names, strict=True))
    key = ", ".join(("cluster", *names))
    free = "false" if by in ("model", "cluster") and not request.spread_free else daily.FREE
    wanted = "true" if request.team is None else f"(team = $team AND NOT {daily.FREE})"
    keys = f"cluster, {named}, {free} AS free, {wanted} AS wanted"
    where = "true" if request.spread_free else wanted
    both = (daily.sums(s, f"{keys}, {now} AS current", where) for now, s in scopes.items())
    sums = f"({' UNION ALL '.join(both)})"
    listed, workloads = "wanted AND NOT free", 0
    if by == "workload" and request.format != "csv":
        most = max(_WORKLOADS_MIN, request.offset + request.limit)
        workloads = _choose_workloads(query, f"{sums} WHERE {listed}", key, most)
        listed += f" AND hash({key}) IN (FROM chosen)"
    shown = ", ".join(f"if(listed, {name}, '') AS shown_{name}" for name in names)
    query.rows(f"""
        CREATE OR REPLACE TEMP TABLE parts AS
        SELECT CASE WHEN listed THEN [cluster, *COLUMNS('^shown_')] WHEN free THEN [cluster] ELSE []
            END AS key, cluster, free, wanted, current, {", ".join(SPEND_COLUMNS)},
            NULL::HUGEINT AS spread_nano_usd
        FROM (SELECT cluster, {shown}, listed, free, wanted, current, {SPEND_TOTAL}
            FROM (SELECT *, {listed} AS listed FROM {sums}) GROUP BY ALL)""")
    read = "SELECT count(DISTINCT key) AS n FROM parts WHERE len(key) > 1"
    return workloads and workloads - query.row(read)["n"]


def _choose_workloads(query: Scope, source: str, key: str, most: int) -> int:
    """Put the hashes of the first workloads, and of those with savings, in `chosen`. Count all."""
    count = query.row(f"""
        CREATE OR REPLACE TEMP TABLE wastes AS
        SELECT hash({key}) AS id, {_RANKS[0]} AS waste FROM {source} GROUP BY id""")["Count"]
    # Only those that waste as much as the last place need their names and the whole order.
    query.rows(f"""
        CREATE OR REPLACE TEMP TABLE chosen AS
        (SELECT hash({key}) FROM {source} AND hash({key}) IN (SELECT id FROM wastes WHERE waste >= (
                SELECT min(waste) FROM (FROM wastes ORDER BY waste DESC LIMIT {most:d})))
            GROUP BY {key} ORDER BY {_MOST_WASTE}, {key} LIMIT {most:d})
        UNION SELECT hash(key[1], key[2], key[3], key[4]) FROM {_SAVED}""")
    return int(count)
