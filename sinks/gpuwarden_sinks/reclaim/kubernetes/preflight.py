"""The checks that only the live API can answer."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.kubernetes.api import BUDGETS, JOBS, PODS, KubernetesApi
from gpuwarden_common.kubernetes.managed_fields import value_at
from gpuwarden_common.kubernetes.pods import (
    Json,
    Owner,
    cannot_read,
    controller_of,
    gpu_requests,
    has_claims,
    has_copied_annotations,
    has_ended,
    opted_in,
    owner_chain,
    top_workload,
)
from gpuwarden_common.text import counted
from gpuwarden_schemas import Holder, Workload
from gpuwarden_sinks.reclaim.cluster import Preflight
from gpuwarden_sinks.reclaim.judgement import Judgement, not_opted_in, pending, reverted, unsampled
from gpuwarden_sinks.reclaim.kubernetes import annotations
from gpuwarden_sinks.reclaim.kubernetes.dependents import Dependent, kueue_workloads
from gpuwarden_sinks.reclaim.models import Veto
from gpuwarden_sinks.reclaim.owners import is_bare_pod
from gpuwarden_sinks.reclaim.settings import OwnerKind

_DEACTIVATED = Veto("changing", "Its Kueue Workload is already deactivated, but it still has pods.")


class Seen(NamedTuple):
    """The objects that a warning and a stop write to."""

    owner: Json
    dependents: list[Dependent]
    gpu_pods: tuple[Workload, ...]


class _Member(NamedTuple):
    """One of the workload's pods, and its controllers, nearest first."""

    pod: Json
    chain: list[Owner]


async def run_preflight(
    api: KubernetesApi,
    judgement: Judgement,
    kind: OwnerKind | None,
    owner: Json,
    leaving: Collection[str],
    now_ms: int,
) -> Preflight:
    """Check a workload whose owner has just been read. A bare pod has no `kind`."""
    workload = judgement.workload
    # Budgets first: a pod that fails meanwhile then shows in the later list.
    budgets = [budget async for budget in api.list(BUDGETS, workload.namespace)]
    seen = Counter(held.holding.holder.uid for held in judgement.held)
    members, healthy = await _list_pods(api, workload, owner, leaving, seen)
    dependents = await _dependents(api, kind, owner, members)
    with_gpus = [member for member in members if _has_gpus(member.pod) or seen[_uid(member.pod)]]
    vetoes = [
        *_owner_vetoes(workload, kind, owner, now_ms),
        *_ray_job_vetoes(workload, owner),
        *(_DEACTIVATED for each in dependents if each.is_stopped),
        *_snooze_vetoes(owner, members, now_ms),
        *_pod_vetoes(with_gpus, seen),
        *_volume_vetoes(members),
        *_budget_vetoes(budgets, [member.pod for member in members], healthy),
    ]
    gpu_pods = tuple(top_workload(member.pod["metadata"], []) for member in with_gpus)
    return Preflight(
        workload=workload,
        vetoes=vetoes,
        holders=tuple(_uid(member.pod) for member in members),
        warning=annotations.annotations(owner).get(annotations.WARNING, ""),
        seen=Seen(owner, dependents, gpu_pods),
    )


def _selects(selector: Json | None, labels: Json) -> bool:
    """An empty selector selects every pod, and an absent one none."""
    return selector is not None and selectors.meets(labels, selectors.label_selector(selector))


async def _list_pods(
    api: KubernetesApi,
    workload: Workload,
    owner: Json,
    leaving: Collection[str],
    seen: Collection[str],
) -> tuple[list[_Member], list[Json]]:
    """Return the workload's pods, and the labels of every healthy pod in its namespace."""
    known: dict[str, Json | None] = {workload.uid: owner}

    async def read(link: Workload) -> Json | None:
        if link.uid not in known:
            known[link.uid] = await api.read_owner(link)
        return known[link.uid]

    members, healthy = [], []
    async for pod in api.list(PODS, workload.namespace):
        if has_ended(pod):
            continue
        if _is_ready(pod) and _uid(pod) not in leaving:
            healthy.append(_labels(pod))
        if _may_belong(pod, workload, owner):
            chain = await owner_chain(pod["metadata"], read)
            if top_workload(pod["metadata"], chain).uid == workload.uid:
                members.append(_Member(pod, chain))
            elif _uid(pod) in seen and chain and chain[-1].body is None:
                raise UserError(cannot_read(chain[-1].workload))
    return members, healthy


def _may_belong(pod: Json, workload: Workload, owner: Json) -> bool:
    """Only a shortcut, which spares reading the owners of everyone else's pods."""
    if is_bare_pod(workload):
        return _uid(pod) == workload.uid
    if workload.api_version in ("apps/v1", "batch/v1") and "selector" in owner["spec"]:
        return _selects(owner["spec"]["selector"], _labels(pod))
    return True


def _owner_vetoes(
    workload: Workload, kind: OwnerKind | None, owner: Json, now_ms: int
) -> Iterator[Veto]:
    if controller := controller_of(owner["metadata"]):
        yield Veto("changing", f"It is now controlled by {controller.kind} {controller.name}.")
    if owner["metadata"].get("deletionTimestamp"):
        yield Veto("changing", "It is being deleted.")
    if kind is None:
        return
    if annotations.is_stopped(kind, owner):
        # A suspended CronJob's Jobs run on. Someone meant that, and the undo would be ambiguous.
        yield Veto("changing", "It is already stopped or suspended, but still has pods.")
    elif undo := annotations.read_undo(owner):
        restart = annotations.restart_of(owner, undo.path, undo.at_ms)
        if restart.phase == "reverted":
            yield reverted(workload, restart.by)


