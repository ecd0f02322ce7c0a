"""Shared by the signals: the subject of a sentence, and the limit on how many are returned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from gpuwarden_common.text import counted, workload_label
from gpuwarden_schemas import Severity
from gpuwarden_sinks.history.models import Insight, Signal
from gpuwarden_sinks.history.scope import Row, Scope, workload_of

WORKLOAD: Final = "cluster, namespace, workload_kind, workload_name"
PLACE: Final = (
    "if(coalesce(workload_kind, 'Unknown') IN ('Unknown', 'Process'), node, NULL) AS place"
)
"""Processes of one name on two hosts have nothing in common, nor do free GPUs."""
SUBJECT: Final = f"{WORKLOAD}, place"
UNHINDERED: Final = f"({SUBJECT}) NOT IN (SELECT ({SUBJECT}) FROM hindered)"
SPREAD: Final = "count(*) AS devices, count(DISTINCT node) AS nodes, min(node) AS node"


@dataclass(frozen=True)
class TopInsights:
    """The most important insights of one kind, and how many there are in all."""

    insights: list[Insight]
    count: int


def top_insights(
    scope: Scope, statement: str, order: str, limit: int, sentence: Callable[[Row], Insight]
) -> TopInsights:
    rows = scope.rows(
        f"SELECT *, count(*) OVER () AS found FROM ({statement}) ORDER BY {order} LIMIT {limit:d}"
    )
    return TopInsights([sentence(row) for row in rows], rows[0]["found"] if rows else 0)


def _subject(row: Row) -> str:
    """Return `Job ml/train (64 GPUs on 8 nodes)`, to start a sentence."""
    workload = workload_of(row)
    who = workload_label(workload) if workload else "Work with no holder"
    where = row["node"] if row["nodes"] == 1 else counted(row["nodes"], "node")
    gpus = counted(row["devices"], "GPU")
    if (held := row.get("held_devices", 0)) > row["devices"]:
        gpus = f"{row['devices']:,} of {counted(held, 'GPU')},"
    who = "An unknown holder" if workload and workload.kind == "Unknown" else who
    return f"{who} ({gpus} on {where})"


def links(row: Row) -> dict[str, Any]:
    """Return the fields of an Insight that say whom it is about."""
    node = row["node"] if row["nodes"] == 1 else None
    return {"cluster": row["cluster"], "node": node, "workload": workload_of(row)}


def about_workload(
    row: Row, signal: Signal, severity: Severity, what: str, advice: str, **numbers: float | None
) -> Insight:
    """Return an insight whose sentence names the row's workload, and goes on with `what`."""
    figures = {"gpus": row["devices"], **numbers}
    return Insight(signal, severity, f"{_subject(row)} {what}", advice, figures, **links(row))


def listed(parts: Sequence[str]) -> str:
    """Return `a`, `a and b` or `a, b and c`."""
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
