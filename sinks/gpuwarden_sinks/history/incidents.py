"""Stores incidents, and books their victims' time in the usage rows as `hardware`.

A row's hardware columns are worked out afresh from all the stored stops of its holder and device.
So they come out the same in whatever order records arrive, and however often.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuwarden_common.times import DAY_MS
from gpuwarden_common.waste import HARDWARE, NEVER_USED, WASTE_CAUSES
from gpuwarden_schemas import Incident, NodeUsage
from gpuwarden_sinks.fleet.waste import (
    HELD_VERDICTS,
    Amount,
    Stop,
    stops_of,
    taken_by_hardware,
    waste_moved,
)
from gpuwarden_sinks.history.counters import WasteChange
from gpuwarden_sinks.history.daily import forget_days
from gpuwarden_sinks.history.database import Connection
from gpuwarden_sinks.history.inserts import fields, json_rows, run

_TAKEN: Final = {c: c if c == HARDWARE else f"{HARDWARE}_{c}" for c in WASTE_CAUSES}
"""How the columns for the results of `taken_by_hardware` start."""
TAKEN_COLUMNS: Final = [f"{name}_{unit}" for name in _TAKEN.values() for unit in Amount._fields]
_BOOKED: Final = (*HELD_VERDICTS, NEVER_USED)

_INCIDENT: Final = {
    **fields("TEXT", "id cause severity cluster node remedy summary"),
    **fields("BIGINT", "since_ms opened_at_ms updated_at_ms resolved_at_ms repeats"),
    **fields("DOUBLE", "gpus cost_usd_per_hour cost_usd"),
}
_INSERT: Final = f"""
    INSERT INTO incidents BY NAME SELECT workloads, record, i.*
    FROM {json_rows({"workloads": "TEXT", "record": "TEXT", "i": _INCIDENT})}
"""
_IDS: Final = f"(SELECT id FROM {json_rows({'id': 'TEXT'})})"
_STORED: Final = (
    f"SELECT id, updated_at_ms, resolved_at_ms IS NOT NULL FROM incidents WHERE id IN {_IDS}"
)
_STOP: Final = fields("TEXT", Stop._fields) | fields("BIGINT", "from_ms to_ms")
_UPDATE: Final = f"""
    UPDATE usage SET {", ".join(f"{name} = changed.{name}" for name in TAKEN_COLUMNS)}
    FROM {json_rows(fields("BIGINT", ["id", *TAKEN_COLUMNS]))} AS changed WHERE usage.rowid = id
"""


def _amounts(names: Sequence[str]) -> str:
    return f"[{', '.join(f'[{name}_ms, coalesce({name}_nano_usd, 0)]' for name in names)}]"


# A row with never_used time looks back at stops that ended before it began.
_STOPPED_ROWS: Final = f"""
    SELECT u.rowid, u.cluster, u.namespace, team, model, workload_kind, workload_name, gpu_share,
        sharers, u.from_ms, u.to_ms, {_amounts(_BOOKED)}, {_amounts(list(_TAKEN.values()))}, s.times
    FROM usage u JOIN (
        SELECT cluster, node, device, namespace, holder_name, list([from_ms, to_ms]) AS times
        FROM stops WHERE to_ms IS NULL OR to_ms >= $from_ms - {DAY_MS} GROUP BY ALL
    ) s ON (u.cluster, u.node, u.namespace, u.holder_name)
        = (s.cluster, s.node, s.namespace, s.holder_name)
        AND concat_ws('/', uuid, instance) = device
    WHERE u.to_ms >= $from_ms AND u.from_ms <= $to_ms
