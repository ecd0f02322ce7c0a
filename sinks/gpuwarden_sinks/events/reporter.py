"""Keeps Kubernetes objects in step with the findings about them."""

import asyncio
import logging
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_common.kubernetes.api import KubernetesApi
from gpuwarden_common.kubernetes.errors import KubernetesError, Unavailable
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.retry import Backoff
from gpuwarden_schemas import Finding, Incident
from gpuwarden_sinks.events.objects import Target, annotation, event, targets_of, victim_findings
from gpuwarden_sinks.events.settings import EventSettings
from gpuwarden_sinks.events.writer import EventWriter
from gpuwarden_sinks.fleet.kinds import KINDS
from gpuwarden_sinks.server.service import ServerContext, Service
from gpuwarden_sinks.server.store import StoreError

log = logging.getLogger(__name__)

_TICK_SECONDS: Final = 0.1
_DEFERRED_RETRY_SECONDS: Final = 30
_FOUND_AGAIN_SECONDS: Final = 120
_LOG_REPEAT_SECONDS: Final = 600
_CLOCK_SKEW_MS: Final = 60_000
_UNKNOWN_VALUE: Final = ""


class ReportedFinding(Struct):
    """A finding's last Event. `uid` is None if the object was not found, so none was written."""

    finding: Finding
    uid: str | None


class ObjectRecord(Struct):
    """What was written about one object name: Events by finding id, annotations by pod UID."""

    target: Target
    findings: dict[str, ReportedFinding] = {}
    annotations: dict[str, str] = {}


