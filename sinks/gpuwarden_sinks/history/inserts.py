"""Records into rows. Each statement takes its rows as lines of JSON, which DuckDB parses."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Final, get_args

import msgspec
import orjson

from gpuwarden_common.limits import PROMETHEUS_SOURCE
from gpuwarden_common.waste import NEVER_USED
from gpuwarden_schemas import Finding, JobOutcome, NodeUsage, Verdict, WorkloadClass
from gpuwarden_sinks.history.database import Connection

VERDICTS: Final[tuple[Verdict, ...]] = get_args(Verdict)
CLASSES: Final[tuple[WorkloadClass, ...]] = get_args(WorkloadClass)

_ROWS_PER_STATEMENT: Final = 4096


def fields(sql_type: str, names: str | Iterable[str]) -> dict[str, Any]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, sql_type)


def json_rows(shape: Mapping[str, Any]) -> str:
    """Return a subquery over the JSON rows in $1. A value that does not fit its type is NULL."""
    # DuckDB reads lines more than twice as fast as one array of the same rows.
    lines = "(SELECT unnest(string_split($1, chr(10))) AS line)"
    return f"(SELECT unnest(from_json(line, '{orjson.dumps(shape).decode()}')) FROM {lines})"


def _rounded(record: str, decimals: Mapping[str, int]) -> str:
    # Short decimals compress to a fraction of a full double.
    return ", ".join(f"round({record}.{name}, {n}) AS {name}" for name, n in decimals.items())


def _owner(record: str) -> str:
    return f"""
        {record}.workload.kind AS workload_kind, {record}.workload.name AS workload_name,
        coalesce({record}.workload.namespace, {record}.holder.namespace, '') AS namespace,
        coalesce({record}.team, '') AS team"""


def _holder(record: str) -> str:
    return f"""
        {record}.holder.kind AS holder_kind, {record}.holder.name AS holder_name,
        coalesce({record}.holder.uid, '') AS holder_uid,
        coalesce({record}.holder.user, '') AS holder_user,
        coalesce({record}.holder.job_name, '') AS job_name, {_owner(record)}"""


_SPAN = fields("BIGINT", "from_ms to_ms") | fields("TEXT", "cluster node source")
_OWNER = {
    "holder": fields("TEXT", "kind name namespace uid user job_name"),
    "workload": fields("TEXT", "kind name namespace"),
    "team": "TEXT",
}
_READINGS = {
    **dict.fromkeys(("activity_ratio", "activity_peak_ratio"), 4),
    **dict.fromkeys(("sm_ratio", "tensor_ratio", "dram_ratio", "fp64_ratio"), 4),
    **dict.fromkeys(("gpu_util_percent", "real_util_percent"), 2),
    **dict.fromkeys(("memory_used_mib", "memory_peak_mib", "memory_total_mib"), 0),
}
_HOLDING = {
    **_OWNER,
    **fields("TEXT", "uuid profile"),
    **fields("BIGINT", "instance samples sharers unpriced_ms process_count"),
    **fields("DOUBLE", ["gpu_share", *_READINGS]),
    "verdict_ms": fields("BIGINT", VERDICTS),
    "cost_nano_usd": fields("BIGINT", VERDICTS),
    "class_ms": fields("BIGINT", CLASSES),
    "reclassified_ms": fields("BIGINT", NEVER_USED),
    "reclassified_nano_usd": fields("BIGINT", NEVER_USED),
}
_HOLDING_EXTRAS = "gpu_index observed_ms classified_ms cost_nano_usd"
_VERDICT_COLUMNS = ", ".join(
    f"coalesce(h.verdict_ms.{v}, 0) AS {v}_ms, "
    f"coalesce(h.cost_nano_usd.{v}, 0 * cost_nano_usd) AS {v}_nano_usd"
    for v in VERDICTS
)
_CLASS_COLUMNS = ", ".join(f"coalesce(h.class_ms.{c}, 0) AS class_{c}_ms" for c in CLASSES)
_INSERT_USAGE = f"""
    INSERT INTO usage BY NAME
    SELECT * EXCLUDE (h), h.uuid, h.instance, coalesce(h.profile, '') AS profile, h.gpu_share,
        h.samples, coalesce(h.sharers, 1) AS sharers,
        coalesce(h.unpriced_ms, 0) AS unpriced_ms, h.process_count, {_holder("h")},
        coalesce(h.reclassified_ms.{NEVER_USED}, 0) AS {NEVER_USED}_ms,
        coalesce(h.reclassified_nano_usd.{NEVER_USED}, 0) AS {NEVER_USED}_nano_usd,
        {_VERDICT_COLUMNS}, {_CLASS_COLUMNS}, {_rounded("h", _READINGS)}
    FROM {json_rows(_SPAN | fields("BIGINT", _HOLDING_EXTRAS) | {"model": "TEXT", "h": _HOLDING})}
