"""Finds who to tell about a workload, within what the operator allows."""

from collections.abc import Callable
from typing import Final

from gpuwarden_common.kubernetes.pods import NOTIFY
from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import HolderFacts, NodeState
from gpuwarden_sinks.alerts.alert import clip
from gpuwarden_sinks.fleet.workloads import WorkloadId, scheduled_on
from gpuwarden_sinks.owners.models import Contact
from gpuwarden_sinks.owners.settings import OwnerSettings
from gpuwarden_sinks.reclaim import snoozes
from gpuwarden_sinks.reclaim.kubernetes.annotations import is_snoozed
from gpuwarden_sinks.reclaim.models import Snooze
from gpuwarden_sinks.server.service import ServerContext

# A workload that crashed or was stopped is gone before its owner can be told.
_DEPARTED_KEPT_MS: Final = HOUR_MS


class Directory:
    def __init__(self, context: ServerContext, settings: OwnerSettings) -> None:
        self.on_change: list[Callable[[str, HolderFacts], None]] = []
        """Called with a cluster, and a holder there that is new or has changed."""
        self._fleet = context.fleet
        self._cluster = context.cluster
        self._snoozes = context.store.table(snoozes.TABLE, Snooze)
        self._settings = settings
        self._departed: dict[WorkloadId, tuple[int, HolderFacts]] = {}
        context.fleet.on_node_changed.append(self._follow_node)

    def contact(self, id_: WorkloadId) -> Contact:
        nodes = self._fleet.workloads.nodes(id_)
        if any(node.replayed for node in nodes):
            return Contact(reason="It comes from a replay, which tells no owner.")
        holders = [
            each for node in nodes for each in scheduled_on(node) if each.workload.key == id_[1]
        ]
        if not holders and id_ in self._departed:
            holders = [self._departed[id_][1]]
        now_ms = self._fleet.now_ms()
        snoozed = any(h.snoozed_until and is_snoozed(h.snoozed_until, now_ms) for h in holders)
        # A Slurm job has no annotation. It has its comment, and this server's record.
        snoozed |= any(each.slurm and each.slurm.opt_in is False for each in holders)
        if id_[0] == self._cluster and (snooze := self._snoozes.get(id_[1])):
            snoozed |= (snooze.until_ms or 0) > now_ms
        if named := min((each.notify for each in holders if each.notify), default=""):
            return self._checked(named.strip(), f"Its annotation {NOTIFY}", snoozed)
        # Without a cluster agent, only the nodes know a job's user.
        jobs = [each.holder for each in holders] or [
            held.holding.holder for held in self._fleet.workloads.held(id_)
        ]
        user = min((job.user for job in jobs if job.kind == "job" and job.user), default="")
        if user and (pattern := self._settings.slurm_address):
            return self._checked(pattern.replace("{user}", user), "Its user's address", snoozed)
        if any(job.kind == "pod" for job in jobs):
            return Contact(reason=f"Neither it nor its namespace has the annotation {NOTIFY}.")
        if user:
            return Contact(reason="Set owners.slurm_address to reach the users of Slurm jobs.")
        return Contact(reason="No scheduler says whose it is.")

    def forget_departed(self) -> None:
        from_ms = self._fleet.now_ms() - _DEPARTED_KEPT_MS
        self._departed = {id_: last for id_, last in self._departed.items() if last[0] > from_ms}

    def _checked(self, named: str, origin: str, snoozed: bool) -> Contact:
        settings = self._settings
        webhooks = [f"webhook.{name}" for name in settings.webhooks]
        if named in webhooks:
            return Contact(recipient=named, snoozed=snoozed)
        if settings.allows(named):
            return Contact(recipient=named.lower(), snoozed=snoozed)
        allowed = " or ".join([*(f"NAME@{domain}" for domain in settings.domains), *webhooks])
        reason = f'{origin} is "{clip(named, 100)}", which is refused. It must be just {allowed}.'
        return Contact(reason=reason, refused=True)

    def _follow_node(self, old: NodeState | None, new: NodeState | None) -> None:
        before, after = scheduled_on(old), scheduled_on(new)
        if before == after:
            return
        if old is not None and not old.replayed:
            for each in before:
                self._departed[old.cluster, each.workload.key] = self._fleet.now_ms(), each
        if new is not None:
            for each in after:
                for listener in self.on_change:
                    listener(new.cluster, each)
