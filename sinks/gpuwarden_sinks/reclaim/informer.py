"""The dry run of `inform` mode, and its copy on disk."""

from copy import copy
from functools import partial

from gpuwarden_sinks.actions.store import KEPT_MAX
from gpuwarden_sinks.reclaim.context import ReclaimContext
from gpuwarden_sinks.reclaim.dry_run import DryRun, stop_id, totals_of
from gpuwarden_sinks.reclaim.judgement import Judgement
from gpuwarden_sinks.reclaim.models import WouldReclaim, WouldReclaims
from gpuwarden_sinks.server.store import Store
from gpuwarden_sinks.server.yielding import cooperatively


class Informer:
    """Workloads that have not opted in get a run of their own, so they use up no one's breaker."""

    def __init__(self, context: ReclaimContext, store: Store) -> None:
        self._context = context
        self._store = store
        self._table = store.table("reclaim.dry_run", WouldReclaim)
        self._saved = self._table.items()
        self._runs: list[DryRun] = []
        store.watch("reclaim.dry_run", self._reload)

    async def tick(self) -> None:
        """Judging is most of the work, so it is done once for both runs, and gives way to pages."""
        self._runs = self._runs or [self._start(opted_in) for opted_in in (True, False)]
        runs, now_ms = self._runs, self._context.now_ms()
        ids = {id_ for run in runs for id_ in run.candidates(now_ms)}
        known = {id_: runs[0].judged(id_) async for id_ in cooperatively(ids)}
        async for run in cooperatively(runs):
            run.tick(now_ms, known)

    def save(self) -> None:
        for run in self._runs:
            run.keep_latest(KEPT_MAX)
        latest = {stop_id(each): copy(each) for run in self._runs for each in run.done}
        if latest == self._saved:
            return
        with self._store.quick_transaction():
            for key in self._saved.keys() - latest.keys():
                self._table.delete(key)
            for key, reclaim in latest.items():
                if reclaim != self._saved.get(key):
                    self._table.put(key, reclaim)
        self._saved = latest

    def status(self, page: slice) -> WouldReclaims:
        done = sorted(self._saved.values(), key=stop_id, reverse=True)
        return WouldReclaims(
            opted_in=totals_of([each for each in done if each.opted_in]),
            not_opted_in=totals_of([each for each in done if not each.opted_in]),
            reclaims=done[page],
        )

    def _reload(self, _: list[str]) -> None:
        self._saved, self._runs = self._table.items(), []

    def _start(self, opted_in: bool) -> DryRun:
        context = self._context
        considers = partial(self._considers, opted_in)
        run = DryRun(context.fleet, context.settings, context.judge, context.unblocking, considers)
        earlier = (copy(each) for each in self._saved.values() if each.opted_in == opted_in)
        run.resume(earlier, context.now_ms())
        return run

    def _considers(self, opted_in: bool, judgement: Judgement) -> bool:
        cluster, key = judgement.id
        ours = cluster == self._context.cluster_name and judgement.opted_in == opted_in
        return ours and self._context.snoozes.get(key) is None
