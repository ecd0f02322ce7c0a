"""Spend, waste and verified savings by one dimension, for two periods."""

from dataclasses import dataclass, replace
from typing import Final

import msgspec
from msgspec.structs import asdict

from gpuwarden_common.text import workload_label
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import Workload
from gpuwarden_sinks.history.models import CostReport, CostRow, Costs
from gpuwarden_sinks.history.requests import CostBy, CostRequest
from gpuwarden_sinks.history.scope import SPEND, SPEND_COLUMNS, Row, Scope, spend
from gpuwarden_sinks.reclaim.savings import Dimension, Savings, read_savings
from gpuwarden_sinks.server.store import Store

Key = tuple[str, ...]

_COLUMNS: Final[dict[CostBy, str]] = {
    "namespace": "namespace",
    "team": "team",
    "workload": "cluster, namespace, workload_kind, workload_name",
    "model": "model",
}
_FREE: Final[Key] = ()
_SUMS: Final = ", ".join(f"sum({column}) AS {column}" for column in SPEND_COLUMNS)
_MOST_WASTE: Final = ", ".join(
    " + ".join(f"coalesce(sum(waste_{c}_{unit}) FILTER (current), 0)" for c in WASTE_CAUSES)
    + " DESC"
    for unit in ("nano_usd", "gpu_ms")
)


@dataclass(frozen=True)
class Saved:
    """One period's verified savings."""

    total: Savings | None
    by_key: dict[Key, Savings]

    @classmethod
    def read(cls, store: Store, request: CostRequest, from_ms: int, to_ms: int) -> "Saved":
        def by(*dimensions: Dimension) -> dict[Key, Savings]:
            return read_savings(store, from_ms, to_ms, dimensions, request.cluster)

        if request.by != "workload":
            return cls(by().get(()), by(request.by))
        found = by("cluster", "workload").items()
        return cls(by().get(()), {(key[0], *key[1].split("/", 2)): sums for key, sums in found})


def cost_report(scope: Scope, request: CostRequest, now: Saved, before: Saved) -> CostReport:
    columns = _COLUMNS[request.by]
    free = "false" if request.by == "model" else "holder_kind IS NULL"
    both = scope.since(scope.before().from_ms)
    both.rows(f"""
        CREATE OR REPLACE TEMP TABLE sums AS
        SELECT if(free, [], [{columns}]) AS key, * FROM (
            SELECT {columns}, {free} AS free, from_ms >= {scope.from_ms:d} AS current, {SPEND}
            FROM usage WHERE {both.where} GROUP BY {columns}, free, current
        )""")
    saved_keys = now.by_key.keys() | before.by_key.keys()
    listed = replace(scope, equal={"saved": msgspec.json.encode(list(saved_keys)).decode()})
    found = listed.rows(f"""
        SELECT key, current, {_SUMS} FROM sums WHERE free OR key IN (
            (SELECT key FROM sums WHERE NOT free GROUP BY key ORDER BY {_MOST_WASTE},
                coalesce(sum(nano_usd) FILTER (current), 0) DESC,
                sum(gpu_ms) FILTER (current) DESC, key LIMIT {request.limit:d})
            UNION SELECT unnest(from_json($saved, '[["TEXT"]]'))
        ) GROUP BY key, current""")
    sums = {(tuple(row["key"]), row["current"]): row for row in found}
    stored_keys = {key for key, _ in sums}
    rows = [
        _row(
            key,
            _costs(sums.get((key, True)), now.by_key.get(key)),
            _costs(sums.get((key, False)), before.by_key.get(key)),
        )
        for key in sorted(stored_keys | saved_keys)
    ]
    held = sorted((row for row in rows if not row.free), key=_rank)[: request.limit]
    count = scope.row("SELECT count(DISTINCT key) AS n FROM sums WHERE NOT free")["n"]
    totals = {r["current"]: r for r in scope.rows(f"SELECT current, {_SUMS} FROM sums GROUP BY 1")}
    return CostReport(
        by=request.by,
        period=scope.period(),
        previous_period=scope.before().period(),
        total=_costs(totals.get(True), now.total),
        previous_total=_costs(totals.get(False), before.total),
        rows=held + [row for row in rows if row.free],
        omitted=count + len(saved_keys - stored_keys) - len(held),
    )


def _costs(row: Row | None, savings: Savings | None) -> Costs | None:
    if row is None and savings is None:
        return None
    return Costs(
        **asdict(spend(row or dict.fromkeys(SPEND_COLUMNS))),
        released_gpu_hours=savings.released_gpu_hours if savings else None,
        saved_usd=savings.saved_usd if savings else None,
    )


def _row(key: Key, current: Costs | None, previous: Costs | None) -> CostRow:
    if len(key) <= 1:
        return CostRow("".join(key), key == _FREE, None, None, current, previous)
    cluster, namespace, kind, name = key
    workload = Workload(kind=kind, name=name, namespace=namespace)
    return CostRow(workload_label(workload), False, cluster, workload, current, previous)


def _rank(row: CostRow) -> tuple[float, ...]:
    if (costs := row.current) is None:
        return (1,)
    amounts = (costs.waste_cost_usd, costs.waste_gpu_hours, costs.cost_usd, costs.gpu_hours)
    return tuple(-(amount or 0) for amount in amounts)
