"""Spend, waste and verified savings by one dimension, for two periods."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Final

import msgspec
from msgspec.structs import asdict

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import workload_label
from gpuwarden_common.waste import WASTE_CAUSES
from gpuwarden_schemas import Workload
from gpuwarden_sinks.history import daily, shares
from gpuwarden_sinks.history.database import Connection, transaction
from gpuwarden_sinks.history.models import CostReport, CostRow, Costs
from gpuwarden_sinks.history.requests import CostBy, CostRequest
from gpuwarden_sinks.history.scope import (
    SPEND_COLUMNS,
    SPEND_TOTAL,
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

Key = tuple[str, ...]
"""The cluster, and then the values of `_COLUMNS`. Free GPUs have only the cluster."""

_COLUMNS: Final[dict[CostBy, tuple[str, ...]]] = {
    "namespace": ("namespace",),
    "team": ("team",),
    "user": ("holder_user",),
    "workload": ("namespace", "workload_kind", "workload_name"),
    "model": ("model",),
    "cluster": ("cluster",),
}
_SUMMED_OVER_CLUSTERS: Final = ("namespace", "team", "model")
_WORKLOADS_MIN: Final = 1000
"""So many are read for any page, so that up to here every page rounds a row to the same cent."""
_AMOUNTS: Final = (*SPEND_COLUMNS, "spread_nano_usd", "released_gpu_hours", "saved_nano_usd")
_RANKED_BY: Final = (
    *([f"waste_{cause}_{unit}" for cause in WASTE_CAUSES] for unit in ("nano_usd", "gpu_ms")),
    ["nano_usd"],
    ["gpu_ms"],
)
_MOST_WASTE: Final = ", ".join(
    f"sum(if(current, coalesce({' + '.join(columns)}, 0), 0)) DESC" for columns in _RANKED_BY
)


@dataclass
class _Line:
    """The sums of one key in each period. A line with no key is what was not read one by one."""

    key: Key
    sums: dict[bool, Row] = field(default_factory=dict)
    """By whether the period is the current one."""
    clusters: list["_Line"] = field(default_factory=list)

    @classmethod
    def total(cls, key: Key, lines: list["_Line"]) -> "_Line":
        parts = {now: _sums_of(lines, now) for now in (True, False)}
        return cls(key, {now: summed(rows, _AMOUNTS) for now, rows in parts.items() if rows})

    def rank(self) -> tuple[object, ...]:
        now = self.sums.get(True, {})
        amounts = (-sum(now.get(column) or 0 for column in columns) for columns in _RANKED_BY)
        return len(self.key) < 2, *amounts, not now, self.key


def prepare_cost(
    request: CostRequest, store: Store, now_ms: int, old: range
) -> Callable[[Connection], CostReport]:
    """Read the savings, and return the query. `old` is what `daily.old_days` gave just now."""
    if request.spread_free and request.by == "model":
        raise UserError(
            "A model's row includes its free GPUs already. Spread them by team instead."
        )
    if request.format == "csv":
        request = msgspec.structs.replace(request, per_cluster=True, cents=True)
    saved = {now: _saved(store, request, *ms) for now, ms in _periods(request, now_ms, old).items()}

    def query(db: Connection) -> CostReport:
        with transaction(db):
            old = daily.old_days(db)
            scope = Scope.of(db, request, now_ms)
            scopes = {
                now: replace(scope, from_ms=from_ms, to_ms=to_ms)
                for now, (from_ms, to_ms) in _periods(request, now_ms, old).items()
            }
            lines, unread = _read(scopes, request, saved)
            periods = {now: daily.period(each, old) for now, each in scopes.items()}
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
        )

    return query


def _periods(request: CostRequest, now_ms: int, old: range) -> dict[bool, tuple[int, int]]:
    from_ms, to_ms = daily.whole_days(old, *bounds(request, now_ms))
    earlier_ms = month_start(request.month, -1) if request.month else 2 * from_ms - to_ms
    return {True: (from_ms, to_ms), False: daily.whole_days(old, earlier_ms, from_ms)}


def _saved(store: Store, request: CostRequest, from_ms: int, to_ms: int) -> list[tuple[Key, Row]]:
    """Savings record no user, so by user they have an empty name."""
    by: list[Dimension] = ["team", "cluster"]
    if request.by != "user":
        by.append(request.by)
    found = []
    for key, sums in read_savings(store, from_ms, to_ms, by, request.cluster).items():
        team, cluster, name = (*key, "")[:3]
        if request.team in (None, team):
            names = name.split("/", 2) if request.by == "workload" else [name]
            nano_usd = None if sums.saved_usd is None else round(sums.saved_usd * 1e9)
            row = {"released_gpu_hours": sums.released_gpu_hours, "saved_nano_usd": nano_usd}
            found.append(((cluster, *names), row))
    return found


def _read(
    scopes: dict[bool, Scope], request: CostRequest, saved: dict[bool, list[tuple[Key, Row]]]
) -> tuple[list[_Line], int]:
    """Return the lines, and how many workloads are summed in the one that has no key."""
    saved_keys = list({key for found in saved.values() for key, _ in found})
    rows, unread = _select(scopes, request, saved_keys)
    if request.spread_free:
        clusters = defaultdict(list)
        for row in rows:
            clusters[row["cluster"], row["current"]].append(row)
        for free in (row for row in rows if row["free"]):
            together = clusters[free["cluster"], free["current"]]
            shares.spread(free, [row for row in together if not row["free"]])
    parts = [(tuple(row["key"]), row["current"], row) for row in rows if row["wanted"]]
    parts += [(key, now, row) for now, found in saved.items() for key, row in found]
    lines: dict[Key, _Line] = {}
    for key, now, row in parts:
        sums = lines.setdefault(key, _Line(key)).sums
        sums[now] = summed([sums[now], row], _AMOUNTS) if now in sums else row
    ranked = sorted(lines.values(), key=_Line.rank)
    if request.cents:
        for now in scopes:
            shares.round_to_cents(_sums_of(ranked, now))
    return ranked, unread


def _select(
    scopes: dict[bool, Scope], request: CostRequest, saved_keys: list[Key]
) -> tuple[list[Row], int]:
    """Other teams' use is read too, as not `wanted`, because a share of free GPUs depends on it."""
    by, scope = request.by, scopes[True]
    names = [f"name_{n}" for n in range(len(_COLUMNS[by]))]
    named = ", ".join(f"{c} AS {name}" for c, name in zip(_COLUMNS[by], names, strict=True))
    key = ", ".join(("cluster", *names))
    free = "false" if by in ("model", "cluster") and not request.spread_free else daily.FREE
    wanted = "true" if request.team is None else f"(team = $team AND NOT {daily.FREE})"
    keys = f"cluster, {named}, {free} AS free, {wanted} AS wanted"
    where = "true" if request.spread_free else wanted
    both = (daily.sums(s, f"{keys}, {now} AS current", where) for now, s in scopes.items())
    texts = {"team": request.team or "", "saved": msgspec.json.encode(saved_keys).decode()}
    query = replace(scope, equal={**scope.equal, **texts})
    query.rows(f"CREATE OR REPLACE TEMP TABLE sums AS {' UNION ALL '.join(both)}")
    read = "true"
    if by == "workload" and request.format != "csv":
        read = f"""hash({key}) IN (
            (SELECT hash({key}) FROM sums WHERE wanted AND NOT free GROUP BY {key}
                ORDER BY {_MOST_WASTE}, {key}
                LIMIT {max(_WORKLOADS_MIN, request.offset + request.limit):d})
            UNION ALL SELECT hash(k[1], k[2], k[3], k[4])
                FROM (SELECT unnest(from_json($saved, '[["TEXT"]]')) AS k))"""
    query.rows(f"""
        CREATE OR REPLACE TEMP TABLE keyed AS
        SELECT rowid AS id FROM sums WHERE wanted AND NOT free AND {read}""")
    listed = "rowid IN (FROM keyed)"
    rows = query.rows(f"""
        SELECT CASE WHEN free THEN [cluster] WHEN {listed} THEN [{key}] ELSE [] END AS key,
            cluster, free, wanted, current, {SPEND_TOTAL} FROM sums GROUP BY ALL ORDER BY key""")
    unread = query.row(f"""
        SELECT count(DISTINCT hash({key})) AS n FROM sums
        WHERE wanted AND NOT free AND NOT {listed}""")
    return rows, unread["n"]


def _page(lines: list[_Line], request: CostRequest) -> tuple[list[_Line], list[_Line]]:
    """Return the lines to show and the others. Free GPUs end the first page."""
    if request.by not in ("user", "cluster") and not request.per_cluster:
        lines = sorted(_over_clusters(lines, request.by), key=_Line.rank)
    if request.format == "csv":
        return lines, []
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
    cluster, *names = line.key or ("",)
    workload = None
    if by == "workload" and names:
        workload = Workload(namespace=names[0], kind=names[1], name=names[2])
    return CostRow(
        name=workload_label(workload) if workload else "".join(names),
        free=len(line.key) == 1,
        cluster=cluster or None,
        workload=workload,
        current=_costs(line.sums.get(True)),
        previous=_costs(line.sums.get(False)),
        clusters=[_row(by, part) for part in line.clusters],
    )


def _costs(row: Row | None) -> Costs | None:
    if row is None:
        return None
    row = dict.fromkeys(_AMOUNTS) | row
    return Costs(
        **asdict(spend(row)),
        released_gpu_hours=rounded(row["released_gpu_hours"], 6),
        saved_usd=usd(row["saved_nano_usd"]),
        spread_usd=usd(row["spread_nano_usd"]),
    )