"""

_THERMALS = dict.fromkeys(
    ("power_watts", "temperature_celsius", "temperature_peak_celsius", "temperature_limit_celsius"),
    1,
)
_COUNTERS = {
    **fields("BIGINT", "pcie_replays ecc_corrected_volatile ecc_uncorrected_volatile"),
    **fields("BIGINT", "ecc_corrected_lifetime ecc_uncorrected_lifetime"),
    **fields("BIGINT", "rows_remapped_corrected rows_remapped_uncorrected"),
    **fields("BOOLEAN", "row_remap_pending row_remap_failed page_retirement_pending"),
    **fields("BIGINT", "pages_retired_corrected pages_retired_uncorrected"),
}
_GPU = {
    **fields("TEXT", "uuid model health"),
    **fields("BIGINT", "index new_pcie_replays"),
    **fields("DOUBLE", _THERMALS),
    "counters": _COUNTERS,
    "xids": ["BIGINT"],
}
_INSERT_GPUS = f"""
    INSERT INTO gpus BY NAME
    SELECT * EXCLUDE (g), g.uuid, g.index AS gpu_index, coalesce(g.model, '') AS model, g.health,
        g.new_pcie_replays,
        g.new_pcie_replays / nullif(to_ms - from_ms, 0) * 1000 AS pcie_replays_per_second,
        array_to_string(g.xids, ' ') AS xids, {_rounded("g", _THERMALS)},
        {", ".join(f"g.counters.{name}" for name in _COUNTERS)}
    FROM {json_rows(_SPAN | {"g": _GPU})}
"""

_INSERT_SPANS = f"INSERT INTO spans SELECT from_ms, to_ms, cluster, node FROM {json_rows(_SPAN)}"
_STORED_SPANS = f"""
    SELECT cluster, node, from_ms FROM spans
    SEMI JOIN {json_rows(_SPAN)} USING (cluster, node, from_ms) WHERE from_ms BETWEEN $2 AND $3
"""
_OVERLAPPING_SPANS = f"""
    SELECT new.cluster, new.node, new.from_ms FROM {json_rows(_SPAN)} AS new
    SEMI JOIN (FROM spans WHERE to_ms > $2 AND from_ms < $3) AS old
    ON (old.cluster, old.node) = (new.cluster, new.node)
        AND old.from_ms < new.to_ms AND new.from_ms < old.to_ms
"""

_OUTCOME = _OWNER | fields("TEXT", "cluster node result") | {"ended_at_ms": "BIGINT"}
_JOB_KEY = "ended_at_ms, cluster, node, namespace, holder_name, holder_uid"
_INSERT_JOBS = f"""
    INSERT INTO jobs BY NAME
    SELECT DISTINCT ON ({_JOB_KEY}) * FROM (
        SELECT j.ended_at_ms, j.cluster, j.node, j.result, {_holder("j")}
        FROM {json_rows({"j": _OUTCOME})}
    ) ANTI JOIN jobs USING ({_JOB_KEY})
"""

_FINDING = {
    **_OWNER,
    **fields("TEXT", "id kind peak_severity cluster node uuid summary"),
    **fields("BIGINT", "opened_at_ms resolved_at_ms"),
    "cost_usd_per_hour": "DOUBLE",
}
_INSERT_FINDINGS = f"""
    INSERT INTO findings BY NAME
    SELECT revision, record, f.id, f.kind, f.peak_severity, f.opened_at_ms, f.resolved_at_ms,
        f.cluster, f.node, f.uuid, f.summary, f.cost_usd_per_hour, {_owner("f")}
    FROM {json_rows({"revision": "BIGINT", "record": "TEXT", "f": _FINDING})}
