"""The workloads that would have been reclaimed, and what they went on to do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import fsum

from msgspec import Struct

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import NodeState, Workload
from gpuwarden_sinks.actions.breaker import Breaker
from gpuwarden_sinks.actions.freshness import is_fresh
from gpuwarden_sinks.fleet.totals import priced_sum
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import WorkloadId, held_on
from gpuwarden_sinks.reclaim.judge import Judge
from gpuwarden_sinks.reclaim.judgement import (
    ASSUMED_IN_DRY_RUN,
    AT_LIMIT,
    LAPSED,
    NO_DEMAND,
    TRIPPED,
    WARNING_LAPSES_MS,
    Judgement,
    Unblocking,
    has_worked,
    is_among,
)
from gpuwarden_sinks.reclaim.models import DryRunTotals, Spared, Veto, WouldReclaim
from gpuwarden_sinks.reclaim.owners import is_bare_pod
from gpuwarden_sinks.reclaim.settings import ReclaimSettings

_SPARED_MAX = 10_000
_POD_GONE_MS = 180_000
"""A pod that is missing for longer has ended. A later pod with its name is a new one."""


class _Stopped(Struct):
    reclaim: WouldReclaim
    counted_to_ms: int
    seen_at_ms: int


class DryRun:
    """The reclaimer's judgement, grace and breaker, without the checks that need the live API.

    It takes the opt-in as given, for the workloads that it `considers`.
    """

    def __init__(
        self,
        fleet: Fleet,
        settings: ReclaimSettings,
        judge: Judge,
        unblocking: Unblocking,
        considers: Callable[[Judgement], bool] = lambda _: True,
    ) -> None:
        self.done: list[WouldReclaim] = []
        self.spared: dict[WorkloadId, Spared] = {}
        self.announcements = 0
        self.trips: defaultdict[str, int] = defaultdict(int)
        self._settings = settings
        self._workloads = fleet.workloads
        self._judge = judge
        self._unblocking = unblocking
        self._considers = considers
        self._breakers: defaultdict[str, Breaker] = defaultdict(Breaker)
        self._announced: dict[WorkloadId, tuple[int, Workload, tuple[str, ...]]] = {}
        self._stopped: dict[WorkloadId, _Stopped] = {}
        self._review_at_ms = 0
        fleet.on_node.append(self._notice_work)

    def resume(self, done: Iterable[WouldReclaim], now_ms: int) -> None:
        """Go on from an earlier run. The time in between is not counted."""
        for reclaim in done:
            self.done.append(reclaim)
            if reclaim.worked_at_ms is None:
                id_ = reclaim.cluster, reclaim.workload.key
                self._stopped[id_] = _Stopped(reclaim, now_ms, now_ms)
            self._breakers[reclaim.cluster].stops[stop_id(reclaim)] = reclaim.reclaimed_at_ms

    def keep_latest(self, count: int) -> None:
        del self.done[:-count]
        kept = set(map(stop_id, self.done))
        self._stopped = {k: v for k, v in self._stopped.items() if stop_id(v.reclaim) in kept}

    def candidates(self, now_ms: int) -> set[WorkloadId]:
        """Return the workloads that a tick at this time would judge for a warning."""
        if now_ms < self._review_at_ms:
            return set()
        return self._judge.candidates() - self._announced.keys() - self._stopped.keys()

    def tick(self, now_ms: int, known: Mapping[WorkloadId, Judgement] | None = None) -> None:
        """`known` has candidates that were `judged` a moment ago."""
        for id_ in list(self._announced):
            self._advance(id_, now_ms)
        if now_ms >= self._review_at_ms:
            self.count_up(now_ms)
            self._reset_breakers(now_ms)
            ids, known = self.candidates(now_ms), known or {}
            self._review_at_ms = now_ms + self._settings.review_ms
            self._announce([known.get(id_) or self.judged(id_) for id_ in ids], now_ms)

    def count_up(self, now_ms: int) -> None:
        """Add what stopped workloads have held since the last count."""
        for id_, stopped in list(self._stopped.items()):
            self._count(id_, stopped, now_ms, now_ms)
            ends = stopped.reclaim.jobs or is_bare_pod(stopped.reclaim.workload)
            if ends and now_ms - stopped.seen_at_ms > _POD_GONE_MS:
                del self._stopped[id_]

    def _announce(self, candidates: list[Judgement], now_ms: int) -> None:
        judged = [each for each in candidates if each.held and self._considers(each)]
        needless = self._needless([each.id for each in judged if not each.vetoes], now_ms)
        waiting = Counter(cluster for cluster, _ in self._announced)
        left = {name: self._stops_left(name, now_ms) for name in {each.id[0] for each in judged}}
        for judgement in sorted(judged, key=lambda each: each.rank):
            cluster = judgement.id[0]
            if judgement.vetoes:
                self._spare(judgement.id, judgement.workload, judgement.vetoes[0], now_ms)
            elif left[cluster] <= waiting[cluster]:
                self._spare(judgement.id, judgement.workload, self._breaker_veto(cluster), now_ms)
            elif judgement.id in needless:
                self._spare(judgement.id, judgement.workload, NO_DEMAND, now_ms)
            else:
                self.announcements += 1
                waiting[cluster] += 1
                self.spared.pop(judgement.id, None)
                self._announced[judgement.id] = now_ms, judgement.workload, judgement.job_ids

    def judged(
        self,
        id_: WorkloadId,
        announced_at_ms: int | None = None,
        uid: str = "",
        jobs: Sequence[str] = (),
    ) -> Judgement:
        judgement = self._judge.judge(id_, announced_at_ms, uid, jobs)
        vetoes = [veto for veto in judgement.vetoes if veto.code not in ASSUMED_IN_DRY_RUN]
        return replace(judgement, vetoes=vetoes)

    def _needless(self, ids: Sequence[WorkloadId], now_ms: int) -> set[WorkloadId]:
        """Return those that `only_for_demand` spares."""
        if not self._settings.only_for_demand:
            return set()
        needless = set(ids)
        for cluster in {cluster for cluster, _ in ids}:
            # Those already stopped still hold their GPUs here, and would have served a request.
            gone = {key for name, key in self._stopped if name == cluster}
            keys = {key for name, key in (*ids, *self._announced) if name == cluster} | gone
            most = self._stops_left(cluster, now_ms) + len(gone)
            needless -= {(cluster, key) for key in self._unblocking(cluster, keys, most)}
        return needless

    def _advance(self, id_: WorkloadId, now_ms: int) -> None:
        announced_at_ms, workload, jobs = self._announced[id_]
        due_at_ms = announced_at_ms + self._settings.grace_ms
        judgement = self.judged(id_, announced_at_ms, workload.uid, jobs)
        veto = judgement.cancelling_veto or (
            LAPSED if now_ms > due_at_ms + WARNING_LAPSES_MS else None
        )
        if veto is None and not judgement.allows_stop(due_at_ms, now_ms):
            return
        if veto is None and not self._considers(judgement):
            del self._announced[id_]
            return
        if veto is None and self._needless([id_], now_ms):
            veto = NO_DEMAND
        del self._announced[id_]
        if veto is None and self._stops_left(id_[0], now_ms):
            self._stop(judgement, announced_at_ms, now_ms)
        else:
            self._spare(id_, workload, veto or self._breaker_veto(id_[0]), now_ms)

    def _stop(self, judgement: Judgement, announced_at_ms: int, now_ms: int) -> None:
        cluster = judgement.id[0]
        reclaim = WouldReclaim(
            cluster=cluster,
            workload=judgement.workload,
            team=judgement.team,
            opted_in=judgement.opted_in,
            gpus=judgement.gpus,
            cost_usd_per_hour=judgement.cost_usd_per_hour,
            announced_at_ms=announced_at_ms,
            reclaimed_at_ms=now_ms,
            after_reset=self.trips[cluster] > 0,
            cost_usd=None if judgement.cost_usd_per_hour is None else 0.0,
            jobs=judgement.job_ids,
        )
        self.done.append(reclaim)
        self._stopped[judgement.id] = _Stopped(reclaim, now_ms, now_ms)
        self._breakers[cluster] = self._breakers[cluster].with_stop(
            stop_id(reclaim), self._limit(cluster), now_ms, self._settings
        )
        self.trips[cluster] += self._breakers[cluster].tripped_at_ms is not None

    def _count(self, id_: WorkloadId, stopped: _Stopped, until_ms: int, now_ms: int) -> None:
        reclaim = stopped.reclaim
        until_ms = min(until_ms, reclaim.reclaimed_at_ms + int(self._settings.verify_seconds * 1e3))
        span_ms = min(max(0, until_ms - stopped.counted_to_ms), _POD_GONE_MS)
        stopped.counted_to_ms = max(stopped.counted_to_ms, until_ms)
        for held in self._judge.held(id_, reclaim.jobs):
            stopped.seen_at_ms = now_ms
            if is_fresh(held.node, now_ms):
                reclaim.gpu_hours += held.gpus * span_ms / HOUR_MS
                if (price := held.cost_usd_per_hour) is None:
                    reclaim.unpriced_gpu_hours += held.gpus * span_ms / HOUR_MS
                else:
                    reclaim.cost_usd = (reclaim.cost_usd or 0) + price * span_ms / HOUR_MS

    def _notice_work(self, _old: NodeState | None, node: NodeState | None) -> None:
        """Look at every state, as a workload may do its work and leave between two reviews."""
        keys = self._workloads.keys_on(node.key) if node and self._stopped else ()
        if node is None or not any((node.cluster, key) in self._stopped for key in keys):
            return
        for _, device, holding in held_on(node):
            id_ = node.cluster, holding.workload.key
            stopped = self._stopped.get(id_)
            if stopped is None or not is_among(holding, stopped.reclaim.jobs):
                continue
            reclaim = stopped.reclaim
            if reclaim.workload.uid not in ("", holding.workload.uid) and holding.workload.uid:
                del self._stopped[id_]
            elif has_worked(device, max(reclaim.reclaimed_at_ms, holding.since_ms)):
                reclaim.worked_at_ms = at_ms = device.last_active_at_ms or 0
                self._count(id_, self._stopped.pop(id_), at_ms, at_ms)

    def _reset_breakers(self, now_ms: int) -> None:
        """Assume that someone resets a tripped breaker, or the rest would go untested."""
        for cluster, breaker in self._breakers.items():
            if breaker.tripped_at_ms is not None and not breaker.recent(now_ms, self._settings):
                self._breakers[cluster] = breaker.reset(now_ms)

    def _spare(self, id_: WorkloadId, workload: Workload, veto: Veto, now_ms: int) -> None:
        # A finding outlives its workload by minutes. A workload that has ended was not spared.
        if veto.code != "no_gpus" and (id_ in self.spared or len(self.spared) < _SPARED_MAX):
            self.spared[id_] = Spared(
                cluster=id_[0], workload=workload, at_ms=now_ms, code=veto.code, reason=veto.reason
            )

    def _limit(self, cluster: str) -> int:
        return self._settings.breaker_limit(self._workloads.count(cluster))

    def _stops_left(self, cluster: str, now_ms: int) -> int:
        return self._breakers[cluster].stops_left(self._limit(cluster), now_ms, self._settings)

    def _breaker_veto(self, cluster: str) -> Veto:
        return AT_LIMIT if self._breakers[cluster].tripped_at_ms is None else TRIPPED


def totals_of(done: Sequence[WouldReclaim]) -> DryRunTotals:
    return DryRunTotals(
        reclaims=len(done),
        regrets=sum(reclaim.worked_at_ms is not None for reclaim in done),
        gpu_hours=round(fsum(reclaim.gpu_hours for reclaim in done), 6),
        unpriced_gpu_hours=round(fsum(reclaim.unpriced_gpu_hours for reclaim in done), 6),
        cost_usd=priced_sum(reclaim.cost_usd for reclaim in done),
    )


def stop_id(reclaim: WouldReclaim) -> str:
    return f"{reclaim.reclaimed_at_ms:015d}/{reclaim.workload.key}"