class Reporter(Service, Collector):
    """Updates the objects whose findings changed, one at a time, critical findings first."""

    name = "events"
    leader_only = True

    def __init__(
        self, context: ServerContext, settings: EventSettings, kubernetes: KubernetesSettings
    ) -> None:
        self._context = context
        self._settings = settings
        self._kubernetes = kubernetes
        self._instance = socket.gethostname() or "gpuwarden"
        self._table = context.store.table("events", ObjectRecord)
        self._records = {record.target: record for record in self._table.items().values()}
        self._unsaved: set[Target] = set()
        self._open: dict[Target, dict[str, Finding]] = {}
        self._targets: dict[str, tuple[Target, ...]] = {}
        self._victims: dict[str, dict[str, Finding]] = {}
        self._queue = dict.fromkeys(self._records)
        self._urgent: set[Target] = set()
        self._deferred: set[Target] = set()
        self._started_at = time.monotonic()
        self._results: Counter[str] = Counter()
        self._problems = ProblemLog(log, repeat_seconds=_LOG_REPEAT_SECONDS)
        for finding in context.fleet.open.values():
            self._follow(finding)
        context.fleet.on_finding.append(self._follow)
        for incident in context.fleet.incidents.values():
            self._follow_victims(incident)
        context.fleet.on_incident.append(self._follow_victims)
        self._outdated = False
        context.store.on_role.append(lambda: setattr(self, "_outdated", True))
        context.registry.register(self)

    async def run(self) -> None:
        if self._outdated:
            self._reload()
        client = self._kubernetes.client()
        api = KubernetesApi(client, self._context.store.confirm)
        try:
            await self._work(EventWriter(api, self._context.fleet, self._results))
        finally:
            await client.close()

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "gpuwarden_event_requests",
            "Requests to Kubernetes for Events and annotations: delivered, or failed.",
            labels=["result"],
        )
        for result in ("delivered", "failed"):
            requests.add_metric([result], self._results[result])
        yield requests
        yield GaugeMetricFamily(
            "gpuwarden_event_backlog_objects",
            "Kubernetes objects whose Events or annotation may be behind their findings.",
            len(self._queue.keys() | self._deferred) if self._context.store.leading else 0,
        )

    def _reload(self) -> None:
        """Another server may have led since the last run."""
        self._outdated = False
        self._records = {record.target: record for record in self._table.items().values()}
        self._unsaved.clear()
        self._queue = dict.fromkeys([*self._records, *self._open])
        self._urgent &= self._open.keys()
        self._started_at = time.monotonic()

    def _follow(self, finding: Finding) -> None:
        if finding.cluster != self._context.cluster:
            return
        for target in self._targets.pop(finding.id, ()):
            del self._open[target][finding.id]
            if not self._open[target]:
                del self._open[target]
            self._queue[target] = None
            if not self._context.store.leading:
                del self._queue[target]
                self._urgent.discard(target)
        if finding.resolved_at_ms is None:
            self._targets[finding.id] = tuple(targets_of(finding))
            for target in self._targets[finding.id]:
                self._open.setdefault(target, {})[finding.id] = finding
                self._queue[target] = None
                if finding.severity == "critical":
                    self._urgent.add(target)

    def _follow_victims(self, incident: Incident) -> None:
        before = self._victims.pop(incident.id, {})
        now = {finding.id: finding for finding in victim_findings(incident)}
        if now:
            self._victims[incident.id] = now
        for id_ in before.keys() - now.keys():
            self._follow(replace(before[id_], resolved_at_ms=incident.updated_at_ms))
        for id_ in now.keys() - before.keys():
            self._follow(now[id_])

    async def _work(self, writer: EventWriter) -> None:
        backoff = Backoff()
        retry_at = save_at = 0.0
        while True:
            now = time.monotonic()
            if now >= retry_at:
                retry_at = now + _DEFERRED_RETRY_SECONDS
                self._queue |= dict.fromkeys(self._deferred)
            if now >= save_at:
                save_at = now + 1
                self._save()
            if not (self._queue and self._context.fleet.caught_up and backoff.allows(now)):
                await asyncio.sleep(_TICK_SECONDS)
                continue
            try:
                await self._reconcile_next(writer)
            except Unavailable as error:
                backoff.attempt(now)
                backoff.failed(time.monotonic())
                self._problems.report(f"{error} gpuwarden will keep trying.", key="unavailable")
            else:
                backoff.succeeded()
            await asyncio.sleep(0)

    async def _reconcile_next(self, writer: EventWriter) -> None:
        urgent = bool(self._urgent)
        target = self._urgent.pop() if urgent else next(iter(self._queue))
        self._queue.pop(target, None)
        self._deferred.discard(target)
        try:
            await self._reconcile(writer, target)
        except BaseException as error:
            if _is_refusal(error):
                self._deferred.add(target)
                self._problems.report(str(error), key="refused")
                return
            self._queue[target] = None
            if urgent:
                self._urgent.add(target)
            raise

    async def _reconcile(self, writer: EventWriter, target: Target) -> None:
        record = self._records.setdefault(target, ObjectRecord(target))
        findings = dict(self._open.get(target, {}))
        try:
            await self._report_open(writer, record, findings)
            await self._report_resolved(writer, record, findings)
            if target.is_pod:
                await self._annotate(writer, record, findings)
        finally:
            if not (record.findings or record.annotations):
                del self._records[target]

    async def _report_open(
        self, writer: EventWriter, record: ObjectRecord, findings: Mapping[str, Finding]
    ) -> None:
        target = record.target
        changed = [
            f for f in findings.values() if _needs_event(f, record.findings.get(f.id), target)
        ]
        unnamed = any(not targets_of(finding)[target] for finding in changed)
        live = (
            await writer.look_up(target) if unnamed and (target.is_pod or target.is_node) else None
        )
        for finding in sorted(changed, key=lambda finding: -SEVERITY_RANK[finding.severity]):
            uid = _uid(finding, record.findings.get(finding.id), target, live)
            if uid is not None:
                await writer.create(event(target, uid, finding, self._instance))
            record.findings[finding.id] = ReportedFinding(finding, uid)
            self._unsaved.add(target)

    async def _report_resolved(
        self, writer: EventWriter, record: ObjectRecord, findings: Mapping[str, Finding]
    ) -> None:
        fleet = self._context.fleet
        for id_, reported in list(record.findings.items()):
            if id_ in findings:
                continue
            last = fleet.resolved.get(id_)
            if last is None and self._may_be_found_again(reported.finding):
                self._deferred.add(record.target)
                continue
            if reported.uid is not None and id_ not in fleet.open:
                ended = last or replace(reported.finding, resolved_at_ms=fleet.now_ms())
                await writer.create(event(record.target, reported.uid, ended, self._instance))
            del record.findings[id_]
            self._unsaved.add(record.target)

    def _may_be_found_again(self, finding: Finding) -> bool:
        young = time.monotonic() - self._started_at < _FOUND_AGAIN_SECONDS
        return young and KINDS[finding.kind].decided_by == "server"

    async def _annotate(
        self, writer: EventWriter, record: ObjectRecord, findings: Mapping[str, Finding]
    ) -> None:
        by_uid: defaultdict[str, list[Finding]] = defaultdict(list)
        for id_, reported in record.findings.items():
            if reported.uid and self._settings.annotate_pods:
                by_uid[reported.uid].append(findings.get(id_, reported.finding))
        for uid in by_uid.keys() | record.annotations.keys():
            value = annotation(by_uid[uid]) if uid in by_uid else None
            if value == record.annotations.get(uid):
                continue
            # Record it first: an annotation forgotten in a crash would never be removed.
            known = uid in record.annotations
            record.annotations[uid] = _UNKNOWN_VALUE
            self._unsaved.add(record.target)
            if not self._save() and not known:
                del record.annotations[uid]
                self._deferred.add(record.target)
                continue
            await writer.annotate(record.target, uid, value)
            if value is None:
                del record.annotations[uid]
            else:
                record.annotations[uid] = value
            self._unsaved.add(record.target)

    def _save(self) -> bool:
        """Events may be recorded late, since repeating one is harmless."""
        if not self._unsaved:
            return True
        try:
            with self._context.store.transaction():
                for target in self._unsaved:
                    if target in self._records:
                        self._table.put(target.key, self._records[target])
                    else:
                        self._table.delete(target.key)
        except StoreError as error:
            self._problems.report(f"{error} Until then, no pod is annotated.", key="store")
            return False
        self._unsaved.clear()
        return True


def _is_refusal(error: BaseException) -> bool:
    """Whether only this request failed. A 401 restarts the service, to read a rotated token."""
    if not isinstance(error, KubernetesError) or isinstance(error, Unavailable):
        return False
    return error.status != 401


def _needs_event(finding: Finding, reported: ReportedFinding | None, target: Target) -> bool:
    if (
        reported is None
        or SEVERITY_RANK[finding.severity] > SEVERITY_RANK[reported.finding.severity]
    ):
        return True
    uid = targets_of(finding)[target]
    return bool(uid) and uid != reported.uid


def _uid(
    finding: Finding, reported: ReportedFinding | None, target: Target, live: tuple[str, int] | None
) -> str | None:
    """Return the UID of the object that the finding is about, or None if that object is gone."""
    if uid := targets_of(finding)[target]:
        return uid
    if not target.is_pod:
        return (live[0] if live else None) if target.is_node else ""
    if reported is not None and reported.uid:
        return reported.uid
    # A pod that was created after the problem began only shares the name.
    began_ms = min(finding.since_ms + _CLOCK_SKEW_MS, finding.opened_at_ms)
    return live[0] if live and live[1] <= began_ms else None
