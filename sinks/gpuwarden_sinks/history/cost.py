"""Spend, waste and verified savings by one dimension, for two periods."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, TypeVar

from msgspec.structs import asdict

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.history import daily
from gpuwarden_sinks.history.cost_table import AMOUNTS, PREFIXES, RANKED_BY, TOTALS, build_lines
from gpuwarden_sinks.history.database import Connection, transaction
from gpuwarden_sinks.history.models import CostReport, CostRow, Costs, Period
from gpuwarden_sinks.history.requests import CostBy, CostRequest
from gpuwarden_sinks.history.scope import (
    Row,
    Scope,
    bounds,
    month_start,
    rounded,
    spend,
    summed,
    usd,
)
from gpuwarden_sinks.reclaim.savings import Dimension, read_savings
from gpuwarden_sinks.server.store import Store

T = TypeVar("T")
Key = tuple[str, ...]
"""The cluster, and then the names. Free GPUs have only the cluster."""

_SUMMED_OVER_CLUSTERS: Final = ("namespace", "team", "model")


@dataclass
class _Line:
    """The sums of one key in each period. A line with no key is what was not read one by one."""

    key: Key
    sums: dict[bool, Row] = field(default_factory=dict)
    """By whether the period is the current one."""
    clusters: list["_Line"] = field(default_factory=list)

    @classmethod
    def of(cls, row: Row) -> "_Line":
        periods = {now: prefix for now, prefix in PREFIXES.items() if row[f"{prefix}present"]}
        sums = {now: {a: row[prefix + a] for a in AMOUNTS} for now, prefix in periods.items()}
        return cls(tuple(row["key"]), sums)

    @classmethod
    def total(cls, key: Key, lines: list["_Line"]) -> "_Line":
        parts = {now: _sums_of(lines, now) for now in (True, False)}
        return cls(key, {now: summed(rows, AMOUNTS) for now, rows in parts.items() if rows})

    def rank(self) -> tuple[object, ...]:
        now = self.sums.get(True, {})
        amounts = (-sum(now.get(column) or 0 for column in columns) for columns in RANKED_BY)
        return len(self.key) < 2, *amounts, not now, self.key


async def prepare_cost(
    request: CostRequest,
    store: Store,
    now_ms: int,
    old: range,
    answer: Callable[[Connection, dict[bool, Period], int], T],
) -> Callable[[Connection], T]:
    """Read the savings, and return the query. `old` is what `daily.old_days` gave just now.

    `answer` reads the table of `build_lines`. It is given the periods and what that returned.
    """
    if request.spread_free and request.by == "model":
        raise UserError(
            "A model's row includes its free GPUs already. Spread them by team instead."
        )
    saved = []
    for now, (from_ms, to_ms) in _periods(request, now_ms, old).items():
        saved += [row | {"current": now} for row in await _saved(store, request, from_ms, to_ms)]

    def query(db: Connection) -> T:
        with transaction(db):
            old = daily.old_days(db)
            scope = Scope.of(db, request, now_ms)
            scopes = {
                now: replace(scope, from_ms=from_ms, to_ms=to_ms)
                for now, (from_ms, to_ms) in _periods(request, now_ms, old).items()
            }
            unread = build_lines(scopes, request, saved)
            periods = {now: daily.period(each, old) for now, each in scopes.items()}
        return answer(db, periods, unread)

    return query


def cost_report(
    request: CostRequest, db: Connection, periods: dict[bool, Period], unread: int
) -> CostReport:
    both = Scope(db, periods[False].from_ms, periods[True].to_ms, {})
    clusters = both.rows(f"SELECT DISTINCT cluster FROM {daily.spans(both)} WHERE {both.where}")
    # Python needs no workload after the page. Other names may yet be summed over clusters.
    last = request.offset + request.limit if request.by == "workload" else "ALL"
    rows = both.rows(f"""
        SELECT if(len(key) = 1 OR key IN (SELECT key FROM lines LIMIT {last}), key, []) AS key,
            count(*) FILTER (len(key) > 1) AS names, {TOTALS}
        FROM lines GROUP BY 1 ORDER BY min(rowid)""")
    lines = [_Line.of(row) for row in rows]
    unread += sum(row["names"] for row in rows if not row["key"])
    total = _row(request.by, _Line.total((), lines))
    shown, others = _page(lines, request)
    return CostReport(
        by=request.by,
        period=periods[True],
        previous_period=periods[False],
        total=total.current,
        previous_total=total.previous,
        rows=[_row(request.by, line) for line in shown],
        omitted=unread + sum(len(line.key) > 1 for line in others),
        rest=_row(request.by, _Line.total((), others)) if others else None,
        clusters=sorted(row["cluster"] for row in clusters),
    )


def name_of(by: CostBy, key: Sequence[str]) -> str:
    workload = _workload(by, key)
    return workload_label(workload) if workload else "".join(key[1:])


def _workload(by: CostBy, key: Sequence[str]) -> Workload | None:
    is_one = by == "workload" and len(key) > 1
    return Workload(namespace=key[1], kind=key[2], name=key[3]) if is_one else None


def _periods(request: CostRequest, now_ms: int, old: range) -> dict[bool, tuple[int, int]]:
    from_ms, to_ms = daily.whole_days(old, *bounds(request, now_ms))
    earlier_ms = month_start(request.month, -1) if request.month else 2 * from_ms - to_ms
    return {True: (from_ms, to_ms), False: daily.whole_days(old, earlier_ms, from_ms)}


async def _saved(store: Store, request: CostRequest, from_ms: int, to_ms: int) -> list[Row]:
    """Savings record no user, so by user they have an empty name."""
    by: list[Dimension] = ["team", "cluster"]
    if request.by != "user":
        by.append(request.by)
    found = []
    for key, sums in (await read_savings(store, from_ms, to_ms, by, request.cluster)).items():
        team, cluster, name = (*key, "")[:3]
        if request.team in (None, team):
            names = name.split("/", 2) if request.by == "workload" else [name]
            nano_usd = None if sums.saved_usd is None else round(sums.saved_usd * 1e9)
            row = {"released_gpu_hours": sums.released_gpu_hours, "saved_nano_usd": nano_usd}
            found.append(row | {"key": (cluster, *names)})
    return found


def _page(lines: list[_Line], request: CostRequest) -> tuple[list[_Line], list[_Line]]:
    """Return the lines to show and the others. Free GPUs end the first page."""
    if request.by not in ("user", "cluster") and not request.per_cluster:
        lines = sorted(_over_clusters(lines, request.by), key=_Line.rank)
    held = [line for line in lines if len(line.key) > 1]
    shown = held[request.offset : request.offset + request.limit]
    shown += [line for line in lines if len(line.key) == 1 and not request.offset]
    keys = {line.key for line in shown}
    return shown, [line for line in lines if line.key not in keys]


def _over_clusters(lines: list[_Line], by: CostBy) -> Iterable[_Line]:
    """Make one line for each name and one for free GPUs, as programs that read JSON expect."""
    names = defaultdict(list)
    for line in lines:
        if len(line.key) == 1 or by in _SUMMED_OVER_CLUSTERS:
            names["", *line.key[1:]].append(line)
        else:
            yield line
    for key, parts in names.items():
        yield replace(_Line.total(key, parts), clusters=parts)


def _sums_of(lines: list[_Line], now: bool) -> list[Row]:
    return [line.sums[now] for line in lines if now in line.sums]


def _row(by: CostBy, line: _Line) -> CostRow:
    return CostRow(
        name=name_of(by, line.key),
        free=len(line.key) == 1,
        cluster=(line.key and line.key[0]) or None,
        workload=_workload(by, line.key),
        current=_costs(line.sums.get(True)),
        previous=_costs(line.sums.get(False)),
        clusters=[_row(by, part) for part in line.clusters],
    )


def _costs(row: Row | None) -> Costs | None:
    if row is None:
        return None
    return Costs(
        **asdict(spend(row)),
        released_gpu_hours=rounded(row["released_gpu_hours"], 6),
        saved_usd=usd(row["saved_nano_usd"]),
        spread_usd=usd(row["spread_nano_usd"]),
    )