def _ray_job_vetoes(workload: Workload, owner: Json) -> Iterator[Veto]:
    """The API server accepts these stops. KubeRay then rejects or ignores them."""
    if workload.kind != "RayJob" or not workload.api_version.startswith("ray.io/"):
        return
    state = value_at(owner, ["status", "jobDeploymentStatus"])
    if not owner["spec"].get("shutdownAfterJobFinishes"):
        reason = "KubeRay suspends a RayJob only if it has shutdownAfterJobFinishes: true."
        yield Veto("unknown_kind", reason)
    elif state not in ("Running", "Initializing"):
        yield Veto("changing", f"KubeRay does not suspend a RayJob that is {state or 'new'}.")


def _snooze_vetoes(owner: Json, members: list[_Member], now_ms: int) -> Iterator[Veto]:
    links = (link.body for member in members for link in member.chain[:-1] if link.body)
    between = (body for body in links if not has_copied_annotations(body["metadata"]))
    for body in (owner, *between, *(member.pod for member in members)):
        if (until := annotations.snoozed_until(body, now_ms)) is not None:
            name = body["metadata"]["name"]
            yield Veto("snoozed", f"{name} is snoozed until {until[:64] or 'further notice'}.")


def _pod_vetoes(members: list[_Member], seen: Counter[str]) -> Iterator[Veto]:
    """The live GPU pods must be exactly those that the samples show."""
    if seen.keys() - {_uid(member.pod) for member in members}:
        yield Veto("changing", "A pod that the samples show is no longer among its live pods.")
    for pod, chain in members:
        name = pod["metadata"]["name"]
        asked = max(1, sum(gpu_requests(pod).values()))
        if not opted_in([pod["metadata"], *(link.body["metadata"] for link in chain if link.body)]):
            yield not_opted_in(name)
        if pod["metadata"].get("deletionTimestamp"):
            yield Veto("changing", f"Pod {name} is shutting down.")
        elif pod["status"].get("phase") != "Running":
            yield pending(name)
        elif seen[_uid(pod)] < asked:
            yield unsampled(Holder(kind="pod", name=name), asked, seen[_uid(pod)])


def _volume_vetoes(members: list[_Member]) -> Iterator[Veto]:
    """A StatefulSet below the top owner may be scaled down or deleted, so both policies count."""
    for _, chain in members:
        for link in chain:
            spec = (link.body or {}).get("spec") or {}
            policy = value_at(spec, ["persistentVolumeClaimRetentionPolicy"]) or {}
            moments = ["whenScaled"] if link is chain[-1] else ["whenScaled", "whenDeleted"]
            if any(value_at(policy, [moment]) == "Delete" for moment in moments):
                named = f"{link.workload.kind} {link.workload.name}"
                yield Veto("deletes_volumes", f"Stopping {named} would delete its volumes.")


def _budget_vetoes(budgets: list[Json], ours: list[Json], healthy: list[Json]) -> Iterator[Veto]:
    """A budget's status lags, so two stops in a row could both spend it. Count the pods too."""
    for budget in budgets:
        selector, status = budget["spec"].get("selector"), budget.get("status") or {}
        if not (lost := sum(_selects(selector, _labels(pod)) for pod in ours)):
            continue
        covered = sum(_selects(selector, labels) for labels in healthy)
        spare = min(status.get("disruptionsAllowed", 0), covered - status.get("desiredHealthy", 0))
        current = status.get("observedGeneration") == budget["metadata"].get("generation")
        if lost > (allowed := max(0, spare) if current else 0):
            yield Veto(
                "disruption_budget",
                f"PodDisruptionBudget {budget['metadata']['name']} allows "
                f"{counted(allowed, 'disruption')}, and stopping would take {lost}.",
            )


async def _dependents(
    api: KubernetesApi, kind: OwnerKind | None, owner: Json, members: list[_Member]
) -> list[Dependent]:
    """Kueue leaves an owner's replicas alone, so only those that are suspended involve it."""
    if kind is None or not kind.field.endswith(".suspend"):
        return []
    links = {link.workload.uid: link.body for member in members for link in member.chain}
    found = await kueue_workloads(api, [owner, *filter(None, links.values())])
    if kind.resource == "cronjobs.batch":  # Suspending one leaves its Jobs running.
        queued = {each.controller_uid for each in found}
        below = (link for member in members for link in member.chain[-2:-1])
        uids = {link.workload.uid for link in below if link.workload.kind == "Job"} - queued
        jobs = (Dependent(JOBS, job) for uid, job in links.items() if job and uid in uids)
        found += (job for job in jobs if not job.is_stopped)
    return found


def _has_gpus(pod: Json) -> bool:
    return bool(gpu_requests(pod)) or has_claims(pod)


def _is_ready(pod: Json) -> bool:
    conditions = pod["status"].get("conditions") or ()
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return ready and not pod["metadata"].get("deletionTimestamp")


def _labels(pod: Json) -> Json:
    return pod["metadata"].get("labels") or {}


def _uid(body: Json) -> str:
    return str(body["metadata"]["uid"])
