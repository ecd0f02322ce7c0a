"""The difference between what is open now and what a destination has been told."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Severity
from gpuwarden_sinks.alerts.grouping import Candidate, Group, group_subject
from gpuwarden_sinks.alerts.receivers.base import CLOSING, Action, Receiver
from gpuwarden_sinks.alerts.sent import Sent, worst_live
from gpuwarden_sinks.fleet.kinds import Category

_OUTAGE_UPDATE_NODES_MIN: Final = 5
# The nodes of one outage, or of one stopped job, are found a few ticks apart.
_GATHERING_SETTLES: Final = 6


@dataclass(slots=True)
class Change:
    """A request to make. One that opens or updates has a `group`, and the others have none."""

    action: Action
    subject: str
    id: str
    category: Category
    severity: Severity
    group: Group | None = None
    gathers_victims: bool = False
    due_at: float = 0
    attempts: int = 0
    refused: bool = False

    @property
    def urgent(self) -> bool:
        return self.action == "open" and self.severity == "critical"

    @property
    def settles(self) -> int:
        """How long it must stay needed before it is sent, in multiples of `settle_seconds`."""
        if self.gathers_victims:
            return _GATHERING_SETTLES
        if self.severity == "critical" or self.action in ("supersede", "update"):
            return 0
        opens_outage = (self.category, self.action) == ("node_silent", "open")
        return _GATHERING_SETTLES if opens_outage else 1

    @property
    def order(self) -> tuple[bool, int, int, bool, float]:
        """The sort key. With attempts in it, a request that keeps failing blocks no other."""
        rank = SEVERITY_RANK[self.severity]
        return self.action == "update", self.attempts, -rank, self.action in CLOSING, self.due_at


def plan(
    subject: str,
    candidates: Collection[Candidate],
    records: Mapping[str, Sent],
    receiver: type[Receiver],
    stale: Collection[str],
) -> tuple[list[Change], dict[tuple[str, str], Sent | None]]:
    """Return the requests that one subject needs, and the edits of its records that need none.

    `stale` has the ids that are due to be sent again.
    """
    spans = {sent.alert.key: sent.alert.span_ms for sent in records.values()}
    wanted: dict[str, Group] = {}
    for group in group_subject(subject, candidates, spans):
        if group.may_open:
            wanted[receiver.alert_id(group, records)] = group
        elif kept := worst_live(group.key, records):
            wanted[kept.id] = replace(group, severity=kept.alert.severity, team=kept.alert.team)
    changes: list[Change] = []
    edits: dict[tuple[str, str], Sent | None] = {}
    for id_, group in wanted.items():
        sent = records.get(id_)
        if sent is None or sent.state != "open":
            changes.append(Change("open", subject, id_, group.category, group.severity, group))
        elif (at_once := id_ in stale or _has_doubled(sent, group)) or _has_spread(
            sent, group, receiver
        ):
            changes.append(
                Change("update", subject, id_, group.category, group.severity, group, not at_once)
            )
        if sent is not None and (refreshed := _refreshed(sent, group)) != sent:
            edits[subject, id_] = refreshed
    for action, sent in _unwanted(records, wanted, candidates):
        if action == "supersede" and not receiver.closes_superseded:
            edits[subject, sent.id] = None
        else:
            changes.append(
                Change(action, subject, sent.id, sent.alert.category, sent.alert.severity)
            )
    return changes, edits


def _has_doubled(sent: Sent, group: Group) -> bool:
    """Whether an outage or a storm is now at least twice the size that was last sent."""
    nodes_min = max(2 * sent.alert.size, _OUTAGE_UPDATE_NODES_MIN)
    return len(group.findings if group.category == "node_silent" else group.incidents) >= nodes_min


def _has_spread(sent: Sent, group: Group, receiver: type[Receiver]) -> bool:
    """Whether an incident has more victims, or more faulty GPUs, than were last sent."""
    if group.stopped_gpus > sent.alert.stopped_gpus:
        return True
    return receiver.updates_in_place and group.out_of_work_gpus > sent.alert.out_of_work_gpus


def _refreshed(sent: Sent, group: Group) -> Sent:
    """Record what later pages depend on: an outage's span, and a drop from critical."""
    if group.category == "node_silent":
        return replace(sent, alert=replace(sent.alert, span_ms=group.span_ms))
    if sent.severity == "critical" and group.severity != "critical":
        return replace(sent, severity="warning")
    return sent


def _unwanted(
    records: Mapping[str, Sent], wanted: Mapping[str, Group], candidates: Collection[Candidate]
) -> Iterator[tuple[Action, Sent]]:
    successors = {group.key: records.get(id_) for id_, group in wanted.items()}
    for sent in records.values():
        if sent.id in wanted:
            continue
        if sent.alert.key not in successors:
            yield "withdraw" if _is_still_open(sent, candidates) else "resolve", sent
        # The old alert stays until the new one has arrived, so that there is never none.
        elif (successor := successors[sent.alert.key]) and successor.state == "open":
            yield "supersede", sent


def _is_still_open(sent: Sent, candidates: Collection[Candidate]) -> bool:
    if sent.alert.category != "node_silent":
        return bool(candidates)
    first_ms, last_ms = sent.alert.span_ms
    return any(first_ms <= each.finding.opened_at_ms <= last_ms for each in candidates)
