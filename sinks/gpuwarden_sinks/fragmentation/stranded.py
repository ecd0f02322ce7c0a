"""The `stranded` finding: one for each workload that waits although enough GPUs are free."""

from collections import defaultdict

from gpuwarden_common.findings import finding_id
from gpuwarden_common.text import counted, duration, workload_label
from gpuwarden_schemas import Finding
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fragmentation.analysis import Queued
from gpuwarden_sinks.fragmentation.models import Waiting
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings

# The nodes of a job that has just ended report one by one, which looks like gaps for a moment.
_SETTLE_MS = 30_000
# A new summary needs plans and goes to every sink, so all summaries are refreshed together.
_REWORD_MS = 300_000

_Subject = tuple[str, str]


class StrandedFindings:
    """Opens and resolves the findings, from the queue of each analysis."""

    def __init__(self, fleet: Fleet, settings: FragmentationSettings) -> None:
        self._fleet = fleet
        self._after_ms = settings.stranded_after_seconds * 1000
        self._grace_ms = settings.grace_seconds * 1000
        self._true_at_ms: dict[_Subject, int] = {}
        self._false_at_ms: dict[_Subject, int] = {}
        self._updated_at_ms = self._reworded_at_ms = fleet.now_ms()

    def needs_plans(self, queue: list[Queued], now_ms: int) -> bool:
        """Whether `update` may write a summary, which quotes the request's plan."""
        worded = self._open() if now_ms - self._reworded_at_ms < _REWORD_MS else {}
        return any(
            _is_stranded(waiting)
            and now_ms - waiting.since_ms >= self._after_ms
            and (waiting.cluster, waiting.workload.key) not in worded
            for waiting, _ in queue
        )

    def update(self, queue: list[Queued], now_ms: int) -> None:
        stranded, open_ = self._stranded(queue, now_ms), self._open()
        recent = now_ms - self._reworded_at_ms < _REWORD_MS
        if not open_ or not (recent or open_.keys().isdisjoint(stranded)):
            self._reworded_at_ms = now_ms
        # After a restart the grace begins anew, so that a restart alone resolves nothing.
        self._true_at_ms = {subject: self._true_at_ms.get(subject, now_ms) for subject in open_}
        wanted = {s: f for s, f in open_.items() if now_ms - self._true_at_ms[s] < self._grace_ms}
        for subject, requests in stranded.items():
            known = open_.get(subject)
            if known or subject not in self._false_at_ms:
                self._true_at_ms[subject] = now_ms
                wanted[subject] = (
                    known if known and recent else self._finding(requests, known, now_ms)
                )
        self._fleet.declare("stranded", wanted.values())

    def _open(self) -> dict[_Subject, Finding]:
        return {
            (finding.cluster, finding.workload.key): finding
            for finding in self._fleet.open.values()
            if finding.kind == "stranded" and finding.workload
        }

    def _stranded(self, queue: list[Queued], now_ms: int) -> dict[_Subject, list[Queued]]:
        found: defaultdict[_Subject, list[Queued]] = defaultdict(list)
        for queued in queue:
            requests = found[queued.waiting.cluster, queued.waiting.workload.key]
            if _is_stranded(queued.waiting):
                requests.append(queued)
        settle_ms = min(_SETTLE_MS, self._after_ms)
        false_at_ms = self._false_at_ms | {s: now_ms for s, some in found.items() if not some}
        # However far apart the analyses are, one alone never shows that gaps have settled.
        horizon_ms = min(now_ms - settle_ms, self._updated_at_ms - 1) if settle_ms else now_ms
        self._false_at_ms = {s: ms for s, ms in false_at_ms.items() if ms > horizon_ms}
        self._updated_at_ms = now_ms
        return {
            subject: requests
            for subject, requests in found.items()
            if requests and now_ms - requests[0].waiting.since_ms >= self._after_ms
        }

    def _finding(self, requests: list[Queued], known: Finding | None, now_ms: int) -> Finding:
        oldest, model = requests[0]
        return Finding(
            id=known.id if known else self._new_id(requests[0]),
            kind="stranded",
            severity="warning",
            peak_severity="warning",
            summary=_summary(requests, now_ms),
            cluster=oldest.cluster,
            since_ms=known.since_ms if known else oldest.since_ms,
            opened_at_ms=now_ms,
            updated_at_ms=now_ms,
            model=model,
            holder=oldest.holder,
            workload=oldest.workload,
        )

    def _new_id(self, queued: Queued) -> str:
        """A request that is stranded a second time is a second finding."""
        waiting = queued.waiting
        subject = waiting.cluster, waiting.workload.key
        id_ = finding_id("stranded", waiting.since_ms, *subject)
        while earlier := self._fleet.resolved.get(id_):
            id_ = finding_id("stranded", earlier.resolved_at_ms or 0, *subject, id_)
        return id_


def _is_stranded(waiting: Waiting) -> bool:
    """A job in Kueue's queue may be waiting for quota, which is nothing to page about."""
    return waiting.state == "stranded" and waiting.waits_for != "admission"


def _summary(requests: list[Queued], now_ms: int) -> str:
    waiting, model = requests[0]
    place = "NVLink island" if waiting.needs_nvlink else "node"
    if waiting.nodes == 1:
        where, lack = f"one {place}", f"at most {waiting.largest_block} on one {place}"
    else:
        where, lack = f"each of {waiting.nodes} nodes", "too few nodes have that many"
    others = f" ({len(requests)} such requests)" if len(requests) > 1 else ""
    return (
        f"{workload_label(waiting.workload)} has waited {duration(now_ms - waiting.since_ms)} for "
        f"{counted(waiting.count, f'{model} GPU'.lstrip())} on {where}{others}. "
        f"{waiting.free:,} are free, but {lack}. {waiting.plan.summary if waiting.plan else ''}"
    ).rstrip()
