"""Decides whether a workload may be reclaimed, as far as the fleet view can tell. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from gpuwarden_common.kubernetes.pods import cannot_read
from gpuwarden_common.text import duration, workload_label
from gpuwarden_schemas import (
    Finding,
    NodeState,
)
from gpuwarden_sinks.actions.freshness import TRANSIT_MS, is_fresh
from gpuwarden_sinks.fleet.view import Fleet
from gpuwarden_sinks.fleet.workloads import Held, WorkloadId, held_on, scheduled_on
from gpuwarden_sinks.reclaim.judgement import (
    ASSUMED_IN_DRY_RUN,
    REPLACED,
    Judgement,
    by_holder,
    is_among,
    named,
    not_opted_in,
    pending,
    unsampled,
)
from gpuwarden_sinks.reclaim.models import Veto, VetoCode
from gpuwarden_sinks.reclaim.owners import OwnerKinds, cannot_stop
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_sinks.reclaim.slurm.vetoes import job_vetoes

_NOT_IDLE = {
    "busy": "is busy",
    "warming": "has not been held for a whole window yet",
    "unknown": "has too few reliable readings to tell whether it is idle",
    "stalled": "looks stalled, so someone should check it",
    "free": "is being released or reassigned",
}


class Judge:
    """Judges workloads."""

    def __init__(self, fleet: Fleet, settings: ReclaimSettings) -> None:
        self.owners = OwnerKinds(settings.owners)
        self._fleet = fleet
        self._settings = settings
        self._idle_warnings: dict[str, WorkloadId] = {}
        for finding in fleet.open.values():
            self._follow_finding(finding)
        fleet.on_finding.append(self._follow_finding)

    def candidates(self) -> set[WorkloadId]:
        """Return the workloads with at least one `idle` finding at `warning`."""
        return set(self._idle_warnings.values())

    def held(self, id_: WorkloadId, jobs: Collection[str] = ()) -> list[Held]:
        return [each for each in self._fleet.workloads.held(id_) if is_among(each.holding, jobs)]

    def judge(
        self,
        id_: WorkloadId,
        announced_at_ms: int | None = None,
        uid: str = "",
        jobs: Collection[str] = (),
    ) -> Judgement:
        """After a warning, give its time, and the owner's UID or the jobs that it named."""
        held = self.held(id_, jobs)
        if held and all(each.holding.holder.kind == "job" for each in held):
            held, vetoes = self._judge_tasks(id_, held, announced_at_ms)
        else:
            vetoes = list(
                self._vetoes(id_, held, announced_at_ms, self._fleet.workloads.nodes(id_))
            )
        first: dict[VetoCode, Veto] = {}
        if uid and any(each.holding.workload.uid != uid for each in held):
            first["replaced"] = REPLACED
        for veto in vetoes:
            first.setdefault(veto.code, veto)
        return Judgement(id_, held, list(first.values()), opted_in="not_opted_in" not in first)

    def _judge_tasks(
        self, id_: WorkloadId, held: list[Held], announced_at_ms: int | None
    ) -> tuple[list[Held], list[Veto]]:
        """Each task of an array is a job of its own. Keep only those that may go, if any may."""
        if len({each.holding.holder.user for each in held}) > 1:
            return held, [Veto("replaced", "Its GPUs belong to two users' jobs with the same id.")]
        nodes_of: defaultdict[str, list[NodeState]] = defaultdict(list)
        for node in self._fleet.workloads.nodes(id_):
            given = {each.holder.name for each in scheduled_on(node)}
            for name in given | {each.holding.holder.name for each in held_on(node)}:
                nodes_of[name].append(node)
        tasks = [
            (own, list(self._vetoes(id_, own, announced_at_ms, nodes_of[name])))
            for name, own in by_holder(held).items()
        ]
        chosen = (
            [(own, vetoes) for own, vetoes in tasks if not vetoes]
            or [task for task in tasks if all(v.code in ASSUMED_IN_DRY_RUN for v in task[1])]
            or tasks
        )
        return [each for own, _ in chosen for each in own], [v for _, own in chosen for v in own]

    def _follow_finding(self, finding: Finding) -> None:
        if finding.kind != "idle":
            return
        if finding.resolved_at_ms is None and finding.severity == "warning" and finding.workload:
            self._idle_warnings[finding.id] = finding.cluster, finding.workload.key
        else:
            self._idle_warnings.pop(finding.id, None)

    def _vetoes(
        self, id_: WorkloadId, held: list[Held], announced_at_ms: int | None, nodes: list[NodeState]
    ) -> Iterator[Veto]:
        if not held:
            yield Veto("no_gpus", "It holds no GPU.")
            return
        if any(each.holding.holder.kind == "unknown" for each in held):
            yield Veto("not_kubernetes", "Its holder is only a guess, and so is never stopped.")
            return
        if {each.holding.holder.kind for each in held} not in ({"pod"}, {"job"}):
            yield Veto("not_kubernetes", "Only pods and Slurm jobs are stopped, never processes.")
            return
        if incident := self._fleet.incident_hurting(*id_):
            yield Veto("faulty", f"A hardware fault on {incident.node} stopped it ({incident.id}).")
        holder = held[0].holding.holder
        jobs = (holder.name,) if holder.kind == "job" else ()
        if jobs:
            given = scheduled_on(held[0].node)
            facts = next((each.slurm for each in given if is_among(each, jobs)), None)
            yield from job_vetoes(holder, facts, self._settings)
        else:
            yield from self._pod_vetoes(id_, held)
        for node in nodes:
            yield from self._node_vetoes(node, id_[1], jobs)
        for each in held:
            yield from self._device_vetoes(each)
            yield from self._activity_vetoes(each, announced_at_ms)

    def _pod_vetoes(self, id_: WorkloadId, held: list[Held]) -> Iterator[Veto]:
        """The vetoes that only Kubernetes has. All others hold for any kind of holder."""
        workload = held[0].holding.workload
        given = (each for node in self._fleet.workloads.nodes(id_) for each in scheduled_on(node))
        if any(each.owner_unread and each.workload == workload for each in given):
            yield Veto("kubernetes", cannot_read(workload))
            return
        if not self.owners.knows(workload):
            yield Veto("unknown_kind", cannot_stop(workload.api_version, workload.kind))
            return
        if any(each.holding.workload.uid != workload.uid for each in held):
            yield Veto("replaced", "Its GPUs belong to two owners with the same name.")
        for _, _, holding in held:
            if not holding.reapable:
                yield not_opted_in(holding.holder.name)
            if not (holding.holder.uid and holding.workload.uid):
                yield Veto(
                    "unconfirmed",
                    f"The cluster agent has not confirmed the UID of pod {holding.holder.name}.",
                )
        if pod := self._fleet.workloads.pending_pod(id_):
            yield pending(pod)

    def _node_vetoes(self, node: NodeState, key: str, jobs: Collection[str]) -> Iterator[Veto]:
        now_ms = self._fleet.now_ms()
        if node.replayed:
            yield Veto("replayed", f"The latest sample of {node.node} comes from a replay.")
        if node.sampled_at_ms is None:
            yield Veto("no_sample", f"Node {node.node} has sent no sample.")
        elif node.sampled_at_ms > now_ms + TRANSIT_MS:
            yield Veto("stale", f"The samples of {node.node} are dated ahead of this server.")
        elif not is_fresh(node, now_ms):
            age = duration(max(0, now_ms - node.sampled_at_ms))
            yield Veto("stale", f"The latest sample of {node.node} is {age} old.")
        seen = Counter(
            h.holding.holder.name for h in held_on(node) if h.holding.workload.key == key
        )
        for facts in scheduled_on(node):
            if facts.workload.key == key and is_among(facts, jobs):
                asked = max(1, sum(facts.requests.values()))
                if seen[facts.holder.name] < asked:
                    yield unsampled(facts.holder, asked, seen[facts.holder.name])

    def _device_vetoes(self, held: Held) -> Iterator[Veto]:
        node, device, holding = held
        if device.health == "CRIT":
            yield Veto(
                "faulty",
                f"{_gpu(held)} has a critical fault, which may be why the workload is idle.",
            )
        if device.holders_stale:
            yield Veto("stale", f"Node {node.node} cannot currently tell who holds its GPUs.")
        for other in device.holdings:
            other_task = holding.holder.kind == "job" and other.holder != holding.holder
            if other_task or other.workload.key != holding.workload.key:
                sharer = workload_label(other.workload)
                yield Veto("shared", f"{_gpu(held)} is shared with {sharer}.")
        if device.verdict != "idle":
            yield Veto("not_idle", f"{_gpu(held)} {_NOT_IDLE[device.verdict]}.")
            return
        if device.activity_missing:
            yield Veto("stale", f"{_gpu(held)} gave no reading in the latest sample.")
        finding = self._idle_finding(held)
        if device.reason == "spinning" or (finding and finding.spinning):
            yield Veto(
                "spinning",
                f"{_gpu(held)} shows GPU util without engine activity: a polling loop, or a "
                "stuck counter.",
            )
        elif finding is None or finding.severity != "warning":
            yield Veto("too_soon", f"{_gpu(held)} has not been idle long enough for a warning.")

    def _activity_vetoes(self, held: Held, announced_at_ms: int | None) -> Iterator[Veto]:
        now_ms = self._fleet.now_ms()
        if announced_at_ms is not None and held.holding.since_ms > announced_at_ms:
            yield Veto("changing", f"{named(held.holding.holder)} began after the warning.")
        # Work shortly before a warning counts too. A service that answers now and then would
        # otherwise be warned for ever, and clocks would have to agree to the second.
        quiet_from_ms = (announced_at_ms or now_ms) - self._settings.grace_ms
        active_at_ms = held.device.last_active_at_ms
        if held.device.verdict == "idle" and active_at_ms and active_at_ms >= quiet_from_ms:
            ago = duration(max(0, now_ms - active_at_ms))
            yield Veto("active", f"{_gpu(held)} did some work or moved data {ago} ago.")

    def _idle_finding(self, held: Held) -> Finding | None:
        """Only a finding that the node's own latest state lists can count."""
        node, device, holding = held
        for id_ in node.open_findings:
            finding = self._fleet.open.get(id_)
            if (
                finding
                and finding.kind == "idle"
                and (finding.uuid, finding.instance) == (device.uuid, device.instance)
                and finding.holder
                and finding.holder.name == holding.holder.name
                and finding.holder.uid in ("", holding.holder.uid)
            ):
                return finding
        return None


def _gpu(held: Held) -> str:
    node, device, _ = held
    instance = "" if device.instance is None else f", instance {device.instance},"
    return f"GPU {device.uuid if device.index is None else device.index}{instance} on {node.node}"
