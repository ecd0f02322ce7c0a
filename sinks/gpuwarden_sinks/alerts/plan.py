"""The difference between what is open now and what a destination has been told."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Finding, Severity
from gpuwarden_sinks.alerts.grouping import Group, group_subject
from gpuwarden_sinks.alerts.receivers.base import CLOSING, Action, Receiver
from gpuwarden_sinks.alerts.routing import Route
from gpuwarden_sinks.alerts.sent import Sent
from gpuwarden_sinks.fleet.kinds import Category

_OUTAGE_UPDATE_NODES_MIN: Final = 5
# The nodes of one outage are found silent a few ticks apart.
_OUTAGE_SETTLES: Final = 6


@dataclass(slots=True)
class Change:
    """A request to make. One that opens or updates has a `group`, and the others have none."""

    action: Action
    subject: str
    id: str
    category: Category
    severity: Severity
    group: Group | None = None
    due_at: float = 0
    attempts: int = 0
    refused: bool = False

    @property
    def urgent(self) -> bool:
        return self.action == "open" and self.severity == "critical"

    @property
    def settles(self) -> int:
        """How long it must stay needed before it is sent, in multiples of `settle_seconds`."""
        if self.severity == "critical" or self.action in ("supersede", "update"):
            return 0
        return _OUTAGE_SETTLES if (self.category, self.action) == ("node_silent", "open") else 1

    @property
    def order(self) -> tuple[bool, int, int, bool, float]:
        """The sort key. With attempts in it, a request that keeps failing blocks no other."""
        rank = SEVERITY_RANK[self.severity]
        return self.action == "update", self.attempts, -rank, self.action in CLOSING, self.due_at


def plan(
    subject: str,
    findings: Collection[Finding],
    records: Mapping[str, Sent],
    routes: Sequence[Route],
    receiver: type[Receiver],
    stale: Collection[str],
) -> tuple[list[Change], dict[tuple[str, str], Sent | None]]:
    """Return the requests that one subject needs, and the edits of its records that need none.

    `stale` has the ids that are due to be sent again.
    """
    spans = {sent.alert.key: sent.alert.span_ms for sent in records.values()}
    groups = group_subject(subject, findings, routes, spans)
    wanted = {receiver.alert_id(group, records): group for group in groups}
    changes: list[Change] = []
    edits: dict[tuple[str, str], Sent | None] = {}
    for id_, group in wanted.items():
        sent = records.get(id_)
        if sent is None or sent.state != "open":
            changes.append(Change("open", subject, id_, group.category, group.severity, group))
        elif id_ in stale or _has_doubled(sent, group):
            changes.append(Change("update", subject, id_, group.category, group.severity, group))
        if sent is not None and (refreshed := _refreshed(sent, group)) != sent:
            edits[subject, id_] = refreshed
    for action, sent in _unwanted(records, wanted, findings):
        if action == "supersede" and not receiver.closes_superseded:
            edits[subject, sent.id] = None
        else:
            changes.append(
                Change(action, subject, sent.id, sent.alert.category, sent.alert.severity)
            )
    return changes, edits


def _has_doubled(sent: Sent, group: Group) -> bool:
    """Whether an outage is now at least twice the size that was last sent."""
    nodes_min = max(2 * sent.alert.size, _OUTAGE_UPDATE_NODES_MIN)
    return group.category == "node_silent" and len(group.findings) >= nodes_min


def _refreshed(sent: Sent, group: Group) -> Sent:
    """Record what later pages depend on: an outage's span, and a drop from critical."""
    if group.category == "node_silent":
        return replace(sent, alert=replace(sent.alert, span_ms=group.span_ms))
    if sent.severity == "critical" and group.severity != "critical":
        return replace(sent, severity="warning")
    return sent


def _unwanted(
    records: Mapping[str, Sent], wanted: Mapping[str, Group], findings: Collection[Finding]
) -> Iterator[tuple[Action, Sent]]:
    successors = {group.key: records.get(id_) for id_, group in wanted.items()}
    for sent in records.values():
        if sent.id in wanted:
            continue
        if sent.alert.key not in successors:
            yield "withdraw" if _is_still_open(sent, findings) else "resolve", sent
        # The old alert stays until the new one has arrived, so that there is never none.
        elif (successor := successors[sent.alert.key]) and successor.state == "open":
            yield "supersede", sent


def _is_still_open(sent: Sent, findings: Collection[Finding]) -> bool:
    if sent.alert.category != "node_silent":
        return bool(findings)
    first_ms, last_ms = sent.alert.span_ms
    return any(first_ms <= finding.opened_at_ms <= last_ms for finding in findings)
