"""A cluster that exists only in memory, so that the demo can reclaim."""

from collections.abc import Callable, Collection

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import moment, workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.reclaim.cluster import Preflight, Restart
from gpuwarden_sinks.reclaim.judgement import Judgement
from gpuwarden_sinks.reclaim.models import Reclaim, Veto
from gpuwarden_sinks.reclaim.store import ReclaimRecord


class SimulatedCluster:
    """`set_stopped(workload, stopped)` must take the simulated pods away, or bring them back."""

    def __init__(
        self, now_ms: Callable[[], int], set_stopped: Callable[[Workload, bool], object]
    ) -> None:
        self._now_ms = now_ms
        self._set_stopped = set_stopped
        self._warnings: dict[str, str] = {}
        self._snoozes: dict[str, int] = {}
        self._stopped: dict[str, Workload] = {}

    async def preflight(self, judgement: Judgement, leaving: Collection[str]) -> Preflight:
        workload = judgement.workload
        if (until_ms := self._snoozes.get(workload.key, 0)) > self._now_ms():
            return Preflight(
                workload, [Veto("snoozed", f"It is snoozed until {moment(until_ms)}.")]
            )
        pods = tuple(held.holding.holder.uid for held in judgement.held)
        return Preflight(workload, holders=pods, warning=self._warnings.get(workload.key, ""))

    async def warn(self, preflight: Preflight, record: ReclaimRecord) -> None:
        self._warnings[preflight.workload.key] = record.warning

    async def remove_warning(self, workload: Workload, text: str) -> None:
        self._warnings.pop(workload.key, None)

    async def stop(self, preflight: Preflight, reclaim_id: str) -> None:
        self._warnings.pop(preflight.workload.key, None)
        self._stopped[preflight.workload.key] = preflight.workload
        self._set_stopped(preflight.workload, True)

    async def was_stopped(self, reclaim: Reclaim) -> bool:
        return reclaim.workload.key in self._stopped

    async def find_restart(self, reclaim: Reclaim) -> Restart | None:
        return None

    async def undo(self, workload: Workload, snooze_until_ms: int) -> str:
        if workload.key not in self._stopped:
            raise UserError(f"{workload_label(workload)} is not reclaimed. Check the name.")
        self._snoozes[workload.key] = max(snooze_until_ms, self._snoozes.get(workload.key, 0))
        self._set_stopped(self._stopped.pop(workload.key), False)
        return "its simulated pods are back"

    async def snooze(self, workload: Workload, until_ms: int | None) -> None:
        if not workload.uid:  # Only one that the server has seen has a UID.
            raise UserError(f"There is no {workload_label(workload)}. Check the name.")
        self._snoozes[workload.key] = until_ms or 0

    async def record_event(self, workload: Workload, reason: str, text: str) -> None:
        """The log says the same."""