"""


def revision(incident: Incident) -> tuple[int, bool]:
    return incident.updated_at_ms, incident.resolved_at_ms is not None


def merge_incidents(db: Connection, incidents: Sequence[Incident]) -> list[int]:
    """Store each incident, unless a later record is stored. Return when their stops changed."""
    stored = run(db, _STORED, _ids(incidents))
    held = {id_: (updated_at_ms, resolved) for id_, updated_at_ms, resolved in stored}
    later = [each for each in incidents if each.id not in held or revision(each) >= held[each.id]]
    run(db, f"DELETE FROM incidents WHERE id IN {_IDS}", _ids(i for i in later if i.id in held))
    run(db, _INSERT, map(_row, later))
    stops: defaultdict[str, list[Stop]] = defaultdict(list)
    for row in run(db, f"FROM stops WHERE incident IN {_IDS}", _ids(later)):
        stops[row[0]].append(Stop(*row))
    return [at_ms for each in later for at_ms in _merge_stops(db, each, stops[each.id])]


def _ids(incidents: Iterable[Incident]) -> Iterable[dict[str, str]]:
    return ({"id": incident.id} for incident in incidents)


def _row(incident: Incident) -> dict[str, object]:
    omitted = incident.victims_omitted + len(incident.victims)
    record = replace(incident, victims=(), victims_omitted=omitted)
    return {
        "workloads": " ".join(each.workload.key for each in incident.workloads),
        "record": msgspec.json.encode(record).decode(),
        "i": record,
    }


def _merge_stops(db: Connection, incident: Incident, stored: list[Stop]) -> list[int]:
    old = {stop[:-1]: stop for stop in stored}
    # A large incident drops its oldest ended victims. An open one that it drops was never a victim.
    new = {k: s._replace(to_ms=s.from_ms) if s.to_ms is None else s for k, s in old.items()}
    new |= {stop[:-1]: stop for stop in stops_of(incident)}
    changed_ms = [
        min(end for end in (old[key].to_ms, stop.to_ms) if end is not None)
        if key in old
        else stop.from_ms
        for key, stop in new.items()
        if stop != old.get(key)
    ]
    if changed_ms:
        db.execute("DELETE FROM stops WHERE incident = ?", [incident.id])
        run(db, f"INSERT INTO stops BY NAME {json_rows(_STOP)}", map(Stop._asdict, new.values()))
    return changed_ms


def book_hardware(
    db: Connection, spans: Sequence[NodeUsage], changed_ms: Sequence[int]
) -> list[WasteChange]:
    """Bring up to date the rows of new spans, and all those since a stop changed."""
    starts = [*changed_ms, *(span.from_ms for span in spans)]
    if not starts:
        return []
    period = {"from_ms": min(starts), "to_ms": 2**62 if changed_ms else max(starts)}
    updates, changes, updated_ms = [], [], []
    for row in db.execute(_STOPPED_ROWS, period).fetchall():
        id_, *labels, gpu_share, sharers, from_ms, to_ms, booked, stored, times = row
        amounts = {name: Amount(*pair) for name, pair in zip(_BOOKED, booked, strict=True)}
        before = {cause: Amount(*pair) for cause, pair in zip(_TAKEN, stored, strict=True)}
        taken = taken_by_hardware(amounts, sharers, from_ms, to_ms, times)
        if taken != before:
            values = (value for cause in _TAKEN for value in taken[cause])
            updates.append({"id": id_, **dict(zip(TAKEN_COLUMNS, values, strict=True))})
            updated_ms.append(from_ms)
            more = {cause: taken[cause].minus(before[cause]) for cause in taken}
            changes.append(WasteChange(tuple(labels), to_ms, gpu_share, waste_moved(more)))
    run(db, _UPDATE, updates)
    forget_days(db, updated_ms)
    return changes


def end_incidents(db: Connection, ids: set[str]) -> list[int]:
    """Resolve stored incidents as of their last update. Return when their stops changed."""
    ends_ms = []
    for id_ in ids:
        [(record,)] = db.execute("SELECT record FROM incidents WHERE id = ?", [id_]).fetchall()
        incident = msgspec.json.decode(record, type=Incident)
        ends_ms.append(end_ms := incident.updated_at_ms)
        db.execute("UPDATE stops SET to_ms = ? WHERE incident = ? AND to_ms IS NULL", [end_ms, id_])
        merge_incidents(db, [replace(incident, resolved_at_ms=end_ms)])
    return ends_ms
