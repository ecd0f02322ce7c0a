"""Looks up the workloads that history knows, for search and for the workload page."""

from collections.abc import Sequence
from typing import Final

from gpuwarden_common.times import DAY_MS
from gpuwarden_schemas import Workload
from gpuwarden_sinks.history.history import History

_WORKLOADS_MAX: Final = 1000
_SEARCHED: Final = (
    "namespace, workload_name, holder_name, team, holder_user, job_name, "
    "if(holder_kind = 'job', holder_uid, NULL)"
)


class WorkloadNames:
    def __init__(self, history: History) -> None:
        self._history = history

    async def search(self, words: Sequence[str], now_ms: int) -> list[tuple[str, Workload, str]]:
        """Return the cluster, workload and owner of those with every word, the latest first.

        Usage is too large to search whole at each keystroke. So a job without an outcome is found
        for one day.
        """
        kind = ", workload_kind" if words[1:] else ""
        has_words = " AND ".join(f"contains(text, ${n + 1})" for n in range(len(words)))
        columns = f"""cluster, namespace, workload_kind, workload_name,
            concat_ws(', ', nullif(job_name, ''), nullif(holder_user, ''), nullif(team, '')) AS who,
            lower(concat_ws('/', {_SEARCHED}{kind})) AS text"""
        statement = f"""
            SELECT cluster, namespace, workload_kind, workload_name, max_by(who, at_ms) FROM (
                SELECT {columns}, ended_at_ms AS at_ms FROM jobs UNION ALL
                SELECT {columns}, to_ms FROM usage
                WHERE from_ms > {now_ms - DAY_MS:d} AND holder_kind != 'unknown'
            ) WHERE {has_words} GROUP BY 1, 2, 3, 4
            ORDER BY workload_name = $1 DESC, max(at_ms) DESC, 1, 2, 3, 4 LIMIT {_WORKLOADS_MAX}"""
        rows = await self._history.read(lambda db: db.execute(statement, list(words)).fetchall())
        return [
            (cluster, Workload(kind=kind, name=name, namespace=namespace), who)
            for cluster, namespace, kind, name, who in rows
        ]

    async def has(self, cluster: str, workload: Workload) -> bool:
        is_it = "workload_name = $1 AND workload_kind = $2 AND namespace = $3 AND cluster = $4"
        statement = f"""
            SELECT 1 FROM jobs WHERE {is_it} UNION ALL SELECT 1 FROM usage WHERE {is_it} LIMIT 1"""
        values = [workload.name, workload.kind, workload.namespace, cluster]
        return bool(await self._history.read(lambda db: db.execute(statement, values).fetchall()))