"""
_STORED_FINDINGS = f"""
    SELECT id, revision, resolved_at_ms IS NOT NULL FROM findings
    SEMI JOIN {json_rows({"id": "TEXT"})} USING (id)
"""
_DELETE_FINDINGS = f"DELETE FROM findings WHERE id IN (SELECT id FROM {json_rows({'id': 'TEXT'})})"


def insert_usage(db: Connection, spans: Sequence[NodeUsage]) -> list[NodeUsage]:
    """Insert the spans that are not stored yet, and return those."""
    if not spans:
        return []
    starts = [span.from_ms for span in spans]
    stored = set(run(db, _STORED_SPANS, map(_head, spans), min(starts), max(starts)))
    # A first start reads Prometheus's past, which another deployment may have booked in other cuts.
    followed = (_head(span) for span in spans if span.source == PROMETHEUS_SOURCE)
    stored.update(run(db, _OVERLAPPING_SPANS, followed, min(starts), max(s.to_ms for s in spans)))
    new = [span for span in spans if (span.cluster, span.node, span.from_ms) not in stored]
    run(db, _INSERT_SPANS, map(_head, new))
    run(db, _INSERT_USAGE, (row for span in new for row in _holding_rows(span)))
    run(db, _INSERT_GPUS, (_head(span) | {"g": gpu} for span in new for gpu in span.gpus))
    return new


def insert_jobs(db: Connection, outcomes: Iterable[JobOutcome]) -> None:
    run(db, _INSERT_JOBS, ({"j": outcome} for outcome in outcomes))


def revision(finding: Finding) -> tuple[int, bool]:
    """Order a finding's records. One that the fleet view ended keeps its offset, and wins."""
    number = finding.updated_at_ms if finding.offset is None else finding.offset
    return number, finding.resolved_at_ms is not None


def merge_findings(db: Connection, findings: Sequence[Finding]) -> None:
    """Store each finding, unless a later record of it is stored."""
    stored = run(db, _STORED_FINDINGS, ({"id": finding.id} for finding in findings))
    held = {id_: (number, resolved) for id_, number, resolved in stored}
    later = [f for f in findings if f.id not in held or revision(f) >= held[f.id]]
    run(db, _DELETE_FINDINGS, ({"id": finding.id} for finding in later if finding.id in held))
    run(db, _INSERT_FINDINGS, map(_finding_row, later))


def _finding_row(finding: Finding) -> dict[str, object]:
    record = msgspec.json.encode(finding)
    return {"revision": revision(finding)[0], "record": record.decode(), "f": msgspec.Raw(record)}


def _head(span: NodeUsage) -> dict[str, object]:
    return {
        "from_ms": span.from_ms,
        "to_ms": span.to_ms,
        "cluster": span.cluster,
        "node": span.node,
        "source": span.source,
    }


def _holding_rows(span: NodeUsage) -> Iterable[dict[str, object]]:
    head = _head(span)
    gpus = {gpu.uuid: gpu for gpu in span.gpus}
    for holding in span.holdings:
        gpu = gpus.get(holding.uuid)
        observed_ms = sum(holding.verdict_ms.values())
        priced = holding.unpriced_ms < observed_ms
        yield head | {
            "gpu_index": gpu.index if gpu else None,
            "model": gpu.model if gpu else "",
            "observed_ms": observed_ms,
            "classified_ms": sum(holding.class_ms.values()),
            "cost_nano_usd": sum(holding.cost_nano_usd.values()) if priced else None,
            "h": holding,
        }


def run(
    db: Connection, statement: str, rows: Iterable[object], *values: int
) -> list[tuple[Any, ...]]:
    results, remaining = [], iter(rows)
    while chunk := list(islice(remaining, _ROWS_PER_STATEMENT)):
        text = b"\n".join(map(msgspec.json.encode, chunk)).decode()
        results += db.execute(statement, [text, *values]).fetchall()
    return results
